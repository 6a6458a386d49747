"""The answers of `hybrid count`, as JSON's fields and as tables."""

import math
from dataclasses import dataclass, field
from decimal import Context, Decimal
from typing import Any

from hybrid.circuits.formats.numbers import WIDE

DIGITS = 10

Row = dict[str, Any]


@dataclass
class Report:
    variables: int
    weights: str | None  # the file that gave them
    evidence: list[int]
    count: str | None = None  # with the evidence; text, since it may not fit a float
    log_count: float | None = None  # None below 0
    evidence_probability: str | None = None
    queries: list[Row] = field(default_factory=list)
    marginals: list[float] | None = None
    mpe: Row | None = None
    notes: list[str] = field(default_factory=list)
    multiplier: str | None = None
    names: list[str] | None = None  # of the variables
    root: str | None = None  # the one that was asked about
    roots: list[Row] = field(default_factory=list)  # in place of `count`, if there are several and none was chosen

    def tables(self) -> list[list[Row]]:
        facts = {
            "variables": self.variables,
            "weights": self.weights or "all 1",
            "multiplier": self.multiplier,
            "root": self.root,
            "evidence": self.evidence or None,
            "count": self.count,
            "log count": _digits(self.log_count),
            "probability of the evidence": self.evidence_probability,
            "weight of the heaviest model": self.mpe and self.mpe["weight"],
            "heaviest model": self.mpe and self.mpe["literals"],
        }
        tables: list[list[Row]] = [
            [{"item": item, "value": _spaced(value)} for item, value in facts.items() if value is not None],
            [{"query": row["literals"], "probability": _digits(row["probability"])} for row in self.queries],
            [
                {"variable": index + 1, "name": self.names and self.names[index], "marginal": _digits(marginal)}
                for index, marginal in enumerate(self.marginals or ())
            ],
            [{**row, "log_count": _digits(row["log_count"])} for row in self.roots],
        ]
        return [rows for rows in tables if rows]


def _digits(value: float | None) -> str | None:
    return None if value is None else f"{value:.{DIGITS}g}"


def _spaced(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def exp_text(log: float) -> str:
    """exp(log) at any magnitude, without the digits that a large log cannot carry."""
    if log == -math.inf:
        return "0"
    digits = max(1, min(DIGITS, 14 - len(f"{abs(log):.0f}")))
    return decimal_text(Decimal(log).exp(WIDE), digits)


def decimal_text(value: Decimal, digits: int = DIGITS) -> str:
    value = value.normalize(Context(prec=digits, Emin=WIDE.Emin, Emax=WIDE.Emax)) or Decimal(0)  # not -0
    return f"{value:f}" if -5 <= value.adjusted() < digits else f"{value:e}"
