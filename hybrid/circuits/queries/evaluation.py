"""A layout on whole tables: the op, the variables that its program leaves out, and autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.circuits.layout import Layout, covering_layout
from hybrid.circuits.queries.gradient import circuit_gradient
from hybrid.circuits.queries.ops import circuit_evaluate
from hybrid.circuits.queries.reference import is_bad_weight, where_defined
from hybrid.circuits.queries.semirings import QUESTIONS, Answer
from hybrid.core import choice as choices
from hybrid.runtime import private

_WITH_FREE_VARIABLES = ("count", "flows", "best")  # the questions that need no program over every variable


def arguments(layout: Layout, true: Tensor, false: Tensor, question: str, given: Tensor | None) -> tuple[Any, ...]:
    """Those of `circuit_evaluate`."""
    if layout.columns is not None:
        true, false = true[..., layout.columns], false[..., layout.columns]
    return true, false, *layout.program, question, given, layout.num_roots, layout.schedule, layout.records


def evaluate(
    layout: Layout,
    true: Tensor,
    false: Tensor,
    question: str,
    given: Tensor | None = None,
    op: Callable = circuit_evaluate,
) -> tuple[Tensor, Tensor]:
    """As `circuit_evaluate`, over all variables."""
    if question not in _WITH_FREE_VARIABLES:
        layout = covering_layout(layout)
    total, flows = op(*arguments(layout, true, false, question, given))
    if layout.columns is None:
        return total, flows
    # A variable that the program leaves out is free.
    answer = QUESTIONS[question].answer
    either = torch.maximum(true, false) if answer is Answer.MODELS else torch.logaddexp(true, false)
    total = (total + either.index_fill(-1, layout.columns, 0).sum(-1, dtype=torch.float64)).to(true.dtype)
    total = total.masked_fill((is_bad_weight(true) | is_bad_weight(false)).any(-1), math.nan)
    if answer is Answer.NOTHING:
        return total, flows
    if answer is Answer.MODELS:
        free = torch.stack([true > false, true <= false]).to(true.dtype)
    else:
        free = torch.stack([true - false, false - true]).sigmoid()
    return total, where_defined(free.index_copy(-1, layout.columns, flows), total)


def differentiable(layout: Layout, true: Tensor, false: Tensor, question: str) -> tuple[Tensor, Tensor]:
    """As `evaluate`, with gradients through the totals and the flows."""
    if not (torch.is_grad_enabled() and (true.requires_grad or false.requires_grad)):
        return evaluate(layout, true, false, question)
    if false is true:  # torch.compile mistakes the gradient of a tensor that is passed twice
        false = false.clone()
    asked = QUESTIONS[question]
    node = _Totals if not asked.logs or (layout.num_roots is not None and not asked.asks_one_root) else _OneRoot
    if torch.compiler.is_compiling():  # which may be just because another thread compiles
        return node.apply(true, false, layout, question, "ptx")
    apply = node.apply if private.under_transform() else private.direct_apply(node)
    return apply(true, false, layout, question, _backend(choices.state.choice and choices.current()))


def _backend(choice: str) -> str:
    """That of the forward pass, for the backward pass."""
    request = choices.request(choice, circuit_evaluate.name)
    return request.backend if request else "ptx"


def _in_backward(ctx: Any, true: Tensor, false: Tensor, question: str, given: Tensor) -> Tensor:
    def op(*args: Any) -> tuple[Tensor, Tensor]:
        return circuit_evaluate.call_on(ctx.backend, *args)

    answers = evaluate(ctx.layout, true.detach(), false.detach(), question, given.detach(), op)[1]
    return _RefuseGradient.apply(answers, true, false, given) if torch.is_grad_enabled() else answers


class _OneRoot(torch.autograd.Function):
    """The forward pass already gives the total's gradient, as its flows or its model."""

    @staticmethod
    def forward(ctx: Any, true: Tensor, false: Tensor, layout: Layout, question: str, backend: str) -> Any:
        asked = "flows" if question == "count" else question
        total, flows = evaluate(layout, true.detach(), false.detach(), asked)
        ctx.save_for_backward(true, false, flows)
        ctx.layout, ctx.backend = layout, backend
        ctx.flows_vary = asked == "flows"
        if not ctx.flows_vary:
            ctx.mark_non_differentiable(flows)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # saves launches
        elif question == "count":
            ctx.flows_vary = False  # nothing uses them, and the zeros for their gradient would cost a pass
        return total, flows

    @staticmethod
    def backward(ctx: Any, by_total: Tensor | None, by_flows: Tensor | None) -> tuple[Tensor | None, ...]:
        true, false, flows = ctx.saved_tensors
        gradients = None
        if by_total is not None and (torch.compiler.is_compiling() or torch.is_grad_enabled()):
            gradients = circuit_gradient.reference(flows, by_total)
        elif by_total is not None:
            gradients = circuit_gradient.call_on(ctx.backend, flows, by_total)
        if by_flows is not None and ctx.flows_vary:  # a variable's two flows sum to 1
            covariances = _in_backward(ctx, true, false, "covariance", by_flows[0] - by_flows[1])
            gradients = covariances if gradients is None else gradients + covariances
        return (None,) * 5 if gradients is None else (gradients[0], gradients[1], None, None, None)


class _Totals(torch.autograd.Function):
    """The backward pass runs the circuit again, since it depends on each root's gradient."""

    @staticmethod
    def forward(ctx: Any, true: Tensor, false: Tensor, layout: Layout, question: str, backend: str) -> Any:
        totals, nothing = evaluate(layout, true.detach(), false.detach(), question)
        ctx.save_for_backward(true, false)
        ctx.mark_non_differentiable(nothing)
        ctx.layout, ctx.backend = layout, backend
        ctx.question = "gradient" if QUESTIONS[question].logs else "slopes"
        return totals, nothing

    @staticmethod
    def backward(ctx: Any, by_totals: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        true, false = ctx.saved_tensors
        gradients = _in_backward(ctx, true, false, ctx.question, by_totals)
        if ctx.layout.num_roots is None:
            gradients = gradients * by_totals[..., None]
        return gradients[0], gradients[1], None, None, None


class _RefuseGradient(torch.autograd.Function):
    """Keeps autograd from taking a gradient for a constant."""

    @staticmethod
    def forward(ctx: Any, gradients: Tensor, *sources: Tensor) -> Tensor:
        return gradients.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("this circuit's question has no second derivative; only log_wmc of one root has one")
