"""The constraint that exactly one variable is true, at logarithmic depth."""

from typing import NamedTuple

from hybrid.circuits.graph import FALSE, Graph
from hybrid.circuits.layout import Layout, lay_out


class Block(NamedTuple):
    """Up to 2^height neighbours in a sequence, from an index that is a multiple of that."""

    height: int
    start: int


def height_of(size: int) -> int:
    return (size - 1).bit_length()


class OneHot:
    def __init__(self, graph: Graph, variables: range) -> None:
        self._graph = graph
        # By height, for each block: one of its variables is true, and none is.
        blocks = [(graph.literal(variable, 0), graph.literal(-variable, 0)) for variable in variables]
        self._blocks = [blocks]
        while len(blocks) > 1:
            merged = [
                (graph.disjoin([(one, other_none), (none, other_one)], 0), graph.conjoin((none, other_none), 0))
                for (one, none), (other_one, other_none) in zip(blocks[::2], blocks[1::2], strict=False)
            ]
            self._blocks.append(blocks := merged + blocks[2 * len(merged) :])
        self.anywhere = blocks[0][0] if blocks else FALSE

    def within(self, block: Block) -> int:
        """Exactly one variable is true, and it is in this block."""
        factors = [self._blocks[block.height][block.start >> block.height][0]]
        for height in range(block.height, len(self._blocks)):
            if (sibling := block.start >> height ^ 1) < len(self._blocks[height]):
                factors.append(self._blocks[height][sibling][1])
        return self._graph.conjoin(factors[::-1], 0)  # of three factors, the layout multiplies the first one last


def one_hot_layout(num_vars: int) -> Layout:
    graph = Graph(num_vars)
    return lay_out(graph, OneHot(graph, range(1, num_vars + 1)).anywhere)
