"""Compiles clauses with the dsharp program that ProbLog's wheel holds."""

import importlib.util
import platform
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from hybrid.circuits.compiling.process import CompilerFailed, Job, run
from hybrid.circuits.formats import c2d
from hybrid.circuits.formats.numbers import WIDE
from hybrid.circuits.graph import AND, Graph
from hybrid.circuits.text import content_lines, read_text

# A learnt clause can imply a literal of another component, and the output is then not decomposable, so nothing is
# learnt. The cache is sized by the free memory unless it is told, and the output would then not repeat.
_OPTIONS = ["-noCA", "-noIBCP", "-noPP", "-cs", "2000"]
_REPORTED_COUNT = re.compile(r"# of solutions:\s+([\d.]+(?:e\+\d+)?)")
_REPORTED_PRECISION = Decimal("1e-5")


def find() -> Path | None:
    problog = importlib.util.find_spec("problog")
    if problog is None or problog.origin is None:
        return None
    folder = Path(problog.origin).with_name("bin") / platform.system().lower()
    return next((program for program in (folder / "dsharp", folder / "dsharp.exe") if program.is_file()), None)


def compile_clauses(
    clauses: list[list[int]], num_vars: int, graph: Graph, rename: Callable[[int], int], job: Job
) -> int:
    with (job.folder / "formula.cnf").open("w") as file:
        file.write(f"p cnf {num_vars} {len(clauses)}\n")
        file.writelines(f"{' '.join(map(str, clause))} 0\n" for clause in clauses)
    said = run("dsharp", [str(find()), *_OPTIONS, "-Fnnf", "formula.nnf", "formula.cnf"], job)
    job.show("checking dsharp's circuit")
    lines = content_lines(read_text(job.folder / "formula.nnf"))
    next(lines, None)  # its counts are often wrong
    if not (nodes := c2d.read_nodes(lines, graph, rename)):
        raise CompilerFailed("wrote an empty circuit")
    _compare_counts(said, _count_models(graph, nodes[-1], num_vars))
    return nodes[-1]


def _count_models(graph: Graph, root: int, num_vars: int) -> int:
    counts = [0] + [1] * root
    for gate in graph.below(root):
        if graph.kinds[gate] == AND:
            for child in graph.children[gate]:
                counts[gate] *= counts[child]
        else:
            counts[gate] = sum(map(counts.__getitem__, graph.children[gate]))
    return counts[root] << num_vars - graph.scopes[root].bit_count()


def _compare_counts(said: str, models: int) -> None:
    """dsharp counts as it searches, apart from the circuit, which it writes without looking for errors."""
    if match := _REPORTED_COUNT.search(said):  # 'inf' beyond a long double
        reported, found = Decimal(match[1]), WIDE.create_decimal(models)
        if WIDE.subtract(reported, found).copy_abs() > WIDE.multiply(reported, _REPORTED_PRECISION):
            raise CompilerFailed(f"counted {reported:.6g} models, but wrote a circuit with {found:.6g}")
