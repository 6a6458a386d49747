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


def compile_file(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A CNF, .nnf or .sdd file.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write, such as model.circuit.")],
    num_vars: NumVars = None,
    compiler: Compiler = None,
    max_seconds: MaxSeconds = MAX_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Compile a formula once, and save its circuit in a file that loads quickly."""
    _check_paths(source, target)
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        circuit = circuits.load(source, num_vars, compiler=compiler, max_seconds=max_seconds, progress=True)
        circuit.save(target)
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
    if target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            start = file.read(4096)
        if not saved.is_saved(start) or saved.FORMAT.encode() not in start:
            raise ValueError(f"{target} exists and is not a saved circuit: remove it first, or choose another name")
