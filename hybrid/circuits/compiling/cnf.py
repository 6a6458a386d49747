"""Compiles clauses to a circuit, by running sdd_compiler.py in a process of its own."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hybrid.circuits.formats.sdd import read_nodes
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.text import CircuitError, Refusal, content_lines, read_text

MAX_MEMORY = 8 * 2**30
MAX_SECONDS = 600

_ADVICE = "compile it with d4, dsharp or c2d, and load the .nnf file"


def compile_cnf(clauses: list[list[int]], graph: Graph, path: Path) -> int:
    """Adds the formula to the graph, and returns its root."""
    pysdd = importlib.util.find_spec("pysdd")
    if pysdd is None or pysdd.origin is None:
        raise CircuitError(f"{path}: CNF needs PySDD, of the 'sdd' extra: run 'pip install pysdd', or {_ADVICE}")
    if not clauses or not all(clauses):
        return FALSE if clauses else TRUE
    # PySDD allocates for each variable, so it gets only those that occur.
    variables = sorted({abs(literal) for clause in clauses for literal in clause})
    dense = {sign * variable: sign * index for index, variable in enumerate(variables, 1) for sign in (1, -1)}
    original = {index: literal for literal, index in dense.items()}
    with tempfile.TemporaryDirectory(prefix="hybrid-") as folder:
        Path(folder, "clauses.json").write_text(json.dumps([[dense[each] for each in clause] for clause in clauses]))
        _run_compiler(folder, Path(pysdd.origin).parents[1], path)
        try:
            return read_nodes(content_lines(read_text(Path(folder, "formula.sdd"))), graph, original.__getitem__)
        except (Refusal, CircuitError) as error:  # they point into a file that the user never sees
            cause = error.cause if isinstance(error, Refusal) else str(error).rpartition(": ")[2]
            raise CircuitError(f"{path}: in the compiled formula, {cause}") from None


def _run_compiler(folder: str, packages: Path, path: Path) -> None:
    script = Path(__file__).with_name("sdd_compiler.py")
    command = [sys.executable, "-P", str(script), folder, str(MAX_MEMORY), str(packages)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise CircuitError(f"{path}: PySDD did not finish in {MAX_SECONDS} seconds: {_ADVICE}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
        cause = said[-1].strip() if said else f"exit status {done.returncode}"
        raise CircuitError(f"{path}: PySDD, which may use {MAX_MEMORY / 2**30:g} GiB, failed ({cause}): {_ADVICE}")
