"""weights_build: new tables from leaves, choices and evidence, each written once."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.runtime.faults import FaultRecord
from hybrid.weights.arguments import WEIGHTS, check_count, check_dtype
from hybrid.weights.batch import Batch, probability_dtype
from hybrid.weights.ops import samples
from hybrid.weights.ops.evidence import CodeEvidence, LiteralEvidence, marks, rule_out
from hybrid.weights.ops.fill import Entries
from hybrid.weights.ops.launch import BLOCK, launch, poison_if_faulted, strided

_LEAVES, _CHOICES = ("leaf_vars", "leaf_probs"), ("choice_vars", "choice_true", "choice_false")
_TENSOR_NAMES = (*_LEAVES, *_CHOICES, "evidence", "evidence_codes")


class _Build:
    """The checked arguments of one call."""

    def __init__(self, num_vars: int, tensors: tuple[Tensor | None, ...], dtype: torch.dtype, validate: bool) -> None:
        check_count("num_vars", num_vars)
        check_dtype("dtype", dtype, WEIGHTS)
        given = dict(zip(_TENSOR_NAMES, tensors, strict=True))
        self.batch = batch = Batch(**given)
        self.num_vars, self.dtype = num_vars, dtype
        self.record = record = FaultRecord(batch.device, validate)
        self.probs_dtype = probability_dtype(*tensors)
        self.leaves, self.choices = (
            Entries(batch, record, num_vars, self.probs_dtype, *names)
            if any(given[name] is not None for name in names)
            else None
            for names in (_LEAVES, _CHOICES)
        )
        self.evidence: LiteralEvidence | CodeEvidence | None = None
        if given["evidence"] is not None and given["evidence_codes"] is not None:
            raise ValueError("give evidence or evidence_codes, not both")
        if given["evidence"] is not None:
            self.evidence = LiteralEvidence(batch, record, num_vars, "evidence")
        elif given["evidence_codes"] is not None:
            self.evidence = CodeEvidence(batch, record, num_vars, "evidence_codes")

    def in_torch(self) -> tuple[Tensor, Tensor]:
        batch, record = self.batch, self.record
        true, false = (torch.zeros(batch.rows, 1 + self.num_vars, dtype=self.dtype, device=batch.device) for _ in "tf")
        for entries in (self.leaves, self.choices):
            if entries:
                entries.scatter(true, false)
        is_true, is_false = self.evidence.masks() if self.evidence else (record.faulted(),) * 2
        log_true, log_false = rule_out(true[:, 1:], is_false, record), rule_out(false[:, 1:], is_true, record)
        record.finish()
        return log_true.view(*batch.shape, self.num_vars), log_false.view(*batch.shape, self.num_vars)

    def in_ptx(self) -> tuple[Tensor, Tensor]:
        # These launch as they go, so the GPU is at work while the host prepares the rest.
        entries = *_entry_arguments(self.leaves, 1), *_entry_arguments(self.choices, 2)
        codes = (*strided(self.evidence.device_codes()), self.evidence.code_check) if self.evidence else (None, 0, 0)
        log_true, log_false = _new_tables(self.batch, self.num_vars, self.dtype)
        items = log_true.numel()
        arguments = log_true, log_false, self.num_vars, items, self.record.word, *entries, *codes
        launch("build", items, *arguments, probs=self.probs_dtype, tables=self.dtype)
        poison_if_faulted(log_true, log_false, self.record)
        self.record.finish()
        return log_true, log_false


def _new_tables(batch: Batch, num_vars: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    log_true = torch.empty((*batch.shape, num_vars), dtype=dtype, device=batch.device)
    return log_true, torch.empty_like(log_true)


def _entry_arguments(entries: Entries | None, lists: int) -> tuple[Tensor | int | None, ...]:
    if entries is None:
        return None, 0, 0, *(None, 0) * lists, 0
    probs = [value for rows in entries.probs for value in strided(rows)]
    return *strided(entries.claim()), entries.variables.length, *probs, entries.probability_check


def _build(
    num_vars: int,
    leaf_vars: Tensor | None,
    leaf_probs: Tensor | None,
    choice_vars: Tensor | None,
    choice_true: Tensor | None,
    choice_false: Tensor | None,
    evidence: Tensor | None,
    evidence_codes: Tensor | None,
    dtype: torch.dtype,
    validate: bool,
) -> tuple[Tensor, Tensor]:
    """New tables from leaves, then choices, then evidence."""
    tensors = leaf_vars, leaf_probs, choice_vars, choice_true, choice_false, evidence, evidence_codes
    return _Build(num_vars, tensors, dtype, validate).in_torch()


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    return _new_tables(_batch_of(args), args[0], args[-2])


def _batch_of(args: tuple[Any, ...]) -> Batch:
    return Batch(**dict(zip(_TENSOR_NAMES, args[1:-2], strict=True)))


def _through_log(grad: Tensor | None, table: Tensor, variables: Tensor, p: Tensor, written: Tensor) -> Tensor:
    """The gradient by p, in the table's batch shape, of the entries that were `written` there as log p."""
    shape = *table.shape[:-1], variables.shape[-1]
    if grad is None or table.shape[-1] == 0:
        return p.new_zeros(shape)
    columns = (variables.long() - 1).clamp(0, table.shape[-1] - 1).expand(shape)
    weights = table.detach().gather(-1, columns)
    # A weight of 0, whether from p or from evidence, passes no gradient. A faulted table passes NaN.
    live = written & (weights != -math.inf)
    slope = torch.where(live, grad.gather(-1, columns) / torch.where(live, p, 1), 0)
    return torch.where(weights.isnan(), math.nan, slope)


