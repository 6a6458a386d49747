"""Adds a decision diagram to a graph, with the constraints of its categoricals, in few levels."""

from collections.abc import Sequence

from hybrid.circuits.compiling.encoding import Encoding
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.one_hot import OneHot

Branch = tuple[int, int]  # the graph's node for a condition, and the diagram's node that it leads to
Run = tuple[tuple[int, int], ...]  # forced conditions as balanced ANDs, largest first: how many, and the node


def add_diagram(graph: Graph, encoding: Encoding, roots: Sequence[int]) -> list[int]:
    """The graph's node for each root."""
    writer = _Writer(graph, encoding)
    branches: dict[int, list[Branch]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) > TRUE and node not in branches:
            branches[node] = writer.branches(node)
            pending += [child for _, child in branches[node]]
    for node in sorted(branches):
        writer.add(node, branches[node])
    return [graph.conjoin(writer.factors(root, len(encoding.categoricals)), 0) for root in roots]


class _Writer:
    """A node stands for its function and the constraint of each categorical up to its own variable."""

    def __init__(self, graph: Graph, encoding: Encoding) -> None:
        self._graph, self._encoding = graph, encoding
        self._one_hots = [OneHot(graph, variables) for variables in encoding.categoricals]
        self._constraints = [level := [each.anywhere for each in self._one_hots]]  # by height, of aligned blocks
        while len(level) > 1:
            level = [graph.conjoin(pair, 0) for pair in zip(level[::2], level[1::2], strict=False)]
            self._constraints.append(level)
        # By node: its first OR, the run that leads there, and how many categoricals they cover.
        self._parts: dict[int, tuple[int, Run, int]] = {FALSE: (FALSE, (), 0), TRUE: (TRUE, (), 0)}

    def branches(self, node: int) -> list[Branch]:
        variable, low, high = self._encoding.diagram.nodes[node]
        below, variables = self._encoding.place(variable)
        if variables is None:
            sides = (variable, high), (-variable, low)
            return [(self._graph.literal(literal, 0), child) for literal, child in sides if child != FALSE]
        blocks = self._encoding.branches(node, variables)
        return [(self._one_hots[below].within(block), child) for block, child in blocks if child != FALSE]

    def add(self, node: int, branches: list[Branch]) -> None:
        below, variables = self._encoding.place(self._encoding.diagram.nodes[node][0])
        run: Run = ()
        if len(branches) > 1:
            choice = self._graph.disjoin([self._term(*branch, below) for branch in branches], 0)
        else:
            ((condition, child),) = branches
            choice, run, covered = self._parts[child]
            for factor in (*self._skipped(covered, below), condition):
                run = self._extended(run, factor)
        self._parts[node] = choice, run, below + (variables is not None)

    def factors(self, node: int, categoricals: int) -> list[int]:
        """Those of the node, and the constraints that it lacks of the first `categoricals`."""
        choice, run, covered = self._parts[node]
        return [choice, *(factor for _, factor in run), *self._skipped(covered, categoricals)]

    def _term(self, condition: int, child: int, categoricals: int) -> tuple[int, int]:
        return condition, self._graph.conjoin(self.factors(child, categoricals), 0)

    def _extended(self, run: Run, factor: int) -> Run:
        """Carries as a binary counter does, so that a run is shallow and yet shares its nodes with its tails."""
        count = 1
        while run and run[-1][0] == count:
            run, factor, count = run[:-1], self._graph.conjoin((run[-1][1], factor), 0), 2 * count
        return *run, (count, factor)

    def _skipped(self, start: int, stop: int) -> list[int]:
        """The constraints of these categoricals, in few nodes."""
        nodes = []
        while start < stop:
            height = min(start & -start or stop, stop - start).bit_length() - 1
            nodes.append(self._constraints[height][start >> height])
            start += 1 << height
        return nodes
