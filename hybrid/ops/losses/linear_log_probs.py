"""The log-probabilities that a linear head gives to labels, a chunk of the tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.plain_call import check_memory
from hybrid.core.samples import Make
from hybrid.ops.common import check_number, is_traced, needs_reference
from hybrid.ops.losses import distributions, driver, gradients, head, skipping
from hybrid.ops.losses import log_prob_steps as steps
from hybrid.ops.losses.head import Wanted
from hybrid.runtime.strides import accumulator

Optional = Tensor | None


def _linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    linear_bias: Optional = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    skip_ignored: bool = False,
    metrics: bool = False,
    max_logit_bytes: int | None = None,
) -> Any:
    """Each label's log-probability under softmax(linear(input, linear_weight)), from a chunk of the logits at a time.

    `input` is [..., hidden], and `target` and the results are [...]. They are float32 for a 16-bit input, and 0 for an
    ignored label. The logits are multiplied by `logit_scale`, capped, and then divided by `temperature`.
    With `entropy` the result is (log_probs, entropy). `metrics` adds two more without a gradient: the mean logit, and
    whether the label is the argmax. `skip_ignored` is as in linear_cross_entropy. `max_logit_bytes` sets the size of a
    chunk, one of which is kept for the backward pass.
    """
    _check(input, linear_weight, target, temperature, softcap, entropy, linear_bias, logit_scale, ignore_index,
           skip_ignored, metrics, max_logit_bytes)  # fmt: skip
    rows, labels, kept = _select(input, linear_weight, target, ignore_index, skip_ignored)
    logits = F.linear(rows, linear_weight, linear_bias).to(accumulator(input.dtype))
    logits, ignored = head.bent(logits, head.bend_of(logit_scale, softcap, temperature)), labels == ignore_index
    log_p = logits.log_softmax(1)
    found = [-F.nll_loss(log_p, labels, ignore_index=ignore_index, reduction="none")]
    if entropy:
        found.append(distributions.entropy_of(log_p))
    if metrics:
        found += [logits.detach().mean(1), distributions.is_top1(logits, labels)]
    return _as_results([each.masked_fill(ignored, 0) for each in found], kept, target)


def _select(
    input: Tensor, linear_weight: Tensor, target: Tensor, ignore_index: int, skip_ignored: bool
) -> tuple[Tensor, Tensor, Optional]:
    """The rows to project, their labels, and their indices unless that is all of them."""
    rows, labels = head.as_rows(input, linear_weight), target.reshape(-1).contiguous()
    return skipping.labelled(rows, labels, ignore_index) if skip_ignored else (rows, labels, None)


def _as_results(found: list[Tensor], kept: Optional, target: Tensor) -> Any:
    found = [skipping.spread(each, kept, target.numel()).view(target.shape) for each in found]
    return tuple(found) if len(found) > 1 else found[0]


class _Settings(NamedTuple):
    """They travel as a plain tuple."""

    ignore_index: int
    bend: head.Bend | None
    entropy: bool
    metrics: bool
    max_logit_bytes: int | None
    by_weight: bool  # whether the backward pass will want that gradient


def _tokens_per_chunk(input: Tensor, linear_weight: Tensor, settings: _Settings) -> int:
    """As many as may be held, since the backward pass need not compute the first chunk's logits again."""
    fitting = driver.tokens_within(input, linear_weight, settings.max_logit_bytes or driver.CHUNK_BYTES)
    usual = 1 if settings.max_logit_bytes else driver.tokens_per_chunk(input, linear_weight, settings.by_weight)
    return max(fitting, usual)


def _chunked_reference(
    input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, statistics: Optional, grad: Optional,
    entropy_grad: Optional, settings: tuple[Any, ...], wanted: Wanted,
) -> Any:  # fmt: skip
    """The statistics; or, given those, the `wanted` gradients by the input, the layer's weight and its bias."""
    return _sweep("torch", input, linear_weight, bias, target, statistics, grad, entropy_grad, settings, wanted)


