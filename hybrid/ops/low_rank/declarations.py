"""x @ a.T @ b.T and its gradients, where `a` is [rank, inputs] and `b` is [outputs, rank]."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make

HIGHEST_RANK = 256  # for the kernels
DTYPES = torch.bfloat16, torch.float16  # of the kernels, which need tensor cores


def _low_rank(x: Tensor, a: Tensor, b: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    """The result, and the narrow product on the way. With `backward`, x is a gradient and they are x @ b @ a."""
    down, up = (b, a) if backward else (a.t(), b.t())
    with torch.autocast(x.device.type, enabled=False):
        return (narrow := x @ down) @ up, narrow


def _low_rank_gradients_(
    x: Tensor, grad: Tensor, narrow: Tensor, by_narrow: Tensor, by_a: Tensor, by_b: Tensor
) -> None:
    """From the two narrow products of `low_rank`."""
    torch.mm(by_narrow.t(), x, out=by_a)
    torch.mm(grad.t(), narrow, out=by_b)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for tokens, inputs, rank, outputs in ((37, 300, 8, 136), (16, 64, 72, 520)):
        yield make(tokens, inputs), make(rank, inputs), make(outputs, rank), False
        yield make(tokens, outputs), make(rank, inputs), make(outputs, rank), True


def _gradient_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for tokens, inputs, rank, outputs in ((300, 70, 8, 136), (16, 64, 72, 40)):
        wide, narrow = (make(tokens, inputs), make(tokens, outputs)), (make(tokens, rank), make(tokens, rank))
        yield *wide, *narrow, make(rank, inputs), make(outputs, rank)


def _fit(tensors: tuple[Tensor, ...], shapes: tuple[tuple[int, int], ...], rank: int) -> bool | str:
    pairs = zip(tensors, shapes, strict=True)
    if not all(
        each.shape == shape and each.dtype == tensors[0].dtype and each.is_contiguous() for each, shape in pairs
    ):
        return "these are not contiguous matrices of one dtype that fit each other"
    return rank <= HIGHEST_RANK or f"the rank is above {HIGHEST_RANK}"


def _supports(x: Tensor, a: Tensor, b: Tensor, backward: bool) -> bool | str:
    rank, inputs, outputs = len(a), a.shape[-1], len(b)
    return _fit((x, a, b), ((len(x), outputs if backward else inputs), (rank, inputs), (outputs, rank)), rank)


def _supports_gradients(*tensors: Tensor) -> bool | str:
    tokens, (inputs, outputs, rank) = len(tensors[0]), (each.shape[-1] for each in tensors[:3])
    by_token = [(tokens, width) for width in (inputs, outputs, rank, rank)]
    return _fit(tensors, (*by_token, (rank, inputs), (outputs, rank)), rank)


low_rank = define_op("low_rank", _low_rank, module="steps", samples=_samples)
low_rank_gradients_ = define_op(
    "low_rank_gradients_", _low_rank_gradients_, module="steps", mutates=["by_a", "by_b"], samples=_gradient_samples
)


@low_rank.register("triton", supports=_supports, dtypes=DTYPES, entry="two_products", planned=True)
def _plan(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.low_rank.kernels import plan_products

    return plan_products(*args)


@low_rank_gradients_.register(
    "triton", supports=_supports_gradients, dtypes=DTYPES, entry="two_gradients", planned=True
)
def _plan_gradients(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.low_rank.kernels import plan_gradients

    return plan_gradients(*args)
