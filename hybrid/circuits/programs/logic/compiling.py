"""From the text of a ProbLog program to its circuit."""

import collections
import importlib.util
import json
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.process import CompilerFailed, Job, run, status_line
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.programs.description import Compiled, Description, Disjunction
from hybrid.circuits.programs.names import unknown
from hybrid.circuits.text import CircuitError, Refusal

Json = dict[str, Any]


@dataclass(frozen=True)
class Source:
    path: Path
    location: str  # absolute, for the files that it loads: the working folder may change before it compiles again
    text: str
    allow_python: bool
    queries: Sequence[str] | None
    max_seconds: float
    progress: bool

    def compile(self, observe: Sequence[str]) -> Compiled:
        if not all(map(importlib.util.find_spec, ("problog", "pysdd"))):
            raise CircuitError(f"{self.path}: ProbLog needs the 'problog' extra: run 'pip install problog pysdd'")
        with tempfile.TemporaryDirectory(prefix="hybrid-") as folder, status_line(self.progress) as show:
            job = Job(Path(folder), self.max_seconds, show)
            description, task = _number_variables(self._ground(observe, job), self.path)
            sdds = self._run("PySDD", "sdds.py", task, job)
            show("laying out the circuit")
            graph = Graph(task["num_vars"])
            try:
                return Compiled(Circuit(lay_out(graph, _add_nodes(graph, sdds))), description)
            except Refusal as refusal:
                raise CircuitError(f"{self.path}: {refusal.cause}") from None

    def _run(self, name: str, script: str, task: Json, job: Job) -> Json:
        """In a process of its own: grounding may never end, and libsdd exits on an error and ignores Ctrl-C."""
        (job.folder / "job.json").write_text(json.dumps(task | {"packages": [*map(os.path.abspath, sys.path)]}))
        scripts = [str(Path(__file__).with_name(each)) for each in ("launcher.py", script)]
        try:
            run(name, [sys.executable, "-P", "-X", "utf8", *scripts], job)
            result = json.loads((job.folder / "result.json").read_text())
        except CompilerFailed as failure:
            raise CircuitError(f"{self.path}: {name} {failure}") from None
        except FileNotFoundError:
            raise CircuitError(f"{self.path}: {name} ended without a result") from None
        (job.folder / "result.json").unlink()
        if "error" in result:
            raise CircuitError(f"{self.path}: {' '.join(result['error'].split())[:500]}")
        return result

    def _ground(self, observe: Sequence[str], job: Job) -> Json:
        task = {
            "text": self.text,
            "path": self.location,
            "folder": os.getcwd(),
            "allow_python": self.allow_python,
            "queries": self.queries,
            "observe": observe,
        }
        ground = self._run("grounding", "grounder.py", task, job)
        if "refused" in ground:
            raise CircuitError(
                f"{self.path}: the program loads {ground['refused']}, and what it loads can run any Python code: "
                "if you trust it, pass allow_python=True, or --allow-python"
            )
        if "unknown" in ground:
            raise ValueError(unknown(ground["unknown"], "atom", ground["known"]))
        return ground


def _number_variables(ground: Json, path: Path) -> tuple[Description, Json]:
    """The description, and the task for sdds.py."""
    facts = [fact for fact in ground["facts"] if fact["node"]]
    by_group = collections.defaultdict(list)
    for fact in facts:
        by_group[fact["group"] or fact["node"]].append(fact)
    leaves = [group[0] for group in by_group.values() if len(group) == 1]
    description = Description(list(ground["queries"]), len(leaves), evidence=ground["evidence"])

    def new_variable(probability: float | None) -> int:
        description.probabilities.append(probability)
        return len(description.probabilities)

    variables = {fact["node"]: new_variable(fact["probability"]) for fact in leaves}
    for group in by_group.values():
        if len(group) > 1:
            variables |= {fact["node"]: new_variable(fact["probability"]) for fact in group}
            outcomes = [variables[fact["node"]] for fact in group]
            description.disjunctions.append(Disjunction(outcomes, new_variable(_rest(group, path))))
    _name_facts(description, ground["facts"], variables)

    description.atoms = {fact["name"]: variables[fact["node"]] for fact in facts if fact["is_its_atom"]}
    derived = [name for name in ground["observed"] if name not in description.atoms]
    description.atoms |= {name: variable for variable, name in enumerate(derived, len(description.probabilities) + 1)}
    return description, {
        "num_vars": max(1, len(description.probabilities) + len(derived)),  # PySDD needs one
        "variables": list(variables.items()),
        "disjunctions": [[*outcomes, rest] for outcomes, rest in description.disjunctions],
        "indicators": [(description.atoms[name], ground["observed"][name]) for name in derived],
        "gates": ground["gates"],
        "queries": list(ground["queries"].values()),
    }


def _rest(group: list[Json], path: Path) -> float:
    total = math.fsum(fact["probability"] or 0 for fact in group)
    if total > 1 + 1e-6:
        name = group[0]["name"]
        raise CircuitError(f"{path}: the probabilities of {name} and its alternatives sum to {total:g}, over 1")
    return 1 - total if 1 - total > len(group) * math.ulp(1) else 0.0  # rounding must not make "none" possible


def _name_facts(description: Description, facts: list[Json], variables: dict[int, int]) -> None:
    """Facts with the same head become head#1, head#2 and so on, in the order of their clauses."""
    by_head = collections.defaultdict(list)
    for fact in facts:
        by_head[fact["name"]].append(fact)
    parameters = collections.defaultdict(list)
    for head, namesakes in by_head.items():
        for count, fact in enumerate(sorted(namesakes, key=lambda fact: (fact["clause"], fact.get("instance"))), 1):
            name = head if len(namesakes) == 1 else f"{head}#{count}"
            description.facts[name] = variables.get(fact["node"], 0)
            if fact.get("parameter"):
                parameters[fact["parameter"]].append(name)
    description.learnable = list(parameters.values())


def _add_nodes(graph: Graph, sdds: Json) -> list[int]:
    nodes = [FALSE, TRUE]
    for node in sdds["nodes"]:
        if isinstance(node, int):
            nodes.append(graph.literal(node, 0))
        else:
            nodes.append(graph.disjoin([(nodes[prime], nodes[sub]) for prime, sub in node], 0))
    return [nodes[root] for root in sdds["roots"]]
