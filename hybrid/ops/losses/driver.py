"""The loop under every loss of a linear head: a chunk of the tokens at a time, from logits to gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hybrid.ops.fp8 import products
from hybrid.runtime.strides import accumulator

# Each chunk rounds a 16-bit weight gradient once more. Up to this many stay within twice the error of one.
USUAL_CHUNKS = 4
CHUNK_BYTES = 900 << 20  # beyond it there are more chunks, and the weight gradient is summed in float32
CHEAP_ELEMENTS = 64 << 20  # a weight gradient up to this size is summed in float32 anyway
FEWEST_TOKENS = 512  # a chunk: below that, reading the weights takes longer than the arithmetic

# A loss gets a chunk's logits, and which tokens they are. If any gradient is wanted, it overwrites them with theirs.
Visit = Callable[[Tensor, slice], None]


def tokens_per_chunk(input: Tensor, linear_weight: Tensor, by_weight: bool) -> int:
    """A chunk may pass the limit by what it saves, if the weight gradient then needs no float32 sum."""
    tokens, row_bytes, elements = len(input), len(linear_weight) * input.itemsize, linear_weight.numel()
    widening = elements * max(0, 4 - input.itemsize) if by_weight and elements > CHEAP_ELEMENTS else 0
    even = max(FEWEST_TOKENS, -(-tokens // (USUAL_CHUNKS * 128)) * 128)
    most = even if even * row_bytes <= CHUNK_BYTES + widening else max(1, CHUNK_BYTES // row_bytes)
    return max(1, min(tokens, even, most // 128 * 128 or most))


def tokens_within(input: Tensor, linear_weight: Tensor, most_bytes: int) -> int:
    """The largest chunk of a round size, which leaves few of the GPU's processors idle in a product's last wave."""
    most = most_bytes // (len(linear_weight) * input.itemsize)
    return max(1, len(input) if most >= len(input) else most // 1024 * 1024 or most // 128 * 128 or most)


def new_logits(input: Tensor, tokens: int, classes: int) -> Tensor:
    # An aligned pitch keeps cuBLAS on its fast kernels when the vocabulary is odd. A CPU's AMX would read the gap.
    return input.new_empty(tokens, -(-classes // 8) * 8 if input.is_cuda else classes)[:, :classes]


def project(x: Tensor, linear_weight: Tensor, bias: Tensor | None, room: Tensor) -> Tensor:
    """The logits of `x`, in the first rows of `room`."""
    if bias is None:
        return torch.mm(x, linear_weight.t(), out=room[: len(x)])
    return torch.addmm(bias, x, linear_weight.t(), out=room[: len(x)])


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 and the factors 16-bit."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


class Fp8Head:
    """A chunk's three products in FP8."""

    def __init__(self, linear_weight: Tensor, bias: Tensor | None, by_input: bool) -> None:
        self.weight, self.bias = products.rows_of(linear_weight), bias
        self.turned = products.transposed(self.weight) if by_input else self.weight

    def project(self, x: Tensor) -> Tensor:
        self.x = products.rows_of(x)
        logits = products.forward(self.x, self.weight, x.dtype)
        return logits if self.bias is None else logits.add_(self.bias)

    def add_gradients(self, grad: Tensor, for_input: Tensor | None, for_weight: Tensor | None, first: bool) -> None:
        """Of the chunk that was projected last."""
        if for_input is None and for_weight is None:
            return
        rows = products.rows_of(grad)
        if for_input is not None:
            for_input.copy_(products.forward(rows, self.turned, torch.bfloat16))
        if for_weight is not None:
            (for_weight.copy_ if first else for_weight.add_)(products.by_weight(rows, self.x, for_weight.dtype))


def sweep(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, visit: Visit, wanted: Sequence[bool], step: int,
    *, room: Tensor | None = None, filled: bool = False, backwards: bool = False, fp8: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Visits the logits, `step` tokens at a time, and returns the `wanted` gradients: by input, weight and bias.

    A sweep `backwards` leaves the first chunk's logits in `room`. A later one that is told it is `filled` uses them.
    """
    (by_input, by_weight, by_bias), tokens, classes = wanted, len(input), len(linear_weight)
    wide = accumulator(input.dtype)
    for_input = input.new_empty(input.shape) if by_input else None
    sum_wide = tokens > step * (1 if linear_weight.numel() <= CHEAP_ELEMENTS else USUAL_CHUNKS)
    new, total_dtype = input.new_empty if tokens else input.new_zeros, wide if sum_wide else input.dtype
    for_weight = new(linear_weight.shape, dtype=total_dtype) if by_weight else None
    for_bias = input.new_zeros(classes, dtype=wide) if by_bias else None
    in_fp8 = Fp8Head(linear_weight, bias, by_input) if fp8 else None
    room = new_logits(input, 0 if fp8 else min(step, tokens), classes) if room is None else room

    for done, start in enumerate(range(0, tokens, step)[:: -1 if backwards else 1]):
        rows = slice(start, start + step)
        x = input[rows]
        if in_fp8:
            visit(logits := in_fp8.project(x), rows)
            in_fp8.add_gradients(logits, None if for_input is None else for_input[rows], for_weight, first=not done)
        else:
            visit(logits := room if filled and not start else project(x, linear_weight, bias, room), rows)
            if for_input is not None:
                torch.mm(logits, linear_weight, out=for_input[rows])
            if for_weight is not None:
                _add_product(for_weight, logits.t(), x, first=not done)
        if for_bias is not None:
            for_bias += logits.sum(0, dtype=wide)
        del logits
    del room  # before a float32 gradient is cast
    return [each.to(input.dtype) for each in (for_input, for_weight, for_bias) if each is not None]


def joined(pieces: Sequence[Tensor], input: Tensor, height: int) -> Tensor:
    """The chunks' statistics as [height, tokens]."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([input.new_empty(height, 0, dtype=accumulator(input.dtype)), *pieces], 1)


def empty_gradients(input: Tensor, linear_weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]) -> list[Tensor]:
    """What `sweep` returns, for tracing."""
    layer = zip((input, linear_weight, bias), wanted, strict=True)
    return [input.new_empty(like.shape) for like, want in layer if want and like is not None]
