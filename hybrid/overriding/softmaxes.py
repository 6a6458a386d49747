"""softmax and log_softmax over the last dimension, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid.core.op import Op
from hybrid.ops.softmaxes.declarations import softmax_backward
from hybrid.overriding.routes import Route, Wrapper, if_large, is_last
from hybrid.overriding.thresholds import DTYPES, THRESHOLDS


def _has_rows(x: Tensor, dim: int) -> bool:
    return x.dtype in DTYPES and is_last(dim, x) and x.shape[-1] in THRESHOLDS["softmax"].widths and x.is_contiguous()


def _torch_converts(narrow: torch.dtype, wide: torch.dtype | None, x: Tensor) -> bool:
    return (narrow, wide) == (torch.float16, torch.float32) and x.is_cuda


def _fits(x: Tensor, dim: int, dtype: torch.dtype | None) -> bool:
    return _has_rows(x, dim) and (dtype is None or _torch_converts(x.dtype, dtype, x))


def _gradient_fits(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, log: bool) -> bool:
    alike = (grad.shape, grad.dtype) == (result.shape, result.dtype)
    known = dtype == grad.dtype or _torch_converts(dtype, grad.dtype, grad)
    return alike and known and _has_rows(result, dim) and grad.stride(-1) <= 1


def _operators(op: Op, log: bool) -> dict[str, Wrapper]:
    forward, backward = Route(op, _fits), Route(softmax_backward, _gradient_fits, gradient_of=op.name)

    def attempt(x: Tensor, dim: int, half_to_float: bool) -> Tensor | None:
        return forward(x, dim, torch.float32 if half_to_float else None)

    def attempt_gradient(*args: Any) -> Tensor | None:
        return backward(*args, log)

    return {
        f"_{op.name}": if_large("softmax", attempt),
        f"_{op.name}_backward_data": if_large("softmax", attempt_gradient),
    }


SOFTMAX = _operators(ops.softmax, log=False)
LOG_SOFTMAX = _operators(ops.log_softmax, log=True)
