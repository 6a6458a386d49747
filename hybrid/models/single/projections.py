"""Linear layers whose backward pass moves or keeps less. Gradients are torch ops, so second derivatives are right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hybrid.core import choice
from hybrid.models.installing import is_fp8, is_plain_linear
from hybrid.runtime import private

Glu = Callable[[Tensor, Any], Tensor]


def _can_fuse(x: Tensor, linears: Sequence[nn.Module]) -> bool:
    # The compiler fuses the adds and chooses what to keep by itself.
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or private.under_transform():
        return False
    ordinary = type(x) is Tensor and (x.is_cuda or x.is_cpu) and not x.is_nested and x.ndim > 1
    return ordinary and x.requires_grad and all(map(is_plain_linear, linears)) and not any(map(is_fp8, linears))


def project(x: Tensor, linears: Sequence[Any]) -> list[Tensor]:
    """`[linear(x) for linear in linears]`. The input's gradient is summed inside the matrix products."""
    if not _can_fuse(x, linears):
        return [linear(x) for linear in linears]
    parameters = [tensor for linear in linears for tensor in (linear.weight, linear.bias)]
    outputs = _SharedInput.apply(*_autocast(x.flatten(0, -2), *parameters))
    return [output.unflatten(0, x.shape[:-1]) for output in outputs]


def project_glu(glu: Glu, gate: Tensor, up: Tensor | None, linear: Any) -> Tensor:
    """`linear(glu(gate, up))`, without keeping the product: the GLU keeps gate and up, which give it again."""
    product = glu(gate, up)
    # A frozen weight needs no product. A checkpoint keeps none, and ends its recomputation before torch's own linear.
    if not _can_fuse(product, [linear]) or not linear.weight.requires_grad or private.may_be_in_checkpoint():
        return linear(product)
    operands = _autocast(product.flatten(0, -2), linear.weight, linear.bias)
    output = _RecomputedInput.apply(*operands, gate, up, glu, choice.current())
    # A tracked view would lose FSDP2's hook if it were then changed in place.
    return private.untracked_view(output, (*product.shape[:-1], output.shape[-1]))


def _autocast(x: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    """The casts of autocast's linear, made where autograd sees them."""
    tensors = [x, *parameters]
    if not torch.is_autocast_enabled(x.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(x.device.type)
    return [tensor if tensor is None or tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors]


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(grads[0].device.type, enabled=False):
            grad_x = grads[0] @ weights[0]
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                grad_x.addmm_(grad, weight)
            results: list[Tensor | None] = [grad_x]
            for grad, for_weight, for_bias in zip(grads, needed[1::2], needed[2::2], strict=True):
                results += [grad.t() @ x if for_weight else None, grad.sum(0) if for_bias else None]
        return tuple(results)


class _RecomputedInput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor, up: Any, glu: Glu, chosen: str
    ) -> Tensor:
        ctx.save_for_backward(weight, gate, up)
        ctx.glu, ctx.chosen = glu, chosen
        return functional.linear(product, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, gate, up = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            product = choice.call_under(ctx.chosen, ctx.glu, gate, up)
            grad_weight = grad.t() @ product.flatten(0, -2).to(grad.dtype)
            del product  # its own gradient takes the memory
            grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
            return grad @ weight, grad_weight, grad_bias, None, None, None, None
