"""Results as Markdown, with the command and the hardware that gave them."""

import os
import sys
from typing import Any, NamedTuple, TypeVar

from hybrid.cli import reports

Result = TypeVar("Result")


class Table(NamedTuple):
    title: str
    rows: list[dict[str, Any]]
    note: str = ""


def announced(result: Result) -> Result:
    """Prints it at once, so that a long run that is cut short keeps what it measured."""
    print(result, file=sys.stderr, flush=True)
    return result


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")
    return "" if value is None else str(value)


def markdown(name: str, description: str, tables: list[Table], arguments: str = "") -> str:
    facts = reports.environment()
    hardware = facts["gpus"][0]["name"] if facts["gpus"] else f"{len(os.sched_getaffinity(0))} CPU cores"
    machine = f"{hardware}, torch {facts['torch']}, triton {facts['triton']}"
    lines = [f"# {name}", "", description.strip(), "", f"`python -m bench {name}{arguments}` on {machine}."]
    for table in tables:
        keys = list({key: None for row in table.rows for key in row})
        lines += ["", f"## {table.title}", "", *([table.note, ""] if table.note else [])]
        lines += [f"| {' | '.join(keys)} |", "|" + "---|" * len(keys)]
        lines += [f"| {' | '.join(_cell(row.get(key)) for key in keys)} |" for row in table.rows]
    return "\n".join(lines) + "\n"
