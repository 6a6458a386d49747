"""A script that grounds a ProbLog program. It imports nothing of hybrid, and it changes ProbLog's classes.

In its result, a literal is the number of a node from 1, with a minus for its negation.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import problog
from problog.clausedb import ClauseDB
from problog.engine import DefaultEngine
from problog.errors import ProbLogError
from problog.formula import LogicFormula
from problog.logic import Term, Var, is_ground
from problog.program import ExtendedPrologFactory, PrologString

# ProbLog's libraries that only compute. Of the others, db opens files and aproblog changes what an answer means.
PURE_LIBRARIES = "aggregate apply assert builtin collect control cut lists record scope string"
UNSET = Term("$unset")

Json = dict[str, Any]


def forbid_loading(finish: Callable[[Json], NoReturn]) -> None:
    """Every goal that reads a file ends in one of two methods. A refusal exits, since try_call/1 catches anything."""
    folder = os.path.join(os.path.dirname(problog.__file__), "library")
    files = [name + suffix for name in PURE_LIBRARIES.split() for suffix in (".pl", ".py")]
    allowed = {os.path.realpath(os.path.join(folder, file)) for file in files}
    consult, load_module = ClauseDB.consult, ClauseDB.load_external_module

    def check(file: Any) -> None:
        if os.path.realpath(file) not in allowed:
            finish({"refused": str(file)})

    def checked_consult(database: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        check(database.resolve_filename(file))
        return consult(database, file, *args, **kwargs)

    def checked_load(database: Any, file: str) -> Any:
        check(file)
        return load_module(database, file)

    ClauseDB.consult, ClauseDB.load_external_module = checked_consult, checked_load


class LearnableFactory(ExtendedPrologFactory):
    """The variable in t(_)::fact would keep the fact from being ground."""

    def build_probabilistic(self, operand1: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_learnable(operand1):
            start, *rest = operand1.args or [Var("_")]
            operand1 = operand1.with_args(UNSET if str(start) == "_" else start, *rest)
        return super().build_probabilistic(operand1, *args, **kwargs)


def _is_learnable(probability: Any) -> bool:
    return isinstance(probability, Term) and probability.functor == "t"


def _number(probability: Any, name: str) -> float | None:
    value = probability.args[0] if _is_learnable(probability) else probability
    if value == UNSET:
        return None
    with contextlib.suppress(ProbLogError, TypeError, ValueError):
        if -1e-9 <= (number := float(value)) <= 1 + 1e-9:  # ProbLog's own allowance for rounding
            return min(max(number, 0.0), 1.0)
    raise ValueError(f"the probability of {name} is {probability}, not a number from 0 to 1")


class Grounding:
    def __init__(self, text: str, path: str) -> None:
        source = PrologString(text, factory=LearnableFactory(), source_root=os.path.dirname(path), source_files=[path])
        self.engine, self.formula = DefaultEngine(), LogicFormula()
        self.database = self.engine.prepare(source)
        self._words = set(re.findall(r"\w+", text))

    def solutions(self, functor: str, arity: int) -> list[Any]:
        found = self.engine.query(self.database, Term(functor, *[None] * arity))
        if not all(isinstance(term, Term) for terms in found for term in terms):
            raise ValueError(f"an argument of {functor}/{arity} is a variable that nothing binds")
        return found

    def ground(self, term: Any) -> dict[str, int | None]:
        """ProbLog's key for each instance of the term: a literal, 0 for true, or None for false."""
        self.formula.clear_labeled("asked")
        self.engine.ground(self.database, term, self.formula, label="asked")
        return {str(name): key for name, key in self.formula.get_names("asked")}

    def ground_named(self, name: str) -> dict[str, int | None]:
        """Nothing if the name looks mistyped. Only the program's own predicates run, since names come from data."""
        try:
            term = Term.from_string(name)
        except (ProbLogError, ValueError):
            return {}
        if type(term) is not Term or (node := self.database.find(term)) is None or not self.database.get_node(node):
            return {}
        found = self.ground(term)
        spelt_right = is_ground(term) and self._words.issuperset(re.findall(r"\b[^\W\d]\w*", name))
        return found if spelt_right or any(key is not None for key in found.values()) else {}

    def file_evidence(self) -> Iterator[tuple[Any, bool | None]]:
        stated = self.solutions("evidence", 2) + [(term, "true") for (term,) in self.solutions("evidence", 1)]
        values = {"true": True, "false": False, "none": None}
        for term, word in stated:
            if (text := str(word).lower()) not in values:
                raise ValueError(f"the evidence on {term} is {word}, not true, false or none")
            value = values[text]
            while term.is_negated() or term.signature in ("not/1", "\\+/1"):
                term, value = term.args[0], None if value is None else not value
            yield term, value

    def facts(self) -> list[Json]:
        """The probabilistic atoms, in the order of their clauses. A fact that grounding never reached has node 0."""
        clauses = {
            (node.group, node.choice) if type(node).__name__ == "choice" else index: (index, node)
            for index, node in self.database.enum_nodes()
            if type(node).__name__ in ("choice", "fact") and node.probability is not None
        }
        unreached, facts = dict(clauses), []
        for key, atom, kind in list(self.formula):
            if kind != "atom" or atom.is_extra:
                continue
            is_choice = isinstance(atom.identifier, tuple) and len(atom.identifier) == 3
            clause = atom.identifier[::2] if is_choice else atom.identifier
            index, node = clauses.get(clause, (len(self.database), None))  # None is for sample_uniform1/3
            head = _head(node, atom.identifier[1] if is_choice else ()) if node else Term("uniform")
            unreached.pop(clause, None)
            facts.append(
                {
                    "node": key,
                    "name": str(head),
                    "clause": index,
                    "instance": str(atom.identifier),
                    "probability": _number(atom.probability, str(head)),
                    "group": None if atom.group is None else str(atom.group),
                    "parameter": f"{index} {atom.probability.args[1:]}" if _is_learnable(atom.probability) else None,
                    "is_its_atom": node is not None and is_ground(head) and self.ground(head) == {str(head): key},
                }
            )
        heads = [(index, _head(node, None)) for index, node in unreached.values()]
        facts += [{"node": 0, "name": str(head), "clause": index} for index, head in heads if is_ground(head)]
        return sorted(facts, key=lambda fact: fact["clause"])

    def known_names(self) -> list[str]:
        names = [node.name for _, node, _ in self.formula] + [name for name, key in self.formula.get_names() if key]
        return sorted({str(name) for name in names if name is not None and not re.match(r"choice\(|body_", str(name))})


