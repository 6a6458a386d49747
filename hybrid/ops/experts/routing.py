"""From tokens to rows that are sorted by expert, and back."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import are_contiguous
from hybrid.ops.experts.types import IGNORED, INVALID
from hybrid.runtime.strides import accumulator


def _sort_slots(indices: Tensor, experts: int, ignored: int | None) -> tuple[Tensor, ...]:
    """A Routing. An expert's rows keep the order of their slots."""
    flat = indices.flatten().long()
    unserved = torch.full_like(flat, INVALID) if ignored is None else torch.where(flat == ignored, IGNORED, INVALID)
    served = (flat >= 0) & (flat < experts) & (unserved != IGNORED)
    groups, slots = flat.where(served, experts).sort(stable=True)
    bounds = torch.searchsorted(groups, torch.arange(experts + 1, device=indices.device))
    places = slots.argsort().where(served, unserved).view(indices.shape)
    return bounds.int(), slots.int(), (slots // max(1, indices.shape[1])).int(), places.int()


def _sum_rows(x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """For each row of `places`, the weighted sum of the rows of x that it names."""
    terms = x[places.clamp(min=0)].to(accumulator(x.dtype))
    terms = terms if weights is None else terms * weights[..., None].to(terms.dtype)
    unserved = torch.where(places == IGNORED, 0, torch.nan)[..., None]
    return terms.where(places[..., None] >= 0, unserved).sum(1).to(x.dtype)


def _sort_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make.integers(5, 50, 3), 5, None
    yield make.integers(7, 9, 2).int() - 1, 4, 4
    yield make.integers(1, 9, 1), 3, None
    yield make.integers(3, 0, 2), 3, None


def _sum_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(20, 256), make.integers(20, 7, 3).int(), make(7, 3)
    yield make(9, 131), make.integers(11, 30, 10).int() - 2, None


sort_slots = define_op("sort_slots", _sort_slots, module="steps", samples=_sort_samples)
sum_rows = define_op("sum_rows", _sum_rows, module="steps", samples=_sum_samples)


@sort_slots.register("triton", supports=are_contiguous, entry="sort_slots", planned=True)
def _plan_sort(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.kernels import plan_sort

    return plan_sort(*args)


@sum_rows.register("triton", supports=are_contiguous, dtypes=FLOATS, entry="sum_rows", planned=True)
def _plan_sum(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.kernels import plan_sum

    return plan_sum(*args)
