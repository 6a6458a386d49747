"""Answers a file's cases in batches, for `hybrid infer`. A case with a problem costs no other its answers."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hybrid.circuits.programs.cases import Case, Cases, split_outside_brackets
from hybrid.circuits.programs.names import unknown
from hybrid.circuits.programs.program import Program
from hybrid.runtime.faults import DataError

IMPOSSIBLE = "the evidence is impossible"
MOST_ROWS, MOST_VALUES = 8192, 2**22  # of a batch


class Answered(NamedTuple):
    line: int
    kept: list[str]
    probabilities: list[float] | None
    problem: str | None


def parse_evidence(items: list[str]) -> dict[str, str]:
    r"""From NAME, \+NAME and NAME=VALUE."""
    evidence: dict[str, str] = {}
    for item in items:
        name, *rest = split_outside_brackets(item, "=")
        value = "=".join(rest) if rest else "false" if name.startswith("\\+") else "true"
        name = name if rest else name.removeprefix("\\+").strip()
        if not name or not value:
            raise ValueError(f"--evidence takes NAME, NAME=false or NAME=STATE, not {item!r}")
        if evidence.setdefault(name, value) != value:
            raise ValueError(f"--evidence gives {name} two values")
    return evidence


def evidence_columns(cases: Cases, keep: list[str]) -> dict[str, int]:
    for name in keep:
        if name not in cases.header:
            raise ValueError(f"{cases.name}: {unknown(name, 'column', cases.header)}")
    columns: dict[str, int] = {}
    for place, name in enumerate(cases.header):
        if name in keep:
            continue
        if not name:
            raise ValueError(f"{cases.name}: column {place + 1} has no name; if it is no evidence, give --keep ''")
        if columns.setdefault(name, place) != place:
            raise ValueError(f"{cases.name}: two columns are called {name}")
    return columns


class Answering:
    def __init__(self, program: Program, cases: Cases, keep: list[str], shared: dict[str, str]) -> None:
        self._program, self._cases, self._shared = program, cases, shared
        self._columns = evidence_columns(cases, keep)
        self._kept = [cases.header.index(name) for name in keep]
        self._readers = [
            (place, functools.lru_cache(256)(program._observable(name).number)) for name, place in self._columns.items()
        ]
        for name, value in shared.items():
            program._observable(name).number(value)
        self._answer([])  # its errors come before any output

    def batches(self) -> Iterator[list[Answered]]:
        width = self._program._model.circuit.num_vars + len(self._program.queries) + len(self._cases.header)
        rows, size = iter(self._cases), max(1, min(MOST_ROWS, MOST_VALUES // width))
        while True:
            batch: list[Case] = []
            try:
                batch.extend(itertools.islice(rows, size))
            except ValueError:  # the cases before the damage still get their answers
                yield self._answer(batch)
                raise
            if not batch:
                return
            yield self._answer(batch)

    def _answer(self, batch: list[Case]) -> list[Answered]:
        read = [self._read(case.cells) for case in batch]
        numbers = torch.tensor([row for row, _ in read], dtype=torch.float64).view(len(batch), len(self._columns))
        evidence: dict[Any, Any] = {tuple(self._columns): numbers} if self._columns else {}
        evidence |= self._shared
        answers = self._program.probabilities(evidence, validate=False).tensor
        rows = answers.expand(len(batch), -1).tolist()
        answered = []
        for case, (_, problem), row in zip(batch, read, rows, strict=True):
            problem = problem or (IMPOSSIBLE if math.isnan(row[0]) else None)
            kept = [case.cells[place] if place < len(case.cells) else "" for place in self._kept]
            answered.append(Answered(case.line, kept, None if problem else row, problem))
        return answered

    def _read(self, cells: list[str]) -> tuple[list[float], str | None]:
        width = len(self._cases.header)
        try:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise DataError(f"the row has {len(cells)} cells, but the header has {width}")
            return [number(cells[place]) for place, number in self._readers], None
        except DataError as error:
            return [math.nan] * len(self._readers), str(error)
