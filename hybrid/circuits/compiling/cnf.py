"""Compiles clauses to a circuit: simplifies them, and gives what is left to the compiler that suits it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hybrid.circuits.compiling import dsharp, sdd
from hybrid.circuits.compiling.process import CompilerFailed, Job
from hybrid.circuits.compiling.simplifying import simplify
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.text import CircuitError, Refusal

_INSTALL = {
    "pysdd": "PySDD, of the 'sdd' extra ('pip install pysdd')",
    "dsharp": "dsharp, of the 'problog' extra ('pip install problog')",
}
_ADVICE = "compile it with d4 or c2d, and load the .nnf file"

Compiler = Callable[[list[list[int]], int, Graph, Callable[[int], int], Job], int]


@dataclass(frozen=True)
class Settings:
    compiler: str | None
    max_seconds: float
    show: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.compiler not in (None, *_INSTALL):
            raise ValueError(f"compiler must be 'pysdd' or 'dsharp', not {self.compiler!r}")
        if not self.max_seconds > 0:
            raise ValueError(f"max_seconds must be above 0, not {self.max_seconds}")


def compile_cnf(clauses: list[list[int]], num_vars: int, path: Path, settings: Settings) -> tuple[Graph, int]:
    """The formula's graph and its root."""
    settings.show(f"simplifying {len(clauses):,} clauses")
    simplified = simplify(clauses)
    if simplified is None:
        return Graph(num_vars), FALSE
    graph, root = (
        _compile(simplified.clauses, num_vars, path, settings) if simplified.clauses else (Graph(num_vars), TRUE)
    )
    try:
        return graph, graph.conjoin([root, *(graph.literal(unit, 0) for unit in simplified.units)], 0)
    except Refusal as refusal:
        raise CircuitError(f"{path}: {refusal.cause}") from None


def _attempts(wanted: str | None, path: Path) -> tuple[list[tuple[str, Compiler]], list[str]]:
    """The compilers to try in turn, and those that are not installed.

    PySDD follows a tree decomposition, and wins on narrow formulas. dsharp propagates as it searches, and wins on most
    wide ones. The trial ends by size and not by time, so the choice is the same on every machine.
    """
    found = {"pysdd": sdd.find(), "dsharp": dsharp.find()}
    allowed = [wanted] if wanted else list(found)
    usable = [name for name in allowed if found[name]]
    missing = [_INSTALL[name] for name in allowed if not found[name]]
    if not usable:
        raise CircuitError(f"{path}: CNF needs {' or '.join(missing)}; or {_ADVICE}")
    whole: dict[str, tuple[str, Compiler]] = {
        "pysdd": ("PySDD", sdd.compile_clauses),
        "dsharp": ("dsharp", dsharp.compile_clauses),
    }
    if len(usable) == 1:
        return [whole[usable[0]]], missing
    return [("PySDD", partial(sdd.compile_clauses, trial=True)), whole["dsharp"], whole["pysdd"]], missing


def _compile(clauses: list[list[int]], num_vars: int, path: Path, settings: Settings) -> tuple[Graph, int]:
    attempts, missing = _attempts(settings.compiler, path)
    # The compilers allocate for each variable, so they get only those that occur.
    variables = sorted({abs(literal) for clause in clauses for literal in clause})
    dense = {sign * variable: sign * index for index, variable in enumerate(variables, 1) for sign in (1, -1)}
    original = {index: literal for literal, index in dense.items()}
    clauses = [[dense[literal] for literal in clause] for clause in clauses]
    failures: dict[str, str] = {}
    for name, compiler in attempts:
        if name in failures:
            continue
        with tempfile.TemporaryDirectory(prefix="hybrid-") as folder:
            graph, job = Graph(num_vars), Job(Path(folder), settings.max_seconds, settings.show)
            try:
                return graph, compiler(clauses, len(variables), graph, lambda literal: original.get(literal, 0), job)
            except sdd.Unsuited:
                continue
            except CompilerFailed as error:
                failures[name] = str(error)
            except FileNotFoundError:
                failures[name] = "wrote no circuit"
            except (Refusal, CircuitError) as error:  # they point into a file that the user never sees
                cause = error.cause if isinstance(error, Refusal) else str(error).rpartition(": ")[2]
                failures[name] = f"wrote a circuit that cannot be used ({cause})"
    causes = "; ".join(f"{name} {failure}" for name, failure in failures.items())
    raise CircuitError(f"{path}: {causes}: {''.join(f'try {other}, or ' for other in missing)}{_ADVICE}")
