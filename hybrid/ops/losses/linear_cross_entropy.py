"""A linear layer and cross entropy, a chunk of the tokens at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.gradients import differentiate_reference
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.losses import steps
from hybrid.ops.losses.cross_entropy import REDUCTIONS, check_labels, cross_entropy, loss_dtype, supports_labels
from hybrid.runtime import private

Optional = Tensor | None

# Each chunk rounds a 16-bit weight gradient once more. Up to this many stay within twice the error of one.
USUAL_CHUNKS = 4
CHUNK_BYTES = 900 << 20  # beyond it there are more chunks, and the weight gradient is summed in float32
CHEAP_ELEMENTS = 64 << 20  # a weight gradient up to this size is summed in float32 anyway
FEWEST_TOKENS = 512  # a chunk: below that, reading the weights takes longer than the arithmetic
FEWEST_EARLY = 16  # tokens. Scaling an early gradient rounds it again, which shows where few terms make it up.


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
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), without ever holding all the logits.

    As torch.nn.functional.linear_cross_entropy, whose `options` it accepts and does not need.
    """
    _check_layer(input, linear_weight, linear_bias)
    bias = linear_bias if linear_bias is None else linear_bias.flatten()
    logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy.call_reference(logits, target, weight, None, ignored, None, reduction, label_smoothing, dtype)


def _check_layer(input: Tensor, linear_weight: Tensor, bias: Optional) -> None:
    if input.dim() not in (1, 2):
        raise RuntimeError(f"expected input with dimensionality 1 or 2, got {input.dim()}")
    if linear_weight.dim() < 2 or linear_weight.shape[-1] != input.shape[-1]:
        raise RuntimeError(f"linear_weight must be [classes, {input.shape[-1]}], not {list(linear_weight.shape)}")
    if bias is not None and bias.shape != linear_weight.shape[:-1]:
        raise RuntimeError(f"expected linear_bias shape {tuple(linear_weight.shape[:-1])}, got {tuple(bias.shape)}")


def _chunked_reference(
    input: Tensor,
    linear_weight: Tensor,
    bias: Optional,
    target: Tensor,
    weight: Optional,
    grad: Optional,
    settings: tuple[str, int, float],
    wanted: tuple[bool, bool, bool],
) -> Any:
    """The loss, then the `wanted` gradients by the input, the layer's weight and its bias. `grad` defaults to 1."""
    return _sweep("torch", input, linear_weight, bias, target, weight, grad, settings, wanted)


