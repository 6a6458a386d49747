"""Circuits for the benchmark, compiled here with PySDD, so that it needs no data."""

import functools
import itertools
import operator
import random
from pathlib import Path

Clauses = list[list[int]]


def one_of(variables: list[int]) -> Clauses:
    return [variables, *([-a, -b] for a, b in itertools.combinations(variables, 2))]


def sudoku4() -> Clauses:
    cells = list(itertools.product(range(4), repeat=3))  # row, column, digit
    groups = [(0, 1), (0, 2), (1, 2)]
    keys = [operator.itemgetter(*group) for group in groups] + [lambda cell: (cell[0] // 2, cell[1] // 2, cell[2])]
    return [
        clause
        for key in keys
        for value in sorted(set(map(key, cells)))
        for clause in one_of([v for v, cell in enumerate(cells, 1) if key(cell) == value])
    ]


def random_clauses(variables: int, clauses: int) -> Clauses:
    rng = random.Random(1)  # sizes vary tenfold by seed, and this gives those of the circuits in the data
    return [[rng.choice((v, -v)) for v in rng.sample(range(1, variables + 1), 3)] for _ in range(clauses)]


def markov_chain(steps: int) -> Clauses:
    """Each state is followed by a variable for each of the four ways to go on to the next."""
    clauses = []
    for state in range(1, 5 * steps - 4, 5):
        for move, (now, then) in enumerate(itertools.product((-state, state), (-state - 5, state + 5)), state + 1):
            clauses += [[-now, -then, move], [-move, now], [-move, then]]
    return clauses


# The variables, their clauses, and the kind of vtree.
FORMULAS = {
    "sudoku4.sdd": (64, sudoku4(), "balanced"),
    "rand3_v45_c22.sdd": (45, random_clauses(45, 22), "balanced"),
    "rand3_v56_c28.sdd": (56, random_clauses(56, 28), "balanced"),
    "hmm50.sdd": (246, markov_chain(50), "right"),
    "hmm1000.sdd": (4996, markov_chain(1000), "right"),
}


def _manager(variables: int, kind: str):
    from pysdd.sdd import SddManager, Vtree

    return SddManager.from_vtree(Vtree(variables, vtree_type=kind))


def _conjoin(manager, clauses: Clauses):
    nodes = [functools.reduce(operator.or_, map(manager.literal, clause)) for clause in clauses]
    while len(nodes) > 1:
        nodes = [*map(operator.and_, nodes[::2], nodes[1::2]), *nodes[len(nodes) // 2 * 2 :]]
    return nodes[0]


def make_circuits(folder: Path) -> None:
    for name, (variables, clauses, kind) in FORMULAS.items():
        manager = _manager(variables, kind)
        _conjoin(manager, clauses).save(bytes(folder / name))
        manager.vtree().save(bytes((folder / name).with_suffix(".vtree")))


def two_digit_sums() -> list:
    """PySDD's node for each sum from 0 to 198 of two two-digit numbers. Each digit is one of ten variables."""
    manager = _manager(40, "balanced")
    places = [list(range(first, first + 10)) for first in (1, 11, 21, 31)]
    digits = [[_conjoin(manager, [*one_of(place), [variable]]) for variable in place] for place in places]
    first, second = ([tens & units for tens, units in itertools.product(*pair)] for pair in (digits[:2], digits[2:]))
    sums = [manager.false()] * 199
    for a, b in itertools.product(range(100), repeat=2):
        sums[a + b] |= first[a] & second[b]
    return sums
