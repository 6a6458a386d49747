"""Reads a finished circuit back into a decision diagram."""

import operator

from hybrid.circuits.compiling.encoding import Encoding
from hybrid.circuits.graph import FALSE, TRUE
from hybrid.circuits.layout import Layout, values_of
from hybrid.circuits.products import FIRST_LITERAL


def decide_layout(encoding: Encoding, layout: Layout) -> int:
    """The node that has the models of a circuit with one root."""
    diagram, values = encoding.diagram, values_of(layout)
    variables = range(1, layout.num_vars + 1) if layout.columns is None else (layout.columns + 1).tolist()
    positives = [encoding.variable(variable) for variable in variables]
    nodes = [FALSE, TRUE, *positives, *map(diagram.negate, positives)]
    terms: list[list[list[int]]] = [[] for _ in values.levels]
    for owner, pair in zip(values.owners.tolist(), values.pairs.tolist(), strict=True):
        terms[owner].append(pair)
    for pairs in terms[FIRST_LITERAL + 2 * len(positives) :]:
        products = [diagram.apply(operator.and_, nodes[left], nodes[right]) for left, right in pairs]
        nodes.append(diagram.combine(operator.or_, products))
    return nodes[-1]
