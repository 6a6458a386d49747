import contextlib
import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO, cast

import typer
from typer import Option

from hybrid.circuits import CircuitError, load_program
from hybrid.circuits.compiling.process import MAX_SECONDS
from hybrid.circuits.programs.answering import IMPOSSIBLE, Answered, Answering, evidence_columns, parse_evidence
from hybrid.circuits.programs.cases import Cases
from hybrid.cli.output import print_json, show
from hybrid.runtime import atomic
from hybrid.runtime.devices import chosen_device

_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[-+=@]")  # a spreadsheet would run it


def infer(
    file: Annotated[Path, typer.Argument(metavar="PROGRAM", help="A ProbLog, BIF or UAI file, or a saved program.")],
    evidence: Annotated[
        list[str] | None, Option(metavar="NAME[=VALUE]", help="What is known, such as rain or smoke=no; repeat it.")
    ] = None,
    cases: Annotated[
        Path | None, Option(metavar="CSV", help="A row of evidence for each case, under the names; - for a pipe.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column of the cases to copy to the answers; repeat it.")
    ] = None,
    encoding: Annotated[str | None, Option(help="For cases that are not UTF-8.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the cases' answers to this file.")] = None,
    query: Annotated[
        list[str] | None, Option(metavar="NAME", help="Answer this in place of the file's queries; repeat it.")
    ] = None,
    save: Annotated[Path | None, Option(help="Also save the compiled program to this file.")] = None,
    observe: Annotated[
        list[str] | None, Option(metavar="ATOM", help="Derived atoms on which the saved program takes evidence.")
    ] = None,
    allow_python: Annotated[
        bool, Option("--allow-python", help="Let a ProbLog file load other files, and so run any Python code.")
    ] = False,
    max_seconds: Annotated[float, Option(help="The limit for grounding, and for compiling.")] = MAX_SECONDS,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: the GPU, if there is one]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table; for cases, JSON lines.")] = False,
) -> None:
    """Answer the queries of a probabilistic program or a Bayesian network."""
    device, known, keep = chosen_device(device), parse_evidence(evidence or []), keep or []
    if cases is None and (keep or output or encoding):
        raise ValueError("--keep, --encoding and --output are for --cases")
    _refuse_overwriting([file, cases], [output, save])
    with _opened(cases, encoding) as rows:
        columns = evidence_columns(rows, keep) if rows else {}
        try:
            program = load_program(
                file,
                allow_python=allow_python,
                queries=query or None,
                observe=[*known, *columns, *(observe or ())],
                max_seconds=max_seconds,
                progress=sys.stderr.isatty(),
            )
        except ValueError as error:
            if isinstance(error, CircuitError) or not any(repr(name) in str(error) for name in columns):
                raise
            raise ValueError(f"{cases}: {error}; a column that is no evidence needs --keep") from None
        if not program.queries:
            raise ValueError(f"{file} has no query: add one, or give --query")
        if save:
            program.save(save)
        program = program.to(device)
        if rows:
            answering = Answering(program, rows, keep, known)
            return _write_cases(answering.batches(), rows.name, keep, program.queries, output, as_json)
    answers = dict(zip(program.queries, program.probabilities(known).tensor.tolist(), strict=True))
    if as_json:
        return print_json({"probabilities": answers, "log_likelihood": program.log_likelihood(known).item()})
    show([{"query": name, "probability": f"{probability:.8g}"} for name, probability in answers.items()])


def _refuse_overwriting(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    taken = [os.path.realpath(path) for path in inputs if path]
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise ValueError(f"{path} would be overwritten: give each output a file of its own")
        taken.append(os.path.realpath(path))


@contextlib.contextmanager
def _opened(path: Path | None, encoding: str | None) -> Iterator[Cases | None]:
    if path is None:
        yield None
    elif path == Path("-"):
        yield Cases(cast(io.BufferedReader, sys.stdin.buffer), "standard input", encoding)
    else:
        with path.open("rb") as stream:
            yield Cases(stream, str(path), encoding)


@contextlib.contextmanager
def _writing(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout  # typer ends quietly if the reader leaves
    else:
        with atomic.replacing(output) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
            yield stream


def _as_text(cells: list[str]) -> list[str]:
    return ["'" + cell if _FORMULA.match(cell) else cell for cell in cells]


def _write_cases(
    batches: Iterator[list[Answered]],
    source: str,
    keep: list[str],
    queries: list[str],
    output: Path | None,
    as_json: bool,
) -> None:
    counts = {True: 0, False: 0}  # of cases with a problem, by whether they are only impossible
    first_lines: dict[bool, str] = {}
    with _writing(output) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        if not as_json:
            writer.writerow(_as_text([*keep, *queries, "problem"]))
        for batch in batches:
            for line, kept, probabilities, problem in batch:
                if as_json:
                    named = probabilities and dict(zip(queries, probabilities, strict=True))
                    record = {"line": line, "kept": dict(zip(keep, kept, strict=True)), "probabilities": named}
                    print(json.dumps(record | {"problem": problem}), file=stream)
                else:
                    numbers = map(repr, probabilities) if probabilities else [""] * len(queries)
                    writer.writerow([*_as_text(kept), *numbers, problem])
                if problem:
                    counts[problem == IMPOSSIBLE] += 1
                    first_lines.setdefault(problem == IMPOSSIBLE, f"{source}, line {line}: {problem}")
            stream.flush()
    if counts[True]:
        print(f"note: {first_lines[True]} (cases like it: {counts[True]})", file=sys.stderr)
    if counts[False]:
        raise ValueError(f"{first_lines[False]} (cases that could not be read: {counts[False]}; the rest are answered)")
