"""The divergence between a student's linear head and a teacher's, a chunk of the tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import check_number
from hybrid.ops.losses import distributions, driver, gradients, head
from hybrid.ops.losses import divergence_steps as steps
from hybrid.ops.losses.head import Wanted
from hybrid.runtime.strides import accumulator

Optional = Tensor | None

REDUCTIONS = ("batchmean", "sum", "none")


def _linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    linear_bias: Optional = None,
    teacher_bias: Optional = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    entropy: bool = False,
) -> Any:
    """The KL or Jensen-Shannon divergence of a student's linear head and a teacher's, without holding all the logits.

    `beta` 0 gives KL(teacher || student), and 1 the reverse. Between them it gives beta KL(teacher || m) +
    (1 - beta) KL(student || m), with m = beta teacher + (1 - beta) student. The teacher gets no gradient.
    The inputs are [..., hidden], each of its own width. Each head's logits are multiplied by its scale, capped, and
    divided by `temperature`. "batchmean" is the mean over the tokens, and "none" gives [...]. The loss is float32 for a
    16-bit input. With `entropy` the result is (loss, the student's entropy at each token, without a gradient).
    """
    _check(input, linear_weight, teacher_input, teacher_weight, beta, temperature, reduction, linear_bias, teacher_bias,
           logit_scale, softcap, teacher_logit_scale, teacher_softcap, entropy)  # fmt: skip
    wide = accumulator(input.dtype)
    logits = F.linear(input, linear_weight, linear_bias).to(wide)
    student = head.bent(logits, head.bend_of(logit_scale, softcap, temperature)).log_softmax(-1)
    logits = F.linear(*_constant(teacher_input, teacher_weight, teacher_bias)).to(wide)
    teacher = head.bent(logits, head.bend_of(teacher_logit_scale, teacher_softcap, temperature)).log_softmax(-1)
    loss = _reduced(distributions.divergence(student, teacher, beta), reduction)
    return (loss, distributions.entropy_of(student.detach())) if entropy else loss


def _constant(input: Tensor, weight: Tensor, bias: Optional) -> tuple[Tensor, Tensor, Optional]:
    return input.detach(), weight.detach(), bias if bias is None else bias.detach()


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    """A new tensor: under torch.compile 2.11, an alias of another would lose the gradient."""
    return losses.clone() if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _chunked_reference(
    input: Tensor, linear_weight: Tensor, bias: Optional, teacher_input: Tensor, teacher_weight: Tensor,
    teacher_bias: Optional, grad: Optional, settings: tuple[Any, ...], wanted: Wanted,
) -> Any:  # fmt: skip
    """The loss, the entropy if asked for, and the `wanted` gradients. `grad` defaults to 1."""
    return _sweep(
        "torch", input, linear_weight, bias, teacher_input, teacher_weight, teacher_bias, grad, settings, wanted
    )


def _sweep(
    backend: str, input: Tensor, linear_weight: Tensor, bias: Optional, teacher_input: Tensor, teacher_weight: Tensor,
    teacher_bias: Optional, grad: Optional, settings: tuple[Any, ...], wanted: Wanted,
) -> Any:  # fmt: skip
    (reduction, beta, bend, teacher_bend, entropy), tokens, of_chunks = settings, len(input), []
    if any(wanted):
        grads = input.new_ones((), dtype=accumulator(input.dtype)) if grad is None else grad
        grads = (grads / tokens if reduction == "batchmean" else grads).expand(tokens)
    step = driver.tokens_per_chunk(input, linear_weight, wanted[1])
    # No gradient is summed over the teacher's chunks, so they can be half as large at no cost in accuracy.
    piece = step if step < 2 * driver.FEWEST_TOKENS else -(-step // 2)

    def visit(logits: Tensor, rows: slice) -> None:
        room = driver.new_logits(teacher_input, min(piece, len(logits)), len(teacher_weight))
        for start in range(0, len(logits), piece):
            part = slice(start, start + piece)
            both = logits[part], driver.project(teacher_input[rows][part], teacher_weight, teacher_bias, room)
            found = steps.statistics.call_on(backend, *both, beta, bend, teacher_bend, entropy)
            of_chunks.append(found)
            if any(wanted):
                steps.gradients_.call_on(backend, *both, found, grads[rows][part], beta, bend, teacher_bend)

    found = driver.sweep(input, linear_weight, bias, visit, wanted, step)
    statistics = driver.joined(of_chunks, input, steps.HEIGHT)
    loss = _reduced(statistics[steps.DIVERGENCE], reduction)
    others = [statistics[steps.ENTROPY].clone(), *found] if entropy else found
    return (loss, *others) if others else loss


def _chunked_results(input: Tensor, linear_weight: Tensor, bias: Optional, *rest: Any) -> Any:
    *_, (reduction, _, _, _, entropy), wanted = rest
    shapes = [input.shape[:1] if reduction == "none" else (), *[input.shape[:1]] * entropy]
    results = [input.new_empty(shape, dtype=accumulator(input.dtype)) for shape in shapes]
    return *results, *driver.empty_gradients(input, linear_weight, bias, wanted)


def _chunked_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    student, teacher = (make(70, 8), make(20, 8) / 2, make(20)), (make(70, 4), make(20, 4), None)
    yield *student, *teacher, None, ("none", 1.0, None, None, True), (True, True, True)


chunked = define_op(
    "linear_kl_div_chunks", _chunked_reference, module="steps", fake=_chunked_results, samples=_chunked_samples
)
chunked.register("triton", dtypes=FLOATS, entry="divergence_forward")(lambda *args: _sweep("triton", *args))


def _differentiate(
    input: Tensor, linear_weight: Tensor, bias: Optional, teacher_input: Tensor, teacher_weight: Tensor,
    teacher_bias: Optional, grad: Tensor, settings: tuple[Any, ...], wanted: Wanted,
) -> list[Any]:  # fmt: skip
    reduction, beta, bend, teacher_bend, _ = settings
    scale, softcap, temperature = bend or head.STRAIGHT
    teacher_scale, teacher_softcap, _ = teacher_bend or head.STRAIGHT
    arguments = dict(
        input=input, linear_weight=linear_weight, teacher_input=teacher_input, teacher_weight=teacher_weight, beta=beta,
        temperature=temperature, reduction=reduction, linear_bias=bias, teacher_bias=teacher_bias, logit_scale=scale,
        softcap=softcap, teacher_logit_scale=teacher_scale, teacher_softcap=teacher_softcap,
    )  # fmt: skip
    return gradients.by_reference(linear_kl_div, arguments, [grad], wanted)


_LinearKlDiv = gradients.reduced_loss(chunked, _differentiate)


def _check(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float,
    temperature: float, reduction: str, bias: Optional, teacher_bias: Optional, scale: float, softcap: float | None,
    teacher_scale: float, teacher_softcap: float | None, entropy: bool,
) -> None:  # fmt: skip
    head.check_head(input, linear_weight, bias, ("input", "linear_weight", "linear_bias"))
    head.check_head(teacher_input, teacher_weight, teacher_bias, ("teacher_input", "teacher_weight", "teacher_bias"))
    if teacher_input.shape[:-1] != input.shape[:-1]:
        tokens, given = list(input.shape[:-1]), list(teacher_input.shape[:-1])
        raise RuntimeError(f"teacher_input must have the tokens of input, {tokens}, not {given}")
    if teacher_weight.shape[0] != linear_weight.shape[0]:
        raise RuntimeError(
            f"teacher_weight must have the student's {linear_weight.shape[0]} classes, not {teacher_weight.shape[0]}"
        )
    head.check_bend(scale, softcap)
    head.check_bend(teacher_scale, teacher_softcap, "teacher_")
    check_number("temperature", temperature, above=0)
    check_number("beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta}")
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"reduction must be 'batchmean' (the mean over the tokens), 'sum' or 'none', not {reduction!r}"
        )


def _supports(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float,
    temperature: float, reduction: str, bias: Optional, teacher_bias: Optional, *rest: Any,
) -> bool | str:  # fmt: skip
    # torch.compile traces this, and not the check.
    _check(input, linear_weight, teacher_input, teacher_weight, beta, temperature, reduction, bias, teacher_bias, *rest)
    if (input.dtype == torch.float64) != (teacher_input.dtype == torch.float64):
        return "only one of the two heads is float64"
    verdict = head.supports_head(input, linear_weight, bias)
    return head.supports_head(teacher_input, teacher_weight, teacher_bias) if verdict is True else verdict


def _autocast(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float,
    temperature: float, reduction: str, bias: Optional, teacher_bias: Optional, *rest: Any,
) -> tuple[Any, ...]:  # fmt: skip
    input, linear_weight, bias = head.autocast_head(input, linear_weight, bias)
    teacher_input, teacher_weight, teacher_bias = head.autocast_head(teacher_input, teacher_weight, teacher_bias)
    return input, linear_weight, teacher_input, teacher_weight, beta, temperature, reduction, bias, teacher_bias, *rest


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(17, 16), make(64, 16) / 4, make(17, 8), make(64, 8) / 2
    yield make(16, 3, 2).permute(2, 1, 0), make(16, 77).t() / 4, make(2, 3, 9)[..., 1:], make(77, 8) / 2
    yield make(0, 4), make(9, 4), make(0, 4), make(9, 4)


linear_kl_div = define_op(
    "linear_kl_div",
    _linear_kl_div,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=lambda make, size: (*head.bench_head(make, size // 2), *head.bench_head(make, size // 2)),
)


@linear_kl_div.register("triton", supports=_supports, entry="divergence_forward", composite=True)
def _in_triton(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float,
    temperature: float, reduction: str, bias: Optional, teacher_bias: Optional, scale: float, softcap: float | None,
    teacher_scale: float, teacher_softcap: float | None, entropy: bool,
) -> Any:  # fmt: skip
    bends = head.bend_of(scale, softcap, temperature), head.bend_of(teacher_scale, teacher_softcap, temperature)
    settings, wanted = (reduction, beta, *bends, bool(entropy)), head.wanted_gradients(input, linear_weight, bias)
    rows = head.as_rows(input, linear_weight)
    teacher = _constant(head.as_rows(teacher_input, teacher_weight), teacher_weight, teacher_bias)
    early = gradients.may_be_early(rows, reduction)
    found = _LinearKlDiv.apply(settings, wanted, early, rows, linear_weight, bias, *teacher)
    loss = found[0].view(input.shape[:-1]) if reduction == "none" else found[0]
    return (loss, found[1].detach().view(input.shape[:-1])) if entropy else loss


@steps.statistics.register("triton", dtypes=FLOATS, entry="divergence_forward", planned=True)
def _plan_statistics(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.divergence_kernels import plan_forward

    return plan_forward(*args)


@steps.gradients_.register("triton", dtypes=FLOATS, entry="divergence_backward", planned=True)
def _plan_gradients(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.divergence_kernels import plan_backward

    return plan_backward(*args)
