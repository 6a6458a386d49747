"""flat_attention and its gradient. q is [tokens, heads, dim]; k and v may have fewer heads. See spans.py."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.attention.spans import BLOCK, FIRST, ROWS, STOP, spans_of

WIDEST_HEAD = 256  # for the kernels


def _check(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, *rest: Any) -> None:
    if q.dim() != 3 or k.dim() != 3 or k.shape != v.shape or k.shape[::2] != q.shape[::2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"flat_attention: q, k and v do not fit: {[list(each.shape) for each in (q, k, v)]}")
    if spans.shape != (ROWS, len(q)) or spans.dtype != torch.int32:
        raise ValueError(f"flat_attention: spans must be int32 [{ROWS}, {len(q)}], not {list(spans.shape)}")


def _blocks(spans: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys that they may see, and the mask of those that they do not."""
    first, index = spans[FIRST].tolist(), torch.arange(spans.shape[1], device=spans.device)
    for start in range(0, len(first), BLOCK):
        queries = slice(start, start + BLOCK)
        keys = slice(max(0, min(start, *first[queries])), queries.stop)
        yield queries, keys, (index[keys] > index[queries, None]) | (index[queries, None] >= spans[STOP, keys])


def _by_group(x: Tensor, groups: int) -> Tensor:
    """[key heads, query heads of each, tokens, dim], wide."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (groups, -1)).permute(1, 2, 0, 3)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1).to(like.dtype).contiguous()


def _rounded(weights: Tensor, like: Tensor) -> Tensor:
    """torch's attention, too, feeds its second products in the inputs' dtype."""
    return weights.to(like.dtype).to(weights.dtype)


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def _flat_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and each query's logsumexp as [heads, tokens]. A query that sees no key gives zeros in both."""
    _check(q, k, v, spans)
    qs, ks, vs = (_by_group(each, k.shape[1]) for each in (q, k, v))
    outputs, totals = [qs[:, :, :0]], [qs[:, :, :0, :1]]
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys, hidden in _blocks(spans):
            blind = hidden.all(-1, keepdim=True)
            scores = capped(qs[:, :, queries] @ ks[:, :, keys].mT * scale, softcap)
            scores = scores.masked_fill(hidden & ~blind, -torch.inf)
            peak = scores.detach().amax(-1, keepdim=True)
            total = (weights := (scores - peak).exp()).sum(-1, keepdim=True)
            totals.append((peak + total.log()).masked_fill(blind, 0))
            outputs.append((_rounded(weights, q) @ vs[:, :, keys] / total).masked_fill(blind, 0))
    return _by_token(torch.cat(outputs, 2), q), torch.cat(totals, 2).flatten(0, 1)[..., 0]


def _flat_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, totals: Tensor, grad: Tensor, scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients by q, k and v, from what flat_attention returned and the gradient of its output."""
    qs, ks, vs, outs, grads = (_by_group(each, k.shape[1]) for each in (q, k, v, out, grad))
    totals, shifts = totals.unflatten(0, qs.shape[:2])[..., None], (outs * grads).sum(-1, keepdim=True)
    for_q, for_k, for_v = map(torch.zeros_like, (qs, ks, vs))
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys, hidden in _blocks(spans):
            scores = capped(qs[:, :, queries] @ ks[:, :, keys].mT * scale, softcap)
            weights = (scores - totals[:, :, queries]).masked_fill(hidden, -torch.inf).exp()
            slopes = weights * (grads[:, :, queries] @ vs[:, :, keys].mT - shifts[:, :, queries])
            slopes = _rounded(slopes if softcap is None else slopes * (1 - (scores / softcap).square()), q) * scale
            for_q[:, :, queries] = slopes @ ks[:, :, keys]
            for_k[:, :, keys] += (slopes.mT @ qs[:, :, queries]).sum(1, keepdim=True)
            for_v[:, :, keys] += (_rounded(weights, q).mT @ grads[:, :, queries]).sum(1, keepdim=True)
    return _by_token(for_q, q), _by_token(for_k, k), _by_token(for_v, v)


def _results(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.promote_types(q.dtype, torch.float32))


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    every = ([150, 3, 103], 2, 1, 16, None, None), ([40, 21], 2, 2, 24, 9, None), ([19, 8], 2, 1, 16, None, 1.5)
    for lengths, heads, groups, dim, window, softcap in every:
        place = np.concatenate([np.arange(length) for length in lengths])
        visible = (place % 37 != 0) | (window is None)
        spans = torch.from_numpy(spans_of(np.cumsum(place == 0), place, visible, window)).to(make.device)
        yield *(make(len(place), count, dim) for count in (heads, groups, groups)), spans, dim**-0.5, softcap


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for q, k, v, spans, *options in _samples(make):
        yield q, k, v, spans, *_flat_attention(q, k, v, spans, *options), make(*q.shape), *options


def _supports(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> bool | str:
    tensors = [each for each in (q, k, v, *rest) if isinstance(each, Tensor)]
    if k.dtype != q.dtype or v.dtype != q.dtype or not all(each.is_contiguous() for each in tensors):
        return "the tensors are not contiguous and of one dtype"
    return q.shape[2] <= WIDEST_HEAD or f"heads are wider than {WIDEST_HEAD}"


_SHARED: dict[str, Any] = {"module": "steps", "check": _check, "opaque": True}
flat_attention = define_op("flat_attention", _flat_attention, fake=_results, samples=_samples, **_SHARED)
flat_attention_backward = define_op(
    "flat_attention_backward",
    _flat_attention_backward,
    fake=lambda q, k, v, *rest: tuple(each.new_empty(each.shape) for each in (q, k, v)),
    samples=_backward_samples,
    **_SHARED,
)


@flat_attention.register("triton", supports=_supports, dtypes=FLOATS[:3], entry="attend", planned=True)
def _plan_forward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.attention.kernels import plan_forward

    return plan_forward(*args)


@flat_attention_backward.register("triton", supports=_supports, dtypes=FLOATS[:3], entry="key_gradients", planned=True)
def _plan_backward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.attention.kernels import plan_backward

    return plan_backward(*args)
