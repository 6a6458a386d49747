"""cross_entropy."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.gradients import differentiate_reference
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import layouts, widens
from hybrid.ops.losses import steps

REDUCTIONS = ("none", "mean", "sum")


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As torch.nn.functional.cross_entropy. With `dtype`, as if the logits were first cast to it."""
    if dtype is not None:
        input, weight = input.to(dtype), weight if weight is None else weight.to(dtype)
    return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


def check_labels(
    shape: tuple[int, ...], target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> None:
    """For logits of `shape` and labels. The errors have the types of torch's."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if isinstance(smoothing, Tensor):
        raise TypeError("label_smoothing must be a float, not a Tensor")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    if target.shape == shape or len(shape) < 2:  # probabilities, or one row: torch checks these itself
        return
    if target.dim() == 0 or target.shape[0] != shape[0]:
        size = target.shape[0] if target.dim() else 0
        raise ValueError(f"Expected input batch_size ({shape[0]}) to match target batch_size ({size}).")
    if target.shape[1:] != shape[2:]:
        raise RuntimeError(f"Expected target size {[shape[0], *shape[2:]]}, got {list(target.shape)}")
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
    if weight is not None and weight.shape != (shape[1],):
        raise RuntimeError(f"weight must have one value for each of the {shape[1]} classes, not {list(weight.shape)}")


def supports_labels(
    shape: tuple[int, ...], logits: torch.dtype, target: Tensor, weight: Tensor | None, dtype: torch.dtype | None
) -> bool | str:
    """torch.compile traces this."""
    if logits not in FLOATS or len(shape) == 0 or shape[min(1, len(shape) - 1)] == 0:
        return "the logits are not of a common float dtype, or have no class"
    if target.dtype not in (torch.int64, torch.uint8) or target.shape != (*shape[:1], *shape[2:])[: len(shape) - 1]:
        return "the target is not one label for each row"
    if weight is not None and (weight.requires_grad or weight.shape != (shape[min(1, len(shape) - 1)],)):
        return "the class weights need a gradient, or are not one for each class"
    if weight is not None and (weight.dtype not in FLOATS or (dtype is None and weight.dtype != logits)):
        return "the class weights have another dtype than the logits"
    return widens(logits, dtype)


def _check(
    input: Tensor, target: Tensor, weight: Any, size_average: Any, ignore_index: int, reduce: Any,
    reduction: str, smoothing: float, dtype: torch.dtype | None,
) -> None:  # fmt: skip
    if not isinstance(ignore_index, int):
        raise TypeError(f"cross_entropy(): argument 'ignore_index' must be int, not {type(ignore_index).__name__}")
    check_labels(input.shape, target, weight, reduction, smoothing)


def _supports(
    input: Tensor, target: Tensor, weight: Any, size_average: Any, ignore_index: int, reduce: Any,
    reduction: str, smoothing: float, dtype: torch.dtype | None,
) -> bool | str:  # fmt: skip
    if size_average is not None or reduce is not None or reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
        return "size_average and reduce are left to torch"
    return supports_labels(input.shape, input.dtype, target, weight, dtype)


def loss_dtype(input: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """Autocast gives a float32 loss."""
    casts = dtype is None and input.dtype in FLOATS[:3] and torch.is_autocast_enabled(input.device.type)
    return torch.float32 if casts else dtype


def _autocast(input: Tensor, *rest: Any) -> tuple[Any, ...]:
    *others, dtype = rest
    return input, *others, loss_dtype(input, dtype)


class _CrossEntropy(torch.autograd.Function):
    """On logits whose last dimension is the classes."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Any,
        ignore_index: int,
        reduction: str,
        smoothing: float,
        dtype: torch.dtype,
    ) -> Tensor:
        found = steps.statistics.call_on("triton", logits, target, weight, ignore_index, smoothing, None, 0.0)
        loss, divisor = steps.reduce_losses("triton", found[steps.LOSS :], target.shape, reduction, dtype)
        ctx.save_for_backward(logits, target, weight, found, divisor)
        ctx.options = ignore_index, reduction, smoothing, dtype
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (logits, target, weight, found, divisor), (ignore_index, reduction, smoothing, dtype) = (
            ctx.saved_tensors,
            ctx.options,
        )
        if torch.is_grad_enabled():  # for second derivatives
            rows = logits.reshape(-1, logits.shape[-1])
            args = rows, target.reshape(-1), weight, None, ignore_index, None, reduction, smoothing, dtype
            incoming = grad.reshape(-1) if reduction == "none" else grad
            result = differentiate_reference(cross_entropy, args, [incoming], [True] + 8 * [False])[0].reshape(
                logits.shape
            )
        else:
            grad = grad.reshape(-1) if grad.dim() else grad
            result = steps.logit_gradients.call_on(
                "triton", logits, target, weight, found, grad, divisor, ignore_index, smoothing, None, None
            )
        return result, None, None, None, None, None, None


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    def sample(
        logits: Tensor, reduction: str = "mean", smoothing: float = 0.0, weighted: bool = False
    ) -> tuple[Any, ...]:
        classes = logits.shape[1]
        target = make.integers(classes, logits.shape[0], *logits.shape[2:])
        target.view(-1)[1::4] = -100
        return logits, target, make(classes).abs() if weighted else None, None, -100, None, reduction, smoothing

    yield sample(make(33, 128))
    yield sample(make(24, 101) * 4, "sum", 0.1, weighted=True)
    yield sample(make(3, 20000), "none")
    yield sample(make(9, 9001), "mean", 0.2)
    yield sample(make(3, 7, 4, 5), "none", weighted=True)
    yield sample(make(3, 6, 50).transpose(1, 2), "mean", 0.1, weighted=True)
    yield from (sample(x) for x in layouts(make, 19, 37))
    yield sample(make(0, 5), "sum")
    yield make(10), make.integers(10)


cross_entropy = define_op(
    "cross_entropy",
    _cross_entropy,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=lambda make, size: (logits := make.rows(size, 32000), make.integers(32000, len(logits))),
)


@cross_entropy.register("triton", supports=_supports, entry="cross_entropy_forward", composite=True)
def _in_triton(
    input: Tensor, target: Tensor, weight: Any, size_average: Any, ignore_index: int, reduce: Any,
    reduction: str, smoothing: float, dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    logits, weight = (
        input.movedim(1, -1) if input.dim() > 2 else input,
        weight if weight is None else weight.contiguous(),
    )
    return _CrossEntropy.apply(
        logits, target.contiguous(), weight, ignore_index, reduction, smoothing, dtype or input.dtype
    )
