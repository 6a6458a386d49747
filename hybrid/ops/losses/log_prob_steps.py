"""The ops that linear_log_probs runs on a chunk's logits, [rows, classes]. What has one value a row is contiguous."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.ops.losses import distributions
from hybrid.ops.losses.head import Bend, bent, slope
from hybrid.ops.losses.steps import label_weights
from hybrid.runtime.strides import accumulator

# The rows of the statistics.
HEIGHT = 6
PEAK, LOG_TOTAL, LOG_PROB, ENTROPY, MEAN_LOGIT, IS_TOP1 = range(HEIGHT)


def _statistics(
    logits: Tensor, target: Tensor, ignore_index: int, bend: Bend | None, entropy: bool, metrics: bool
) -> Tensor:
    """[6, rows]. From LOG_PROB on, it has 0 for an ignored row, and for what was not asked for."""
    logits, classes = bent(logits.to(accumulator(logits.dtype)), bend), logits.shape[1]
    log_p, own = logits.log_softmax(1), label_weights(target, None, classes, ignore_index, logits.dtype)
    found, zero = [own * log_p.gather(1, target.clamp(0, classes - 1)[:, None])[:, 0]], torch.zeros_like(own)
    found += [distributions.entropy_of(log_p) if entropy else zero]
    found += [logits.mean(1), distributions.is_top1(logits, target).to(own.dtype)] if metrics else [zero, zero]
    return torch.stack([*distributions.normalizers(logits), *(x.masked_fill(target == ignore_index, 0) for x in found)])


def _gradients_(
    logits: Tensor, target: Tensor, statistics: Tensor, grad: Tensor, entropy_grad: Tensor | None, ignore_index: int,
    bend: Bend | None,
) -> Tensor:  # fmt: skip
    """Overwrites the logits with the gradient by them."""
    log_p = distributions.log_softmax_from(logits, bend, statistics)
    classes, ignored = logits.shape[1], target == ignore_index
    scale = (grad * label_weights(target, None, classes, ignore_index, log_p.dtype)).masked_fill(ignored, 0)[:, None]
    result = scale * ((target[:, None] == torch.arange(classes, device=target.device)).to(log_p.dtype) - log_p.exp())
    if entropy_grad is not None:
        spread = distributions.weighted(log_p, log_p + statistics[ENTROPY, :, None])
        result = result - entropy_grad.masked_fill(ignored, 0)[:, None] * spread
    return logits.copy_(result * slope(logits.to(log_p.dtype), bend))


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(5, 40), make.integers(8, 5), 3, (1.5, 2.0, 0.7), True, True


def _gradient_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for logits, target, ignored, bend, *options in _samples(make):
        found = _statistics(logits, target, ignored, bend, *options)
        yield logits, target, found, make(5).to(found.dtype), make(5).to(found.dtype), ignored, bend


statistics = define_op("log_prob_statistics", _statistics, module="steps", samples=_samples)
gradients_ = define_op(
    "log_prob_gradients_", _gradients_, module="steps", mutates=["logits"], samples=_gradient_samples
)
