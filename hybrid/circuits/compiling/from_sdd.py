"""Adds PySDD's nodes to a graph. It only reads them, so it never imports PySDD."""

from collections.abc import Sequence
from typing import Any

from hybrid.circuits.graph import FALSE, TRUE, Graph


def add_sdds(graph: Graph, nodes: Sequence[Any]) -> list[int]:
    """The graph's node for each of one manager's nodes. What they have in common is added once."""
    built: dict[int, int] = {}  # by PySDD's id
    pending: list[tuple[Any, list[tuple[Any, Any]] | None]] = [(node, None) for node in reversed(nodes)]
    while pending:
        node, elements = pending.pop()
        if elements is not None:
            built[node.id] = graph.disjoin([(built[prime.id], built[sub.id]) for prime, sub in elements], 0)
        elif node.id in built:
            continue
        elif node.is_decision():
            elements = [(prime, sub) for prime, sub in node.elements() if not sub.is_false()]
            pending.append((node, elements))
            pending += [(child, None) for element in elements for child in element]
        elif node.is_literal():
            built[node.id] = graph.literal(node.literal, 0)
        else:
            built[node.id] = TRUE if node.is_true() else FALSE
    return [built[node.id] for node in nodes]
