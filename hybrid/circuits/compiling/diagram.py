"""Reduced ordered decision diagrams. Each OR decides one variable, so its children exclude each other."""

from collections.abc import Callable

from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.text import CircuitError

MAX_STEPS = 2**21

Operator = Callable[[int, int], int]  # and_, or_ or xor, on FALSE and TRUE


class Diagram:
    """Nodes in an order that puts children first. The highest variable is decided first."""

    def __init__(self) -> None:
        self.nodes = [(0, FALSE, FALSE), (0, TRUE, TRUE)]  # variable, node if false, node if true
        self._unique: dict[tuple[int, int, int], int] = {}
        self._results: dict[tuple[Operator, int, int], int] = {}

    def decide(self, variable: int, low: int, high: int) -> int:
        if low == high:
            return low
        node = self._unique.setdefault(key := (variable, low, high), len(self.nodes))
        if node == len(self.nodes):
            self.nodes.append(key)
        return node

    def combine(self, operator: Operator, operands: list[int]) -> int:
        """Merges neighbours in pairs: one by one, a long clause could take quadratic time."""
        operands = sorted(operands, key=lambda node: self.nodes[node][0])
        while len(operands) > 1:
            merged = [self._apply(operator, *pair) for pair in zip(operands[::2], operands[1::2], strict=False)]
            operands = merged + operands[2 * len(merged) :]
        return operands[0]

    def _known(self, operator: Operator, left: int, right: int) -> int | None:
        left, right = (left, right) if left < right else (right, left)
        if right <= TRUE:
            return operator(left, right)
        if left <= TRUE or left == right:  # a function of `right` alone
            sides = (left, left) if left <= TRUE else (FALSE, TRUE)
            if_false, if_true = operator(sides[0], FALSE), operator(sides[1], TRUE)
            if if_false <= if_true:
                return if_true if if_false == if_true else right
        return self._results.get((operator, left, right))

    def _apply(self, operator: Operator, left: int, right: int) -> int:
        pending = [(left, right)]
        while (result := self._known(operator, left, right)) is None:
            pair = pending[-1]
            variable = max(self.nodes[pair[0]][0], self.nodes[pair[1]][0])
            branches = [self.nodes[node][1:] if self.nodes[node][0] == variable else (node, node) for node in pair]
            lows, highs = zip(*branches, strict=True)
            if (low := self._known(operator, *lows)) is None:
                pending.append(lows)
            elif (high := self._known(operator, *highs)) is None:
                pending.append(highs)
            else:
                self._results[operator, min(pair), max(pair)] = self.decide(variable, low, high)
                pending.pop()
                if len(self._results) > MAX_STEPS:
                    advice = "give related variables numbers that are close, or write it as CNF"
                    raise CircuitError(f"the formula takes over {MAX_STEPS} steps to compile: {advice}")
        return result

    def add_to(self, graph: Graph, root: int) -> int:
        used = {root}
        for node in range(root, TRUE, -1):
            if node in used:
                used.update(self.nodes[node][1:])
        built = {FALSE: FALSE, TRUE: TRUE}
        for node in sorted(used - {FALSE, TRUE}):
            variable, low, high = self.nodes[node]
            terms = (graph.literal(variable, 0), built[high]), (graph.literal(-variable, 0), built[low])
            built[node] = graph.disjoin(terms, 0)
        return built[root]
