"""weights_apply_query_vars and weights_restore_query_vars.

A positive literal rules out its variable's false weight, and a negative one the true weight. One that is out of
range stands for variable 1, and turns all the listed weights into NaN: the restore can still undo that.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.runtime.faults import FaultRecord
from hybrid.weights.arguments import check_tensor
from hybrid.weights.batch import Batch
from hybrid.weights.ops import samples
from hybrid.weights.ops.evidence import marks, not_a_literal
from hybrid.weights.ops.launch import BLOCK, launch, strided


class _Query:
    def __init__(self, log_true: Tensor, log_false: Tensor, literals: Tensor, saved: Tensor, validate: bool) -> None:
        self.batch = Batch.of_tables(log_true, log_false, literals=literals, saved=saved)
        self.literals, self.num_vars = self.batch.ids("literals"), log_true.shape[-1]
        self.count = self.literals.length
        check_tensor("saved", saved, (log_true.dtype,))
        if saved.shape[:-1] != self.batch.shape or saved.shape[-1] < self.count:
            needed = (*self.batch.shape, self.count)
            raise ValueError(f"saved has shape {tuple(saved.shape)}, too short for the {needed} weights of the query")
        self.record = FaultRecord(self.batch.device, validate)
        self.check = self.record.add_checks(not_a_literal(self.literals, self.num_vars))

    def targets(self) -> tuple[Tensor, Tensor]:
        """In torch: for each literal, the variable whose true weight it rules out or 0, and likewise for false."""
        literals = self.literals.data.long().expand(self.batch.rows, -1)
        bad = literals.clamp(-self.num_vars, self.num_vars) != literals
        self.record.flag(self.check, bad)
        literals = torch.where(bad, literals.sign() * min(self.num_vars, 1), literals)
        targets = -literals.clamp(max=0), literals.clamp(min=0)
        return targets[0].view(*self.batch.shape, self.count), targets[1].view(*self.batch.shape, self.count)

    def run(self, kernel: str, true: Tensor, false: Tensor, *saved: Tensor | int) -> None:
        """In PTX."""
        literals, items = self.literals.data, self.batch.rows * self.count
        arguments = self.num_vars, *strided(literals), self.count, items, self.record.word, self.check, *saved
        launch(kernel, items, true, false, *arguments, ids=literals.dtype, tables=true.dtype)


def _apply_query_vars(log_true: Tensor, log_false: Tensor, literals: Tensor, saved: Tensor, validate: bool) -> Tensor:
    """Saves each weight that a literal rules out, then sets it to -inf."""
    query = _Query(log_true, log_false, literals, saved, validate)
    targets, kept = query.targets(), saved[..., : query.count]
    value = torch.where(query.record.faulted(), math.nan, -math.inf).to(saved.dtype)
    for table, variables in zip((log_true, log_false), targets, strict=True):
        kept.copy_(torch.where(variables != 0, torch.nn.functional.pad(table, (1, 0)).gather(-1, variables), kept))
        table.copy_(torch.where(marks(variables, query.num_vars), value, table))
    query.record.finish()
    return log_true


def _restore_query_vars(log_true: Tensor, log_false: Tensor, literals: Tensor, saved: Tensor, validate: bool) -> Tensor:
    """Puts back the weights that weights_apply_query_vars saved."""
    query = _Query(log_true, log_false, literals, saved, validate)
    padded = torch.nn.functional.pad(saved, (1, 0))
    slots = torch.arange(1, query.count + 1, device=saved.device)
    for table, variables in zip((log_true, log_false), query.targets(), strict=True):
        owners = variables.new_zeros(*query.batch.shape, 1 + query.num_vars)
        owners = owners.scatter_reduce_(-1, variables, slots.expand_as(variables), "amax")[..., 1:]
        table.copy_(torch.where(owners != 0, padded.gather(-1, owners), table))
    query.record.finish()
    return log_true


def _inputs(make: Make, literals: Tensor, *shape: int) -> tuple[Any, ...]:
    saved = make(*shape[:-1], literals.shape[-1]).to(samples.table_dtype(make))
    return *samples.tables(make, *shape), literals, saved, False


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield _inputs(make, samples.ids(make, 3, -1, 0, -3), 5)
    yield _inputs(make, samples.ids(make, [2, 0], [-4, 1]).long(), 2, 4)


def _large(make: Make, nbytes: int) -> tuple[Any, ...]:
    count = nbytes // (4 + 3 * make.dtype.itemsize)
    return _inputs(make, samples.first_ids(make, count), count)


apply_query_vars = define_op(
    "weights_apply_query_vars",
    _apply_query_vars,
    module="weights",
    mutates=("log_true", "log_false", "saved"),
    samples=_samples,
    bench=_large,
    bytes_moved=lambda table, _, literals, *rest: total_bytes(literals) + 3 * samples.per_entry(table, literals),
)

restore_query_vars = define_op(
    "weights_restore_query_vars",
    _restore_query_vars,
    module="weights",
    mutates=("log_true", "log_false"),
    samples=_samples,
    bench=_large,
    bytes_moved=lambda table, _, literals, *rest: total_bytes(literals) + 2 * samples.per_entry(table, literals),
)


@apply_query_vars.register("ptx", entry="weights_apply_query_vars", block=BLOCK, min_arch=80)
def _apply_ptx(log_true: Tensor, log_false: Tensor, literals: Tensor, saved: Tensor, validate: bool) -> Tensor:
    query = _Query(log_true, log_false, literals, saved, validate)
    with query.batch.editing(log_true, log_false, saved) as (true, false, kept):
        query.run("save_query_vars", true, false, kept, kept.shape[1])
        query.run("apply_query_vars", true, false)
    query.record.finish()
    return log_true


@restore_query_vars.register("ptx", entry="weights_restore_query_vars", block=BLOCK, min_arch=80)
def _restore_ptx(log_true: Tensor, log_false: Tensor, literals: Tensor, saved: Tensor, validate: bool) -> Tensor:
    query = _Query(log_true, log_false, literals, saved, validate)
    with query.batch.editing(log_true, log_false) as (true, false):
        query.run("restore_query_vars", true, false, saved.contiguous(), saved.shape[-1])
    query.record.finish()
    return log_true
