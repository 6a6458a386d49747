"""Shortens clauses in ways that keep every model, and so every weighted count."""

from collections import defaultdict
from typing import NamedTuple


class Simplified(NamedTuple):
    units: list[int]  # the literals that every model has
    clauses: list[list[int]]  # over the other variables; each has two or more, each once


def simplify(clauses: list[list[int]]) -> Simplified | None:
    """Propagates units, and drops repeats and tautologies, in linear time. None if that shows there is no model."""
    distinct = _without_repeats(clauses)
    units = _propagate(distinct)
    if units is None:
        return None
    if units:
        unmet = (clause for clause in distinct if units.isdisjoint(clause))
        distinct = _without_repeats([[literal for literal in clause if -literal not in units] for clause in unmet])
    return Simplified(sorted(units, key=abs), distinct)


def _without_repeats(clauses: list[list[int]]) -> list[list[int]]:
    distinct = dict.fromkeys(tuple(sorted(set(clause), key=abs)) for clause in clauses)
    return [list(clause) for clause in distinct if len(set(map(abs, clause))) == len(clause)]


def _propagate(clauses: list[list[int]]) -> set[int] | None:
    if not all(clauses):
        return None
    pending = [clause[0] for clause in clauses if len(clause) == 1]
    units: set[int] = set()
    if not pending:
        return units
    uses = defaultdict(list)
    for index, clause in enumerate(clauses):
        for literal in clause:
            uses[literal].append(index)
    not_false = list(map(len, clauses))
    while pending:
        if (unit := pending.pop()) in units:
            continue
        units.add(unit)
        for index in uses[-unit]:
            not_false[index] -= 1
            if not not_false[index]:
                return None
            if not_false[index] == 1:
                pending += [literal for literal in clauses[index] if -literal not in units]
    return units
