"""What `hybrid count` does: a file and typed questions in, a report out."""

import math
import re
import sys
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from torch import Tensor

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.process import MAX_SECONDS
from hybrid.circuits.count_report import DIGITS, Report, Row, decimal_text, exp_text
from hybrid.circuits.formats.numbers import ONE, WIDE, log_of
from hybrid.circuits.formats.signed_weights import SignedWeights
from hybrid.circuits.formats.weight_lines import unit_table
from hybrid.circuits.loading import load, load_weights
from hybrid.circuits.multiplied import MultipliedCircuit
from hybrid.runtime.devices import chosen_device
from hybrid.weights.table import WeightTable

_LOG_SMALLEST = math.log(sys.float_info.min)
_LOG_CANCELLING = (DIGITS - sys.float_info.dig) * math.log(10)  # what a sum may lose before the shown digits suffer


def count(
    path: Path,
    *,
    weights: Path | None = None,
    evidence: Sequence[str] = (),
    queries: Sequence[str] = (),
    marginals: bool = False,
    mpe: bool = False,
    root: str | None = None,
    num_vars: int | None = None,
    device: str | None = None,
    compiler: str | None = None,
    max_seconds: float = MAX_SECONDS,
    progress: bool = False,
) -> Report:
    observed = [literal for text in evidence for literal in _literals("--evidence", text)]
    asked = [_literals("--query", text) for text in queries]
    device = chosen_device(device)
    if weights is not None:
        weights.stat()  # a mistyped name should not wait for the compiler
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        loaded = load(path, num_vars, compiler=compiler, max_seconds=max_seconds, progress=progress)
        table, multiplier, source = _weigh(loaded, path, weights)
    _check_literals(observed, asked, loaded.num_vars)
    circuit, table = Circuit(loaded._layout).to(device), table.to(device)  # the multiplier is applied here, in decimal
    report = Report(circuit.num_vars, None if source is None else str(source), observed, names=loaded.names)
    report.notes = [str(doubt.message) for doubt in doubts]
    report.multiplier = None if multiplier == 1 else decimal_text(multiplier)
    labels = loaded.root_names or [str(number) for number in range(1, (circuit.num_roots or 1) + 1)]
    chosen = _chosen_root(labels, root)

    has_questions = bool(asked or marginals or mpe)
    if isinstance(table, SignedWeights):
        if has_questions:
            cause = "some weights are negative, so there are no probabilities"
            raise ValueError(f"{source}: {cause}, and --query, --marginals and --mpe have no answer")
        rows = _signed_counts(circuit, table, multiplier, chosen, report)
    else:
        rows = _counts(circuit, table, multiplier, chosen, observed)
    if chosen is None:
        if has_questions:
            raise ValueError(
                f"{path} has {len(labels)} roots: choose one with --root for --query, --marginals and --mpe"
            )
        report.roots = [{"root": label, **row} for label, row in zip(labels, rows, strict=True)]
        return report
    report.root = None if circuit.num_roots is None else labels[chosen]
    vars(report).update(rows[0])
    if not has_questions:
        return report
    if report.count == "0":
        cause = "the formula has no model" if report.evidence_probability is None else "the evidence leaves no model"
        raise ValueError(f"{path}: {cause} with a weight above 0, so --query, --marginals and --mpe have no answer")
    _answer(circuit, table, chosen, asked, marginals, mpe, report)
    return report


def _weigh(circuit: Circuit, path: Path, weights: Path | None) -> tuple[WeightTable, Decimal, Path | None]:
    """The table, the multiplier, and the file of the table. Each that `weights` has replaces the circuit's own."""
    table, multiplier = (None, None) if weights is None else load_weights(weights, circuit.num_vars)
    if multiplier is None:
        multiplier = circuit.multiplier if isinstance(circuit, MultipliedCircuit) else ONE
    if table is not None:
        return table, multiplier, weights
    if circuit.weights is not None:
        return circuit.weights, multiplier, path
    return unit_table(circuit.num_vars), multiplier, None


def _chosen_root(labels: list[str], root: str | None) -> int | None:
    if root is None:
        return 0 if len(labels) == 1 else None
    if root in labels:
        return labels.index(root)
    if re.fullmatch("[0-9]{1,18}", root) and 1 <= int(root) <= len(labels):
        return int(root) - 1
    raise ValueError(f"--root takes a name, such as {labels[0]!r}, or a number from 1 to {len(labels)}; not {root!r}")


def _observe(true: Tensor, false: Tensor, observed: list[int], zero: float) -> None:
    false[[literal - 1 for literal in observed if literal > 0]] = zero
    true[[-literal - 1 for literal in observed if literal < 0]] = zero