def _tokens_per_chunk(tokens: int, row_bytes: int, widening_bytes: int) -> int:
    """A chunk may pass the limit by what it saves, if the weight gradient then needs no float32 sum."""
    even = max(FEWEST_TOKENS, -(-tokens // (USUAL_CHUNKS * 128)) * 128)
    most = even if even * row_bytes <= CHUNK_BYTES + widening_bytes else max(1, CHUNK_BYTES // row_bytes)
    return max(1, min(tokens, even, most // 128 * 128 or most))


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 and the factors 16-bit."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def _sweep(
    backend: str, input: Tensor, linear_weight: Tensor, bias: Optional, target: Tensor, weight: Optional,
    grad: Optional, settings: tuple[str, int, float], wanted: Sequence[bool],
) -> Any:  # fmt: skip
    (reduction, ignore_index, smoothing), (tokens, classes) = settings, (len(input), len(linear_weight))
    wide, (by_input, by_weight, by_bias) = torch.promote_types(input.dtype, torch.float32), wanted
    cheap = linear_weight.numel() <= CHEAP_ELEMENTS
    widening = linear_weight.numel() * (wide.itemsize - input.itemsize) if by_weight and not cheap else 0
    step = _tokens_per_chunk(tokens, classes * input.itemsize, widening)
    divisor, of_chunks, steady = None, [], "triton:steady" if backend == "triton" else backend
    if any(wanted):
        grads = (input.new_ones((), dtype=wide) if grad is None else grad).expand(tokens)
        if reduction == "mean":
            divisor = steps.label_weights(target, weight, classes, ignore_index, wide).sum()
    for_input = input.new_empty(input.shape) if by_input else None
    sum_wide = tokens > step * (1 if cheap else USUAL_CHUNKS)
    new, total_dtype = input.new_empty if tokens else input.new_zeros, wide if sum_wide else input.dtype
    for_weight = new(linear_weight.shape, dtype=total_dtype) if by_weight else None
    for_bias = input.new_zeros(classes, dtype=wide) if by_bias else None
    # An aligned pitch keeps cuBLAS on its fast kernels when the vocabulary is odd. A CPU's AMX would read the gap.
    scratch = input.new_empty(min(step, tokens), -(-classes // 8) * 8 if input.is_cuda else classes)[:, :classes]

    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        x, labels = input[rows], target[rows]
        logits = scratch[: len(x)]
        if bias is None:
            torch.mm(x, linear_weight.t(), out=logits)
        else:
            torch.addmm(bias, x, linear_weight.t(), out=logits)
        found = steps.statistics.call_on(steady, logits, labels, weight, ignore_index, smoothing)
        of_chunks.append(found[steps.LOSS :])
        if any(wanted):
            steps.logit_gradients.call_on(
                backend, logits, labels, weight, found, grads[rows], divisor, ignore_index, smoothing, logits
            )
        if for_input is not None:
            torch.mm(logits, linear_weight, out=for_input[rows])
        if for_weight is not None:
            _add_product(for_weight, logits.t(), x, first=not start)
        if for_bias is not None:
            for_bias += logits.sum(0, dtype=wide)
        del logits
    del scratch  # before a float32 gradient is cast

    losses = of_chunks[0] if len(of_chunks) == 1 else torch.cat([input.new_empty(2, 0, dtype=wide), *of_chunks], 1)
    loss = steps.reduce_losses("torch", losses, [tokens], reduction, wide)[0]  # a new count compiles nothing
    gradients = [each.to(input.dtype) for each in (for_input, for_weight, for_bias) if each is not None]
    return (loss, *gradients) if gradients else loss


def _chunked_results(
    input: Tensor, linear_weight: Tensor, bias: Any, target: Tensor, weight: Any, grad: Any, settings: Any, wanted: Any
) -> Any:
    reduction, _, _ = settings
    loss = input.new_empty(
        input.shape[:1] if reduction == "none" else (), dtype=torch.promote_types(input.dtype, torch.float32)
    )
    return loss, *(
        input.new_empty(like.shape) for like, want in zip((input, linear_weight, bias), wanted, strict=True) if want
    )


def _chunked_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(9, 16), make(50, 16), make(50), make.integers(50, 9), None, None, ("mean", -100, 0.0), (True, True, True)


chunked = define_op(
    "linear_cross_entropy_chunks", _chunked_reference, module="steps", fake=_chunked_results, samples=_chunked_samples
)
chunked.register("triton", dtypes=FLOATS, entry="cross_entropy_forward")(lambda *args: _sweep("triton", *args))


class _LinearCrossEntropy(torch.autograd.Function):
    """With `early`, the gradients come from the forward pass's logits, which saves one of four matrix products."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        bias: Optional,
        target: Tensor,
        weight: Optional,
        settings: Any,
        wanted: Any,
        early: bool,
    ) -> Tensor:
        now = wanted if early else (False, False, False)
        found = chunked.call_on("triton", input, linear_weight, bias, target, weight, None, settings, now)
        loss, *gradients = found if any(now) else (found,)
        ctx.save_for_backward(input, linear_weight, bias, target, weight)
        ctx.settings, ctx.wanted, ctx.gradients = settings, wanted, gradients
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (input, linear_weight, bias, target, weight), wanted = ctx.saved_tensors, ctx.wanted
        batched = not torch.compiler.is_compiling() and not private.has_memory(grad)
        if torch.is_grad_enabled() or batched:  # for second derivatives, and vectorized Jacobians
            args = input, linear_weight, target, bias, weight, *ctx.settings, None, grad.dtype
            by_input, by_weight, by_bias = wanted
            needed = [by_input, by_weight, False, by_bias] + 6 * [False]
            gradients = [
                each for each in differentiate_reference(linear_cross_entropy, args, [grad], needed) if each is not None
            ]
        elif not ctx.gradients:
            gradients = chunked.call_on(
                "triton", input, linear_weight, bias, target, weight, grad, ctx.settings, wanted
            )[1:]
        elif torch.compiler.is_compiling():
            gradients = [each * grad for each in ctx.gradients]
        else:  # they are handed over, not copied; a second backward pass computes them again
            gradients, ctx.gradients = [steps.scale_.call_on("triton", each, grad) for each in ctx.gradients], []
        found = [gradients[sum(wanted[:at])] if wanted[at] else None for at in range(3)]
        return *found, None, None, None, None, None


def _check(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None,
) -> None:  # fmt: skip
    if not isinstance(ignore_index, int | None):
        raise TypeError(f"ignore_index must be an int or None, not {type(ignore_index).__name__}")
    _check_layer(input, linear_weight, bias)
    check_labels((*input.shape[:-1], *linear_weight.shape[:-1]), target, weight, reduction, smoothing)


def _supports(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None,
) -> bool | str:  # fmt: skip
    if input.dim() not in (1, 2) or linear_weight.dim() != 2 or reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
        return "a loss over several dimensions is left to torch"
    if linear_weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype):
        return "the layer has another dtype than the input"
    return supports_labels((*input.shape[:-1], linear_weight.shape[0]), input.dtype, target, weight, dtype)


def _autocast(input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, *rest: Any) -> tuple[Any, ...]:
    if input.dtype not in FLOATS[:3] or not torch.is_autocast_enabled(input.device.type):
        return input, linear_weight, target, bias, *rest
    narrow = torch.get_autocast_dtype(input.device.type)
    bias = bias if bias is None else bias.to(narrow)
    *others, dtype = rest
    return input.to(narrow), linear_weight.to(narrow), target, bias, *others, loss_dtype(input, dtype)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(33, 16), make(128, 16) / 4, make.integers(128, 33)
    yield make(16, 21).t(), make(101, 16) / 4, make.integers(101, 21)
    yield make(16), make(10, 16) / 4, make.integers(10)


def _bench(make: Make, size: int) -> tuple[Tensor, ...]:
    tokens = max(1, size // (32000 * make.dtype.itemsize))
    return make(tokens, 1024), make(32000, 1024) / 32, make.integers(32000, tokens)


linear_cross_entropy = define_op(
    "linear_cross_entropy",
    _linear_cross_entropy,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=_bench,
)


@linear_cross_entropy.register("triton", supports=_supports, entry="cross_entropy_forward", composite=True)
def _in_triton(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Optional, weight: Optional, reduction: str,
    ignore_index: int | None, smoothing: float, options: object, dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    wanted = tuple(
        [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (input, linear_weight, bias)]
    )
    # In float16, the gradients would underflow before a GradScaler's factor could reach them.
    early = reduction != "none" and input.dtype != torch.float16 and target.numel() >= FEWEST_EARLY
    settings = reduction, -100 if ignore_index is None else ignore_index, smoothing
    rows, labels = input if input.dim() == 2 else input[None], target.reshape(-1).contiguous()
    weight = weight if weight is None else weight.contiguous()
    if rows is linear_weight:  # torch.compile 2.11 keeps only one gradient of a tensor that a Function gets twice
        rows = rows.view_as(rows)
    loss = _LinearCrossEntropy.apply(rows, linear_weight, bias, labels, weight, settings, wanted, early)
    return (loss.view(target.shape) if reduction == "none" else loss).to(dtype or input.dtype)