def _backward(grads: tuple[Tensor | None, ...], tables: tuple[Tensor, ...], *args: Any) -> tuple[Tensor | None, ...]:
    num_vars, leaf_vars, leaf_probs, choice_vars, choice_true, choice_false = args[:6]
    true, false = (grads[0], tables[0]), (grads[1], tables[1])
    dtype = probability_dtype(tables[0], leaf_probs, choice_true, choice_false)
    slopes: list[Tensor | None] = [None] * len(args)
    if leaf_vars is not None:
        written, p = leaf_vars != 0, leaf_probs.to(dtype)
        if choice_vars is not None:
            batch = tables[0].shape[:-1]
            chosen = torch.nn.functional.pad(marks(choice_vars.clamp(0, num_vars), num_vars), (1, 0)).expand(*batch, -1)
            written = written & ~chosen.gather(-1, leaf_vars.clamp(0, num_vars).long().expand(*batch, -1))
        slopes[2] = _through_log(*true, leaf_vars, p, written) - _through_log(*false, leaf_vars, 1 - p, written)
    if choice_vars is not None:
        slopes[4] = _through_log(*true, choice_vars, choice_true.to(dtype), choice_vars != 0)
        slopes[5] = _through_log(*false, choice_vars, choice_false.to(dtype), choice_vars != 0)
    pairs = zip(slopes, args, strict=True)
    return tuple(None if slope is None else slope.sum_to_size(p.shape).to(p.dtype) for slope, p in pairs)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    leaves = samples.ids(make, 5, 0, 2), samples.probabilities(make, 2, 3)
    choices = samples.ids(make, 1, 6).long(), samples.probabilities(make, 2), samples.probabilities(make, 2)
    yield 7, *leaves, None, None, None, None, None, samples.table_dtype(make), False
    yield 7, *leaves, *choices, samples.ids(make, [2, -6], [-5, 0]), None, samples.table_dtype(make), False
    yield 7, None, None, *choices, None, samples.codes(make, 7), samples.table_dtype(make), False


def _large(make: Make, nbytes: int) -> tuple[Any, ...]:
    count = nbytes // (5 + 3 * make.dtype.itemsize)
    leaves = samples.first_ids(make, count), samples.probabilities(make, count)
    return count, *leaves, None, None, None, None, samples.codes(make, count), samples.table_dtype(make), False


def _bytes_moved(*args: Any) -> int:
    return total_bytes(*args) + 2 * _batch_of(args).rows * args[0] * args[-2].itemsize


build = define_op(
    "weights_build",
    _build,
    module="weights",
    backward=_backward,
    fake=_fake,
    samples=_samples,
    bench=_large,
    bytes_moved=_bytes_moved,
)


@build.register("ptx", entry="weights_build", block=BLOCK, min_arch=80)
def _build_ptx(*args: Any) -> tuple[Tensor, Tensor]:
    return _Build(args[0], args[1:-2], *args[-2:]).in_ptx()
