"""The ops that linear_kl_div runs on a chunk's logits and the teacher's, both [rows, classes]."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.ops.losses import distributions
from hybrid.ops.losses.head import Bend, bent, slope
from hybrid.runtime.strides import accumulator

# The rows of the statistics. CENTER is the student's KL divergence from the teacher at beta 1, from the mixture below
# that, and 0 at beta 0.
HEIGHT = 7
PEAK, LOG_TOTAL, TEACHER_PEAK, TEACHER_LOG_TOTAL, CENTER, DIVERGENCE, ENTROPY = range(HEIGHT)


def _compared_with(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return teacher if beta == 1 else distributions.mixture(student, teacher, beta)


def _statistics(
    logits: Tensor, teacher_logits: Tensor, beta: float, bend: Bend | None, teacher_bend: Bend | None, entropy: bool
) -> Tensor:
    """[7, rows]. The student's entropy is 0 unless it is asked for."""
    wide = accumulator(logits.dtype)
    logits, teacher_logits = bent(logits.to(wide), bend), bent(teacher_logits.to(wide), teacher_bend)
    student, teacher, zero = logits.log_softmax(1), teacher_logits.log_softmax(1), logits.new_zeros(len(logits))
    found = [*distributions.normalizers(logits), *distributions.normalizers(teacher_logits)]
    found += [distributions.kl(student, _compared_with(student, teacher, beta)) if beta else zero]
    found += [distributions.divergence(student, teacher, beta), distributions.entropy_of(student) if entropy else zero]
    return torch.stack(found)


def _gradients_(
    logits: Tensor, teacher_logits: Tensor, statistics: Tensor, grad: Tensor, beta: float, bend: Bend | None,
    teacher_bend: Bend | None,
) -> Tensor:  # fmt: skip
    """Overwrites the student's logits with the gradient by them, given `grad` by each row's divergence."""
    student = distributions.log_softmax_from(logits, bend, statistics)
    teacher = distributions.log_softmax_from(teacher_logits, teacher_bend, statistics[TEACHER_PEAK:])
    if beta == 0:
        result = student.exp() - teacher.exp()
    else:
        excess = student - _compared_with(student, teacher, beta) - statistics[CENTER, :, None]
        result = (1 if beta == 1 else 1 - beta) * distributions.weighted(student, excess)
    return logits.copy_(grad[:, None] * result * slope(logits.to(student.dtype), bend))


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(5, 40), make(5, 40), 0.25, (1.5, 2.0, 0.7), (2.0, None, 0.7), True


def _gradient_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for logits, teacher_logits, *options, entropy in _samples(make):
        found = statistics.call_reference(logits, teacher_logits, *options, entropy)
        yield logits, teacher_logits, found, make(5).to(found.dtype), *options


statistics = define_op("divergence_statistics", _statistics, module="steps", samples=_samples)
gradients_ = define_op(
    "divergence_gradients_", _gradients_, module="steps", mutates=["logits"], samples=_gradient_samples
)
