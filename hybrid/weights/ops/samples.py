"""Valid inputs for the ops' declarations."""

from typing import Any

import torch
from torch import Tensor

from hybrid.core.samples import Make
from hybrid.weights.arguments import WEIGHTS


def table_dtype(make: Make) -> torch.dtype:
    return make.dtype if make.dtype in WEIGHTS else torch.float32


def tables(make: Make, *shape: int) -> tuple[Tensor, Tensor]:
    return make(*shape).to(table_dtype(make)), make(*shape).to(table_dtype(make))


def probabilities(make: Make, *shape: int) -> Tensor:
    return make(*shape).sigmoid() * 0.9 + 0.05


def ids(make: Make, *values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=make.device)


def first_ids(make: Make, count: int) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.int32, device=make.device)


def codes(make: Make, count: int) -> Tensor:
    return (first_ids(make, count) % 3).to(torch.uint8)


def per_entry(table: Tensor, entries: Tensor) -> int:
    """The bytes of one weight for each entry, in every row of the table."""
    return table.shape[:-1].numel() * entries.shape[-1] * table.element_size()
