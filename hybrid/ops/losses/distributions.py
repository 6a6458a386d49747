"""Formulas on log-probabilities, in torch. A class of probability 0 counts for nothing, in the gradient too."""

import math

import torch
from torch import Tensor

from hybrid.ops.losses.head import Bend, bent

# The first two rows of every op's statistics: the largest logit, and the log of the sum of exp(logit - largest).
PEAK, LOG_TOTAL = range(2)


def normalizers(logits: Tensor) -> list[Tensor]:
    peak = logits.amax(1)
    return [peak, (logits - peak[:, None]).exp().sum(1).log()]


def log_softmax_from(logits: Tensor, bend: Bend | None, statistics: Tensor) -> Tensor:
    return bent(logits.to(statistics.dtype), bend) - statistics[PEAK, :, None] - statistics[LOG_TOTAL, :, None]


def weighted(log_p: Tensor, values: Tensor) -> Tensor:
    p = log_p.exp()
    return p * values.masked_fill(p == 0, 0)


def entropy_of(log_p: Tensor) -> Tensor:
    return -weighted(log_p, log_p).sum(-1)


def is_top1(logits: Tensor, labels: Tensor) -> Tensor:
    """Whether argmax gives the label. A row whose peak is NaN or -inf has no best class."""
    peak, first = logits.max(1)
    return (first == labels) & (peak > -math.inf)


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return weighted(log_p, log_p - log_q).sum(-1)


def mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    lowest = torch.finfo(student.dtype).min  # the gradient of logaddexp(-inf, -inf) is NaN
    return torch.logaddexp(student.clamp(min=lowest) + math.log1p(-beta), teacher.clamp(min=lowest) + math.log(beta))


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    middle = mixture(student, teacher, beta)
    return beta * kl(teacher, middle) + (1 - beta) * kl(student, middle)