def _sweep(
    backend: str, input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, statistics: Optional,
    grad: Any, entropy_grad: Optional, settings: tuple[Any, ...], wanted: Wanted, room: Optional = None,
) -> Any:  # fmt: skip
    """The sweep for the statistics leaves a chunk's logits in `room`, and the one for the gradients uses them up."""
    ignored, bend, entropy, metrics, *_ = settings
    step, of_chunks = _tokens_per_chunk(input, linear_weight, _Settings(*settings)), []
    if statistics is None:

        def measure(logits: Tensor, rows: slice) -> None:
            of_chunks.append(steps.statistics.call_on(backend, logits, target[rows], ignored, bend, entropy, metrics))

        driver.sweep(input, linear_weight, bias, measure, wanted, step, room=room, backwards=True)
        return driver.joined(of_chunks[::-1], input, steps.HEIGHT)

    def differentiate(logits: Tensor, rows: slice) -> None:
        incoming = grad[rows], None if entropy_grad is None else entropy_grad[rows]
        steps.gradients_.call_on(backend, logits, target[rows], statistics[:, rows], *incoming, ignored, bend)

    found = driver.sweep(input, linear_weight, bias, differentiate, wanted, step, room=room, filled=room is not None)
    return tuple(found) if len(found) > 1 else found[0]


def _chunked_results(
    input: Tensor, linear_weight: Tensor, bias: Any, target: Tensor, statistics: Any, *rest: Any
) -> Any:
    if statistics is None:
        return input.new_empty(steps.HEIGHT, input.shape[0], dtype=accumulator(input.dtype))
    return tuple(driver.empty_gradients(input, linear_weight, bias, wanted=rest[-1]))


def _chunked_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    settings = -100, None, True, False, None, False
    yield make(5, 8), make(20, 8), make(20), make.integers(20, 5), None, None, None, settings, head.NO_GRADIENTS


chunked = define_op(
    "linear_log_probs_chunks", _chunked_reference, module="steps", fake=_chunked_results, samples=_chunked_samples
)
chunked.register("triton", dtypes=FLOATS, entry="log_prob_forward")(lambda *args: _sweep("triton", *args))


def _run(room: Optional, *args: Any) -> Any:
    """A traced op may not write to memory that a backward pass will read, so only eager calls have a `room`."""
    if room is None:
        return chunked.call_on("triton", *args)
    check_memory(chunked, args)
    return _sweep("triton", *args, room=room)  # type: ignore[misc]


