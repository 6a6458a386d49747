"""A circuit, and the questions that it answers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.circuits.layout import Layout
from hybrid.circuits.queries.evaluation import arguments, evaluate, refusing_gradient
from hybrid.circuits.queries.reference import is_bad_weight
from hybrid.runtime.devices import start_reading
from hybrid.runtime.faults import DataError, should_validate
from hybrid.weights.arguments import Data, as_tensor, check_tables
from hybrid.weights.table import WeightTable


class Circuit:
    """A decomposable, deterministic circuit over the variables 1 to `num_vars`. See `load` and `Formula.compile`.

    Its methods take the natural logs of each variable's two weights, [..., num_vars].
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.weights: WeightTable | None = None  # the file's own

    @property
    def num_vars(self) -> int:
        return self._layout.num_vars

    @property
    def device(self) -> torch.device:
        return self._layout.terms.device

    def to(self, device: torch.device | str | int) -> "Circuit":
        """The circuit on that device. This one stays where it is."""
        moved = Circuit(self._layout.to(torch.device(device)))
        if self.weights is not None:
            moved.weights = self.weights.to(device)
        return moved

    def log_wmc(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The log of the summed weight of all models, [...]. Where it is -inf, the gradient is 0."""
        return self._ask("count", log_true, log_false, validate)[0]

    def marginals(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The probability that each variable is true, given the formula, [..., num_vars]."""
        total, flows = self._ask("flows", log_true, log_false, validate, possible=True)
        return refusing_gradient(flows, total)[0].masked_fill(total.isneginf()[..., None], math.nan)

    def mpe(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> tuple[Tensor, Tensor]:
        """The heaviest model's log weight, [...], and its bool values, [..., num_vars]; -inf and False if none."""
        total, flows = self._ask("best", log_true, log_false, validate)
        return total, flows[0] > 0

    def probability(self, table: WeightTable, queries: Data, *, validate: bool | None = None) -> Tensor:
        """P(query | formula, the table's evidence), [...]. A query is an AND of literals, [..., k], padded with 0."""
        if not isinstance(table, WeightTable):
            raise TypeError(f"table must be a WeightTable, not {type(table).__name__}")
        queries = as_tensor("queries", queries, table.device, torch.int64)
        # Copies, since a query changes its table for a while. In float64, since two large logs are subtracted.
        tables = [each.to(torch.float64, copy=True) for each in (table.log_true, table.log_false)]
        given = self._ask("count", tables[0], tables[1], validate, possible=True)[0]
        with WeightTable(*tables).query(queries, validate=validate) as asked:
            joint = self._ask("count", asked.log_true, asked.log_false, False)[0]
        difference = joint - given
        rounding = difference.detach().clamp_min(0)  # above probability 1
        return (difference - rounding).exp().to(table.log_true.dtype)

    def _arguments(self, log_true: Tensor, log_false: Tensor, question: str = "flows") -> tuple[Any, ...]:
        """Those of the op, for `explain`."""
        return arguments(self._layout, log_true, log_false, question)

    def _ask(
        self, question: str, log_true: Tensor, log_false: Tensor, validate: bool | None, possible: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With `possible`, validation also refuses a row that has no model."""
        check_tables(log_true, log_false)
        if log_true.shape[-1] != self.num_vars:
            raise ValueError(f"log_true has {log_true.shape[-1]} variables, but the circuit has {self.num_vars}")
        if log_true.device != self.device:
            raise ValueError(f"log_true is on {log_true.device}, but the circuit is on {self.device}: use circuit.to")
        validating = should_validate(validate, log_true.device)
        # A look at the inputs mostly spares the host the wait for the result.
        may_fail = _start_check(log_true, log_false) if validating and not possible else None
        total, flows = evaluate(self._layout, log_true, log_false, question)
        suspect = may_fail() if may_fail else validating
        if suspect and (faulty := ~total.isfinite() if possible else is_bad_weight(total)).any():
            _raise_fault(log_true, log_false, total, faulty)
        return total, flows

    def __repr__(self) -> str:
        return f"Circuit(num_vars={self.num_vars}, nodes={self._layout.value_nodes}, device='{self.device}')"


def _start_check(log_true: Tensor, log_false: Tensor) -> Callable[[], bool]:
    """Whether the tables hold NaN, or a log so large that a sum may overflow."""
    if not log_true.numel():
        return lambda: False
    largest = start_reading(torch.maximum(log_true.detach(), log_false.detach()).max())
    return lambda: not largest() < torch.finfo(log_true.dtype).max / 2 / log_true.shape[-1]


def _raise_fault(log_true: Tensor, log_false: Tensor, total: Tensor, faulty: Tensor) -> None:
    for name, table in (("log_true", log_true), ("log_false", log_false)):
        if (bad := is_bad_weight(table)).any():
            index = bad.nonzero()[0].tolist()
            value = table[tuple(index)].item()
            raise DataError(f"{name}{index} is {value}, but a weight must be finite and not negative")
    index = faulty.nonzero()[0].tolist()
    row = f" in row {index}" if index else ""
    if total[tuple(index)].isneginf():
        raise DataError(f"the evidence{row} is impossible: no model of the circuit has a weight above 0")
    raise DataError(f"the log weights{row} are too large: their sum overflows {total.dtype}")
