"""A network's circuit: the trace of variable elimination, so its size follows the treewidth.

Each state has a variable for evidence. Each table has one for each of its values, which weighs that value if true
and 1 if false. A pass back down the elimination tree gives every state a root, for about twice the nodes again.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.sdd_compiler import eliminate
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.programs.description import Compiled, Description, Disjunction
from hybrid.circuits.programs.names import Names
from hybrid.circuits.programs.networks.network import Network, Table

MOST_ENTRIES = 2**24  # of one product of tables
MOST_TERMS = 2**22  # of all products, without their zeros


class Factor(NamedTuple):
    scope: tuple[int, ...]
    nodes: np.ndarray  # of the graph, with an axis for each variable of the scope
    parts: tuple["Factor", ...] = ()  # the two of which it is the product
    states_of: int | None = None  # the variable, if these nodes are its states


def compile_network(network: Network, queries: Sequence[str] | None, learn_tables: bool) -> Compiled:
    description = Description(normalized=network.bayesian)
    weighted = [
        _each_entry(network, table, description) if learn_tables else _each_value(table, description)
        for table in network.tables
    ]
    atoms = [[network.atom(variable, s) for s in range(len(states))] for variable, states in enumerate(network.states)]
    description.states = dict(zip(network.names, network.states, strict=True))
    description.atoms = dict(zip(itertools.chain(*atoms), itertools.count(len(description.probabilities) + 1)))
    description.queries = list(description.atoms) if queries is None else _asked(queries, description)

    graph = Graph(len(description.probabilities) + len(description.atoms))
    factors = [_table_factor(graph, table, *each) for table, each in zip(network.tables, weighted, strict=True)]
    for variable, names in enumerate(atoms):
        alone = _each_alone(graph, [description.atoms[name] for name in names])[0]
        factors.append(Factor((variable,), np.array(alone), states_of=variable))
    elimination = _Elimination(graph, [len(states) for states in network.states])
    top = elimination.sum_out(factors)
    roots: dict[str, int] = {}
    for variable, nodes in elimination.states_within(top).items():
        roots |= zip(atoms[variable], nodes, strict=True)
    return Compiled(
        Circuit(lay_out(graph, [int(top.nodes), *map(roots.__getitem__, description.queries)])), description
    )


def _asked(queries: Sequence[str], description: Description) -> list[str]:
    known, asked = Names([*description.states, *description.atoms]), []
    for name in (known.get(query, "variable or state") for query in queries):
        asked += [f"{name}={state}" for state in description.states[name]] if name in description.states else [name]
    return list(dict.fromkeys(asked))


def _new_variables(values: np.ndarray, description: Description) -> list[int]:
    first = len(description.probabilities) + 1
    description.probabilities += values.ravel().tolist()
    return list(range(first, first + values.size))


def _each_value(table: Table, description: Description) -> tuple[list[int], np.ndarray]:
    """The table's variables, and for each entry the place of its own in them; then come the places of 1 and 0."""
    values = np.setdiff1d(table.values, [0, 1])
    places = np.where(table.values == 0, len(values) + 1, np.searchsorted(values, table.values))
    return _new_variables(values, description), places


def _each_entry(network: Network, table: Table, description: Description) -> tuple[list[int], np.ndarray]:
    """As `_each_value`, but each entry is a fact with a name."""
    variables, (*parents, child) = _new_variables(table.values, description), table.scope
    for variable, (*row, state) in zip(variables, np.ndindex(table.values.shape), strict=True):
        description.facts[network.atom(child, state) + network.given(tuple(parents), tuple(row))] = variable
    description.disjunctions += [
        Disjunction(row, 0) for row in np.reshape(variables, (-1, table.values.shape[-1])).tolist()
    ]
    return variables, np.arange(table.values.size).reshape(table.values.shape)


def _table_factor(graph: Graph, table: Table, variables: list[int], places: np.ndarray) -> Factor:
    alone, none = _each_alone(graph, variables) if variables else ([], TRUE)
    return Factor(table.scope, np.asarray(np.array([*alone, none, FALSE])[places]))


