from typing import Annotated

import typer
from typer import Option

from hybrid.cli.output import JsonFlag, print_json, show, track
from hybrid.core import tuning_file
from hybrid.measure import benchmark, tuning_sweep


def tune(
    ops: Annotated[list[str] | None, typer.Argument(help="The ops to tune, show or clear; all by default.")] = None,
    dtype: Annotated[list[str] | None, Option(help="Repeat it for several. [default: float32 and bfloat16]")] = None,
    mib: Annotated[
        list[float] | None, Option(help="Size of an input; repeat it. [default: 16K to 64M elements, in steps of 4x]")
    ] = None,
    forward_only: Annotated[bool, Option("--forward-only", help="Leave out calls that need a gradient.")] = False,
    show_stored: Annotated[bool, Option("--show", help="List the stored choices instead.")] = False,
    clear: Annotated[bool, Option("--clear", help="Remove the stored choices instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check and time the backends of each op on this GPU, and store the winners for later calls."""
    if show_stored + clear + bool(dtype or mib or forward_only) > 1:
        raise ValueError("--show and --clear each take only ops and --json")
    if clear:
        removed, path = tuning_sweep.clear(ops or []), tuning_file.location()
        return (
            print_json({"file": str(path), "removed": removed}) if as_json else print(f"Removed {removed} from {path}.")
        )
    if show_stored:
        rows, path = tuning_sweep.stored(ops or []), tuning_file.location()
    else:
        cases, device = (
            list(tuning_sweep.cases(ops or [], dtype or [], mib or [], not forward_only)),
            benchmark.default_device(),
        )
        path = tuning_sweep.prepare(cases, device)
        rows = [row for case in track(cases, "tuning") for row in tuning_sweep.run(case, device)]
    if as_json:
        return print_json({"file": str(path), "choices": rows})
    if rows:
        show(rows)
    print(f"Stored in {path}." if any(row["winner"] for row in rows) else f"Nothing to show from {path}.")
