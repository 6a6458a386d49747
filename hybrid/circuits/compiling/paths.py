"""The paths of a decision diagram, as ANDs of literals that exclude each other."""

from collections import Counter
from collections.abc import Iterator

from hybrid.circuits.compiling.encoding import Encoding
from hybrid.circuits.graph import FALSE, TRUE
from hybrid.circuits.text import CircuitError

MAX_QUERIES = 2**14
MAX_LITERALS = 2**22  # once the queries are padded to one length


def paths_to_true(encoding: Encoding, root: int) -> list[list[int]]:
    found: list[list[int]] = []
    path: list[int] = []
    longest, pending = 0, [(0, iter([(path[:], root)]))]
    while pending:
        length, branches = pending[-1]
        literals, node = next(branches, (None, FALSE))
        if literals is None:
            pending.pop()
            continue
        path[length:] = literals
        if node == TRUE:
            found.append(path[::-1])
            longest = max(longest, len(path))
            if len(found) > MAX_QUERIES or len(found) * longest > MAX_LITERALS:
                limit = f"{MAX_QUERIES} cases" if len(found) > MAX_QUERIES else f"{MAX_LITERALS} literals"
                advice = "compile [model & query, model] and divide the first count by the second"
                raise CircuitError(f"as a query, the formula has over {limit}: {advice}")
        elif node != FALSE:
            pending.append((len(path), _branches(encoding, node)))
    return found


def _branches(encoding: Encoding, node: int) -> Iterator[tuple[list[int], int]]:
    variable, low, high = encoding.diagram.nodes[node]
    variables = encoding.place(variable)[1]
    if variables is None:
        yield from (([variable], high), ([-variable], low))
        return
    blocks = [
        (variables[start : start + 2**height], child) for (height, start), child in encoding.branches(node, variables)
    ]
    sizes: Counter[int] = Counter()
    for block, child in blocks:
        sizes[child] += len(block)
    # The values that lead to one child are a single case, "none of the others".
    usual = max(sizes, key=sizes.__getitem__)
    others = [(variable, child) for block, child in blocks if child != usual for variable in block]
    earlier: list[int] = []
    for variable, child in others:
        if child != FALSE:
            yield [variable, *earlier], child
        earlier.append(-variable)
    yield earlier, usual
