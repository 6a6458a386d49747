"""Rewrites a graph so that every node is a sum of products of two others."""

import heapq
from typing import NamedTuple

import numpy as np

from hybrid.circuits.graph import AND, FALSE, TRUE, Graph

ZERO, ONE, FIRST_LITERAL = 0, 1, 2


class Products(NamedTuple):
    """The nodes are zero, one, the positive literals, the negative ones, and the sums, of which the roots are last."""

    owners: np.ndarray  # by term: the sum that it belongs to
    pairs: np.ndarray  # by term: its two factors
    levels: np.ndarray  # by node: above those of its factors. The roots have the highest to themselves.
    roots: int = 1


class _Writer:
    def __init__(self, levels: list[int]) -> None:
        self.levels, self.widths = levels, [0] * len(levels)
        self.factors: list[int] = []
        self._products: dict[tuple[int, int], int] = {}

    def sum(self, factors: list[int]) -> int:
        """A new node. `factors` lists the pairs, flat."""
        self.factors += factors
        self.widths.append(len(factors) // 2)
        self.levels.append(1 + max(map(self.levels.__getitem__, factors)))
        return len(self.levels) - 1

    def product(self, pair: tuple[int, int]) -> int:
        node = self._products.get(pair)
        if node is None:
            node = self._products[pair] = self.sum([*pair])
        return node

    def pair(self, factors: list[int]) -> tuple[int, int]:
        """Two nodes with this product. Multiplying the shallowest first adds the fewest levels."""
        if len(factors) == 3:  # mostly a decision's literal, child and padding, of which the last two recur together
            return factors[0], self.product((factors[1], factors[2]))
        if len(factors) < 3:
            return factors[0], factors[1] if len(factors) == 2 else ONE
        levels = self.levels
        heap = sorted([(levels[factor], factor) for factor in factors])
        while len(heap) > 2:
            node = self.product((heapq.heappop(heap)[1], heap[0][1]))
            heapq.heapreplace(heap, (levels[node], node))
        return heap[0][1], heap[1][1]

    def finish(self, roots: list[tuple[int, int]]) -> Products:
        top = 1 + max(self.levels)
        for pair in roots:
            self.levels[self.sum([*pair])] = top
        owners = np.repeat(np.arange(len(self.widths)), self.widths)
        return Products(owners, np.array(self.factors).reshape(-1, 2), np.array(self.levels), len(roots))


def as_products(graph: Graph, roots: list[int], variables: list[int]) -> Products:
    """Each root must mention each of `variables`, which are numbered anew in their order."""
    writer = _Writer([0] * (FIRST_LITERAL + 2 * len(variables)))
    nodes = {FALSE: ZERO, TRUE: ONE}
    for positive, variable in enumerate(variables, FIRST_LITERAL):
        nodes[graph.literals[variable]], nodes[graph.literals[-variable]] = positive, positive + len(variables)

    pairs: dict[int, tuple[int, int]] = {}  # an AND is a term of each OR above it, and a node only below an AND

    def as_nodes(children: tuple[int, ...]) -> list[int]:
        return [nodes[child] if child in nodes else writer.product(pairs[child]) for child in children]

    for gate in graph.below(*roots):
        if graph.kinds[gate] == AND:
            pairs[gate] = writer.pair(as_nodes(graph.children[gate]))
        else:
            factors: list[int] = []
            for child in graph.children[gate]:
                factors += pairs.get(child) or (nodes[child], ONE)
            nodes[gate] = writer.sum(factors)
    return writer.finish([pairs.get(root) or (nodes[root], ONE) for root in roots])


def covering(values: Products, columns: np.ndarray, num_vars: int) -> Products:
    """The same roots over all variables, of which they had these columns. Each gains (v or not v) for the others."""
    absent = np.setdiff1d(np.arange(num_vars), columns) + FIRST_LITERAL
    if not len(absent):
        return values
    sums = np.arange(FIRST_LITERAL + 2 * len(columns), len(values.levels))
    literals = np.append(columns, columns + num_vars) + FIRST_LITERAL
    renamed = np.concatenate([[ZERO, ONE], literals, sums + 2 * len(absent)]).astype(np.int64)
    writer = _Writer([0] * 2 * len(absent) + values.levels.tolist())
    free = [writer.sum([positive, ONE, positive + num_vars, ONE]) for positive in absent.tolist()]
    padding = writer.product(writer.pair(free)) if len(free) > 1 else free[0]
    added = writer.finish([(root, padding) for root in renamed[-values.roots :].tolist()])
    owners, pairs = np.append(renamed[values.owners], added.owners), np.vstack([renamed[values.pairs], added.pairs])
    return added._replace(owners=owners, pairs=pairs)
