"""A linear layer and cross entropy, a chunk of the tokens at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import check_number
from hybrid.ops.fp8.linear import check_layer, fp8_linear
from hybrid.ops.losses import driver, gradients, head, skipping, steps
from hybrid.ops.losses.cross_entropy import REDUCTIONS, check_labels, cross_entropy, loss_dtype, supports_labels
from hybrid.ops.losses.head import Wanted
from hybrid.runtime.strides import accumulator

Optional = Tensor | None


def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Optional = None,
    weight: Optional = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    dtype: torch.dtype | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    skip_ignored: bool = False,
    fp8: bool = False,
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), without ever holding all the logits.

    As torch.nn.functional.linear_cross_entropy, whose `options` it accepts and does not need. The logits are multiplied
    by `logit_scale`, and then become softcap * tanh(logits / softcap). Each token's loss gains
    z_loss * logsumexp(logits)^2, times its label's weight. With `skip_ignored`, it waits for the GPU to say which
    tokens have a label, and projects only those. With `fp8`, the three products run in FP8.
    """
    _check_layer(input, linear_weight, linear_bias)
    _check_options(target, logit_scale, softcap, z_loss)
    ignored, labels, kept = -100 if ignore_index is None else ignore_index, target, None
    if skip_ignored and linear_weight.dim() == input.dim() == 2 and target.shape == input.shape[:1]:
        input, labels, kept = skipping.labelled(input, target, ignored)
    bias = linear_bias if linear_bias is None else linear_bias.flatten()
    project = fp8_linear if fp8 else F.linear
    logits = project(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    logits = head.bent(logits if dtype is None else logits.to(dtype), head.bend_of(logit_scale, softcap))
    loss = cross_entropy.call_reference(logits, labels, weight, None, ignored, None, reduction, label_smoothing, dtype)
    if z_loss:
        # As the score of every class, so that torch ignores, weighs and reduces the squares as it did the losses.
        squares = logits.logsumexp(input.dim() - 1, keepdim=True).square().expand_as(logits)
        weight = weight if weight is None else weight.to(logits.dtype)
        loss = loss - z_loss * F.nll_loss(squares, labels, weight, ignore_index=ignored, reduction=reduction)
    return skipping.spread(loss, kept, target.numel()) if reduction == "none" else loss


def _check_layer(input: Tensor, linear_weight: Tensor, bias: Optional) -> None:
    if input.dim() not in (1, 2):
        raise RuntimeError(f"expected input with dimensionality 1 or 2, got {input.dim()}")
    if linear_weight.dim() < 2 or linear_weight.shape[-1] != input.shape[-1]:
        raise RuntimeError(f"linear_weight must be [classes, {input.shape[-1]}], not {list(linear_weight.shape)}")
    if bias is not None and bias.shape != linear_weight.shape[:-1]:
        raise RuntimeError(f"expected linear_bias shape {tuple(linear_weight.shape[:-1])}, got {tuple(bias.shape)}")


def _check_options(target: Tensor, scale: float, softcap: float | None, z_loss: float) -> None:
    head.check_bend(scale, softcap)
    check_number("z_loss", z_loss, least=0)
    if z_loss and target.is_floating_point():
        raise ValueError("z_loss needs labels as the target, not probabilities")


class _Settings(NamedTuple):
    """They travel as a plain tuple."""

    reduction: str
    ignore_index: int
    smoothing: float
    bend: head.Bend | None = None
    z_loss: float = 0.0
    fp8: bool = False


def _chunked_reference(
    input: Tensor,
    linear_weight: Tensor,
    bias: Optional,
    target: Tensor,
    weight: Optional,
    grad: Optional,
    settings: tuple[Any, ...],
    wanted: Wanted,
) -> Any:
    """The loss, then the `wanted` gradients by the input, the layer's weight and its bias. `grad` defaults to 1."""
    return _sweep("torch", input, linear_weight, bias, target, weight, grad, settings, wanted)


def _sweep(
    backend: str, input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, weight: Optional,
    grad: Optional, settings: tuple[Any, ...], wanted: Wanted,
) -> Any:  # fmt: skip
    (reduction, ignored, smoothing, bend, z_loss, fp8), wide = _Settings(*settings), accumulator(input.dtype)
    divisor, of_chunks, steady = None, [], "triton:steady" if backend == "triton" else backend
    if any(wanted):
        grads = (input.new_ones((), dtype=wide) if grad is None else grad).expand(len(input))
        if reduction == "mean":
            divisor = steps.label_weights(target, weight, len(linear_weight), ignored, wide).sum()

    def visit(logits: Tensor, rows: slice) -> None:
        labels = target[rows]
        found = steps.statistics.call_on(steady, logits, labels, weight, ignored, smoothing, bend, z_loss)
        of_chunks.append(found[steps.LOSS :])
        if any(wanted):
            steps.logit_gradients.call_on(
                backend, logits, labels, weight, found, grads[rows], divisor, ignored, smoothing, logits, bend
            )

    step = driver.tokens_per_chunk(input, linear_weight, wanted[1])
    found = driver.sweep(input, linear_weight, bias, visit, wanted, step, fp8=fp8)
    losses = driver.joined(of_chunks, input, 2)
    loss = steps.reduce_losses("torch", losses, [len(input)], reduction, wide)[0]  # a new count compiles nothing
    return (loss, *found) if found else loss


def _chunked_results(
    input: Tensor, linear_weight: Tensor, bias: Any, target: Tensor, weight: Any, grad: Any, settings: Any, wanted: Any
) -> Any:
    shape = input.shape[:1] if _Settings(*settings).reduction == "none" else ()
    loss = input.new_empty(shape, dtype=accumulator(input.dtype))
    return loss, *driver.empty_gradients(input, linear_weight, bias, wanted)


def _chunked_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(9, 16), make(50, 16), make(50), make.integers(50, 9), None, None, ("mean", -100, 0.0), (True, True, True)


chunked = define_op(
    "linear_cross_entropy_chunks", _chunked_reference, module="steps", fake=_chunked_results, samples=_chunked_samples
)
chunked.register("triton", dtypes=FLOATS, entry="cross_entropy_forward")(lambda *args: _sweep("triton", *args))


def _differentiate(
    input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, weight: Optional, grad: Tensor,
    settings: tuple[Any, ...], wanted: Wanted,
) -> list[Any]:  # fmt: skip
    reduction, ignored, smoothing, bend, z_loss, fp8 = settings
    scale, softcap, _ = bend or head.STRAIGHT
    arguments = dict(
        input=input, linear_weight=linear_weight, target=target, linear_bias=bias, weight=weight, reduction=reduction,
        ignore_index=ignored, label_smoothing=smoothing, dtype=grad.dtype, logit_scale=scale, softcap=softcap,
        z_loss=z_loss, fp8=fp8,
    )  # fmt: skip
    return gradients.by_reference(linear_cross_entropy, arguments, [grad], wanted)


_LinearCrossEntropy = gradients.reduced_loss(chunked, _differentiate)


def _check(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None, scale: float,
    softcap: float | None, z_loss: float, skip_ignored: bool, fp8: bool,
) -> None:  # fmt: skip
    if not isinstance(ignore_index, int | None):
        raise TypeError(f"ignore_index must be an int or None, not {type(ignore_index).__name__}")
    _check_layer(input, linear_weight, bias)
    _check_options(target, scale, softcap, z_loss)
    if fp8:
        check_layer(input, linear_weight.flatten(0, -2))
    check_labels((*input.shape[:-1], *linear_weight.shape[:-1]), target, weight, reduction, smoothing)


def _supports(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None, scale: float,
    softcap: float | None, z_loss: float, skip_ignored: bool, fp8: bool,
) -> bool | str:  # fmt: skip
    _check_options(target, scale, softcap, z_loss)  # torch.compile traces this, and not the check
    if fp8:
        check_layer(input, linear_weight.flatten(0, -2))
    if input.dim() not in (1, 2) or linear_weight.dim() != 2 or reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
        return "a loss over several dimensions is left to torch"
    if (verdict := head.supports_head(input, linear_weight, bias)) is not True:
        return verdict
    return supports_labels((*input.shape[:-1], linear_weight.shape[0]), input.dtype, target, weight, dtype)


def _autocast(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None, *rest: Any,
) -> tuple[Any, ...]:  # fmt: skip
    dtype, (input, linear_weight, bias) = loss_dtype(input, dtype), head.autocast_head(input, linear_weight, bias)
    return input, linear_weight, target, bias, weight, reduction, ignore_index, smoothing, options, dtype, *rest


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(33, 16), make(128, 16) / 4, make.integers(128, 33)
    yield make(16, 21).t(), make(101, 16) / 4, make.integers(101, 21)
    yield make(16), make(10, 16) / 4, make.integers(10)


linear_cross_entropy = define_op(
    "linear_cross_entropy",
    _linear_cross_entropy,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=head.bench_with_labels,
    growth=Growth(("logit_scale", "softcap", "z_loss", "skip_ignored", "fp8")),
)


@linear_cross_entropy.register("triton", supports=_supports, entry="cross_entropy_forward", composite=True)
def _in_triton(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None, scale: float,
    softcap: float | None, z_loss: float, skip_ignored: bool, fp8: bool,
) -> Tensor:  # fmt: skip
    ignored, wanted = -100 if ignore_index is None else ignore_index, head.wanted_gradients(input, linear_weight, bias)
    settings = reduction, ignored, smoothing, head.bend_of(scale, softcap), z_loss, bool(fp8)
    rows, labels = head.as_rows(input, linear_weight), target.reshape(-1).contiguous()
    rows, labels, kept = skipping.labelled(rows, labels, ignored) if skip_ignored else (rows, labels, None)
    weight, early = weight if weight is None else weight.contiguous(), gradients.may_be_early(rows, reduction)
    (loss,) = _LinearCrossEntropy.apply(settings, wanted, early, rows, linear_weight, bias, labels, weight)
    if reduction == "none":
        loss = skipping.spread(loss, kept, target.numel()).view(target.shape)
    return loss.to(dtype or input.dtype)
