"""rope_heads and its gradient. `joined` is [tokens, q's heads, then k's, then v's].

The angles are [tokens, width], and turn the first `width` columns of each head; None turns nothing. The two columns of
a pair lie half that width apart, or if `interleaved`, side by side.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.norms.declarations import norm_backward
from hybrid.ops.rotary.declarations import rotate

Optional = Tensor | None
WIDEST_HEAD = 1024  # for the kernels


def _split(joined: Tensor, dim: int, groups: int) -> tuple[Tensor, ...]:
    heads = joined.unflatten(1, (-1, dim))
    return heads.split([heads.shape[1] - 2 * groups, groups, groups], 1)


def rotated(x: Tensor, cos: Optional, sin: Optional, interleaved: bool, back: bool = False) -> Tensor:
    """`x` is [..., tokens, heads, dim]. `back` gives the gradient by x, from that of the result."""
    if cos is None or sin is None:
        return x
    return rotate(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved, back)


def _rope_heads(
    joined: Tensor, cos: Optional, sin: Optional, q_weight: Optional, k_weight: Optional, groups: int, eps: float,
    dim: int, interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """q, k and v as [tokens, heads, dim]. With weights, each head of q and k is RMS-normalised. Then it is rotated."""
    (q, k, v), wide = _split(joined, dim, groups), torch.promote_types(joined.dtype, torch.float32)

    def prepared(x: Tensor, weight: Optional) -> Tensor:
        x = x.to(wide)
        if weight is not None:
            x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        return rotated(x, cos, sin, interleaved).to(joined.dtype, copy=cos is None).contiguous()

    return prepared(q, q_weight), prepared(k, k_weight), v.clone(memory_format=torch.contiguous_format)


def _rope_heads_backward(
    for_q: Tensor, for_k: Tensor, for_v: Tensor, joined: Optional, cos: Optional, sin: Optional, q_weight: Optional,
    k_weight: Optional, eps: float, by_weights: bool, interleaved: bool,
) -> Any:  # fmt: skip
    """The gradient by `joined`, which only the norms need to read. With `by_weights`, theirs follow, wide."""
    wide, (_, groups, dim) = torch.promote_types(for_q.dtype, torch.float32), for_k.shape
    grads = [rotated(each.to(wide), cos, sin, interleaved, back=True) for each in (for_q, for_k)]
    weights: tuple[Tensor, ...] = ()
    if joined is not None:
        parts = zip(grads, _split(joined.to(wide), dim, groups), (q_weight, k_weight), strict=False)
        found = [norm_backward.reference(*part, None, 1, eps, False, wide, None) for part in parts]
        grads, weights = zip(*found, strict=True)  # type: ignore[assignment]
    result = torch.cat([*(each.to(for_v.dtype) for each in grads), for_v], 1).flatten(1)
    return (result, *weights) if by_weights else result


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(70, 8 * 32), make(70, 32), make(70, 32), make(32), make(32), 2, 1e-6, 32, False
    yield make(9, 5 * 12), *(make(9, 12, dtype=torch.float32) for _ in range(2)), None, None, 1, 0.0, 12, False
    yield make(9, 4 * 24), make(9, 16), make(9, 16), make(24), make(24), 1, 1e-6, 24, True
    yield make(9, 4 * 20), make(9, 6), make(9, 6), make(20), make(20), 1, 1e-6, 20, False
    yield make(9, 3 * 16), None, None, None, None, 1, 0.0, 16, False


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for joined, cos, sin, q_weight, k_weight, groups, eps, dim, interleaved in _samples(make):
        grads, normed = [make(*each.shape) for each in _split(joined, dim, groups)], q_weight is not None
        yield *grads, joined if normed else None, cos, sin, q_weight, k_weight, eps, normed, interleaved


def _supports(dim: int, *args: Any) -> bool | str:
    if not all(each.is_contiguous() and each.dtype in FLOATS for each in args if isinstance(each, Tensor)):
        return "the tensors are not contiguous floats"
    return dim <= WIDEST_HEAD or f"heads are wider than {WIDEST_HEAD}"


def _supports_forward(*args: Any) -> bool | str:
    *others, dim, _ = args
    return _supports(dim, *others)


def _supports_backward(for_q: Tensor, *others: Any) -> bool | str:
    return _supports(for_q.shape[2], for_q, *others)


rope_heads = define_op("rope_heads", _rope_heads, module="steps", samples=_samples)
rope_heads_backward = define_op("rope_heads_backward", _rope_heads_backward, module="steps", samples=_backward_samples)


@rope_heads.register("triton", supports=_supports_forward, dtypes=FLOATS, entry="split_heads", planned=True)
def _plan_forward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.heads.kernels import plan_forward

    return plan_forward(*args)


@rope_heads_backward.register("triton", supports=_supports_backward, dtypes=FLOATS, entry="join_heads", planned=True)
def _plan_backward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.heads.kernels import plan_backward

    return plan_backward(*args)
