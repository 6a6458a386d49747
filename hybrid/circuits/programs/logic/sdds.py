"""A script that builds SDDs straight from a ground program, with PySDD. It imports nothing of hybrid.

An SDD's size can depend exponentially on the order of its variables, and no one order suits every program. So a few
orders take turns under a growing allowance of work.
"""

import contextlib
import operator
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import networkx as nx
from pysdd.sdd import SddManager, Vtree

ALLOWANCES = (2**16, 2**18, 2**20, 2**22, 2**25)  # in elements of SDD nodes
LEAST_ELEMENTS_A_NODE = 32  # of the ground program, so that a large and easy one needs no second try
SECONDS_AN_ELEMENT = 4e-6  # about three times the usual, so that elements decide and not the clock

Json = dict[str, Any]
Block = tuple[int, ...]  # variables that stay together: a disjunction's, or a single one
Order = list[list[Block]]  # by independent part
Finish = Callable[[Json], NoReturn]


class TooMuchWork(Exception):
    pass


def in_halves(items: list[Any], join: Callable[[Any, Any], Any]) -> Any:
    middle = len(items) // 2
    return join(in_halves(items[:middle], join), in_halves(items[middle:], join)) if middle else items[0]


class GroundProgram:
    def __init__(self, job: Json) -> None:
        self.variables: dict[int, int] = dict(job["variables"])  # by node
        self.gates = {node: (kind, children) for node, kind, children in job["gates"]}
        self.indicators: dict[int, int] = dict(job["indicators"])  # the literal that each of these variables equals
        self.queries: list[int] = job["queries"]
        self.disjunctions: list[Block] = [*map(tuple, job["disjunctions"])]
        self.blocks: dict[int, Block] = {variable: (variable,) for variable in range(1, job["num_vars"] + 1)}
        self.blocks |= {variable: block for block in self.disjunctions for variable in block}

        self.graph = nx.DiGraph()
        self.graph.add_node(0)  # above all that is asked
        self.graph.add_edges_from((0, abs(literal)) for literal in (*self.queries, *self.indicators.values()))
        self.graph.add_edges_from((node, abs(child)) for node, gate in self.gates.items() for child in gate[1])
        self.depth_first = list(nx.dfs_postorder_nodes(self.graph, 0))[:-1]
        self.graph.remove_nodes_from(set(self.graph) - {0, *self.depth_first})
        self.breadth_first = [node for _, node in nx.bfs_edges(self.graph, 0)]
        self.graph.remove_node(0)

        # Nodes that depend on each other form a stratum. Those that it needs come before it.
        turn = {node: index for index, node in enumerate(self.depth_first)}
        strata = [sorted(nodes, key=turn.__getitem__) for nodes in nx.strongly_connected_components(self.graph)]
        self.strata = sorted(strata, key=lambda nodes: turn[nodes[-1]])

    def has_negative_cycle(self) -> bool:
        """ProbLog refuses those that it notices. A fixed point over one might never be reached."""
        return any(
            -child in members
            for members in map(set, self.strata)
            for node in members & self.gates.keys()
            for child in self.gates[node][1]
        )

    def orders(self) -> list[Order]:
        """Causes first keeps a diagram narrow. Causes last lets the steps of a long chain share their nodes."""
        linked = nx.Graph(self.graph.edges)
        linked.add_nodes_from(self.blocks.values())
        linked.add_edges_from((node, self.blocks[variable]) for node, variable in self.variables.items())
        linked.add_edges_from((abs(literal), (variable,)) for variable, literal in self.indicators.items())
        part_of = {member: index for index, part in enumerate(nx.connected_components(linked)) for member in part}

        def in_parts(blocks: list[Block]) -> Order:
            parts: dict[int, list[Block]] = {}
            for block in blocks:
                parts.setdefault(part_of[block], []).append(block)
            return list(parts.values())

        by_height, depth_first = self._blocks_along(self._by_height()), self._blocks_along(self.depth_first)
        nearest_first = self._blocks_along(self.breadth_first[::-1])[::-1]
        return [*map(in_parts, (by_height[::-1], by_height, depth_first, nearest_first))]

    def _by_height(self) -> list[int]:
        """Each fact as late as its first use. That keeps the steps of a process together with their observations."""
        heights: dict[int, int] = {}
        for stratum in self.strata:
            below = [heights.get(child, 0) for node in stratum for child in self.graph[node]]
            heights |= dict.fromkeys(stratum, 1 + max(below, default=0))
        gates = sorted(filter(self.gates.__contains__, self.depth_first), key=heights.__getitem__)
        return [child for gate in gates for child in self.graph[gate]] + self.depth_first

    def _blocks_along(self, nodes: list[int]) -> list[Block]:
        """As the nodes meet them, with each indicator just after the last block that it depends on."""
        places: dict[Block, float] = {}
        for node in nodes:
            if node in self.variables:
                places.setdefault(self.blocks[self.variables[node]], len(places))
        last = {node: places[self.blocks[self.variables[node]]] for node in nodes if node in self.variables}
        for stratum in self.strata:
            below = [last.get(child, -1) for node in stratum for child in (node, *self.graph[node])]
            last |= dict.fromkeys(stratum, max(below))
        places |= {(variable,): last[abs(literal)] + 0.5 for variable, literal in self.indicators.items()}
        return sorted(dict.fromkeys(self.blocks.values()), key=lambda block: places.get(block, -1))


