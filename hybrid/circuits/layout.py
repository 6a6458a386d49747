"""The flat form of a circuit: one program, in levels, that gives its value and then its gradient.

Every node is a sum of products of two slots. The derivative of the root by a node is such a sum too, over the node's
uses, so one loop serves both passes. It only gathers, so no result depends on a race.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hybrid.circuits.graph import Graph
from hybrid.circuits.products import FIRST_LITERAL, ONE, Products, as_products

MOST_TERMS = 16  # of a node, since one thread adds them up
MOST_ABSENT = 4096  # variables that the circuit never mentions and the program still covers
_RANKS_A_LEVEL = 8  # room for the levels of partial sums: 16^8 terms


@dataclass(frozen=True)
class Layout:
    """The slots are zero, one, the positive literals, the negative ones, and then the nodes, in order of level.

    The first `value_levels` end with the root. The last level holds the derivative by each literal.
    """

    num_vars: int
    columns: Tensor | None  # of the table, for the variables that the program covers; None if it covers all
    levels: Tensor  # int32: the first node of each level, and the number of nodes
    starts: Tensor  # int32: the first term of each node, and the number of terms
    terms: Tensor  # int32 [terms, 2]: the slots to multiply
    value_levels: int
    value_nodes: int

    @property
    def program(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """In the order of `circuit_evaluate`'s parameters."""
        return self.levels, self.starts, self.terms, self.value_levels, self.value_nodes

    def to(self, device: torch.device) -> "Layout":
        moved: dict = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)


def lay_out(graph: Graph, root: int, gates: list[int]) -> Layout:
    scope_bits = reversed(f"{graph.scopes[root]:b}")
    mentioned = sorted(variable for variable, bit in zip(graph.variables, scope_bits, strict=False) if bit == "1")
    covers_all = graph.num_vars - len(mentioned) <= MOST_ABSENT
    variables = list(range(1, graph.num_vars + 1)) if covers_all else mentioned
    values = as_products(graph, root, gates, variables, set(mentioned))
    leaves, count = FIRST_LITERAL + 2 * len(variables), len(values.levels)

    program = _with_derivatives(values)
    owners, pairs, ranks = _split_wide(program.owners, program.pairs, program.levels * _RANKS_A_LEVEL)
    widths = np.bincount(owners, minlength=len(ranks))
    is_node = widths > 0
    is_node[count + FIRST_LITERAL : count + leaves] = True  # an unused literal has a derivative too
    nodes = np.flatnonzero(is_node)
    # Neighbours of one width keep a warp together. The literals' derivatives keep their order.
    by_width = np.where(ranks[nodes] == 2 * ranks[count - 1], 0, -widths[nodes])
    nodes = nodes[np.lexsort((by_width, ranks[nodes]))]
    slots = np.arange(len(ranks))
    slots[nodes] = leaves + np.arange(len(nodes))

    level_ranks, first_nodes = np.unique(ranks[nodes], return_index=True)
    return Layout(
        num_vars=graph.num_vars,
        columns=None if covers_all else torch.tensor(variables, dtype=torch.int64, device="cpu") - 1,
        levels=_int32(np.append(first_nodes, len(nodes))),
        starts=_int32(np.append(0, widths[nodes].cumsum())),
        terms=_int32(slots[pairs[np.argsort(slots[owners], kind="stable")]]),
        value_levels=int((level_ranks <= ranks[count - 1]).sum()),
        value_nodes=int(slots[count - 1]) + 1 - leaves,
    )


def _int32(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))


def _with_derivatives(values: Products) -> Products:
    """Adds node count + n, the derivative by node n: over n's uses, the user's derivative times the other factor."""
    count = len(values.levels)
    of_owner = np.where(values.owners == count - 1, ONE, count + values.owners)
    owners, pairs = [values.owners], [values.pairs]
    for factor, other in (values.pairs.T, values.pairs.T[::-1]):
        varies = factor >= FIRST_LITERAL
        owners.append(count + factor[varies])
        pairs.append(np.stack([of_owner[varies], other[varies]], 1))
    levels = np.append(values.levels, 2 * values.levels[-1] - values.levels)
    return Products(np.concatenate(owners), np.concatenate(pairs), levels)


def _split_wide(owners: np.ndarray, pairs: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the terms of wide nodes to new nodes, which rank just before them, until none is wide."""
    finished = []
    for lead in range(_RANKS_A_LEVEL - 1, -1, -1):
        wide = np.bincount(owners)[owners] > MOST_TERMS
        finished.append((owners[~wide], pairs[~wide]))
        if not wide.any():
            break
        order = np.flatnonzero(wide)[np.argsort(owners[wide], kind="stable")]
        owners, pairs = owners[order], pairs[order]
        begins_part = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % MOST_TERMS == 0
        parts = len(ranks) - 1 + begins_part.cumsum()
        finished.append((parts, pairs))
        owners, pairs = owners[begins_part], np.stack([parts[begins_part], np.full(begins_part.sum(), ONE)], 1)
        ranks = np.append(ranks, ranks[owners] - lead)
    owners, pairs = map(np.concatenate, zip(*finished, strict=True))
    return owners, pairs, ranks
