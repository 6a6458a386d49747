"""The ops that the losses are made of. Classes are the last dimension, and `target` and `weight` are contiguous."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.losses.head import Bend, bent, slope
from hybrid.ops.reductions import declarations as reductions
from hybrid.runtime.strides import accumulator

# The rows of the statistics.
PEAK, LOG_TOTAL, MASS, LOSS, WEIGHT = range(5)


def label_weights(target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Each label's weight: 0 if it is ignored, and NaN if it is out of range."""
    target = target.long()
    named = target.clamp(0, classes - 1)
    own = torch.ones_like(target, dtype=dtype) if weight is None else weight.to(dtype)[named]
    return own.masked_fill(named != target, math.nan).masked_fill(target == ignore_index, 0)


def reduce_losses(
    backend: str, rows: Tensor, shape: Sequence[int], reduction: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """From the statistics' LOSS and WEIGHT: the loss, and what divided it.

    The loss is a new tensor: under torch.compile 2.11, an alias of another would lose the gradient.
    """
    if reduction == "none":
        return rows[0].view(shape).to(dtype, copy=True), None
    total, weight = rows.sum(1) if backend == "torch" else reductions.sum.call_on(backend, rows, 1, False, None, None)
    if reduction == "sum":
        return total.to(dtype, copy=True), None
    if torch.compiler.is_compiling():
        return (total / weight).to(dtype, copy=True), weight
    return torch.div(total, weight, out=total.new_empty((), dtype=dtype)), weight  # the cast costs no launch


def _targets(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, ...]:
    """The wide logits as rows, the weight that the loss gives each log-probability, and the labels' weights."""
    wide, classes, labels = accumulator(logits.dtype), logits.shape[-1], target.reshape(-1, 1)
    own = label_weights(labels, weight, classes, ignore_index, wide)
    spread = smoothing / classes * (torch.ones_like(own) if weight is None else weight.to(wide))
    shares = (1 - smoothing) * own * (labels == torch.arange(classes, device=labels.device)) + spread
    return logits.reshape(-1, classes).to(wide), shares.masked_fill(labels == ignore_index, 0), own[:, 0]


def _statistics(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    bend: Bend | None = None, z_loss: float = 0.0,
) -> Tensor:  # fmt: skip
    """[5, rows]: each row's largest logit, log of its sum of exp(logit - largest), mass, loss and label's weight."""
    rows, shares, own = _targets(logits, target, weight, ignore_index, smoothing)
    rows = bent(rows, bend)
    peak = rows.amax(1, keepdim=True)
    log_total = (rows - peak).exp().sum(1, keepdim=True).log()
    loss = torch.where(shares == 0, 0, shares * (peak - rows + log_total)).sum(1)
    mass, log_sum = shares.sum(1), (peak + log_total)[:, 0]
    if z_loss:
        log_sum = log_sum.masked_fill(target.reshape(-1) == ignore_index, 0)
        loss, mass = loss + z_loss * own * log_sum.square(), mass + 2 * z_loss * own * log_sum
    return torch.stack([peak[:, 0], log_total[:, 0], mass, loss, own])


def _logit_gradients(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    divisor: Tensor | None,
    ignore_index: int,
    smoothing: float,
    out: Tensor | None,
    bend: Bend | None = None,
) -> Tensor:
    """The gradient by the logits, where each row's loss has the gradient `grad / divisor`."""
    rows, shares, _ = _targets(logits, target, weight, ignore_index, smoothing)
    scale = grad.to(rows.dtype) if divisor is None else grad / divisor
    scale = torch.where(target.reshape(-1) == ignore_index, 0, scale)[:, None]
    probabilities = (bent(rows, bend) - statistics[PEAK, :, None] - statistics[LOG_TOTAL, :, None]).exp()
    result = scale * (statistics[MASS, :, None] * probabilities - shares) * slope(rows, bend)
    result = result.to(logits.dtype).reshape(logits.shape)
    return result if out is None else out.copy_(result)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(9, 200), make.integers(200, 9), make(200).abs(), 3, 0.1, None, 0.0
    yield make(2, 5, 77), make.integers(77, 2, 5), None, -100, 0.0, None, 0.0
    yield make(5, 77), make.integers(77, 5), None, -100, 0.1, (1.5, 2.0, 1.0), 0.01


def _gradient_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for logits, target, weight, *options, bend, z_loss in _samples(make):
        found = statistics.call_reference(logits, target, weight, *options, bend, z_loss)
        yield logits, target, weight, found, make(target.numel()), found[WEIGHT].sum(), *options, None, bend


statistics = define_op(
    "cross_entropy_statistics", _statistics, module="steps", samples=_samples, growth=Growth(("bend", "z_loss"))
)
logit_gradients = define_op(
    "cross_entropy_backward",
    _logit_gradients,
    module="steps",
    mutates=["out"],
    samples=_gradient_samples,
    growth=Growth(("bend",)),
)
scale_ = define_op(
    "scale_",
    lambda x, factor: x.mul_(factor),
    module="steps",
    mutates=["x"],
    samples=lambda make: [(make(9000), make())],
)


@statistics.register("triton", dtypes=FLOATS, entry="cross_entropy_forward", planned=True)
def _plan_statistics(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.kernels import plan_forward

    return plan_forward(*args)


@statistics.register("triton", "steady", dtypes=FLOATS, entry="cross_entropy_forward", planned=True, rank=1)
def _plan_steady_statistics(*args: Any) -> Callable[..., Tensor]:
    """One kernel for any number of rows."""
    from hybrid.ops.losses.kernels import plan_forward

    return plan_forward(*args, few_rows=0)


@logit_gradients.register("triton", dtypes=FLOATS, entry="cross_entropy_backward", planned=True)
def _plan_gradients(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.kernels import plan_backward

    return plan_backward(*args)


@scale_.register("triton", supports=lambda x, _: x.is_contiguous(), dtypes=FLOATS, entry="scale_in_place", planned=True)
def _plan_scale(x: Tensor, factor: Tensor) -> Callable[..., None]:
    from hybrid.ops.losses.kernels import plan_scale

    return plan_scale(x, factor)