class _LinearLogProbs(torch.autograd.Function):
    """Each token's incoming gradient weighs it in the weight's gradient, which so cannot be computed early."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, settings: Any, wanted: Wanted
    ) -> tuple[Tensor, ...]:
        room, (_, _, entropy, metrics, _, _) = None, settings
        if any(wanted) and not is_traced():
            step = _tokens_per_chunk(input, linear_weight, _Settings(*settings))
            room = driver.new_logits(input, min(step, len(input)), len(linear_weight))
        layer = input, linear_weight, bias, target
        found = _run(room, *layer, None, None, None, settings, head.NO_GRADIENTS)
        ctx.save_for_backward(*layer, found, room)
        ctx.settings, ctx.wanted, ctx.unspent = settings, wanted, room is not None
        asked = [steps.LOG_PROB] + [steps.ENTROPY] * entropy + [steps.MEAN_LOGIT, steps.IS_TOP1] * metrics
        return tuple([found[row].clone() for row in asked])  # the caller may write to them

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        (input, linear_weight, bias, target, statistics, room), wanted = ctx.saved_tensors, ctx.wanted
        ignored, bend, entropy, _, _, _ = ctx.settings
        grads = grads[: 1 + entropy]
        if any([needs_reference(grad) for grad in grads]):
            scale, softcap, temperature = bend or head.STRAIGHT
            arguments = dict(
                input=input, linear_weight=linear_weight, target=target, temperature=temperature, softcap=softcap,
                entropy=entropy, linear_bias=bias, logit_scale=scale, ignore_index=ignored,
            )  # fmt: skip
            return *gradients.by_reference(linear_log_probs, arguments, grads, wanted), None, None, None
        if ctx.unspent and not is_traced():
            # Through .data, autograd sees no write, and lets a second backward pass run. That one computes them again.
            room, ctx.unspent = room.data, False
        else:
            room = None
        incoming = grads[0].contiguous(), grads[1].contiguous() if entropy else None
        found = _run(room, input, linear_weight, bias, target, statistics, *incoming, ctx.settings, wanted)
        return *gradients.in_their_places(found if isinstance(found, tuple) else [found], wanted), None, None, None


def _check(
    input: Tensor, linear_weight: Tensor, target: Tensor, temperature: float, softcap: float | None, entropy: bool,
    bias: Optional, scale: float, ignore_index: int, skip_ignored: bool, metrics: bool, max_logit_bytes: int | None,
) -> None:  # fmt: skip
    head.check_head(input, linear_weight, bias, ("input", "linear_weight", "linear_bias"))
    head.check_bend(scale, softcap)
    check_number("temperature", temperature, above=0)
    if target.dtype != torch.int64:
        raise RuntimeError(f"target must be int64, not {target.dtype}")
    if target.shape != input.shape[:-1]:
        raise RuntimeError(f"target must be {list(input.shape[:-1])}, one label a token, not {list(target.shape)}")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {type(ignore_index).__name__}")
    if max_logit_bytes is not None and not (isinstance(max_logit_bytes, int) and max_logit_bytes > 0):
        raise ValueError(f"max_logit_bytes must be a positive int or None, not {max_logit_bytes!r}")


def _supports(
    input: Tensor, linear_weight: Tensor, target: Tensor, temperature: float, softcap: float | None, entropy: bool,
    bias: Optional, *rest: Any,
) -> bool | str:  # fmt: skip
    _check(input, linear_weight, target, temperature, softcap, entropy, bias, *rest)  # torch.compile traces only this
    return head.supports_head(input, linear_weight, bias)


def _autocast(
    input: Tensor, linear_weight: Tensor, target: Tensor, temperature: float, softcap: float | None, entropy: bool,
    bias: Optional, *rest: Any,
) -> tuple[Any, ...]:  # fmt: skip
    input, linear_weight, bias = head.autocast_head(input, linear_weight, bias)
    return input, linear_weight, target, temperature, softcap, entropy, bias, *rest


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(17, 16), make(64, 16) / 4, make.integers(64, 17)
    yield make(16, 3, 2).permute(2, 1, 0), make(16, 77).t() / 4, make.integers(77, 3, 2).t()
    yield make(0, 4), make(9, 4), make.integers(9, 0)


linear_log_probs = define_op(
    "linear_log_probs",
    _linear_log_probs,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=head.bench_with_labels,
)


@linear_log_probs.register("triton", supports=_supports, entry="log_prob_forward", composite=True)
def _in_triton(
    input: Tensor, linear_weight: Tensor, target: Tensor, temperature: float, softcap: float | None, entropy: bool,
    bias: Optional, scale: float, ignore_index: int, skip_ignored: bool, metrics: bool, max_logit_bytes: int | None,
) -> Any:  # fmt: skip
    wanted, bend = head.wanted_gradients(input, linear_weight, bias), head.bend_of(scale, softcap, temperature)
    settings = ignore_index, bend, bool(entropy), bool(metrics), max_logit_bytes, wanted[1]
    rows, labels, kept = _select(input, linear_weight, target, ignore_index, skip_ignored)
    found = list(_LinearLogProbs.apply(rows, linear_weight, bias, labels, settings, wanted))
    if metrics:
        found = [*found[:-2], found[-2].detach(), found[-1].bool()]
    return _as_results(found, kept, target)


@steps.statistics.register("triton", dtypes=FLOATS, entry="log_prob_forward", planned=True)
def _plan_statistics(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.log_prob_kernels import plan_forward

    return plan_forward(*args)


@steps.gradients_.register("triton", dtypes=FLOATS, entry="log_prob_backward", planned=True)
def _plan_gradients(*args: Any) -> Callable[..., Tensor]:
    from hybrid.ops.losses.log_prob_kernels import plan_backward

    return plan_backward(*args)
