"""torch.nn.functional.linear, with its three products in FP8."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from hybrid.ops.common import is_traced, needs_reference
from hybrid.ops.fp8 import products, weights
from hybrid.ops.fp8.products import Rows
from hybrid.ops.fp8.steps import DTYPES
from hybrid.runtime.module_calls import is_gathered_by_fsdp

_copies = weakref.WeakKeyDictionary[nn.Module, weights.Copy]()  # not on the modules, whose pickles would hold them


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kept: weights.Copy | None, dtype: torch.dtype
    ) -> Tensor:
        rows = products.rows_of(x)
        out = products.forward(rows, kept.rows if kept else products.rows_of(weight), dtype)
        ctx.save_for_backward(weight, *(rows if ctx.needs_input_grad[1] else ()))
        ctx.kept, ctx.dtypes = kept, (x.dtype, None if bias is None else bias.dtype)
        return out if bias is None else out + bias.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_reference(grad):
            raise RuntimeError("an FP8 linear layer has no second derivatives and no vectorized Jacobian")
        (weight, *x), (for_x, for_weight, for_bias, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows, by_x = products.rows_of(grad), None
        if for_x:
            turned = products.transposed(ctx.kept.rows if ctx.kept else products.rows_of(weight))
            by_x = products.forward(rows, turned, ctx.dtypes[0])
        by_weight = products.by_weight(rows, Rows(*x), weight.dtype) if for_weight else None
        return by_x, by_weight, grad.sum(0, dtype=ctx.dtypes[1]) if for_bias else None, None, None


def _kept_copy(owner: nn.Module, weight: Tensor) -> weights.Copy | None:
    """Only of a weight that trains and is always whole: FSDP2 frees its storage between calls."""
    if is_traced() or type(weight) is not nn.Parameter or not weight.requires_grad or is_gathered_by_fsdp(owner):
        return None
    if (step := weights.current_step(weight)) is None:
        return None
    if (copy := _copies.get(owner)) is None or not copy.fits([weight]):
        copy = _copies[owner] = weights.Copy([weight])
    copy.refresh([weight], step, weight.grad is not None)
    return copy


def forget(owner: nn.Module) -> None:
    _copies.pop(owner, None)


def check_layer(x: Tensor, weight: Tensor) -> None:
    products.check_device(x.device)
    if obstacle := products.size_obstacle(*weight.shape):
        raise ValueError(obstacle)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise RuntimeError(f"the input must be [..., {weight.shape[1]}], not {list(x.shape)}")
    if x.device != weight.device:
        raise RuntimeError(f"the input is on {x.device}, and the weight on {weight.device}")
    autocast = torch.is_autocast_enabled(x.device.type)
    if x.dtype not in DTYPES or weight.dtype not in DTYPES or (x.dtype != weight.dtype and not autocast):
        raise RuntimeError(f"FP8 takes one of float32, float16 and bfloat16, not {x.dtype} and {weight.dtype}")


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, owner: nn.Module | None = None) -> Tensor:
    """The weight's FP8 copy lives as long as its `owner`. Without one, each pass makes it anew."""
    check_layer(x, weight)
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    out = _Linear.apply(
        x[None].flatten(0, -2), weight, bias, None if owner is None else _kept_copy(owner, weight), dtype
    )
    return out.view(*x.shape[:-1], weight.shape[0])
