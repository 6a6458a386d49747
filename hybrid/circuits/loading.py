"""Tells a circuit file's format by its content, and loads it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.cnf import compile_cnf
from hybrid.circuits.determinism import refute_determinism
from hybrid.circuits.formats.c2d import read_c2d
from hybrid.circuits.formats.d4 import NODE_KINDS, read_d4
from hybrid.circuits.formats.dimacs import read_cnf, read_comments, read_weights
from hybrid.circuits.formats.sdd import read_sdd
from hybrid.circuits.formats.weight_lines import WeightLines
from hybrid.circuits.graph import Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.text import CircuitError, Line, content_lines, naming, read_text, unexpected
from hybrid.weights.arguments import as_count
from hybrid.weights.table import WeightTable


def load(path: str | os.PathLike[str], num_vars: int | None = None) -> Circuit:
    """A circuit on the CPU, from a c2d, dsharp or d4 .nnf file, an .sdd file or DIMACS CNF, plain or gzipped.

    `num_vars` defaults to the count in the header or the vtree, and for d4 to the largest variable in the file.
    CNF needs the `sdd` extra. The file's own weights, if it has any, are the circuit's `weights`.
    """
    path = Path(path)
    num_vars = None if num_vars is None else as_count("num_vars", num_vars)
    comments: list[Line] = []
    weights = WeightLines(path)
    with naming(path):
        lines = content_lines(read_text(path), comments)
        first = next(lines, None)
        if first is None:
            raise CircuitError(f"{path}: the file is empty, or has only comments")
        if first[1][0] == b"p":
            cnf = read_cnf(first, lines, weights, num_vars)
            graph = Graph(cnf.num_vars if num_vars is None else num_vars)
            read_comments(comments, weights, cnf.num_vars)
            table = weights.table(cnf.num_vars, graph.num_vars)  # its errors come before the slow step
            root = compile_cnf(cnf.clauses, graph, path)
        else:
            graph, root = _read_compiled(first, lines, num_vars, path)
            refute_determinism(graph, root, graph.below(root))
            table = None
    circuit = Circuit(lay_out(graph, root))
    circuit.weights = table
    return circuit


def load_weights(path: Path, num_vars: int) -> WeightTable:
    """The table of a file of weight lines, or of a weighted CNF file."""
    comments: list[Line] = []
    with naming(path):
        weights, declared = read_weights(path, content_lines(read_text(path), comments), num_vars)
        read_comments(comments, weights, declared)
        table = weights.table(declared, num_vars)
    if table is None:
        raise CircuitError(f"{path}: the file has no 'c p weight', 'c weights' or 'w' line")
    return table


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
