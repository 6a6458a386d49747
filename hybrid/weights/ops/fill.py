"""weights_fill_leaf and weights_fill_choice: probabilities into the tables, in place."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import Op, define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.core.signatures import Function
from hybrid.runtime.faults import Describe, FaultRecord
from hybrid.weights.batch import Batch, Rows, probability_dtype
from hybrid.weights.ops import samples
from hybrid.weights.ops.launch import BLOCK, launch, poison_if_faulted, strided


class Entries:
    """Variables with their probabilities: one each for leaves, two for choices. Checked alike on both backends."""

    def __init__(
        self, batch: Batch, record: FaultRecord, num_vars: int, dtype: torch.dtype, variables: str, *probs: str
    ) -> None:
        self.record, self.num_vars, self.rows = record, num_vars, batch.rows
        self.variables = batch.ids(variables)
        self.probs = [batch.probabilities(name, self.variables, dtype) for name in probs]
        self.id_check = record.add_checks(self._out_of_range, self._repeated)
        self.probability_check = record.add_checks(*map(_not_a_probability, self.probs))

    def _out_of_range(self, position: int) -> str:
        return f"{self.variables.describe(position)}, but variables run from 1 to {self.num_vars}"

    def _repeated(self, position: int) -> str:
        row, index = divmod(position, self.variables.length)
        ids = self.variables.row(row)
        first = position - index + int((ids == ids[index]).nonzero()[0])
        return f"a variable is given twice: {self.variables.describe(first)} and {self.variables.describe(position)}"

    def scatter(self, padded_true: Tensor, padded_false: Tensor) -> None:
        """In torch: writes the weights into [rows, 1 + num_vars] tables, whose column 0 takes the skipped entries."""
        ids = self._checked_ids()
        used = ids != 0
        for check, probs in enumerate(self.probs, self.probability_check):
            self.record.flag(check, (probs.data.clamp(0, 1) != probs.data) & used)
        p = [probs.data.to(torch.promote_types(probs.data.dtype, padded_true.dtype)) for probs in self.probs]
        weights = log_weight(p[0]), log_weight(p[1]) if len(p) == 2 else _log_complement(p[0])
        for table, values in zip((padded_true, padded_false), weights, strict=True):
            table.scatter_(1, ids.expand(self.rows, -1), values.to(table.dtype).expand(self.rows, -1))

    def _checked_ids(self) -> Tensor:
        given = self.variables.data
        ids = given.clamp(0, self.num_vars)
        self.record.flag(self.id_check, ids != given)
        ids = ids.long()
        index = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device).expand_as(ids)
        owners = index.new_empty(ids.shape[0], 1 + self.num_vars).fill_(ids.shape[1])
        owners.scatter_reduce_(1, ids, index, "amin")
        self.record.flag(self.id_check + 1, (owners.gather(1, ids) != index) & (given != 0))
        return ids

    def claim(self) -> Tensor | None:
        """In PTX: checks the ids. Returns the index of each variable's entry or -1, and None for no entries."""
        ids = self.variables.data
        if not ids.numel():
            return None
        owners = torch.full((ids.shape[0], self.num_vars), -1, dtype=torch.int32, device=ids.device)
        arguments = owners, self.num_vars, ids, ids.shape[1], ids.numel(), self.record.word, self.id_check
        launch("claim_vars", ids.numel(), *arguments, ids=ids.dtype)
        return owners


def _not_a_probability(probs: Rows) -> Describe:
    return lambda position: f"{probs.describe(position)}, but a probability is from 0 to 1"


def log_weight(p: Tensor) -> Tensor:
    """log p, through which a weight of 0 passes no gradient. Left to autograd it would be 0 / 0."""
    if not p.requires_grad:
        return p.log()
    return torch.where(p > 0, torch.where(p > 0, p, 1).log(), -math.inf)


def _log_complement(p: Tensor) -> Tensor:
    if not p.requires_grad:
        return p.neg().log1p_()
    return torch.where(p < 1, torch.where(p < 1, -p, 0).log1p(), -math.inf)


def _prepare(
    log_true: Tensor, log_false: Tensor, variables: Tensor, validate: bool, **probs: Tensor
) -> tuple[Batch, Entries]:
    batch = Batch.of_tables(log_true, log_false, variables=variables, **probs)
    record, dtype = FaultRecord(batch.device, validate), probability_dtype(*probs.values())
    return batch, Entries(batch, record, log_true.shape[-1], dtype, "variables", *probs)


