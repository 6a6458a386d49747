"""A layout on whole tables: the op, the variables that its program leaves out, and autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from hybrid.circuits.layout import Layout
from hybrid.circuits.queries.gradient import circuit_gradient
from hybrid.circuits.queries.ops import circuit_evaluate
from hybrid.circuits.queries.reference import is_bad_weight, shares, where_defined
from hybrid.core import choice as choices


def arguments(layout: Layout, log_true: Tensor, log_false: Tensor, question: str) -> tuple[Any, ...]:
    """Those of `circuit_evaluate`."""
    if layout.columns is not None:
        log_true, log_false = log_true[..., layout.columns], log_false[..., layout.columns]
    return log_true, log_false, *layout.program, question


def evaluate(layout: Layout, log_true: Tensor, log_false: Tensor, question: str) -> tuple[Tensor, Tensor]:
    """As `circuit_evaluate`, with a total that is differentiable once."""
    if not (torch.is_grad_enabled() and (log_true.requires_grad or log_false.requires_grad)):
        return _evaluate(layout, log_true, log_false, question)
    if log_false is log_true:  # torch.compile mistakes the gradient of a tensor that is passed twice
        log_false = log_false.clone()
    return _Evaluate.apply(log_true, log_false, layout, "best" if question == "best" else "flows")


def refusing_gradient(flows: Tensor, total: Tensor) -> Tensor:
    """The flows depend on the tables, as the total does. This keeps autograd from taking them for constants."""
    return _RefuseGradient.apply(flows, total) if torch.is_grad_enabled() and total.requires_grad else flows


def _evaluate(layout: Layout, true: Tensor, false: Tensor, question: str) -> tuple[Tensor, Tensor]:
    total, flows = circuit_evaluate(*arguments(layout, true, false, question))
    if layout.columns is None:
        return total, flows
    # A variable that the program leaves out is free.
    either = torch.maximum(true, false) if question == "best" else torch.logaddexp(true, false)
    total = (total + either.index_fill(-1, layout.columns, 0).sum(-1, dtype=torch.float64)).to(true.dtype)
    total = total.masked_fill((is_bad_weight(true) | is_bad_weight(false)).any(-1), math.nan)
    if question == "count":
        return total, flows
    free = torch.stack([true > false, true <= false]).to(true.dtype) if question == "best" else shares(true, false)
    return total, where_defined(free.index_copy(-1, layout.columns, flows), total)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_true: Tensor, log_false: Tensor, layout: Layout, question: str) -> tuple[Tensor, Tensor]:
        total, flows = _evaluate(layout, log_true.detach(), log_false.detach(), question)
        ctx.save_for_backward(total, flows)
        ctx.mark_non_differentiable(flows)
        ctx.backend = "ptx"  # is_compiling may be true just because another thread compiles
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # saves a launch
            request = choices.request(choices.current(), circuit_evaluate.name)
            ctx.backend = request.backend if request else ctx.backend
        return total, flows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        total, flows = ctx.saved_tensors
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            gradients = circuit_gradient.reference(refusing_gradient(flows, total), grad)
        else:
            gradients = circuit_gradient.call_on(ctx.backend, flows, grad)
        return gradients[0], gradients[1], None, None


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flows: Tensor, total: Tensor) -> Tensor:
        return flows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.hybrid.refuse_flow_gradient(grad.detach())


def _zero_per_row(grad: Tensor) -> Tensor:
    return grad.new_zeros(grad.shape[1:-1])


def _refuse_flow_gradient(grad: Tensor) -> Tensor:
    if grad.any():  # torch.compile passes zeros for a result that nothing differentiates
        raise NotImplementedError("a circuit has no second derivative, so marginals have no gradient")
    return _zero_per_row(grad)


# An operator, so that it raises when a compiled backward pass runs, not when it is traced.
_library = torch.library.Library("hybrid", "FRAGMENT")
_library.define("refuse_flow_gradient(Tensor grad) -> Tensor")
_library.impl("refuse_flow_gradient", _refuse_flow_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("hybrid::refuse_flow_gradient", _zero_per_row, lib=_library)
