"""A script that compiles clauses with PySDD: `python -P sdd_compiler.py FOLDER MAX_BYTES FOLDER_OF_PYSDD`.

It reads clauses.json, over the variables 1 to n, and writes formula.sdd. It has a process of its own since libsdd
calls exit() on any error, recurses on depth and ignores Ctrl-C. It imports nothing of hybrid, to start at once.
"""

import ctypes
import heapq
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

STACK_BYTES = 255 * 2**20  # the most that every platform gives a thread
WIDEST_FILL = 48  # counting the fill costs the square of the degree
WIDEST_CLIQUE = 32
PR_SET_PDEATHSIG = 1


def neighbours_of(clauses: list[list[int]], num_vars: int) -> list[set[int]]:
    neighbours: list[set[int]] = [set() for _ in range(num_vars + 1)]
    for clause in clauses:
        variables = sorted(set(map(abs, clause)))
        reach = len(variables) if len(variables) <= WIDEST_CLIQUE else 2  # a long clause is a chain, not n^2 edges
        for index, variable in enumerate(variables):
            for other in variables[index + 1 : index + reach]:
                neighbours[variable].add(other)
                neighbours[other].add(variable)
    return neighbours


def eliminate(neighbours: list[set[int]]) -> list[int]:
    """The variables in min-fill order. Each keeps the neighbours that it had at its turn."""

    def cost(variable: int) -> tuple[int, int, int]:
        near = neighbours[variable]
        fill = len(near) ** 2 if len(near) > WIDEST_FILL else sum(len(near - neighbours[x]) - 1 for x in near)
        return fill, len(near), variable

    costs = {variable: cost(variable) for variable in range(1, len(neighbours))}
    heap = sorted(costs.values())
    order = []
    while costs:
        entry = heapq.heappop(heap)
        if costs.get(variable := entry[2]) != entry:
            continue
        del costs[variable]
        order.append(variable)
        for other in neighbours[variable]:
            neighbours[other] |= neighbours[variable]
            neighbours[other] -= {variable, other}
        for other in neighbours[variable]:
            costs[other] = cost(other)
            heapq.heappush(heap, costs[other])
    return order


def merge_in_pairs(items: list[Any], merge: Any) -> Any:
    while len(items) > 1:
        items = [*map(merge, items[::2], items[1::2]), *items[len(items) // 2 * 2 :]]
    return items[0]


def vtree_text(order: list[int], parents: dict[int, int]) -> str:
    """A vtree that decides each variable before the independent parts that hang from it."""
    lines: list[str] = []

    def add(kind: str, *rest: int) -> int:
        lines.append(" ".join(map(str, (kind, len(lines), *rest))))
        return len(lines) - 1

    def join(left: int, right: int) -> int:
        return add("I", left, right)

    below: dict[int, list[int]] = {}
    for variable in order:
        node = add("L", variable)
        if variable in below:
            node = join(node, merge_in_pairs(below.pop(variable), join))
        below.setdefault(parents[variable], []).append(node)
    merge_in_pairs(below[0], join)
    return "\n".join([f"vtree {len(lines)}", *lines, ""])


def compile_clauses(clauses: list[list[int]]) -> None:
    """Conjoins along the elimination tree, so the work follows the treewidth. No timed search: the result repeats."""
    from pysdd.sdd import SddManager, Vtree

    num_vars = max(abs(literal) for clause in clauses for literal in clause)
    neighbours = neighbours_of(clauses, num_vars)
    order = eliminate(neighbours)
    turn = {variable: index for index, variable in enumerate(order)}
    parents = {variable: min(neighbours[variable], key=turn.__getitem__, default=0) for variable in order}
    with open("formula.vtree", "w") as file:
        file.write(vtree_text(order, parents))
    manager = SddManager.from_vtree(Vtree.from_file(b"formula.vtree"))

    buckets: dict[int, list[Any]] = {variable: [] for variable in (0, *order)}
    for clause in clauses:
        clause.sort(key=lambda literal: turn[abs(literal)])
        node = manager.false()
        for literal in clause:
            node = node | manager.literal(literal)
        buckets[abs(clause[0])].append(node)
    for variable in order:
        if parts := buckets.pop(variable):
            buckets[parents[variable]].append(merge_in_pairs(parts, manager.conjoin))
    manager.save(b"formula.sdd", merge_in_pairs(buckets[0], manager.conjoin))
    os._exit(0)  # freeing the nodes one by one is slow


def confine(max_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        import resource

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive the caller
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        in_force = resource.getrlimit(resource.RLIMIT_AS)[0]
        if in_force == resource.RLIM_INFINITY or in_force > max_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


if __name__ == "__main__":
    sys.path.append(os.path.abspath(sys.argv[3]))  # the caller may have found it on a path of its own
    os.chdir(sys.argv[1])
    confine(int(sys.argv[2]))
    threading.stack_size(STACK_BYTES)
    with open("clauses.json") as source, ThreadPoolExecutor(1) as pool:
        pool.submit(compile_clauses, json.load(source)).result()
