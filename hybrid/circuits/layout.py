"""The flat form of a circuit: one program, in levels, that gives its value and then its gradient.

Every node is a sum of products of two slots. The derivative of the root by a node is such a sum too, over the node's
uses, so one loop serves both passes. It only gathers, so no result depends on a race.
"""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.circuits.graph import Graph
from hybrid.circuits.products import FIRST_LITERAL, ONE, Products, as_products, covering
from hybrid.circuits.records import as_records
from hybrid.circuits.text import CircuitError

MOST_TERMS = 16  # of a node, since one thread adds them up
MOST_ABSENT = 4096  # variables that a circuit of one root never mentions and the program still covers
MOST_COVERED = 2**22
_RANKS_A_LEVEL = 8  # room for the levels of partial sums: 16^8 terms
_PICKLE_VERSION = 2


@dataclass(frozen=True)
class Layout:
    """The slots are zero, one, the positive literals, the negative ones, the nodes in order of level, and the seeds.

    The first `value_levels` end with the roots. The last level holds the derivative by each literal. A seed is the
    derivative by a root; a circuit of one root takes one in its place.
    """

    num_vars: int
    columns: Tensor | None  # of the table, for the variables that the program covers; None if it covers all
    levels: Tensor  # int32: the first node of each level, and the number of nodes
    starts: Tensor  # int32: the first term of each node, and the number of terms
    terms: Tensor  # int32 [terms, 2]: the slots to multiply
    value_levels: int
    value_nodes: int
    num_roots: int | None  # None for one root, whose answers have no dimension of roots
    schedule: Tensor  # with `records`, the terms once more, as the kernel reads them
    records: Tensor

    @property
    def program(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """In the order of `circuit_evaluate`'s parameters."""
        return self.levels, self.starts, self.terms, self.value_levels, self.value_nodes

    def to(self, device: torch.device) -> "Layout":
        moved: dict = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("version", 1)
        if version > _PICKLE_VERSION:
            raise CircuitError(f"the circuit was pickled in version {version} of the format, by a newer hybrid")
        if version == 1:
            schedule, records = records_of(state["levels"], state["starts"], state["terms"])
            state |= {"num_roots": None, "schedule": schedule, "records": records}
        vars(self).update(state)


def lay_out(graph: Graph, roots: int | list[int]) -> Layout:
    """With a list of roots, answers have a dimension for them."""
    nodes, num_roots = ([roots], None) if isinstance(roots, int) else (roots, len(roots))
    scope = functools.reduce(operator.or_, [graph.scopes[node] for node in nodes])
    mentioned = sorted(v for v, bit in zip(graph.variables, reversed(f"{scope:b}"), strict=False) if bit == "1")
    values = as_products(graph, [graph.padded(node, scope, 0) for node in nodes], mentioned)
    columns = np.array(mentioned, dtype=np.int64) - 1
    if num_roots is None and graph.num_vars - len(mentioned) > MOST_ABSENT:
        return arrange(values, graph.num_vars, torch.from_numpy(columns), None)
    return _arrange_covering(values, graph.num_vars, columns, num_roots)


def covering_layout(layout: Layout) -> Layout:
    """A layout whose program covers every variable."""
    if layout.columns is None:
        return layout
    whole = _arrange_covering(values_of(layout), layout.num_vars, layout.columns.cpu().numpy(), layout.num_roots)
    return whole.to(layout.terms.device)


def _arrange_covering(values: Products, num_vars: int, columns: np.ndarray, num_roots: int | None) -> Layout:
    if num_vars - len(columns) > MOST_COVERED:
        raise CircuitError(f"the circuit leaves out {num_vars - len(columns)} variables; the limit is {MOST_COVERED}")
    return arrange(covering(values, columns, num_vars), num_vars, None, num_roots)


def values_of(layout: Layout) -> Products:
    """The program without its derivatives, in order of owner."""
    leaves = FIRST_LITERAL + 2 * (layout.num_vars if layout.columns is None else len(layout.columns))
    widths = np.diff(layout.starts[: layout.value_nodes + 1].cpu().numpy())
    sizes = np.diff(layout.levels[: layout.value_levels + 1].cpu().numpy())
    return Products(
        owners=np.repeat(leaves + np.arange(len(widths)), widths),
        pairs=layout.terms[: widths.sum()].cpu().numpy().astype(np.int64),
        levels=np.repeat(np.arange(len(sizes) + 1), np.append(leaves, sizes)),
        roots=layout.num_roots or 1,
    )


def arrange(values: Products, num_vars: int, columns: Tensor | None, num_roots: int | None) -> Layout:
    """Adds the derivatives, and puts the nodes in order. It trusts `values`."""
    leaves, count = FIRST_LITERAL + 2 * (num_vars if columns is None else len(columns)), len(values.levels)
    program = _with_derivatives(values, seeded=num_roots is not None)
    owners, pairs, ranks = _split_wide(program.owners, program.pairs, program.levels * _RANKS_A_LEVEL)
    widths = np.bincount(owners, minlength=len(ranks))
    is_node = widths > 0
    is_node[count + FIRST_LITERAL : count + leaves] = True  # an unused literal has a derivative too
    nodes = np.flatnonzero(is_node)
    # Neighbours of one width keep a warp together. The roots and the literals' derivatives keep their order.
    top = ranks[count - 1]
    by_width = np.where(np.isin(ranks[nodes], (top, 2 * top)), 0, -widths[nodes])
    nodes = nodes[np.lexsort((by_width, ranks[nodes]))]
    slots = np.arange(len(ranks))
    slots[nodes] = leaves + np.arange(len(nodes))
    slots[2 * count - values.roots : 2 * count] = leaves + len(nodes) + np.arange(values.roots)

    level_ranks, first_nodes = np.unique(ranks[nodes], return_index=True)
    levels, starts = _int32(np.append(first_nodes, len(nodes))), _int32(np.append(0, widths[nodes].cumsum()))
    terms = _int32(slots[pairs[np.argsort(slots[owners], kind="stable")]])
    value_levels, value_nodes = int((level_ranks <= top).sum()), int(slots[count - 1]) + 1 - leaves
    program_parts = levels, starts, terms, value_levels, value_nodes
    return Layout(num_vars, columns, *program_parts, num_roots, *records_of(levels, starts, terms))


def records_of(levels: Tensor, starts: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    schedule, records = as_records(*(part.cpu().numpy() for part in (levels, starts, terms)))
    return torch.from_numpy(schedule).to(terms.device), torch.from_numpy(records).to(terms.device)


def _int32(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))


def _with_derivatives(values: Products, seeded: bool) -> Products:
    """Adds node count + n, the derivative by node n: over n's uses, the user's derivative times the other factor."""
    count = len(values.levels)
    of_owner = count + values.owners if seeded else np.where(values.owners == count - 1, ONE, count + values.owners)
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
