"""Autograd for the losses of a linear head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.gradients import differentiate_reference
from hybrid.core.op import Op
from hybrid.ops.common import needs_reference
from hybrid.ops.losses import steps
from hybrid.ops.losses.head import NO_GRADIENTS, Wanted

FEWEST_EARLY = 16  # tokens. Scaling an early gradient rounds it again, which shows where few terms make it up.


def may_be_early(rows: Tensor, reduction: str) -> bool:
    # In float16, the gradients would underflow before a GradScaler's factor could reach them.
    return reduction != "none" and rows.dtype != torch.float16 and rows.shape[0] >= FEWEST_EARLY


def by_reference(op: Op, arguments: dict[str, Any], grads: Sequence[Tensor], wanted: Wanted) -> list[Any]:
    """The gradients of `op(**arguments)` by its input, linear_weight and linear_bias; None for those not `wanted`."""
    names = dict(zip(("input", "linear_weight", "linear_bias"), wanted, strict=True))
    found = differentiate_reference(op, op.bind(**arguments), grads, [names.get(name, False) for name in op.parameters])
    return [found[op.parameters.index(name)] for name in names]


def in_their_places(gradients: Sequence[Tensor], wanted: Wanted) -> list[Any]:
    return [gradients[sum(wanted[:at])] if wanted[at] else None for at in range(3)]


def reduced_loss(chunked: Op, differentiate: Callable[..., list[Any]]) -> Any:
    """The Function of a loss that may be one number: `apply(settings, wanted, early, input, weight, bias, *others)`.

    `chunked(input, weight, bias, *others, grad, settings, wanted)` gives the loss, any results without a gradient,
    and then the wanted gradients. `differentiate` takes the same, and asks the reference for the gradients.
    With `early`, they come from the forward pass's logits, so that no logits are computed twice.
    """

    class ReducedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, settings: Any, wanted: Wanted, early: bool, *tensors: Any) -> tuple[Tensor, ...]:
            now = wanted if early else NO_GRADIENTS
            found = chunked.call_on("triton", *tensors, None, settings, now)
            found = found if isinstance(found, tuple) else (found,)
            results = len(found) - sum(now)
            ctx.save_for_backward(*tensors)
            ctx.settings, ctx.wanted, ctx.gradients = settings, wanted, list(found[results:])
            return found[:results]

        @staticmethod
        def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Any, ...]:
            tensors, wanted = ctx.saved_tensors, ctx.wanted
            if needs_reference(grad):
                found = differentiate(*tensors, grad, ctx.settings, wanted)
            elif not ctx.gradients:
                again = chunked.call_on("triton", *tensors, grad, ctx.settings, wanted)
                found = in_their_places(again[-sum(wanted) :], wanted)
            elif torch.compiler.is_compiling():
                found = in_their_places([each * grad for each in ctx.gradients], wanted)
            else:  # they are handed over, not copied; a second backward pass computes them again
                early, ctx.gradients = ctx.gradients, []
                found = in_their_places([steps.scale_.call_on("triton", each, grad) for each in early], wanted)
            return None, None, None, *found, *[None] * (len(tensors) - 3)

    return ReducedLoss
