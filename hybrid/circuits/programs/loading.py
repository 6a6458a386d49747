"""Tells what kind of program a file holds, and compiles it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hybrid.circuits.compiling.process import MAX_SECONDS, status_line
from hybrid.circuits.formats.saved import contents, is_saved
from hybrid.circuits.programs.description import Compiled
from hybrid.circuits.programs.logic.compiling import Source
from hybrid.circuits.programs.networks.bif import read_bif
from hybrid.circuits.programs.networks.elimination import compile_network
from hybrid.circuits.programs.networks.network import checked
from hybrid.circuits.programs.networks.uai import read_uai
from hybrid.circuits.programs.program import Program
from hybrid.circuits.programs.storing import parse_program
from hybrid.circuits.text import CircuitError, Refusal

_READERS = {".bif": read_bif, ".uai": read_uai}
_OPENINGS = {
    ".bif": re.compile(r"(?:\s+|//.*|/\*(?s:.*?)\*/)*+(network|variable)\s[^{}().%]*\{"),
    ".uai": re.compile(r"(?:\s+|#.*)*+(BAYES|MARKOV)\s"),
}


def load_program(
    path: str | os.PathLike[str],
    *,
    allow_python: bool = False,
    queries: Iterable[str] | None = None,
    observe: Iterable[str] = (),
    learn_tables: bool = False,
    max_seconds: float = MAX_SECONDS,
    progress: bool = False,
) -> Program:
    """A program on the CPU, from a ProbLog file, a BIF or UAI network, or a file of `Program.save`.

    A ProbLog file can load other files, and through them run any Python code. That is refused without `allow_python`.
    `queries` replace the file's. `observe` names the derived atoms that will take evidence, such as "down(_)";
    otherwise the first call that names one compiles again. `learn_tables` makes each entry of a Bayesian network's
    tables a fact with a name. `max_seconds` limits the grounding of a ProbLog file, and then its compiling.
    """
    path, observe = Path(path), _as_names("observe", observe)
    queries = None if queries is None else _as_names("queries", queries)
    if not isinstance(allow_python, bool):
        raise TypeError(f"allow_python must be True or False, not {allow_python!r}")
    if not max_seconds > 0:
        raise ValueError(f"max_seconds must be above 0, not {max_seconds}")
    if is_saved(data := contents(path)):
        if queries is not None or learn_tables:
            raise ValueError(f"{path} is compiled already, so its queries and tables cannot be chosen")
        return Program(parse_program(data, path), observed=observe)
    text = _decoded(data, path)
    kind = next((kind for kind, opening in _OPENINGS.items() if opening.match(text)), path.suffix.lower())
    if kind in _READERS:
        with status_line(progress) as show:
            show("compiling the network")
            return Program(_compile_network(path, kind, text, queries, learn_tables), observed=observe)
    source = Source(path, os.path.abspath(path), text, allow_python, queries, max_seconds, progress)
    return Program(source.compile(observe), source, observe)


def _as_names(argument: str, names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must hold strings")
    return listed


def _decoded(data: bytes, path: Path) -> str:
    if b"\0" in data:
        raise CircuitError(f"{path}: this is neither text nor a saved program")
    if not data.strip():
        raise CircuitError(f"{path}: the file is empty")
    # A byte that is not UTF-8 does no harm in a comment, and in a name it stays apart from every other.
    return data.decode(errors="backslashreplace").replace("\r\n", "\n").replace("\r", "\n")


def _compile_network(path: Path, kind: str, text: str, queries: list[str] | None, learn_tables: bool) -> Compiled:
    try:
        network = checked(_READERS[kind](text))
        if learn_tables and not network.bayesian:
            raise ValueError("learn_tables is for Bayesian networks, and this is a Markov network")
        return compile_network(network, queries, learn_tables)
    except (ValueError, Refusal) as error:
        raise CircuitError(f"{path}: {error.cause if isinstance(error, Refusal) else error}") from None
