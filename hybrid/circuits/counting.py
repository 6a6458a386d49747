"""What `hybrid count` does: a file and typed questions in, a report out."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Context, Decimal
from pathlib import Path
from typing import Any

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.formats.weight_lines import WIDE, unit_table
from hybrid.circuits.loading import load, load_weights
from hybrid.runtime.devices import chosen_device
from hybrid.weights.table import WeightTable

DIGITS = 10

Row = dict[str, Any]


@dataclass
class Report:
    variables: int
    weights: str | None  # the file that gave them
    evidence: list[int]
    count: str  # with the evidence; text, since it may not fit a float
    log_count: float
    evidence_probability: str | None = None
    queries: list[Row] = field(default_factory=list)
    marginals: list[float] | None = None
    mpe: Row | None = None
    notes: list[str] = field(default_factory=list)

    def tables(self) -> list[list[Row]]:
        facts = {
            "variables": self.variables,
            "weights": self.weights or "all 1",
            "evidence": self.evidence or None,
            "count": self.count,
            "log count": f"{self.log_count:.{DIGITS}g}",
            "probability of the evidence": self.evidence_probability,
            "weight of the heaviest model": self.mpe and self.mpe["weight"],
            "heaviest model": self.mpe and self.mpe["literals"],
        }
        tables: list[list[Row]] = [
            [{"item": item, "value": _spaced(value)} for item, value in facts.items() if value is not None],
            [{"query": row["literals"], "probability": f"{row['probability']:.{DIGITS}g}"} for row in self.queries],
            [{"variable": v, "marginal": f"{p:.{DIGITS}g}"} for v, p in enumerate(self.marginals or (), 1)],
        ]
        return [rows for rows in tables if rows]


def _spaced(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def exp_text(log: float) -> str:
    """exp(log) at any magnitude, without the digits that a large log cannot carry."""
    if log == -math.inf:
        return "0"
    digits = max(1, min(DIGITS, 14 - len(f"{abs(log):.0f}")))
    value = Decimal(log).exp(Context(prec=digits, Emin=WIDE.Emin, Emax=WIDE.Emax)).normalize(WIDE)
    return f"{value:f}" if -5 <= value.adjusted() < digits else f"{value:e}"


def _literals(option: str, text: str) -> list[int]:
    words = text.replace("\N{MINUS SIGN}", "-").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[+-]?[0-9]{1,18}", word) and int(word) for word in words):
        raise ValueError(f"{option} takes variables from 1, with a minus for false, such as 1 -3; not {text!r}")
    return list(map(int, words))


def _load(path: Path, weights: Path | None, num_vars: int | None) -> tuple[Circuit, WeightTable, Path | None]:
    if weights is not None:
        weights.stat()  # a mistyped name should not wait for the compiler
    circuit = load(path, num_vars)
    if weights is not None:
        return circuit, load_weights(weights, circuit.num_vars), weights
    if circuit.weights is not None:
        return circuit, circuit.weights, path
    return circuit, unit_table(circuit.num_vars), None


def count(
    path: Path,
    *,
    weights: Path | None = None,
    evidence: Sequence[str] = (),
    queries: Sequence[str] = (),
    marginals: bool = False,
    mpe: bool = False,
    num_vars: int | None = None,
    device: str | None = None,
) -> Report:
    observed = [literal for text in evidence for literal in _literals("--evidence", text)]
    asked = [_literals("--query", text) for text in queries]
    device = chosen_device(device)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        circuit, table, source = _load(path, weights, num_vars)
    _check_literals(observed, asked, circuit.num_vars)
    circuit, table = circuit.to(device), table.to(device)

    log_count = log_prior = circuit.log_wmc(table.log_true, table.log_false).item()
    if observed:
        table.log_false[[literal - 1 for literal in observed if literal > 0]] = -math.inf
        table.log_true[[-literal - 1 for literal in observed if literal < 0]] = -math.inf
        log_count = circuit.log_wmc(table.log_true, table.log_false).item()
    if log_count == -math.inf and (asked or marginals or mpe):
        cause = "the formula has no model" if log_prior == -math.inf else "the evidence leaves no model"
        raise ValueError(f"{path}: {cause} with a weight above 0, so --query, --marginals and --mpe have no answer")

    report = Report(circuit.num_vars, None if source is None else str(source), observed, exp_text(log_count), log_count)
    report.notes = [str(doubt.message) for doubt in doubts]
    if observed and log_prior > -math.inf:
        report.evidence_probability = exp_text(log_count - log_prior)
    if asked:
        width = max(map(len, asked))
        answers = circuit.probability(table, [query + [0] * (width - len(query)) for query in asked]).tolist()
        report.queries = [{"literals": query, "probability": p} for query, p in zip(asked, answers, strict=True)]
    if marginals:
        report.marginals = circuit.marginals(table.log_true, table.log_false).tolist()
    if mpe:
        log_weight, values = circuit.mpe(table.log_true, table.log_false)
        report.mpe = _model(log_weight.item(), values.tolist())
    return report


def _model(log_weight: float, values: list[bool]) -> Row:
    literals = [variable if value else -variable for variable, value in enumerate(values, 1)]
    return {"weight": exp_text(log_weight), "log_weight": log_weight, "literals": literals}


def _check_literals(observed: list[int], asked: list[list[int]], num_vars: int) -> None:
    for option, literals in (("--evidence", observed), *(("--query", query) for query in asked)):
        if abs(literal := max(literals, key=abs, default=0)) > num_vars:
            raise ValueError(f"{option} names variable {abs(literal)}, but the circuit has {num_vars} variables")
    if both := set(observed) & {-literal for literal in observed}:
        raise ValueError(f"--evidence has both {max(both)} and {-max(both)}")
