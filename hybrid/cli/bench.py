from typing import Annotated

import typer

from hybrid.cli.output import JsonFlag, show, track
from hybrid.measure import benchmark


def bench(
    ops: Annotated[list[str] | None, typer.Argument(help="The ops to time; all by default.")] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16, bfloat16 or float64.")] = "float32",
    mib: Annotated[float | None, typer.Option(help="Size of an input. [default: 256 on a GPU, 4 on a CPU]")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time each backend of each op, and measure its error."""
    chosen = benchmark.benchmarked_ops(ops or [])
    show([row for op in track(chosen, "timing") for row in benchmark.benchmark(op, dtype, mib)], as_json)
