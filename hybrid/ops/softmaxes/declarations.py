"""softmax and log_softmax."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, Op, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import autocast_widens, layouts, rehearse, widens
from hybrid.runtime import private


def _softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """exp(input), scaled to sum to 1 along `dim`, as torch.softmax."""
    return F.softmax(input, dim, dtype=dtype)


def _log_softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """The log of softmax without underflow, as torch.log_softmax."""
    return F.log_softmax(input, dim, dtype=dtype)


def _softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, log: bool) -> Tensor:
    """The gradient of softmax or log_softmax by an input of `dtype`."""
    return private.softmax_gradient(grad.to(result.dtype), result, dim, log).to(dtype)


def _samples(make: Make) -> Iterator[tuple[Tensor, int]]:
    yield make(33, 128), -1
    yield make(24, 101) * 8, 1  # with edges
    yield make(3, 1000), 1
    yield make(2, 20000), 1  # in chunks
    yield make(8, 16387), 1  # in chunks, with edges
    yield make(4, 10, 24), 1
    yield make(5000, 9), 0  # in passes
    yield from ((x, 1) for x in layouts(make, 19, 37))
    yield make(), 0
    yield make(0, 5), 1
    yield make(3, 0), 1


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(33, 128), make(33, 128).softmax(1), 1, make.dtype, False
    yield make(24, 101), make(24, 101).log_softmax(1), 1, make.dtype, True


def _autocast(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> tuple[Any, ...]:
    return input, dim, torch.float32 if dtype is None and autocast_widens(input) else dtype


def _supports(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> bool | str:
    return (
        "an implicit dim, or a tensor, is left to torch"
        if dim is None or isinstance(dim, Tensor)
        else widens(input.dtype, dtype)
    )


softmax_backward = define_op(
    "softmax_backward",
    _softmax_backward,
    module="gradients",
    samples=_backward_samples,
    bench=lambda make, size: (make.rows(size), make.rows(size).softmax(1), 1, make.dtype, False),
)


@softmax_backward.register("triton", dtypes=FLOATS, entry="softmax_backward", planned=True)
def _plan_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, log: bool) -> Callable[..., Tensor]:
    from hybrid.ops.softmaxes.kernels import plan_backward

    return plan_backward(grad, result, dim % max(result.dim(), 1), dtype, log)


def _declare(name: str, reference: Callable[..., Tensor], log: bool) -> Op:
    def check(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> None:
        rehearse(reference, input, -1 if dim is None else dim, dtype)  # an implicit dim would warn

    op = define_op(
        name,
        reference,
        module="ops",
        backward=lambda grad, result, input, dim, dtype: softmax_backward(grad, result, dim, input.dtype, log),
        saves=["result"],
        check=check,
        autocast=_autocast,
        samples=_samples,
        bench=lambda make, size: (make.rows(size), -1),
    )

    @op.register("triton", supports=_supports, dtypes=FLOATS, entry="softmax_forward", planned=True)
    def plan(input: Tensor, dim: int, dtype: torch.dtype | None) -> Callable[..., Tensor]:
        from hybrid.ops.softmaxes.kernels import plan_forward

        return plan_forward(input, dim % max(input.dim(), 1), dtype or input.dtype, log)

    return op


softmax = _declare("softmax", _softmax, log=False)
log_softmax = _declare("log_softmax", _log_softmax, log=True)
