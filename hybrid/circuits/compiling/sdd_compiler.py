"""A script that compiles clauses with PySDD: `python -P sdd_compiler.py FOLDER_OF_PYSDD`.

It reads task.json and writes formula.sdd, or in a trial nothing, if the formula is wide and its SDD grows large. It has
a process of its own since libsdd calls exit() on any error, recurses on depth and ignores Ctrl-C. It imports nothing of
hybrid, to start at once.
"""

import heapq
import json
import math
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

STACK_BYTES = 255 * 2**20  # the most that every platform gives a thread
WIDEST_FILL = 48  # counting the fill costs the square of the degree
WIDEST_CLIQUE = 32
NARROW = 16  # up to this width the SDD is sure to stay in proportion to the formula
WIDEST_TRIAL = 256  # beyond it, even finding the order is slow
TRIAL_SIZE, TRIAL_SIZE_A_LITERAL = 50_000, 50  # in elements, dead ones included: a fraction of a second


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


def eliminate(neighbours: list[set[int]], widest: float = math.inf) -> list[int]:
    """The variables in min-fill order, until one has over `widest` neighbours. Each keeps those it had at its turn."""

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
        if len(neighbours[variable]) > widest:
            break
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


def compile_clauses(clauses: list[list[int]], num_vars: int, trial: bool) -> None:
    """Conjoins along the elimination tree, so the work follows the treewidth. No timed search: the result repeats."""
    from pysdd.sdd import SddManager, Vtree

    neighbours = neighbours_of(clauses, num_vars)
    order = eliminate(neighbours, WIDEST_TRIAL if trial else math.inf)
    if len(order) < num_vars:
        leave()
    width = max(map(len, neighbours))
    budget = TRIAL_SIZE + TRIAL_SIZE_A_LITERAL * sum(map(len, clauses)) if trial and width > NARROW else math.inf
    turn = {variable: index for index, variable in enumerate(order)}
    parents = {variable: min(neighbours[variable], key=turn.__getitem__, default=0) for variable in order}
    with open("formula.vtree", "w") as file:
        file.write(vtree_text(order, parents))
    manager = SddManager.from_vtree(Vtree.from_file(b"formula.vtree"))

    def conjoin(left: Any, right: Any) -> Any:
        if manager.size() > budget:
            leave()
        return manager.conjoin(left, right)

    buckets: dict[int, list[Any]] = {variable: [] for variable in (0, *order)}
    for clause in clauses:
        clause.sort(key=lambda literal: turn[abs(literal)])
        node = manager.false()
        for literal in clause:
            node = node | manager.literal(literal)
        buckets[abs(clause[0])].append(node)
    with open("progress", "w", buffering=1) as progress:
        for done, variable in enumerate(order):
            if parts := buckets.pop(variable):
                progress.seek(0)
                progress.write(f"{done:,} of {num_vars:,} variables\n")
                buckets[parents[variable]].append(merge_in_pairs(parts, conjoin))
    root = merge_in_pairs(buckets[0], conjoin)
    if manager.size() <= budget:
        manager.save(b"formula.sdd", root)
    leave()


def leave() -> NoReturn:
    os._exit(0)  # freeing the nodes one by one is slow


if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # the caller may have found it on a path of its own
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    with open("task.json") as source, ThreadPoolExecutor(1) as pool:
        pool.submit(compile_clauses, **json.load(source)).result()
