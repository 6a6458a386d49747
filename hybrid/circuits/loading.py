"""Tells a circuit file's format by its content, and loads it."""

import itertools
import os
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.cnf import Settings, compile_cnf
from hybrid.circuits.compiling.process import MAX_SECONDS, status_line
from hybrid.circuits.determinism import refute_determinism
from hybrid.circuits.formats import saved
from hybrid.circuits.formats.c2d import read_c2d
from hybrid.circuits.formats.comments import read_comments, read_multiplier, warn_of_unread
from hybrid.circuits.formats.d4 import NODE_KINDS, read_d4
from hybrid.circuits.formats.dimacs import read_cnf, read_weights
from hybrid.circuits.formats.sdd import read_sdd
from hybrid.circuits.formats.weight_lines import WeightLines
from hybrid.circuits.graph import FALSE, Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.multiplied import MultipliedCircuit
from hybrid.circuits.text import CircuitError, Line, content_lines, naming, read_text, unexpected
from hybrid.weights.arguments import as_count
from hybrid.weights.table import WeightTable


def load(
    path: str | os.PathLike[str],
    num_vars: int | None = None,
    *,
    compiler: str | None = None,
    max_seconds: float = MAX_SECONDS,
    progress: bool = False,
) -> Circuit:
    """A circuit on the CPU, from a saved circuit, an .nnf file of c2d, dsharp or d4, an .sdd file or DIMACS CNF.

    `num_vars` defaults to the count in the header or the vtree, and for d4 to the largest variable in the file.
    The file's own weights, if it has any, are the circuit's `weights`.

    CNF needs the `sdd` or the `problog` extra. `compiler` may insist on "pysdd" or "dsharp", `max_seconds` is the time
    that each may take, and `progress` shows their state on standard error, if that is a terminal.
    """
    path = Path(path)
    num_vars = None if num_vars is None else as_count("num_vars", num_vars)
    with status_line(progress) as show, naming(path):
        settings = Settings(compiler, max_seconds, show)
        show(f"reading {path.name}")
        data = saved.contents(path)
        stored = saved.parse(data, path) if saved.is_saved(data) else _read_text(data, num_vars, path, settings)
    if num_vars not in (None, stored.layout.num_vars):
        raise CircuitError(
            f"{path}: the saved circuit has {stored.layout.num_vars} variables, but num_vars is {num_vars}"
        )
    if stored.extra is not None:
        doubt = "it holds a program, whose probabilities and names are left out: use load_program or hybrid infer"
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    circuit = MultipliedCircuit(stored.layout, stored.multiplier) if stored.multiplier else Circuit(stored.layout)
    circuit.weights, circuit.names, circuit.root_names = stored.weights, stored.names, stored.root_names
    return circuit


def _read_text(text: bytes, num_vars: int | None, path: Path, settings: Settings) -> saved.Saved:
    comments: list[Line] = []
    lines = content_lines(text, comments)
    first = next(lines, None)
    if first is None:
        raise CircuitError(f"{path}: the file is empty, or has only comments")
    if first[1][0] == b"p":
        weights = WeightLines(path)
        cnf = read_cnf(first, lines, weights, num_vars)
        num_vars = cnf.num_vars if num_vars is None else num_vars
        read_comments(comments, weights, cnf.num_vars)
        table, multiplier = weights.table(cnf.num_vars, num_vars), read_multiplier(comments, path)
        graph, root = compile_cnf(cnf.clauses, num_vars, path, settings)  # last, since it is the slow step
    else:
        graph, root = _read_compiled(first, lines, num_vars, path)
        refute_determinism(graph, root, graph.below(root))
        warn_of_unread(comments, path)
        table, multiplier = None, read_multiplier(comments, path)
    settings.show(f"laying out {len(graph.kinds):,} nodes")
    layout = lay_out(graph, FALSE if multiplier == 0 else root)
    return saved.Saved(layout, table, None, None, None, None if multiplier in (0, 1) else multiplier)


def load_weights(path: Path, num_vars: int) -> tuple[WeightTable | None, Decimal | None]:
    """The table and the multiplier of a file of weight lines, or of a CNF file. It must have one of them."""
    comments: list[Line] = []
    with naming(path):
        weights, declared = read_weights(path, content_lines(read_text(path), comments), num_vars)
        read_comments(comments, weights, declared)
        table, multiplier = weights.table(declared, num_vars), read_multiplier(comments, path)
    if table is None and multiplier is None:
        raise CircuitError(f"{path}: the file has no 'c p weight', 'c weights' or 'w' line")
    return table, multiplier


def _read_compiled(first: Line, rest: Iterator[Line], num_vars: int | None, path: Path) -> tuple[Graph, int]:
    lines = itertools.chain([first], rest)
    line, words = first
    if words[0] == b"nnf":
        return read_c2d(lines, num_vars, path)
    if words[0] == b"sdd":
        return read_sdd(lines, num_vars, path)
    if words[0] in NODE_KINDS:
        return read_d4(lines, num_vars)
    raise unexpected(line, words, "an 'nnf', 'sdd' or 'p cnf' header, or a d4 node such as 'o 1 0'")
