"""Matrix products of rows that are sorted by expert. `bounds` and `sources` are a Routing's."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import are_contiguous

Optional = Tensor | None


def _ranges(bounds: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(bounds.tolist()))


def _grouped_product(x: Tensor, weight: Tensor, bias: Optional, bounds: Tensor, sources: Optional) -> Tensor:
    """Each row through its expert's linear layer. With `sources`, the rows are x[sources]."""
    x = x if sources is None else x[sources]
    out = x.new_zeros(len(x), weight.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for expert, rows in enumerate(_ranges(bounds)):
            out[rows] = F.linear(x[rows], weight[expert], None if bias is None else bias[expert])
    return out


def _grouped_outer(a: Tensor, b: Tensor, bounds: Tensor) -> Tensor:
    """For each expert, a.T @ b over its rows."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.stack([a[rows].t() @ b[rows] for rows in _ranges(bounds)])


def _bounds(make: Make, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=make.device)


def _product_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(40, 64), make(4, 72, 64), None, _bounds(make, 0, 3, 3, 140, 150), make.integers(40, 150).int()
    yield make(9, 77), make(3, 77, 301).mT, make(3, 301), _bounds(make, 0, 0, 9, 9), None


def _outer_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(150, 64), make(150, 72), _bounds(make, 0, 3, 3, 140, 150)
    yield make(9, 1101), make(9, 1), _bounds(make, 0, 2, 7)


def _supports_product(x: Tensor, weight: Tensor, *others: Optional) -> bool | str:
    return are_contiguous(x, *others)


grouped_product = define_op(
    "grouped_product",
    _grouped_product,
    module="steps",
    samples=_product_samples,
    fake=lambda x, weight, bias, bounds, sources: x.new_empty(
        (x if sources is None else sources).shape[0], weight.shape[1]
    ),
    opaque=True,
)
grouped_outer = define_op(
    "grouped_outer",
    _grouped_outer,
    module="steps",
    samples=_outer_samples,
    fake=lambda a, b, bounds: a.new_empty(bounds.shape[0] - 1, a.shape[1], b.shape[1]),
    opaque=True,
)


@grouped_product.register("triton", supports=_supports_product, dtypes=FLOATS, entry="grouped_product", planned=True)
def _plan_product(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.product_kernels import plan_product

    return plan_product(*args)


@grouped_outer.register("triton", supports=are_contiguous, dtypes=FLOATS, entry="grouped_outer", planned=True)
def _plan_outer(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.product_kernels import plan_outer

    return plan_outer(*args)
