"""Adds PySDD's nodes to a graph. It only reads them, so it never imports PySDD."""

from collections.abc import Sequence
from typing import Any

from hybrid.circuits.decisions import Decisions
from hybrid.circuits.graph import FALSE, TRUE, Graph


def add_sdds(graph: Graph, nodes: Sequence[Any]) -> list[int]:
    """The graph's node for each of one manager's nodes. What they have in common is added once."""
    decisions = Decisions(graph)
    pending: list[tuple[Any, list[Any] | None]] = [(node, None) for node in reversed(nodes)]
    while pending:
        node, children = pending.pop()
        if children is not None:
            decisions.add_decision(node.id, node.vtree().position(), [child.id for child in children], 0)
        elif node.id in decisions:
            continue
        elif node.is_decision():
            children = [child for prime, sub in node.elements() if not sub.is_false() for child in (prime, sub)]
            pending += [(node, children), *((child, None) for child in children)]
        elif node.is_literal():
            decisions.add_terminal(node.id, graph.literal(node.literal, 0))
        else:
            decisions.add_terminal(node.id, TRUE if node.is_true() else FALSE)
    built = decisions.build()
    return [built[node.id] for node in nodes]