def _fill_in_torch(log_true: Tensor, log_false: Tensor, batch: Batch, entries: Entries) -> Tensor:
    tables = log_true, log_false
    padded = [torch.nn.functional.pad(table.reshape(batch.rows, entries.num_vars), (1, 0)) for table in tables]
    entries.scatter(*padded)
    for table, filled in zip(tables, padded, strict=True):
        table.copy_(torch.where(entries.record.faulted(), math.nan, filled[:, 1:]).reshape(table.shape))
    entries.record.finish()
    return log_true


def _fill_in_ptx(kernel: str, log_true: Tensor, log_false: Tensor, batch: Batch, entries: Entries) -> Tensor:
    variables, record = entries.variables, entries.record
    items = batch.rows * variables.length
    lists = [value for rows in (variables, *entries.probs) for value in strided(rows)]
    arguments = entries.num_vars, *lists, variables.length, items, record.word, entries.probability_check
    dtypes = {"ids": variables.data.dtype, "probs": entries.probs[0].data.dtype, "tables": log_true.dtype}
    entries.claim()
    with batch.editing(log_true, log_false) as (true, false):
        launch(kernel, items, true, false, *arguments, **dtypes)
        poison_if_faulted(true, false, record)
    record.finish()
    return log_true


def _fill_leaf(log_true: Tensor, log_false: Tensor, variables: Tensor, probs: Tensor, validate: bool) -> Tensor:
    """Stores log p and log1p(-p) for each listed variable."""
    return _fill_in_torch(log_true, log_false, *_prepare(log_true, log_false, variables, validate, probs=probs))


def _fill_choice(
    log_true: Tensor, log_false: Tensor, variables: Tensor, if_true: Tensor, if_false: Tensor, validate: bool
) -> Tensor:
    """Stores the logs of two probabilities for each listed variable."""
    prepared = _prepare(log_true, log_false, variables, validate, if_true=if_true, if_false=if_false)
    return _fill_in_torch(log_true, log_false, *prepared)


def _declare(name: str, reference: Function, lists: int) -> Op:
    def inputs(make: Make, variables: Tensor, *shape: int) -> tuple[Any, ...]:
        probs = [samples.probabilities(make, *shape[:-1], variables.shape[-1]) for _ in range(lists)]
        return *samples.tables(make, *shape), variables, *probs, False

    def small(make: Make) -> Iterator[tuple[Any, ...]]:
        yield inputs(make, samples.ids(make, 5, 0, 2), 7)
        yield inputs(make, samples.ids(make, [1, 3], [4, 1]).long(), 2, 4)

    def large(make: Make, nbytes: int) -> tuple[Any, ...]:
        count = nbytes // (4 + (2 + lists) * make.dtype.itemsize)
        return inputs(make, samples.first_ids(make, count), count)

    return define_op(
        name,
        reference,
        module="weights",
        mutates=("log_true", "log_false"),
        samples=small,
        bench=large,
        bytes_moved=lambda table, _, *rest: total_bytes(*rest[:-1]) + 2 * samples.per_entry(table, rest[0]),
    )


fill_leaf = _declare("weights_fill_leaf", _fill_leaf, 1)
fill_choice = _declare("weights_fill_choice", _fill_choice, 2)


@fill_leaf.register("ptx", entry="weights_fill_leaf", block=BLOCK, min_arch=80)
def _fill_leaf_ptx(log_true: Tensor, log_false: Tensor, variables: Tensor, probs: Tensor, validate: bool) -> Tensor:
    prepared = _prepare(log_true, log_false, variables, validate, probs=probs)
    return _fill_in_ptx("fill_leaf", log_true, log_false, *prepared)


@fill_choice.register("ptx", entry="weights_fill_choice", block=BLOCK, min_arch=80)
def _fill_choice_ptx(
    log_true: Tensor, log_false: Tensor, variables: Tensor, if_true: Tensor, if_false: Tensor, validate: bool
) -> Tensor:
    prepared = _prepare(log_true, log_false, variables, validate, if_true=if_true, if_false=if_false)
    return _fill_in_ptx("fill_choice", log_true, log_false, *prepared)
