"""Reads DIMACS CNF, and files of weights, which may be whole CNF files."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hybrid.circuits.formats.weight_lines import WeightLines
from hybrid.circuits.text import Line, Refusal, check_declared_variables, integers, unexpected

_MAXSAT = (
    "'p wcnf' with weights on clauses is MaxSAT, which has no count; for counting, it needs 'w literal weight 0' lines"
)


class Cnf(NamedTuple):
    num_vars: int
    clauses: list[list[int]]


def read_cnf(header: Line, lines: Iterator[Line], weights: WeightLines, num_vars: int | None) -> Cnf:
    line, words = header
    if words[1:2] == [b"wcnf"] and len(words) == 5:
        raise Refusal(line, _MAXSAT)
    if len(words) != 4 or words[1] not in (b"cnf", b"wcnf"):
        raise unexpected(line, words, "'p cnf variables clauses'")
    declared, promised = integers(line, words, 2)
    check_declared_variables(line, declared, num_vars)
    weights.header = words[1]
    clauses: list[list[int]] = []
    clause: list[int] = []
    for line, words in lines:
        if words == [b"%"]:
            break
        if weights.read(line, words):
            continue
        for literal in integers(line, words, 0):
            if abs(literal) > declared:
                hint = f" ({_MAXSAT})" if weights.header == b"wcnf" and not weights.given else ""
                raise Refusal(line, f"literal {literal} is out of range: variables are from 1 to {declared}{hint}")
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
    if weights.header == b"wcnf" and clauses and not weights.given:
        raise Refusal(header[0], f"{_MAXSAT}, or the header 'p cnf'")
    return Cnf(declared, clauses)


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