def _by_root(totals: Tensor, chosen: int | None) -> list[float]:
    values = totals.reshape(-1).tolist()
    return values if chosen is None else [values[chosen]]


def _counts(
    circuit: Circuit, table: WeightTable, multiplier: Decimal, chosen: int | None, observed: list[int]
) -> list[Row]:
    """The table keeps the evidence."""
    logs = priors = _by_root(circuit.log_wmc(table.log_true, table.log_false), chosen)
    if observed:
        _observe(table.log_true, table.log_false, observed, -math.inf)
        logs = _by_root(circuit.log_wmc(table.log_true, table.log_false), chosen)
    rows = []
    for log, prior in zip(logs, priors, strict=True):
        share = exp_text(log - prior) if observed and multiplier and prior > -math.inf else None
        log += log_of(multiplier.copy_abs())
        sign = "-" if multiplier < 0 and log > -math.inf else ""
        rows.append({"count": sign + exp_text(log), "log_count": None if sign else log, "evidence_probability": share})
    return rows


def _signed_counts(
    circuit: Circuit, table: SignedWeights, multiplier: Decimal, chosen: int | None, report: Report
) -> list[Row]:
    _observe(table.true, table.false, report.evidence, 0)
    totals = _by_root(circuit.wmc(table.true, table.false, validate=False), chosen)
    bounds = _by_root(circuit.log_wmc(table.true.abs().log(), table.false.abs().log()), chosen)
    rows = []
    for total, log_bound in zip(totals, bounds, strict=True):
        log_size = math.log(abs(total)) if total else -math.inf
        underflows = log_size < _LOG_SMALLEST and (
            total != 0 or -math.inf < log_bound < _LOG_SMALLEST - _LOG_CANCELLING
        )
        if underflows or not math.isfinite(total):
            cause = f"the count is outside float64 (without the signs it is {exp_text(log_bound)})"
            raise ValueError(
                f"{report.weights}: {cause}, and with negative weights it must be inside: scale the weights"
            )
        if log_size < log_bound + _LOG_CANCELLING:
            unsigned = exp_text(log_bound + log_of(multiplier.copy_abs()))
            report.notes.append(
                f"terms cancel: without the signs the count is {unsigned}, and it may be off by 1e-15 of that"
            )
        value = WIDE.multiply(Decimal(total), multiplier)
        rows.append({"count": decimal_text(value), "log_count": None if value < 0 else log_of(value)})
    return rows


def _answer(
    circuit: Circuit, table: WeightTable, root: int, asked: list[list[int]], marginals: bool, mpe: bool, report: Report
) -> None:
    """Without validation, which would refuse another root that has no model."""
    roots, logs = circuit.num_roots or 1, (table.log_true, table.log_false)
    if asked:
        width = max(map(len, asked))
        answers = circuit.probability(table, [query + [0] * (width - len(query)) for query in asked], validate=False)
        shares = answers.reshape(-1, roots)[:, root].tolist()
        report.queries = [{"literals": query, "probability": p} for query, p in zip(asked, shares, strict=True)]
    if marginals:
        report.marginals = circuit.marginals(*logs, validate=False).reshape(roots, circuit.num_vars)[root].tolist()
    if mpe:
        log_weights, values = circuit.mpe(*logs, validate=False)
        report.mpe = _model(
            log_weights.reshape(roots)[root].item(), values.reshape(roots, circuit.num_vars)[root].tolist()
        )


def _literals(option: str, text: str) -> list[int]:
    words = text.replace("\N{MINUS SIGN}", "-").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[+-]?[0-9]{1,18}", word) and int(word) for word in words):
        raise ValueError(f"{option} takes variables from 1, with a minus for false, such as 1 -3; not {text!r}")
    return list(map(int, words))


def _model(log_weight: float, values: list[bool]) -> Row:
    literals = [variable if value else -variable for variable, value in enumerate(values, 1)]
    return {"weight": exp_text(log_weight), "log_weight": log_weight, "literals": literals}


def _check_literals(observed: list[int], asked: list[list[int]], num_vars: int) -> None:
    for option, literals in (("--evidence", observed), *(("--query", query) for query in asked)):
        if abs(literal := max(literals, key=abs, default=0)) > num_vars:
            raise ValueError(f"{option} names variable {abs(literal)}, but the circuit has {num_vars} variables")
    if both := set(observed) & {-literal for literal in observed}:
        raise ValueError(f"--evidence has both {max(both)} and {-max(both)}")
