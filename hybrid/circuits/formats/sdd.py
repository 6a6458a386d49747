"""Reads .sdd files, and the variable count of their vtrees."""

from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid.circuits.decisions import Decisions
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.text import CircuitError, Line, Refusal, content_lines, integers, naming, read_text, unexpected


def read_sdd(lines: Iterator[Line], num_vars: int | None, path: Path) -> tuple[Graph, int]:
    graph = Graph(_variable_count(path, num_vars))
    return graph, read_nodes(lines, graph, int)


def read_nodes(lines: Iterator[Line], graph: Graph, rename: Callable[[int], int]) -> int:
    """Adds the nodes to the graph, with each literal renamed, and returns the root."""
    line, words = next(lines)
    header = integers(line, words)
    if len(header) != 1 or header[0] < 1:
        raise unexpected(line, words, "'sdd count' with a count of 1 or more")
    decisions, names = Decisions(graph), set[int]()
    for line, words in lines:
        kind, numbers = words[0], integers(line, words)
        if kind == b"D" and len(numbers) >= 3:
            if len(numbers) - 3 != 2 * numbers[2]:
                raise Refusal(line, f"{numbers[2]} elements need {2 * numbers[2]} ids, but it has {len(numbers) - 3}")
            if not names.issuperset(children := numbers[3:]):
                child = next(child for child in children if child not in names)
                raise Refusal(line, f"child {child} is not an earlier node: it dangles or is a cycle")
            decisions.add_decision(numbers[0], numbers[1], children, line)
        elif kind == b"L" and len(numbers) == 3:
            decisions.add_terminal(numbers[0], graph.literal(rename(numbers[2]), line))
        elif kind in (b"T", b"F") and len(numbers) == 1:
            decisions.add_terminal(numbers[0], TRUE if kind == b"T" else FALSE)
        else:
            raise unexpected(line, words, "'F id', 'T id', 'L id vtree literal' or 'D id vtree count elements'")
        if numbers[0] in names:
            raise Refusal(line, f"node {numbers[0]} is defined twice")
        names.add(root := numbers[0])
    if len(names) != header[0]:
        raise Refusal(line, f"the header declares {header[0]} nodes, but the file has {len(names)}")
    return decisions.build()[root]


def _variable_count(path: Path, num_vars: int | None) -> int:
    stem = Path(path.name.removesuffix(".gz")).stem
    candidates = [path.with_name(stem + suffix) for suffix in (".vtree", ".vtree.gz")]
    vtree = next((candidate for candidate in candidates if candidate.is_file()), None)
    if vtree is None:
        if num_vars is None:
            raise CircuitError(f"{path}: an SDD has no variable count: put {stem}.vtree beside it, or pass num_vars")
        return num_vars
    with naming(vtree):
        declared = _count_leaves(content_lines(read_text(vtree)))
    if num_vars is not None and num_vars < declared:
        raise CircuitError(f"{vtree}: it declares {declared} variables, but num_vars is {num_vars}")
    return declared if num_vars is None else num_vars


def _count_leaves(lines: Iterator[Line]) -> int:
    line, words = next(lines, (1, []))
    if len(words) != 2 or words[0] != b"vtree":
        raise unexpected(line, words, "'vtree count'")
    declared, found = integers(line, words)[0], 0
    variables = []
    for line, words in lines:
        numbers = integers(line, words)
        if words[0] == b"L" and len(numbers) == 2:
            variables.append(numbers[1])
        elif words[0] != b"I" or len(numbers) != 3:
            raise unexpected(line, words, "'L id variable' or 'I id left right'")
        found += 1
    if found != declared:
        raise Refusal(line, f"the header declares {declared} nodes, but the file has {found}")
    if sorted(variables) != list(range(1, len(variables) + 1)):
        raise Refusal(line, f"the leaves must be the variables 1 to {len(variables)}, each once")
    return len(variables)