def vtree_of(parts: Order) -> Any:
    """Independent parts side by side; within each, one block is decided after another."""
    lines: list[str] = []

    def add(kind: str, *fields: int) -> int:
        lines.append(f"{kind} {len(lines)} {' '.join(map(str, fields))}\n")
        return len(lines) - 1

    def join(left: int, right: int) -> int:
        return add("I", left, right)

    tops = []
    for part in parts:
        *earlier, top = [in_halves([add("L", variable) for variable in block], join) for block in part]
        for node in reversed(earlier):
            top = join(node, top)
        tops.append(top)
    in_halves(tops, join)
    with open("program.vtree", "w") as file:
        file.writelines([f"vtree {len(lines)}\n", *lines])
    return Vtree.from_file(b"program.vtree")


class Attempt:
    def __init__(self, program: GroundProgram, order: Order, allowance: int) -> None:
        self.program, self.order, self.allowance = program, order, allowance
        self.manager = SddManager.from_vtree(vtree_of(order))
        self.values: dict[int, Any] = {}

    def roots(self) -> list[Any]:
        program, literal = self.program, self.manager.literal
        meanings = {variable: literal(variable) for variable in program.blocks}
        rules = {}
        for block in program.disjunctions:
            outcomes = self._each_alone(block)[0]
            meanings |= zip(block, outcomes, strict=True)
            rules[block] = self._combine("disj", outcomes)
        self.values = {node: meanings[variable] for node, variable in program.variables.items()}
        for stratum in program.strata:
            if stratum[0] in program.gates:
                self._derive(stratum)
        rules |= {(each,): literal(each).equiv(self._value(meant)) for each, meant in program.indicators.items()}
        models = self._combine("conj", [rules[block] for part in self.order for block in part if block in rules])
        return [models, *(self._combine("conj", [self._value(query), models]) for query in program.queries)]

    def _each_alone(self, block: Block) -> tuple[list[Any], Any]:
        """For each variable, that only it is true; and that none is."""
        if len(block) == 1:
            return [self.manager.literal(block[0])], self.manager.literal(-block[0])
        middle = len(block) // 2
        (left, no_left), (right, no_right) = self._each_alone(block[:middle]), self._each_alone(block[middle:])
        return [one & no_right for one in left] + [no_left & one for one in right], no_left & no_right

    def _derive(self, stratum: list[int]) -> None:
        """The least fixed point: from false, until no node changes. Equal SDDs are one node."""
        self.values |= dict.fromkeys(stratum, self.manager.false())
        stale = set(stratum)
        members = stale.copy()
        while stale:
            for node in stratum:
                if node in stale:
                    stale.remove(node)
                    kind, children = self.program.gates[node]
                    value = self._combine(kind, [*map(self._value, children)])
                    if value.id != self.values[node].id:
                        self.values[node] = value
                        stale |= members.intersection(self.program.graph.predecessors(node))

    def _value(self, literal: int) -> Any:
        return self.values[literal] if literal > 0 else ~self.values[-literal]

    def _combine(self, kind: str, operands: list[Any]) -> Any:
        operation = operator.and_ if kind == "conj" else operator.or_

        def join(left: Any, right: Any) -> Any:
            result = operation(left, right)
            if self.manager.size() > self.allowance:
                raise TooMuchWork
            return result

        return (
            in_halves(operands, join) if operands else self.manager.true() if kind == "conj" else self.manager.false()
        )


def listed(roots: list[Any]) -> Json:
    """Nodes 0 and 1 are false and true. Each later one is a literal, or a list of pairs of earlier nodes."""
    nodes: list[Any] = []
    numbers: dict[int, int] = {}

    def number(node: Any) -> int:
        if node.is_false() or node.is_true():
            return int(bool(node.is_true()))
        if node.id not in numbers:
            elements = node.elements() if node.is_decision() else ()
            nodes.append(
                [(number(prime), number(sub)) for prime, sub in elements if not sub.is_false()] or node.literal
            )
            numbers[node.id] = len(nodes) + 1
        return numbers[node.id]

    return {"roots": [*map(number, roots)], "nodes": nodes}


def try_order(program: GroundProgram, order: Order, allowance: int, finish: Finish) -> None:
    """Returns only if the allowance was too small."""
    with contextlib.suppress(TooMuchWork):
        attempt = Attempt(program, order, allowance)
        roots = attempt.roots()
        if sys.platform == "linux":
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finish(listed(roots))


def try_in_fork(program: GroundProgram, order: Order, allowance: int, finish: Finish) -> None:
    """One operation of libsdd can run for hours, and only a signal ends it."""
    parent = os.getpid()
    if not (child := os.fork()):
        confine = runpy.run_path(str(Path(__file__).parents[2] / "compiling" / "confine.py"))["confine"]
        confine(parent, sys.maxsize)  # it ends with this process, whose limit of memory it has inherited
        signal.setitimer(signal.ITIMER_VIRTUAL, allowance * SECONDS_AN_ELEMENT)
        try_order(program, order, allowance, finish)
        os._exit(1)
    if os.waitpid(child, 0)[1] == 0:
        os._exit(0)  # it has written the result


def main(job: Json, finish: Finish) -> Json:
    program = GroundProgram(job)
    if program.has_negative_cycle():
        return {"error": "an atom depends on its own negation"}
    orders, least = program.orders(), LEAST_ELEMENTS_A_NODE * (len(program.graph) + len(program.blocks))
    for allowance in ALLOWANCES:
        for number, order in enumerate(orders, 1):
            Path("progress").write_text(f"order {number} of {len(orders)}, up to {least + allowance:,} elements")
            (try_in_fork if sys.platform == "linux" else try_order)(program, order, least + allowance, finish)
    return {"error": f"it is too hard to compile: no order of its facts fits in {ALLOWANCES[-1]:,} SDD elements"}
