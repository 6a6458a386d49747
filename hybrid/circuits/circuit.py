"""A circuit, and the questions that it answers."""

import copy
import math
import os
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from hybrid.circuits.formats import saved
from hybrid.circuits.layout import Layout
from hybrid.circuits.queries.evaluation import arguments, differentiable, evaluate
from hybrid.circuits.queries.semirings import QUESTIONS, SAMPLES_A_ROW
from hybrid.circuits.queries.validation import cannot_fail, check_totals, is_long
from hybrid.runtime.faults import should_validate
from hybrid.weights.arguments import Data, as_count, as_tensor, check_tables
from hybrid.weights.table import WeightTable


@runtime_checkable
class Event(Protocol):
    """What a `Formula` is to `Circuit.probability`."""

    def disjoint_queries(self) -> list[list[int]]: ...


class Circuit:
    """A decomposable, deterministic circuit over the variables 1 to `num_vars`. See `load` and `compile`.

    Its methods take each variable's two weights, [..., num_vars], as natural logs except in `wmc`. With several
    roots, each answer has a dimension for them after those of the rows.
    """

    weights: WeightTable | None = None  # the file's own
    names: list[str] | None = None  # of the variables
    root_names: list[str] | None = None

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def num_vars(self) -> int:
        return self._layout.num_vars

    @property
    def num_roots(self) -> int | None:
        """None for a circuit of one formula, whose answers have no dimension of roots."""
        return self._layout.num_roots

    @property
    def device(self) -> torch.device:
        return self._layout.terms.device

    def to(self, device: torch.device | str | int) -> "Circuit":
        """The circuit on that device. This one stays where it is."""
        moved = copy.copy(self)
        moved._layout = self._layout.to(torch.device(device))
        if self.weights is not None:
            moved.weights = self.weights.to(device)
        return moved

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the circuit, its weights and its names to a file that `load` reads, atomically."""
        saved.write(path, self._layout, self.weights, self.names, self.root_names)

    def log_wmc(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The log of the summed weight of all models, [...]. Where it is -inf, the gradient is 0."""
        return self._ask("count", log_true, log_false, validate)[0]

    def wmc(self, true: Tensor, false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The summed weight of all models, [...], from plain weights of any sign. Its slopes are right at 0 too."""
        return self._ask("wmc", true, false, validate)[0]

    def marginals(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The probability that each variable is true, given the formula, [..., num_vars]."""
        total, flows = self._ask("flows", log_true, log_false, validate, possible=True)
        return flows[0].masked_fill(total.isneginf()[..., None], math.nan)

    def mpe(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> tuple[Tensor, Tensor]:
        """The heaviest model's log weight, [...], and its bool values, [..., num_vars]; -inf and False if none."""
        total, flows = self._ask("best", log_true, log_false, validate)
        return total, flows[0] > 0

    def entropy(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        """The entropy in nats, [...], of the models, when each has a probability in proportion to its weight."""
        self._check_tables(log_true, log_false)
        # In float64 and with each larger weight made 1, since two logs are subtracted.
        logs = torch.stack([log_true, log_false]).double()
        logs = logs - logs.detach().amax(0).nan_to_num(0, 0, 0)
        total, flows = self._ask("flows", logs[0], logs[1], validate, possible=True)
        logs = logs.masked_fill(logs.isneginf(), 0)
        mean = (flows * (logs if self.num_roots is None else logs.unsqueeze(-2))).sum((0, -1))
        entropy = (total - mean).masked_fill(total.isneginf(), math.nan)
        return (entropy - entropy.detach().clamp_max(0)).to(log_true.dtype)

    def sample(
        self,
        log_true: Tensor,
        log_false: Tensor,
        n: int,
        *,
        generator: torch.Generator | None = None,
        validate: bool | None = None,
    ) -> Tensor:
        """`n` models for each row, bool [n, ..., num_vars], drawn independently and in proportion to their weights."""
        self._check_tables(log_true, log_false)
        n = as_count("n", n)
        groups = max(1, -(-n // SAMPLES_A_ROW))
        tables = [self._for_each_root(each.detach().double()) for each in (log_true, log_false)]
        true, false = (each.expand(groups, *each.shape) for each in tables)
        where = self.device if generator is None else generator.device
        seeds = torch.randint(2**63 - 1, true.shape[:-1], generator=generator, device=where).to(self.device)
        totals, models = evaluate(self._layout, true, false, "sample", seeds)
        if should_validate(validate, self.device):
            check_totals(totals[0], log_true, log_false, logs=True, possible=True)
        words = models[0].masked_fill(~totals.isfinite()[..., None], 0).contiguous()
        octets = words.unsqueeze(-1).view(torch.uint8).movedim(-1, 1).flatten(0, 1)[: -(-n // 8)]
        masks = (1 << torch.arange(8, dtype=torch.uint8, device=self.device)).view(8, *[1] * (words.dim() - 1))
        return (octets.unsqueeze(1) & masks).flatten(0, 1)[:n].ne(0).contiguous()

    def probability(self, table: WeightTable, queries: Data | Event, *, validate: bool | None = None) -> Tensor:
        """P(query | formula, the table's evidence), [...].

        A query is an AND of literals, [..., k], padded with 0, or one `Formula`.
        """
        if not isinstance(table, WeightTable):
            raise TypeError(f"table must be a WeightTable, not {type(table).__name__}")
        if isinstance(queries, Tensor) or not isinstance(queries, Event):
            literals, in_parts = as_tensor("queries", queries, table.device, torch.int64), False
        else:
            literals, in_parts = _disjoint_parts(queries, table), True
        # Copies, since a query changes its table for a while. In float64, since two large logs are subtracted.
        tables = [each.to(torch.float64, copy=True) for each in (table.log_true, table.log_false)]
        given = self._ask("count", tables[0], tables[1], validate, possible=True)[0]
        with WeightTable(*tables).query(literals, validate=validate) as asked:
            joint = self._ask("count", asked.log_true, asked.log_false, False)[0]
        shares = (joint - given).exp()
        answers = shares.sum(0) + 0 * given.detach() if in_parts else shares  # NaN also without a part
        rounding = (answers.detach() - 1).clamp_min(0)  # above probability 1
        return (answers - rounding).to(table.log_true.dtype)

    def _arguments(self, log_true: Tensor, log_false: Tensor, question: str = "flows") -> tuple[Any, ...]:
        """Those of the op, for `explain`."""
        return arguments(self._layout, log_true, log_false, question, None)

    def _check_tables(self, true: Tensor, false: Tensor, logs: bool = True) -> None:
        check_tables(true, false)
        name = "log_true" if logs else "true"
        if true.shape[-1] != self.num_vars:
            raise ValueError(f"{name} has {true.shape[-1]} variables, but the circuit has {self.num_vars}")
        if true.device != self.device:
            raise ValueError(f"{name} is on {true.device}, but the circuit is on {self.device}: use circuit.to")

    def _for_each_root(self, table: Tensor) -> Tensor:
        if self.num_roots is None:
            return table
        return table.unsqueeze(-2).expand(*table.shape[:-1], self.num_roots, self.num_vars)

    def _ask(
        self, name: str, true: Tensor, false: Tensor, validate: bool | None, possible: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With `possible`, validation also refuses a row that has no model."""
        question = QUESTIONS[name]
        self._check_tables(true, false, question.logs)
        validating = should_validate(validate, true.device)
        if validating and name == "count" and not possible and is_long(true, len(self._layout.terms)):
            validating = not cannot_fail(true, false)
        tables = (self._for_each_root(true), self._for_each_root(false)) if question.asks_one_root else (true, false)
        totals, answers = differentiable(self._layout, *tables, name)
        if validating:
            check_totals(totals, true, false, question.logs, possible)
        return totals, answers

    def __repr__(self) -> str:
        roots = "" if self.num_roots is None else f" num_roots={self.num_roots},"
        return f"Circuit(num_vars={self.num_vars},{roots} nodes={self._layout.value_nodes}, device='{self.device}')"


def _disjoint_parts(query: Event, table: WeightTable) -> Tensor:
    """A formula as queries that exclude each other, [parts, ..., k], to broadcast with the table's rows."""
    parts = query.disjoint_queries()
    width = max([1, *map(len, parts)])
    padded = torch.tensor([part + [0] * (width - len(part)) for part in parts], dtype=torch.int64, device=table.device)
    return padded.view(len(parts), *[1] * (table.log_true.dim() - 1), width)
