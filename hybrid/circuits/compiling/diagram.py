"""Reduced ordered decision diagrams. Each OR decides one variable, so its children exclude each other."""

import operator
from collections.abc import Callable, Iterable

from hybrid.circuits.graph import FALSE, TRUE
from hybrid.circuits.text import CircuitError

MAX_STEPS = 2**21

Operator = Callable[..., int]  # and_, or_, xor or only_one

# The operand that changes nothing, and the one that settles the result.
_CONSTANTS: dict[Operator, tuple[int, int | None]] = {
    operator.and_: (TRUE, FALSE),
    operator.or_: (FALSE, TRUE),
    operator.xor: (FALSE, None),
}


def only_one(*values: int) -> bool:
    return sum(values) == 1


class Diagram:
    """Nodes in an order that puts children first. The highest variable is decided first."""

    def __init__(self) -> None:
        self.nodes = [(0, FALSE, FALSE), (0, TRUE, TRUE)]  # variable, node if false, node if true
        self._unique: dict[tuple[int, int, int], int] = {}
        self._results: dict[Operator, dict[tuple[int, int], int]] = {each: {} for each in _CONSTANTS}
        self._steps = 0

    def decide(self, variable: int, low: int, high: int) -> int:
        if low == high:
            return low
        node = self._unique.setdefault(key := (variable, low, high), len(self.nodes))
        if node == len(self.nodes):
            self.nodes.append(key)
        return node

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            advice = "give related variables numbers that are close, or write it as CNF"
            raise CircuitError(f"the formula takes over {MAX_STEPS} steps to compile: {advice}")

    def negate(self, node: int) -> int:
        return self.apply(operator.xor, node, TRUE)

    def combine(self, combine: Operator, operands: Iterable[int]) -> int:
        nodes = sorted(operands, key=lambda node: self.nodes[node][0])
        if combine is only_one:
            return self._only_one(nodes)
        while len(nodes) > 1:  # neighbours in pairs: one by one, a long clause could take quadratic time
            merged = [self.apply(combine, *pair) for pair in zip(nodes[::2], nodes[1::2], strict=False)]
            nodes = merged + nodes[2 * len(merged) :]
        return nodes[0] if nodes else _CONSTANTS[combine][0]

    def _only_one(self, lowest_first: list[int]) -> int:
        one, none = FALSE, TRUE
        for node in lowest_first:
            absent = self.negate(node)
            cases = self.apply(operator.and_, node, none), self.apply(operator.and_, absent, one)
            one, none = self.apply(operator.or_, *cases), self.apply(operator.and_, absent, none)
        return one

    def apply(self, combine: Operator, left: int, right: int) -> int:
        nodes, results, (neutral, settling) = self.nodes, self._results[combine], _CONSTANTS[combine]
        done: list[int] = []
        pending = [(left, right, 0)]  # a pair comes back with its variable once both branches are done
        while pending:
            left, right, variable = pending.pop()
            if variable:
                high = done.pop()
                done[-1] = results[left, right] = self.decide(variable, done[-1], high)
                self.spend(1)
                continue
            if left > right:
                left, right = right, left
            if left == neutral:
                done.append(right)
            elif left == settling:
                done.append(left)
            elif left == right:
                done.append(FALSE if settling is None else left)
            elif (known := results.get((left, right))) is not None:
                done.append(known)
            else:
                variable, left_low, left_high = nodes[left]
                other, right_low, right_high = nodes[right]
                if variable < other:
                    variable, left_low, left_high = other, left, left
                elif other < variable:
                    right_low = right_high = right
                pending += (left, right, variable), (left_high, right_high, 0), (left_low, right_low, 0)
        return done[0]
