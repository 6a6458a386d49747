import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from hybrid.circuits import counting
from hybrid.circuits.compiling.process import MAX_SECONDS
from hybrid.cli.compile import Compiler, MaxSeconds, NumVars
from hybrid.cli.output import JsonFlag, print_json, show


def count(
    file: Annotated[
        Path, typer.Argument(metavar="CIRCUIT", help="A saved circuit, or an .nnf, .sdd or DIMACS CNF file.")
    ],
    weights: Annotated[
        Path | None, Option(help="Weight lines, or a weighted CNF file. [default: the circuit's own, or all 1]")
    ] = None,
    evidence: Annotated[list[str] | None, Option(metavar="LITERALS", help="What is known, such as 1 -3.")] = None,
    query: Annotated[
        list[str] | None, Option(metavar="LITERALS", help="Show the probability that all these hold; repeat it.")
    ] = None,
    marginals: Annotated[bool, Option("--marginals", help="Show the probability of each variable.")] = False,
    mpe: Annotated[bool, Option("--mpe", help="Show a heaviest model.")] = False,
    root: Annotated[str | None, Option(help="The root to ask about, by name or by number from 1.")] = None,
    num_vars: NumVars = None,
    compiler: Compiler = None,
    max_seconds: MaxSeconds = MAX_SECONDS,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: the GPU, if there is one]")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Count the weighted models of a circuit or a CNF formula, and answer queries on it."""
    report = counting.count(
        file,
        weights=weights,
        evidence=evidence or (),
        queries=query or (),
        marginals=marginals,
        mpe=mpe,
        root=root,
        num_vars=num_vars,
        device=device,
        compiler=compiler,
        max_seconds=max_seconds,
        progress=True,
    )
    if as_json:
        return print_json(asdict(report))
    for note in report.notes:
        print(f"note: {note}", file=sys.stderr)
    for index, rows in enumerate(report.tables()):
        if index:
            print()
        show(rows)
