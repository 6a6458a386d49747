"""Compiles clauses with PySDD, by running sdd_compiler.py."""

import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path

from hybrid.circuits.compiling.process import CompilerFailed, Job, run
from hybrid.circuits.formats.sdd import read_nodes
from hybrid.circuits.graph import Graph
from hybrid.circuits.text import content_lines, read_text


class Unsuited(CompilerFailed):
    """A trial has ended early."""


def find() -> Path | None:
    """The folder that holds the package."""
    pysdd = importlib.util.find_spec("pysdd")
    return None if pysdd is None or pysdd.origin is None else Path(pysdd.origin).absolute().parents[1]


def compile_clauses(
    clauses: list[list[int]], num_vars: int, graph: Graph, rename: Callable[[int], int], job: Job, trial: bool = False
) -> int:
    task = {"clauses": clauses, "num_vars": num_vars, "trial": trial}
    (job.folder / "task.json").write_text(json.dumps(task))
    run("PySDD", [sys.executable, "-P", str(Path(__file__).with_name("sdd_compiler.py")), str(find())], job)
    if trial and not (job.folder / "formula.sdd").exists():
        raise Unsuited
    job.show("checking PySDD's circuit")
    return read_nodes(content_lines(read_text(job.folder / "formula.sdd")), graph, rename)
