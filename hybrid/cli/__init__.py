"""The `hybrid` command."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer

from hybrid.cli import bench, check, compile, count, demo, detect, infer, info, listing, tune
from hybrid.cli.literals import LiteralsCommand
from hybrid.core.dispatch import BackendNotSupported
from hybrid.core.registry import KernelNotFound
from hybrid.ptx import DriverError, PtxError
from hybrid.runtime.version import VERSION

app = typer.Typer(
    help="GPU kernels for PyTorch in Triton and PTX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("info")(info.info)
app.command("list")(listing.list_kernels)
app.command("bench")(bench.bench)
app.command("tune")(tune.tune)
app.command("check")(check.check)
app.command("detect")(detect.detect)
app.command("count", cls=LiteralsCommand)(count.count)
app.command("infer")(infer.infer)
app.command("compile")(compile.compile_file)
for _command in app.registered_commands:
    _command.short_help = _command.callback.__doc__  # --help would cut each at the end of its line


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hybrid {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


_BAD_INPUT = (ValueError, OSError, KernelNotFound, BackendNotSupported, PtxError, DriverError, MemoryError)


def main(arguments: list[str] | None = None) -> None:
    with _one_line_on_bad_input():
        if (sys.argv[1:] if arguments is None else arguments)[:1] == ["detect"]:
            from hybrid.anomaly.files.ranks import under_torchrun  # loads pandas

            if under_torchrun():
                _run_on_ranks(arguments)
        app(arguments, prog_name="hybrid")


def _run_on_ranks(arguments: list[str] | None) -> NoReturn:
    """Only rank 0 reads the arguments, so help and errors are printed once."""
    from hybrid.anomaly.files.ranks import Ranks

    ranks = Ranks()
    if ranks.rank:
        raise SystemExit(0 if ranks.serve() else 1)
    succeeded = False
    try:
        with _one_line_on_bad_input():
            raise SystemExit(app(arguments, prog_name="hybrid", obj=ranks))
    except SystemExit as ending:
        succeeded = not ending.code or ending.code == detect.ALARM_EXIT_CODE
        raise
    except Exception:
        traceback.print_exc()  # now, since torchrun kills this rank once another has left
        raise SystemExit(1) from None
    finally:
        ranks.finish(succeeded)


@contextlib.contextmanager
def _one_line_on_bad_input() -> Iterator[None]:
    try:
        yield
    except _BAD_INPUT as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"hybrid: {str(cause) or type(error).__name__}", file=sys.stderr)
        raise SystemExit(1) from None
