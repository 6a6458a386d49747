"""Evidence as codes or as signed literals, and weights_apply_evidence."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.runtime.faults import Describe, FaultRecord
from hybrid.weights.batch import Batch, Rows
from hybrid.weights.ops import samples
from hybrid.weights.ops.launch import BLOCK, launch, poison_if_faulted, strided

TRUE, FALSE = 1, 2


def not_a_code(codes: Rows) -> Describe:
    return lambda position: f"{codes.describe(position)}, but a code is 0 (unknown), 1 (true) or 2 (false)"


def not_a_literal(literals: Rows, num_vars: int) -> Describe:
    return lambda position: f"{literals.describe(position)}, but literals run from {-num_vars} to {num_vars}"


def contradiction(entries: Rows, row: int, variable: int, says_true: Tensor, says_false: Tensor) -> str:
    """Names the first entry of a row that says each."""
    true, false = (entries.describe(row * entries.length + int(says.nonzero()[0])) for says in (says_true, says_false))
    return f"variable {variable} is observed both true and false: {true} and {false}"


def blank_codes(rows: int, num_vars: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Zeros, as the whole 32-bit words that the kernels mark with atomics, and as uint8 [rows, num_vars]."""
    size = rows * num_vars
    words = torch.zeros(size + -size % 4, dtype=torch.uint8, device=device)
    return words, words[:size].view(rows, num_vars)


def marks(variables: Tensor, num_vars: int) -> Tensor:
    """bool [..., num_vars]: which variables are listed. They must be in range; 0 is skipped."""
    padded = torch.zeros(*variables.shape[:-1], 1 + num_vars, dtype=torch.bool, device=variables.device)
    return padded.scatter_(-1, variables.long(), True)[..., 1:]


def rule_out(table: Tensor, contradicted: Tensor, record: FaultRecord) -> Tensor:
    """In torch: a new table with -inf where contradicted, or all NaN after a fault, in a single pass."""
    faulted = record.faulted()
    if table.requires_grad:
        table = table * torch.where(faulted, math.nan, 1).to(table.dtype)  # the gradient is NaN too
    return torch.where(contradicted | faulted, torch.where(faulted, math.nan, -math.inf).to(table.dtype), table)


class CodeEvidence:
    """Evidence given as a byte per variable."""

    def __init__(self, batch: Batch, record: FaultRecord, num_vars: int, name: str) -> None:
        self.record, self.codes = record, batch.codes(name, num_vars, "num_vars")
        self.code_check = record.add_checks(not_a_code(self.codes))

    def masks(self) -> tuple[Tensor, Tensor]:
        """In torch: the variables observed true, and those observed false."""
        codes = self.codes.data
        self.record.flag(self.code_check, codes > FALSE)
        return codes == TRUE, codes == FALSE

    def device_codes(self) -> Tensor:
        return self.codes.data


class LiteralEvidence:
    """Evidence given as signed literals."""

    def __init__(self, batch: Batch, record: FaultRecord, num_vars: int, name: str) -> None:
        self.record, self.num_vars, self.literals = record, num_vars, batch.ids(name)
        self.range_check = record.add_checks(not_a_literal(self.literals, num_vars), self._both_signs)
        self.code_check = self.range_check + 1  # the only bad code that literals can give is "both"

    def _both_signs(self, position: int) -> str:
        row, column = divmod(position, self.num_vars)
        literals, variable = self.literals.row(row), column + 1
        return contradiction(self.literals, row, variable, literals == variable, literals == -variable)

    def masks(self) -> tuple[Tensor, Tensor]:
        """In torch: the variables observed true, and those observed false."""
        literals = self.literals.data.clamp(-self.num_vars, self.num_vars)
        self.record.flag(self.range_check, literals != self.literals.data)
        true, false = marks(literals.clamp(min=0), self.num_vars), marks(-literals.clamp(max=0), self.num_vars)
        self.record.flag(self.code_check, true & false)
        return true, false

    def device_codes(self) -> Tensor:
        """In PTX: the literals as codes."""
        literals = self.literals.data
        words, codes = blank_codes(literals.shape[0], self.num_vars, literals.device)
        items = literals.numel()
        arguments = words, self.num_vars, literals, literals.shape[1], items, self.record.word, self.range_check
        launch("set_evidence_from_literals", items, *arguments, ids=literals.dtype)
        return codes


def _prepare(log_true: Tensor, log_false: Tensor, codes: Tensor, validate: bool) -> tuple[Batch, CodeEvidence]:
    batch = Batch.of_tables(log_true, log_false, codes=codes)
    return batch, CodeEvidence(batch, FaultRecord(batch.device, validate), log_true.shape[-1], "codes")


def _apply_evidence(log_true: Tensor, log_false: Tensor, codes: Tensor, validate: bool) -> Tensor:
    """Sets the weight that each variable's code contradicts to -inf."""
    batch, evidence = _prepare(log_true, log_false, codes, validate)
    for table, contradicted in zip((log_false, log_true), evidence.masks(), strict=True):
        rows = table.reshape(batch.rows, table.shape[-1])
        table.copy_(rule_out(rows, contradicted, evidence.record).reshape(table.shape))
    evidence.record.finish()
    return log_true


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield *samples.tables(make, 7), samples.codes(make, 7), False
    yield *samples.tables(make, 2, 5), samples.codes(make, 10).view(2, 5), False


def _large(make: Make, nbytes: int) -> tuple[Any, ...]:
    count = nbytes // (1 + 2 * make.dtype.itemsize)
    return *samples.tables(make, count), samples.codes(make, count), False


def _bytes_moved(log_true: Tensor, log_false: Tensor, codes: Tensor, validate: bool) -> int:
    """Every code is read, and one weight is written for each that is not 0."""
    return total_bytes(codes) + int(codes.expand_as(log_true).count_nonzero()) * log_true.itemsize


apply_evidence = define_op(
    "weights_apply_evidence",
    _apply_evidence,
    module="weights",
    mutates=("log_true", "log_false"),
    samples=_samples,
    bench=_large,
    bytes_moved=_bytes_moved,
)


@apply_evidence.register("ptx", entry="weights_apply_evidence", block=BLOCK, min_arch=80)
def _apply_evidence_ptx(log_true: Tensor, log_false: Tensor, codes: Tensor, validate: bool) -> Tensor:
    batch, evidence = _prepare(log_true, log_false, codes, validate)
    items, record = log_true.numel(), evidence.record
    arguments = log_true.shape[-1], *strided(evidence.codes), items, record.word, evidence.code_check
    with batch.editing(log_true, log_false) as (true, false):
        launch("apply_evidence", items, true, false, *arguments, tables=true.dtype)
        poison_if_faulted(true, false, record)
    record.finish()
    return log_true
