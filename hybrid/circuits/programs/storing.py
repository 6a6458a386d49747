"""A saved program: a saved circuit whose `extra` section holds the description."""

import dataclasses
import typing
from pathlib import Path
from typing import Any

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.formats import saved
from hybrid.circuits.programs.description import Compiled, Description, Disjunction
from hybrid.circuits.text import CircuitError

FORMAT, VERSION = "hybrid.program", 1


def write_program(path: Path, compiled: Compiled) -> None:
    extra = {FORMAT: VERSION, "description": dataclasses.asdict(compiled.description)}
    saved.write(path, compiled.circuit._layout, extra=extra)


def parse_program(data: bytes, path: Path) -> Compiled:
    stored = saved.parse(data, path)
    if not isinstance(stored.extra, dict) or FORMAT not in stored.extra:
        raise CircuitError(f"{path}: it holds a circuit, but no program: use circuits.load, or hybrid count")
    if (version := stored.extra[FORMAT]) != VERSION:
        raise CircuitError(f"{path}: its program has version {version!r:.20}, and this hybrid reads only {VERSION}")
    fields, kinds = stored.extra.get("description"), typing.get_type_hints(Description)
    if (
        not isinstance(fields, dict)
        or fields.keys() != kinds.keys()
        or not all(_is(fields[n], kinds[n]) for n in kinds)
    ):
        raise CircuitError(f"{path}: the description of its program is malformed")
    description = Description(**fields)
    description.disjunctions = [Disjunction(*each) for each in fields["disjunctions"]]
    circuit = Circuit(stored.layout)
    if not _fits(description, circuit):
        raise CircuitError(f"{path}: the description of its program does not fit its circuit")
    return Compiled(circuit, description)


def _is(value: Any, kind: Any) -> bool:
    """Whether JSON's value has the type of one of Description's fields."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Disjunction:
        return type(value) is list and len(value) == 2 and _is(value[0], list[int]) and _is(value[1], int)
    if origin in (list, dict):
        return type(value) is origin and all(
            _is(item, parts[-1]) for item in (value if origin is list else value.values())
        )
    return type(value) in (parts or (kind,))


def _fits(program: Description, circuit: Circuit) -> bool:
    weighted = len(program.probabilities)
    choices = [each for outcomes, rest in program.disjunctions for each in (*outcomes, *[rest] * bool(rest))]
    return (
        circuit.num_roots == 1 + len(program.queries) == 1 + len(set(program.queries))
        and 0 <= program.num_leaves <= weighted <= circuit.num_vars
        and all(probability is None or 0 <= probability <= 1 for probability in program.probabilities)
        and all(program.num_leaves < choice <= weighted for choice in choices)
        and len(set(choices)) == len(choices)
        and len({bool(rest) for _, rest in program.disjunctions}) < 2
        and all(0 <= variable <= weighted for variable in program.facts.values())
        and all(1 <= variable <= circuit.num_vars for variable in program.atoms.values())
        and all(f"{name}={state}" in program.atoms for name, states in program.states.items() for state in states)
        and program.evidence.keys() <= program.atoms.keys()
    )
