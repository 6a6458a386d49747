"""Formulas written in code, with & | ^ and ~."""

import operator
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import NoReturn, TypeAlias

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.diagram import Operator, only_one
from hybrid.circuits.compiling.encoding import Encoding
from hybrid.circuits.compiling.from_diagram import add_diagram
from hybrid.circuits.compiling.from_layout import decide_layout
from hybrid.circuits.compiling.paths import paths_to_true
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.text import CircuitError, Refusal
from hybrid.weights.arguments import as_count

Operand: TypeAlias = "Formula | Circuit | bool"


class Connectives:
    """The operators of whatever can stand for a formula."""

    __slots__ = ()

    def _as_formula(self) -> "Formula":
        raise NotImplementedError

    def _join(self, combine: Operator, other: Operand) -> "Formula":
        operand = other if isinstance(other, Formula) else as_operand(other)
        return NotImplemented if operand is None else Formula(combine, (self._as_formula(), operand))

    def __and__(self, other: Operand) -> "Formula":
        return self._join(operator.and_, other)

    def __or__(self, other: Operand) -> "Formula":
        return self._join(operator.or_, other)

    def __xor__(self, other: Operand) -> "Formula":
        return self._join(operator.xor, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> "Formula":
        return self ^ True

    def disjoint_queries(self) -> list[list[int]]:
        """ANDs of literals that exclude each other, and whose OR is the formula, for `Circuit.probability`.

        They take the constraints of categoricals as given: the circuit that is asked holds those.
        """
        parts = Parts([self._as_formula()])
        return paths_to_true(parts.encoding, *parts.decide())


class Formula(Connectives):
    """A Boolean formula. `variable` makes one, and & | ^ ~ combine it with others, with circuits, True and False."""

    __slots__ = ("_operands", "_operator", "_variable")

    def __init__(self, combine: Operator, operands: tuple[Operand, ...], variable: int = 0) -> None:
        self._operator, self._operands, self._variable = combine, operands, variable

    def _as_formula(self) -> "Formula":
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula has no truth value: write & | ~ for and, or, not")

    def __eq__(self, other: object) -> NoReturn:  # a plain False would join a formula in silence
        raise TypeError("formulas cannot be compared: write ~(a ^ b) for a == b, and a ^ b for a != b")

    __hash__ = object.__hash__

    def compile(self, num_vars: int | None = None) -> Circuit:
        """The circuit, on the CPU, over the variables 1 to `num_vars`: by default, to the largest in the formula."""
        parts = Parts([self])
        graph = parts.empty_graph(num_vars)
        return Circuit(lay_out(graph, parts.add_to(graph)[0]))


class Value(Formula):
    """A variable of a categorical. `family` has the variables of each categorical that was made with it."""

    __slots__ = ("_family",)

    def __init__(self, variable: int, family: tuple[range, ...]) -> None:
        super().__init__(operator.and_, (), variable)
        self._family = family


def variable(number: int) -> Formula:
    """The formula that holds when this variable, numbered from 1, is true."""
    if isinstance(number, Integral) and number < 1:
        raise ValueError(f"variables are numbered from 1, not {number}; ~variable(v) is the negation of v")
    return Formula(operator.and_, (), as_count("number", number))


def as_operand(item: object) -> "Operand | None":
    """None for what cannot be part of a formula."""
    if isinstance(item, Connectives):
        return item._as_formula()
    if isinstance(item, Circuit) and item.num_roots is not None:
        raise ValueError("a circuit with a list of roots cannot be part of a formula: use the formula of one root")
    return item if isinstance(item, Circuit | bool) else None


class Parts:
    """All that some formulas are made of."""

    def __init__(self, roots: Sequence[Operand]) -> None:
        self._roots, self._uses = roots, Counter[int]()  # by id, since formulas refuse ==
        self.largest = 0
        families, pending = {}, list(roots)
        while pending:
            part = pending.pop()
            self._uses[key := id(part)] += 1
            if self._uses[key] > 1:
                continue
            if isinstance(part, Value):
                families[id(part._family)] = part._family
            elif isinstance(part, Formula):
                pending += part._operands
                self.largest = max(self.largest, part._variable)
            elif isinstance(part, Circuit):
                self.largest = max(self.largest, part.num_vars)
        self.encoding = Encoding(variables for family in families.values() for variables in family)
        if self.encoding.categoricals:
            self.largest = max(self.largest, self.encoding.categoricals[-1][-1])

    def empty_graph(self, num_vars: int | None) -> Graph:
        graph = Graph(self.largest if num_vars is None else as_count("num_vars", num_vars))
        if graph.num_vars < self.largest:
            raise ValueError(f"the formula has variable {self.largest}, but num_vars is {num_vars}")
        return graph

    def add_to(self, graph: Graph) -> list[int]:
        """The graph's node for each root, which holds the constraints of all categoricals."""
        for variables in _required_choices(self._roots):  # as categoricals, they take far fewer levels
            self.encoding.add_unless_shared(variables)
        try:
            return add_diagram(graph, self.encoding, self.decide())
        except Refusal as refusal:
            raise CircuitError(refusal.cause) from None

    def decide(self) -> list[int]:
        """The diagram's node for each root."""
        nodes = {id(False): FALSE, id(True): TRUE}
        pending: list[tuple[Operand, list[Operand] | None]] = [(root, None) for root in reversed(self._roots)]
        while pending:
            part, operands = pending.pop()
            if id(part) in nodes or isinstance(part, bool):
                continue
            if isinstance(part, Circuit):
                nodes[id(part)] = decide_layout(self.encoding, part._layout)
            elif part._variable:
                nodes[id(part)] = self.encoding.variable(part._variable)
            elif operands is None and (choice := _choice_of(part)) and self.encoding.place(choice[0])[1] == choice:
                nodes[id(part)] = TRUE
            elif operands is None:
                pending.append((part, operands := self._chain(part)))
                pending += [(each, None) for each in operands if id(each) not in nodes]
            else:
                nodes[id(part)] = self.encoding.diagram.combine(part._operator, [nodes[id(each)] for each in operands])
        return [nodes[id(root)] for root in self._roots]

    def _chain(self, formula: Formula) -> list[Operand]:
        """The operands of a | b | c as one list. A part that is used elsewhere too stays whole."""
        operands, pending, combine = [], list(formula._operands), formula._operator
        if combine is only_one:  # it is not associative
            return pending
        while pending:
            part = pending.pop()
            if isinstance(part, Formula) and part._operands and part._operator is combine and self._uses[id(part)] == 1:
                pending += part._operands
            else:
                operands.append(part)
        return operands


def _choice_of(formula: Formula) -> range | None:
    """The variables, if the formula is that exactly one of some consecutive variables is true."""
    if formula._operator is not only_one:
        return None
    numbers = sorted(each._variable if isinstance(each, Formula) else 0 for each in formula._operands)
    variables = range(numbers[0], numbers[0] + len(numbers)) if numbers and numbers[0] else None
    return variables if variables and numbers == list(variables) else None


def _required_choices(roots: Sequence[Operand]) -> list[range]:
    """The choices that every root is an AND of, the largest first."""
    required: set[range] | None = None
    for root in roots:
        found, seen, pending = set(), set(), [root]
        while pending:
            if isinstance(part := pending.pop(), Formula) and id(part) not in seen:
                seen.add(id(part))
                if part._operator is operator.and_:
                    pending += part._operands
                elif choice := _choice_of(part):
                    found.add(choice)
        if not (required := found if required is None else required & found):
            break
    return sorted(required or (), key=lambda variables: (-len(variables), variables.start))
