import sys
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from hybrid import circuits
from hybrid.circuits.compiling.process import MAX_SECONDS
from hybrid.circuits.formats import saved
from hybrid.cli.output import JsonFlag, print_json, show

NumVars = Annotated[int | None, Option(help="The number of variables, if the file leaves some out.")]
Compiler = Annotated[str | None, Option(help="For CNF: pysdd or dsharp. [default: the one that suits the formula]")]
MaxSeconds = Annotated[float, Option(help="The time that each compiler may take.")]

_PROGRAM_SUFFIXES = (".pl", ".bif", ".uai")


def compile_file(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A CNF, .nnf or .sdd file, or a .pl, .bif or .uai program.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write, such as model.circuit.")],
    num_vars: NumVars = None,
    compiler: Compiler = None,
    max_seconds: MaxSeconds = MAX_SECONDS,
    query: Annotated[
        list[str] | None, Option(metavar="NAME", help="For a program: a query in place of the file's; repeat it.")
    ] = None,
    observe: Annotated[
        list[str] | None, Option(metavar="ATOM", help="For a program: a derived atom that will take evidence.")
    ] = None,
    allow_python: Annotated[
        bool, Option("--allow-python", help="Let a ProbLog file load other files, and so run any Python code.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile a formula or a program once, and save its circuit in a file that loads quickly."""
    _check_paths(source, target)
    is_program = source.name.lower().removesuffix(".gz").endswith(_PROGRAM_SUFFIXES)
    if is_program and (num_vars is not None or compiler):
        raise ValueError(f"--num-vars and --compiler are for formulas, and {source} is a program")
    if not is_program and (query or observe or allow_python):
        raise ValueError("--query, --observe and --allow-python are for programs, whose names end in .pl, .bif or .uai")
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        if is_program:
            circuits.load_program(
                source,
                allow_python=allow_python,
                queries=query or None,
                observe=observe or (),
                max_seconds=max_seconds,
                progress=True,
            ).save(target)
        else:
            circuits.load(source, num_vars, compiler=compiler, max_seconds=max_seconds, progress=True).save(target)
    facts = {"file": str(target), "bytes": target.stat().st_size, "seconds": round(time.perf_counter() - start, 2)}
    notes = [str(doubt.message) for doubt in doubts]
    if as_json:
        return print_json({**facts, "notes": notes})
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    show([facts])


def _check_paths(source: Path, target: Path) -> None:
    """Before the slow step. A second formula in the place of OUT, as from `*.cnf`, must not be lost."""
    source.stat()
    saved.check_target(target)
    if source.is_file() and _holds_circuit(source):  # saving it again would drop a program's names
        raise ValueError(f"{source} is compiled already")
    if target.exists() and target.stat().st_size and not _holds_circuit(target):
        raise ValueError(f"{target} exists and is not a saved circuit: remove it first, or choose another name")


def _holds_circuit(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return saved.is_saved(start) and saved.FORMAT.encode() in start
