"""Reads the .nnf files of c2d and dsharp."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid.circuits.graph import TRUE, Graph
from hybrid.circuits.text import Line, Refusal, check_declared_variables, integers, unexpected


def read_c2d(lines: Iterator[Line], num_vars: int | None, path: Path) -> tuple[Graph, int]:
    line, words = next(lines)
    header = integers(line, words)
    if len(header) != 3:
        raise unexpected(line, words, "'nnf nodes edges vars'")
    declared = header[2]  # compilers get the other two counts wrong
    check_declared_variables(line, declared, num_vars)
    graph = Graph(declared)
    nodes = read_nodes(lines, graph, int)
    if len(nodes) < header[0]:
        doubt = f"{path}: the header declares {header[0]} nodes, but the file has {len(nodes)}; it may be cut short"
        warnings.warn(doubt, stacklevel=4)
    graph.num_vars = declared if num_vars is None else num_vars
    return graph, nodes[-1] if nodes else TRUE


def read_nodes(lines: Iterator[Line], graph: Graph, rename: Callable[[int], int]) -> list[int]:
    """Adds the lines after the header to the graph, with each literal renamed, and returns the node of each."""
    nodes: list[int] = []
    for line, words in lines:
        kind, numbers = words[0], integers(line, words)
        if kind == b"L" and len(numbers) == 1:
            nodes.append(graph.literal(rename(numbers[0]), line))
        elif kind == b"A" and numbers:
            nodes.append(graph.conjoin(_children(line, numbers, nodes), line))
        elif kind == b"O" and len(numbers) >= 2:
            nodes.append(graph.either(_children(line, numbers[1:], nodes), line))
        else:
            raise unexpected(line, words, "'L literal', 'A count children' or 'O variable count children'")
    return nodes


def _children(line: int, numbers: list[int], nodes: list[int]) -> list[int]:
    count, *ids = numbers
    if count != len(ids):
        raise Refusal(line, f"the node declares {count} children, but the line has {len(ids)}")
    children, known = [], len(nodes)
    for child in ids:
        if not 0 <= child < known:
            raise Refusal(line, f"child {child} of node {known} is not an earlier node: it dangles or is a cycle")
        children.append(nodes[child])
    return children
