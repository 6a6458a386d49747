"""Reads DIMACS CNF, and files of weights, which may be whole CNF files."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hybrid.circuits.formats.weight_lines import WeightLines
from hybrid.circuits.text import Line, Refusal, check_declared_variables, integers, unexpected

_PROJECTED_TASKS = (b"pmc", b"pwmc", b"wpmc")


class Cnf(NamedTuple):
    num_vars: int
    clauses: list[list[int]]


def read_cnf(header: Line, lines: Iterator[Line], weights: WeightLines, num_vars: int | None) -> Cnf:
    line, words = header
    if words[:2] != [b"p", b"cnf"] or len(words) != 4:
        raise unexpected(line, words, "'p cnf variables clauses'")
    declared, promised = integers(line, words, 2)
    check_declared_variables(line, declared, num_vars)
    clauses: list[list[int]] = []
    clause: list[int] = []
    for line, words in lines:
        if words == [b"%"]:
            break
        if weights.read(line, words):
            continue
        for literal in integers(line, words, 0):
            if abs(literal) > declared:
                raise Refusal(line, f"literal {literal} is out of range: variables are from 1 to {declared}")
            if literal:
                clause.append(literal)
            else:
                clauses.append(clause)
                clause = []
    if clause:
        raise Refusal(line, "the last clause does not end in 0: the file may be cut short")
    for line, words in lines:
        if words != [b"0"]:
            raise unexpected(line, words, "only a 0 after the '%' that ends the formula")
    if len(clauses) != promised:
        raise Refusal(header[0], f"the header declares {promised} clauses, but the file has {len(clauses)}")
    return Cnf(declared, clauses)


def read_comments(comments: list[Line], weights: WeightLines, num_vars: int) -> None:
    """Takes their weights, and refuses a projection, unless it keeps every variable."""
    projection, shown = 0, set()
    for line, words in comments:
        if words[1:3] == [b"p", b"show"] or (words[1] == b"ind" and words[2].isdigit()):
            projection = projection or line
            shown.update(integers(line, words, 2 if words[1] == b"ind" else 3))
        elif words[1] == b"t" and words[2] in _PROJECTED_TASKS:
            projection = projection or line
        else:
            weights.read(line, words)
    kept = sum(1 <= variable <= num_vars for variable in shown)
    if projection and kept < num_vars:
        cause = f"projected counting (on {kept} of {num_vars} variables) is not supported"
        raise Refusal(projection, f"{cause}: to count over all, remove the 'c p show', 'c ind' and 'c t' lines")


def read_weights(path: Path, lines: Iterator[Line], num_vars: int) -> tuple[WeightLines, int]:
    """The `w` lines of a file of weights, and how many variables it is about."""
    weights = WeightLines(path)
    for line, words in lines:
        if words[0] == b"p":
            declared = read_cnf((line, words), lines, weights, None).num_vars
            mismatch = f"the header declares {declared} variables, but the circuit has {num_vars}"
            if declared > num_vars:
                raise Refusal(line, f"{mismatch}: if the others are free, pass --num-vars {declared}")
            if declared < num_vars:
                warnings.warn(f"{path}, line {line}: {mismatch}; the others weigh 1", stacklevel=2)
            return weights, declared
        if not weights.read(line, words):
            raise unexpected(line, words, "'c p weight literal weight 0', 'c weights ...' or 'w variable probability'")
    return weights, num_vars
