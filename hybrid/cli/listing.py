from typing import Annotated

import typer

from hybrid.cli import reports
from hybrid.cli.output import JsonFlag, show


def list_kernels(
    ops: Annotated[list[str] | None, typer.Argument(help="Only these ops.")] = None,
    backend: Annotated[str | None, typer.Option(help="Only triton, ptx, cuda or torch.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the op table of the docs.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the ops and their kernels. Every op also has a torch reference."""
    if markdown and (ops or backend or as_json):
        raise ValueError("--markdown prints the whole table, and takes no ops or other options")
    if markdown:
        print(reports.op_table())
    else:
        show(reports.kernels(ops or [], backend), as_json)
