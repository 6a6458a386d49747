"""logsumexp, and sums of narrow rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid.ops.common import dims_of
from hybrid.overriding.routes import Route, if_large
from hybrid.overriding.thresholds import DTYPES, THRESHOLDS


def _fits(threshold: str, x: Tensor, dims: Sequence[int]) -> bool:
    width = math.prod(x.shape[dim] for dim in dims)
    return x.dtype in DTYPES and width in THRESHOLDS[threshold].widths and x.is_contiguous()


def _logsumexp_fits(x: Tensor, dim: Sequence[int], *rest: Any) -> bool:
    return len(dim) > 0 and _fits("logsumexp", x, dims_of(x.dim(), dim))


def _sum_fits(x: Tensor, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None, out: None) -> bool:
    dims = dims_of(x.dim(), dim)
    are_last = dims == tuple(range(x.dim() - len(dims), x.dim()))
    return are_last and dtype in (None, *DTYPES) and _fits("sum", x, dims)


_logsumexp_route, _sum_route = Route(ops.logsumexp, _logsumexp_fits), Route(ops.sum, _sum_fits)


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor | None:
    return _logsumexp_route(x, dim, keepdim, None, None)


def _sum(x: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    return _sum_route(x, dim, keepdim, dtype, None)


LOGSUMEXP = {"logsumexp": if_large("logsumexp", _logsumexp)}
SUM = {"sum.dim_IntList": if_large("sum", _sum)}