def _each_alone(graph: Graph, variables: list[int]) -> tuple[list[int], int]:
    """For each variable, that only it is true; and that none is."""
    levels = [[graph.literal(-variable, 0) for variable in variables]]
    while len(below := levels[-1]) > 1:
        levels.append([graph.conjoin(below[at : at + 2], 0) for at in range(0, len(below), 2)])
    others = [TRUE]  # for each node of a level, that all variables outside it are false
    for level in reversed(levels[:-1]):
        siblings = [*level, TRUE]
        others = [graph.conjoin((others[at // 2], siblings[at ^ 1]), 0) for at in range(len(level))]
    alone = [graph.conjoin((graph.literal(each, 0), rest), 0) for each, rest in zip(variables, others, strict=True)]
    return alone, levels[-1][0]


class _Elimination:
    def __init__(self, graph: Graph, sizes: list[int]) -> None:
        self._graph, self._sizes, self._terms = graph, sizes, 0

    def sum_out(self, factors: list[Factor]) -> Factor:
        order = self._order(factors)
        turn = {variable: index for index, variable in enumerate(order)}
        buckets: list[list[Factor]] = [[] for _ in range(len(order) + 1)]

        def place(factor: Factor) -> None:
            buckets[min(map(turn.__getitem__, factor.scope), default=-1)].append(factor)

        for factor in factors:
            place(factor)
        for variable, bucket in zip(order, buckets, strict=False):
            place(self._multiply(bucket, variable))
        return self._multiply(buckets[-1], None)

    def states_within(self, top: Factor) -> dict[int, list[int]]:
        """For each state of each variable, the models in which it holds."""
        found = {}
        pending = [(top, Factor((), np.array(TRUE)))]  # a factor, and the sum over everything outside it
        while pending:
            factor, outside = pending.pop()
            if factor.states_of is not None:
                found[factor.states_of] = self._product(factor, outside, factor.scope).nodes.tolist()
            for part, sibling in zip(factor.parts, factor.parts[::-1], strict=True):
                if part.parts or part.states_of is not None:
                    pending.append((part, self._product(outside, sibling, part.scope)))
        return found

    def _order(self, factors: list[Factor]) -> list[int]:
        neighbours: list[set[int]] = [set() for _ in range(len(self._sizes) + 1)]  # numbered from 1
        for factor in factors:
            for one, other in itertools.permutations(factor.scope, 2):
                neighbours[one + 1].add(other + 1)
        order = eliminate(neighbours)
        widest = max(math.prod(self._sizes[each - 1] for each in (last, *neighbours[last])) for last in order)
        if widest > MOST_ENTRIES:
            raise ValueError(f"the network is too dense: it needs a table of over {MOST_ENTRIES:,} entries")
        return [variable - 1 for variable in order]

    def _multiply(self, factors: list[Factor], summed: int | None) -> Factor:
        """The smallest first. The last product also sums a variable out."""
        factors = factors if len(factors) > 1 else [*factors, Factor((), np.array(TRUE))]
        ages = itertools.count()
        heap = sorted((factor.nodes.size, next(ages), factor) for factor in factors)
        while len(heap) > 1:
            left, right = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
            scope = tuple(each for each in dict.fromkeys(left.scope + right.scope) if heap or each != summed)
            product = self._product(left, right, scope)._replace(parts=(left, right))
            heapq.heappush(heap, (product.nodes.size, next(ages), product))
        return heap[0][2]

    def _product(self, left: Factor, right: Factor, scope: tuple[int, ...]) -> Factor:
        """Summed over the variables outside the scope."""
        axes = list(dict.fromkeys(scope + left.scope + right.scope))
        shape = [self._sizes[variable] for variable in axes]
        nodes = np.full(math.prod(shape[: len(scope)]), FALSE)
        lefts, rights = (_spread(factor, axes, shape).reshape(len(nodes), -1) for factor in (left, right))
        possible = (lefts != FALSE) & (rights != FALSE)
        self._terms += int(possible.sum())
        if self._terms > MOST_TERMS:
            raise ValueError(f"the network is too large: its circuit has over {MOST_TERMS:,} products")
        terms = zip(lefts[possible].tolist(), rights[possible].tolist(), strict=True)
        counts = possible.sum(1)
        nodes[counts > 0] = [self._graph.disjoin(itertools.islice(terms, n), 0) for n in counts[counts > 0].tolist()]
        return Factor(scope, nodes.reshape(shape[: len(scope)]))


def _spread(factor: Factor, axes: list[int], shape: list[int]) -> np.ndarray:
    padded = factor.nodes.reshape(factor.nodes.shape + (1,) * (len(axes) - len(factor.scope)))
    places = [axes.index(variable) for variable in factor.scope]
    return np.broadcast_to(np.moveaxis(padded, range(len(places)), places), shape)
