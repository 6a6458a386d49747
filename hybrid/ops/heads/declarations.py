"""rope_heads and its gradient. `joined` is [tokens, q's heads, then k's, then v's], and the angles [tokens, dim]."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.norms.declarations import norm_backward
from hybrid.ops.rotary.declarations import turned

Optional = Tensor | None
WIDEST_HEAD = 1024  # for the kernels


def _split(joined: Tensor, dim: int, groups: int) -> tuple[Tensor, ...]:
    heads = joined.unflatten(1, (-1, dim))
    return heads.split([heads.shape[1] - 2 * groups, groups, groups], 1)


def _rope_heads(
    joined: Tensor, cos: Tensor, sin: Tensor, q_weight: Optional, k_weight: Optional, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [tokens, heads, dim]. With weights, each head of q and k is RMS-normalised. Then it is rotated."""
    (q, k, v), wide = _split(joined, cos.shape[1], groups), torch.promote_types(joined.dtype, torch.float32)

    def rotated(x: Tensor, weight: Optional) -> Tensor:
        x = x.to(wide)
        if weight is not None:
            x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        return (x * cos[:, None] + turned(x) * sin[:, None]).to(joined.dtype).contiguous()

    return rotated(q, q_weight), rotated(k, k_weight), v.clone(memory_format=torch.contiguous_format)


def _rope_heads_backward(
    for_q: Tensor, for_k: Tensor, for_v: Tensor, joined: Optional, cos: Tensor, sin: Tensor, q_weight: Optional,
    k_weight: Optional, eps: float, by_weights: bool,
) -> Any:  # fmt: skip
    """The gradient by `joined`, which only the norms need to read. With `by_weights`, theirs follow, wide."""
    wide = torch.promote_types(for_q.dtype, torch.float32)
    grads = [each * cos[:, None] - turned(each * sin[:, None]) for each in (for_q.to(wide), for_k.to(wide))]
    weights: tuple[Tensor, ...] = ()
    if joined is not None:
        parts = zip(grads, _split(joined.to(wide), cos.shape[1], for_k.shape[1]), (q_weight, k_weight), strict=False)
        found = [norm_backward.reference(*part, None, 1, eps, False, wide, None) for part in parts]
        grads, weights = zip(*found, strict=True)  # type: ignore[assignment]
    result = torch.cat([*(each.to(for_v.dtype) for each in grads), for_v], 1).flatten(1)
    return (result, *weights) if by_weights else result


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(70, 8 * 32), make(70, 32), make(70, 32), make(32), make(32), 2, 1e-6
    yield make(9, 5 * 12), *(make(9, 12, dtype=torch.float32) for _ in range(2)), None, None, 1, 0.0


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for joined, cos, sin, q_weight, k_weight, groups, eps in _samples(make):
        grads, normed = [make(*each.shape) for each in _split(joined, cos.shape[1], groups)], q_weight is not None
        yield *grads, joined if normed else None, cos, sin, q_weight, k_weight, eps, normed


def _supports(*args: Any) -> bool | str:
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not all(each.is_contiguous() and each.dtype in FLOATS for each in tensors):
        return "the tensors are not contiguous floats"
    return tensors[-1].shape[-1] <= WIDEST_HEAD or f"heads are wider than {WIDEST_HEAD}"


rope_heads = define_op("rope_heads", _rope_heads, module="steps", samples=_samples)
rope_heads_backward = define_op("rope_heads_backward", _rope_heads_backward, module="steps", samples=_backward_samples)


@rope_heads.register("triton", supports=_supports, dtypes=FLOATS, entry="split_heads", planned=True)
def _plan_forward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.heads.kernels import plan_forward

    return plan_forward(*args)


@rope_heads_backward.register("triton", supports=_supports, dtypes=FLOATS, entry="join_heads", planned=True)
def _plan_backward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.heads.kernels import plan_backward

    return plan_backward(*args)
