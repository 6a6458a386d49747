"""Says why a row has no answer. Every fault shows in the row's total, so a short call reads back only those."""

import math

import torch
from torch import Tensor

from hybrid.runtime.faults import DataError

LONG_CALL_TERMS = 1 << 26  # over all rows; about 0.15 ms on an H200


def is_long(table: Tensor, terms: int) -> bool:
    """Whether waiting for a call's totals would cost more than a look at its weights."""
    return table.numel() * terms > LONG_CALL_TERMS * table.shape[-1]


def cannot_fail(log_true: Tensor, log_false: Tensor) -> bool:
    """Whether no weight is bad, and no log count can overflow."""
    largest = torch.maximum(log_true.detach(), log_false.detach()).max().item()
    return (largest + 1) * log_true.shape[-1] < torch.finfo(log_true.dtype).max / 2


def check_totals(totals: Tensor, true: Tensor, false: Tensor, logs: bool, possible: bool) -> None:
    """With `possible`, a row without a model is a fault too."""
    totals = totals.detach().cpu()  # a copy is quicker than a reduction on the device
    least = -math.inf if logs and not possible else -torch.finfo(totals.dtype).max
    if not totals.numel() or (totals.max().item() < math.inf and (least == -math.inf or totals.min().item() >= least)):
        return
    prefix, rule = ("log_", "finite and not negative") if logs else ("", "finite")
    for name, table in (("true", true), ("false", false)):
        if (bad := ~(table < math.inf) if logs else ~table.isfinite()).any():
            index = bad.nonzero()[0].tolist()
            raise DataError(f"{prefix}{name}{index} is {table[tuple(index)].item()}, but a weight must be {rule}")
    index = (~((totals >= least) & (totals < math.inf))).nonzero()[0].tolist()
    row, root = index[: true.dim() - 1], index[true.dim() - 1 :]
    place = (f" in row {row}" if row else "") + (f" for root {root[0]}" if root else "")
    if not logs:
        raise DataError(f"the count{place} overflows {totals.dtype}: use log_wmc")
    if totals[tuple(index)].isneginf():
        raise DataError(f"the evidence{place} is impossible: no model of the circuit has a weight above 0")
    raise DataError(f"the log weights{place} are too large: their sum overflows {totals.dtype}")
