"""Formulas written in code, with & | ^ and ~."""

import operator
from collections import Counter
from numbers import Integral
from typing import NoReturn

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.diagram import Diagram, Operator
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.text import CircuitError, Refusal
from hybrid.weights.arguments import as_count


class Formula:
    """A Boolean formula. `variable` makes one, and & | ^ ~ combine it with others, or with True and False."""

    __slots__ = ("_operands", "_operator", "_variable")

    def __init__(self, combine: Operator, operands: tuple["Formula | bool", ...], variable: int = 0) -> None:
        self._operator, self._operands, self._variable = combine, operands, variable

    def _join(self, combine: Operator, other: "Formula | bool") -> "Formula":
        return Formula(combine, (self, other)) if isinstance(other, Formula | bool) else NotImplemented

    def __and__(self, other: "Formula | bool") -> "Formula":
        return self._join(operator.and_, other)

    def __or__(self, other: "Formula | bool") -> "Formula":
        return self._join(operator.or_, other)

    def __xor__(self, other: "Formula | bool") -> "Formula":
        return self._join(operator.xor, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> "Formula":
        return self ^ True

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula has no truth value: write & | ~ for and, or, not")

    def __eq__(self, other: object) -> NoReturn:  # a plain False would join a formula in silence
        raise TypeError("formulas cannot be compared: write ~(a ^ b) for a == b, and a ^ b for a != b")

    __hash__ = object.__hash__

    def compile(self, num_vars: int | None = None) -> Circuit:
        """The circuit, on the CPU, over the variables 1 to `num_vars`: by default, to the largest in the formula."""
        uses = self._uses()
        largest = max(part._variable for part in uses)
        graph = Graph(largest if num_vars is None else as_count("num_vars", num_vars))
        if graph.num_vars < largest:
            raise ValueError(f"the formula has variable {largest}, but num_vars is {num_vars}")
        diagram = Diagram()
        try:
            root = diagram.add_to(graph, self._decide(diagram, uses))
        except Refusal as refusal:
            raise CircuitError(refusal.cause) from None
        return Circuit(lay_out(graph, root))

    def _uses(self) -> Counter["Formula"]:
        uses, pending = Counter([self]), [self]
        while pending:
            for operand in pending.pop()._operands:
                if isinstance(operand, Formula):
                    uses[operand] += 1
                    if uses[operand] == 1:
                        pending.append(operand)
        return uses

    def _chain(self, uses: Counter["Formula"]) -> list["Formula | bool"]:
        """The operands of a | b | c as one list. A part that is used elsewhere too stays whole."""
        operands, pending = [], list(self._operands)
        while pending:
            part = pending.pop()
            if isinstance(part, Formula) and part._operands and part._operator is self._operator and uses[part] == 1:
                pending += part._operands
            else:
                operands.append(part)
        return operands

    def _decide(self, diagram: Diagram, uses: Counter["Formula"]) -> int:
        nodes: dict[Formula | bool, int] = {False: FALSE, True: TRUE}
        pending = [self]
        while pending:
            part = pending.pop()
            if part in nodes:
                continue
            operands = part._chain(uses)
            if part._variable:
                nodes[part] = diagram.decide(part._variable, FALSE, TRUE)
            elif missing := [each for each in operands if isinstance(each, Formula) and each not in nodes]:
                pending += part, *missing
            else:
                nodes[part] = diagram.combine(part._operator, [nodes[each] for each in operands])
        return nodes[self]


def variable(number: int) -> Formula:
    """The formula that holds when this variable, numbered from 1, is true."""
    if isinstance(number, Integral) and number < 1:
        raise ValueError(f"variables are numbered from 1, not {number}; ~variable(v) is the negation of v")
    return Formula(operator.and_, (), as_count("number", number))
