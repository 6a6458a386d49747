"""Rotary position embedding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make

Pair = tuple[Tensor, Tensor]
_GROWTH = Growth(("interleaved",), lambda q, k, cos, *rest: cos.shape[-1] != q.shape[-1])


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> None:
    width = cos.shape[-1] if cos.dim() else 0
    for name, x in (("q", q), ("k", k)):
        if x.dim() != 4 or x.shape[-1] % 2 or x.shape[-1] != q.shape[-1]:
            raise ValueError(f"rope: {name} must be [batch, heads, tokens, dim] with one even dim, not {list(x.shape)}")
        width = width if 0 < width < x.shape[3] and width % 2 == 0 else x.shape[3]
        for angle_name, angle in (("cos", cos), ("sin", sin)):
            batch_fits = angle.dim() == 2 or (
                angle.dim() == 3 and (angle.shape[0] == 1 or angle.shape[0] == x.shape[0])
            )
            if not batch_fits or angle.shape[-2:] != (x.shape[2], width):
                wanted = f"[{x.shape[0]} or 1, {x.shape[2]}, {width}]"
                raise ValueError(f"rope: {angle_name} must be {wanted} to match {name}, not {list(angle.shape)}")


def turned(x: Tensor, interleaved: bool = False) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, back: bool = False) -> Tensor:
    """The first columns of `x`, as many as the angles have. `back` gives the gradient by x, from that of the result."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], cos, sin, interleaved, back), x[..., width:]], -1)
    return x * cos - turned(x * sin, interleaved) if back else x * cos + turned(x, interleaved) * sin


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Pair:
    """Rotates the two halves of each head of `q` and `k`, [batch, heads, tokens, dim], as transformers does.

    `cos` and `sin` are [batch or 1, tokens, width] or [tokens, width], and only a head's first `width` values turn.
    With `interleaved`, neighbours make a pair. `k` may have fewer heads.
    """
    _check(q, k, cos, sin)
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)


def _rope_backward(
    for_q: Tensor, for_k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype,
    interleaved: bool = False,
) -> Pair:  # fmt: skip
    """The gradients by `q` and `k`."""
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    by_q, by_k = rotate(for_q, cos, sin, interleaved, back=True), rotate(for_k, cos, sin, interleaved, back=True)
    return by_q.to(q_dtype), by_k.to(k_dtype)


def _empty(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Tokens before heads in memory, if `x` is: attention and the projections then need no copy."""
    batch, heads, tokens, dim = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty_strided(x.shape, (tokens * heads * dim, dim, heads * dim, 1), dtype=dtype)
    return x.new_empty((batch, heads, tokens, dim), dtype=dtype)


def _results(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> Pair:
    angles, dtypes = torch.promote_types(cos.dtype, sin.dtype), options[:-1]
    q_dtype, k_dtype = dtypes or (torch.promote_types(q.dtype, angles), torch.promote_types(k.dtype, angles))
    return _empty(q, q_dtype), _empty(k, k_dtype)


def _backward(
    grads: Pair, results: Any, q: Any, k: Any, cos: Tensor, sin: Tensor, interleaved: bool, *, needed: Sequence[bool]
) -> Any:
    found, width = rope_backward(*grads, cos, sin, q.dtype, k.dtype, interleaved), cos.shape[-1]
    if not (needed[2] or needed[3]):
        return found

    def by_angle(angle: Tensor, factors: Sequence[Tensor]) -> Tensor:
        wide, pairs = torch.promote_types(angle.dtype, torch.float32), zip(grads, factors, strict=True)
        sums = [(grad[..., :width].to(wide) * x).sum(1).sum_to_size(angle.shape) for grad, x in pairs]
        return (sums[0] + sums[1]).to(angle.dtype)

    fronts = q[..., :width], k[..., :width]
    return *found, by_angle(cos, fronts), by_angle(sin, [turned(x, interleaved) for x in fronts])


def _saves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Sequence[str]:
    return ("q", "k", "cos", "sin") if cos.requires_grad or sin.requires_grad else ("cos", "sin")


def _heads(make: Make, batch: int, heads: int, tokens: int, dim: int) -> Tensor:
    return make(batch, tokens, heads, dim).transpose(1, 2)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield _heads(make, 2, 4, 9, 64), _heads(make, 2, 2, 9, 64), make(1, 9, 64), make(1, 9, 64)
    yield make(3, 5, 7, 10), make(3, 1, 7, 10), make(3, 7, 10), make(3, 7, 10)
    yield make(1, 2, 5, 49)[..., 1:], make(1, 2, 48, 5).mT, make(5, 48, dtype=torch.float32), make(5, 48)
    yield make(2, 2, 0, 8), make(2, 1, 0, 8), make(0, 8), make(0, 8)
    for dim, width, interleaved in ((64, 64, True), (64, 16, False), (22, 6, True)):
        yield _heads(make, 2, 3, 5, dim), make(2, 1, 5, dim), make(2, 5, width), make(2, 5, width), interleaved
    yield _heads(make, 2, 3, 5, 16), make(2, 0, 5, 16), make(1, 5, 16), make(1, 5, 16)


def _bench(make: Make, size: int) -> tuple[Tensor, ...]:
    tokens = max(1, size // (40 * 128 * make.dtype.itemsize))
    return _heads(make, 1, 32, tokens, 128), _heads(make, 1, 8, tokens, 128), make(1, tokens, 128), make(1, tokens, 128)


def _supports(*args: Any) -> bool | str:
    return all(tensor.dtype in FLOATS for tensor in args[:4]) or "a tensor is not of a common float dtype"


def _plan(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> Callable[..., Pair]:
    from hybrid.ops.rotary import kernels

    return kernels.plan(q, k, cos, sin, _results(q, k, cos, sin, *options), len(options) > 1, bool(options[-1]))


rope = define_op(
    "rope",
    _rope,
    module="ops",
    backward=_backward,
    saves=_saves,
    check=_check,
    fake=_results,
    samples=_samples,
    bench=_bench,
    growth=_GROWTH,
)
rope_backward = define_op(
    "rope_backward",
    _rope_backward,
    module="gradients",
    fake=_results,
    samples=lambda make: [(*next(_samples(make)), make.dtype, make.dtype)],
    growth=_GROWTH,
)
for _op in (rope, rope_backward):
    _op.register("triton", supports=_supports, dtypes=FLOATS, entry="rope", planned=True)(_plan)
