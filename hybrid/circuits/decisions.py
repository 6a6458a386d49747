"""An SDD's nodes on their way into a graph, smoothed along the vtree.

Padded to its side of the vtree, a prime or sub is the same node in every decision there. Padded only to what each
decision mentions, as the graph would do, a large SDD has up to twice the nodes.
"""

import graphlib
from collections import defaultdict

from hybrid.circuits.graph import FALSE, Graph


class Decisions:
    """Nodes by the SDD's own ids. Children are added first."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._built: dict[int, int] = {}
        self._vtrees: dict[int, int] = {}  # of the decisions
        self._pending: list[tuple[int, list[int], int]] = []

    def __contains__(self, name: int) -> bool:
        return name in self._built or name in self._vtrees

    def add_terminal(self, name: int, node: int) -> None:
        self._built[name] = node

    def add_decision(self, name: int, vtree: int, children: list[int], line: int) -> None:
        """`children` are each element's prime and sub in turn."""
        self._vtrees[name] = vtree
        self._pending.append((name, children, line))

    def build(self) -> dict[int, int]:
        """The graph's node for each."""
        graph, built, sides = self._graph, self._built, self._sides()
        padded: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # by vtree and side, and then by child
        for name, children, line in self._pending:
            vtree, factors = self._vtrees[name], []
            for side in (0, 1):
                known, scope = padded[vtree, side], sides.get((vtree, side))
                for child in children[side::2]:
                    if child not in known:
                        node = built[child]
                        known[child] = graph.padded(node, scope, line) if scope and node != FALSE else node
                factors.append(map(known.__getitem__, children[side::2]))
            built[name] = graph.disjoin(zip(*factors, strict=True), line)
        return built

    def _sides(self) -> dict[tuple[int, int], int]:
        """The scope on each side of each vtree node. It is empty if the decisions do not follow a tree."""
        below: dict[int, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
        for name, children, _ in self._pending:
            for side, names in enumerate(below[self._vtrees[name]]):
                names.update(children[side::2])
        vtrees, scopes, sides = self._vtrees, self._graph.scopes, dict[tuple[int, int], int]()
        parents = {vtree: {vtrees[n] for n in left | right if n in vtrees} for vtree, (left, right) in below.items()}
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError:
            return {}
        for vtree in order:
            for side, names in enumerate(below[vtree]):
                scope = 0
                for inner in {vtrees[name] for name in names if name in vtrees}:
                    scope |= sides[inner, 0] | sides[inner, 1]
                for node in [self._built[name] for name in names if name not in vtrees]:
                    scope |= scopes[node]
                sides[vtree, side] = scope
            if sides[vtree, 0] & sides[vtree, 1]:
                return {}
        return sides
