"""Reads the .nnf files of d4."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.text import Line, Refusal, integers, unexpected
from hybrid.weights.arguments import MAX_COUNT

NODE_KINDS = (b"o", b"a", b"t", b"f")
ROOT = 1

Nodes = dict[int, tuple[int, bytes]]  # by id: line and kind
Arc = tuple[int, ...]  # line, parent, child, then the nodes of the literals
Arcs = dict[int, tuple[Arc, ...]]  # by parent; a list for each would keep the garbage collector busy


def read_d4(lines: Iterator[Line], num_vars: int | None) -> tuple[Graph, int]:
    graph = Graph(MAX_COUNT if num_vars is None else num_vars)
    nodes: Nodes = {}
    listed: list[Arc] = []
    for line, words in lines:
        is_node = words[0] in NODE_KINDS
        numbers = integers(line, words, int(is_node))
        if is_node and len(numbers) > 2:
            raise Refusal(line, "a node line with over three words comes from d4's proof mode, which is not supported")
        if len(words) < 3 or numbers[-1] != 0:
            raise unexpected(line, words, "'o|a|t|f id 0' or 'parent child literals 0'")
        if not is_node:
            literals = [graph.literals.get(literal) or graph.literal(literal, line) for literal in numbers[2:-1]]
            listed.append((line, numbers[0], numbers[1], *literals))
        elif numbers[0] in nodes:
            raise Refusal(line, f"node {numbers[0]} is defined twice")
        else:
            nodes[numbers[0]] = line, words[0]
    listed.sort(key=itemgetter(1))
    arcs = {parent: tuple(group) for parent, group in itertools.groupby(listed, itemgetter(1))}
    _check_ends(nodes, arcs)
    if num_vars is None:
        graph.num_vars = max(graph.variables, default=0)
    return graph, _build(graph, nodes, arcs)


def _check_ends(nodes: Nodes, arcs: Arcs) -> None:
    for parent, outgoing in arcs.items():
        if parent not in nodes:
            raise Refusal(outgoing[0][0], f"node {parent} is not defined")
        for arc in outgoing:
            if arc[2] not in nodes:
                raise Refusal(arc[0], f"node {arc[2]} is not defined")
        if nodes[parent][1] in b"tf":
            raise Refusal(outgoing[0][0], f"node {parent} is a constant, and cannot have children")
    if ROOT not in nodes:
        raise Refusal(1, f"the root, node {ROOT}, is not defined")
    line, kind = nodes[ROOT]
    if kind in b"oa" and ROOT not in arcs and len(nodes) > 1:  # d4 writes the root's arcs last
        raise Refusal(line, "the root has no arcs: the file is cut short")


def _build(graph: Graph, nodes: Nodes, arcs: Arcs) -> int:
    built = {node: TRUE if kind == b"t" else FALSE for node, (_, kind) in nodes.items() if kind in b"tf"}
    entered = set()  # those not yet built are the path from the root
    pending = [ROOT]
    while pending:
        node = pending[-1]
        if node in built:
            pending.pop()
        elif node not in entered:
            entered.add(node)
            for arc in arcs.get(node, ()):
                if (child := arc[2]) not in built:
                    if child in entered:
                        raise Refusal(arc[0], f"the arc from {node} to {child} closes a cycle")
                    pending.append(child)
        else:
            line, kind = nodes[node]
            terms = [(built[arc[2]], *arc[3:]) for arc in arcs.get(node, ())]
            if kind == b"o":
                built[node] = graph.disjoin(terms, line)
            else:
                built[node] = graph.conjoin([factor for term in terms for factor in term], line)
    return built[ROOT]