def _head(node: Any, bindings: tuple[Any, ...] | None) -> Any:
    if type(node).__name__ == "fact":
        return Term(node.functor, *node.args)
    head = node.functor.args[2]
    return head if bindings is None else head.apply(bindings).with_probability(None)


def ground(job: Json) -> Json:
    program = Grounding(job["text"], job["path"])
    queries: dict[str, int | None] = {}
    observed: dict[str, int | None] = {}
    evidence: dict[str, bool] = {}
    for (term,) in program.solutions("query", 1) if job["queries"] is None else ():
        queries |= program.ground(term)
    for term, value in program.file_evidence():
        observed |= (found := program.ground(term))
        for name in found if value is not None else ():
            if evidence.setdefault(name, bool(value)) != value:
                raise ValueError(f"the evidence is impossible: {name} is stated to be both true and false")
    for names, atoms in ((job["queries"] or [], queries), (job["observe"], observed)):
        for name in names:
            if not (found := program.ground_named(name)):
                return {"unknown": name, "known": program.known_names() + [fact["name"] for fact in program.facts()]}
            atoms |= found
    if program.database.has_data("semiring"):
        raise ValueError("the program sets a semiring of its own, but only probabilities are supported")

    facts, true = program.facts(), len(program.formula) + 1

    def literal(key: int | None) -> int:
        return -true if key is None else key or true

    gates = [[key, kind, [*map(literal, node.children)]] for key, node, kind in program.formula if kind != "atom"]
    return {
        "facts": facts,
        "gates": [*gates, [true, "conj", []]],
        "queries": {name: literal(key) for name, key in queries.items()},
        "observed": {name: literal(key) for name, key in observed.items()},
        "evidence": evidence,
    }


def main(job: Json, finish: Callable[[Json], NoReturn]) -> Json:
    if job["allow_python"]:
        os.chdir(job["folder"])  # what it loads may open files by relative paths
    else:
        forbid_loading(finish)
    try:
        return ground(job)
    except (ProbLogError, ValueError) as error:
        return {"error": str(error).replace(f" in {job['path']}", "").rstrip(".")}
