"""Autograd for ops that kernels serve."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.core import choice as choices
from hybrid.core import recording
from hybrid.core.declaration import Declaration
from hybrid.core.plans import SIMPLE_TYPES, Plan
from hybrid.runtime import private
from hybrid.runtime.tensors import tensors_in


class Unsaved(NamedTuple):
    """What `backward` gets for a tensor that the op does not save."""

    shape: torch.Size
    dtype: torch.dtype


def call(op: Declaration, plan: Plan, args: Sequence[Any]) -> Any:
    """Runs `plan` as a node of the graph."""
    if op.written(args):
        return write_back(op, args, HybridOp.apply(op, plan._replace(run=_on_copies(op, plan)), *args))
    return private.direct_apply(HybridOp)(op, plan, *args)


def _on_copies(op: Declaration, plan: Plan) -> Callable[..., Any]:
    choice = f"auto,{op.name}={plan.label}"  # the copies may have another layout, and so need another plan
    return lambda *args: without_writing(op, lambda *copies: choices.call_under(choice, op.call, *copies), args)


def without_writing(op: Declaration, run: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The functional form of a call: what it would write comes back as new tensors."""
    written = op.written(args)
    if not written:
        return run(*args)
    copies = [value.clone() if position in written else value for position, value in enumerate(args)]
    run(*copies)
    return tuple(copies[position] for position in written)


def write_back(op: Declaration, args: Sequence[Any], results: Sequence[torch.Tensor]) -> torch.Tensor:
    """Finishes an in-place op that needs gradients. torch's own copy_ keeps the books on leaves and views."""
    written = [args[position].copy_(result) for position, result in zip(op.written(args), results, strict=True)]
    return written[0]


def save(ctx: Any, op: Declaration, args: Sequence[Any], out: Any) -> None:
    saves = op.saves(*args) if callable(op.saves) else op.saves
    tensors: list[Any] = []
    listed: list[torch.Tensor] = []  # saved only for autograd's check of their versions
    positions, kept = [], list(args)
    for position, value in enumerate(args):
        if type(value) in SIMPLE_TYPES:  # since asking torch whether it is a tensor takes long
            continue
        if type(value) in (list, tuple):
            kept[position] = value[:]  # the caller may go on to change a list
            if op.parameters[position] in saves:
                listed += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            if op.parameters[position] in saves:
                # write_back is about to overwrite the original.
                tensors.append(value.clone() if position in op.mutates else value)
                positions.append(position)
                kept[position] = None
            else:
                kept[position] = Unsaved(value.shape, value.dtype)
    if several := isinstance(out, tuple):
        tensors += [each if "result" in saves or f"result[{at}]" in saves else None for at, each in enumerate(out)]
    else:
        tensors.append(out if "result" in saves else None)
    ctx.op, ctx.args, ctx.positions, ctx.several = op, kept, positions, several
    ctx.save_for_backward(*tensors, *listed)


def backward(
    ctx: Any, saved: Sequence[Any], grads: Sequence[torch.Tensor], needed: Sequence[bool], choice: str
) -> list[Any]:
    """One gradient, or None, for each argument."""
    op, args, positions = ctx.op, ctx.args[:], ctx.positions
    if recording.open_records and not private.under_dispatch_mode():  # torch.compile traces this, and runs nothing
        recording.note_backward(op.name)
    for position, tensor in zip(positions, saved, strict=False):
        args[position] = tensor
    # A hand-written backward may launch kernels that autograd cannot see, so second derivatives use the reference.
    if op.backward is None or (torch.is_grad_enabled() and not any(type(value) is Unsaved for value in args)):
        return differentiate_reference(op, args, grads, needed)
    first = len(positions)
    grad, out = (tuple(grads), saved[first : first + len(grads)]) if ctx.several else (grads[0], saved[first])
    extra = {"needed": needed} if op.backward_takes_needed else {}
    results = choices.call_under(choice, op.backward_by_position, grad, out, *args, **extra)
    results = results if isinstance(results, (tuple, list)) else [results]
    if missing := len(args) - len(results):
        if missing < 0 or any(needed[len(results) :]):
            raise RuntimeError(f"the backward of {op.name} gave {len(results)} gradients for {len(args)} arguments")
        results = [*results, *[None] * missing]
    return [result if wanted else None for result, wanted in zip(results, needed, strict=True)]


def differentiate_reference(
    op: Declaration, args: Sequence[Any], grads: Sequence[torch.Tensor], needed: Sequence[bool]
) -> list[Any]:
    second_order = torch.is_grad_enabled()

    def fresh(value: Any, wanted: bool) -> Any:
        if not wanted:
            return value
        # A node of its own for each argument, since one may be computed from another.
        return value.view_as(value) if second_order and value.requires_grad else value.detach().requires_grad_()

    with torch.enable_grad():
        args = [fresh(value, wanted) for value, wanted in zip(args, needed, strict=True)]
        out = without_writing(op, op.call_reference, args)
    every = zip(out if isinstance(out, tuple) else [out], grads, strict=True)
    pairs = [(output, grad) for output, grad in every if output.requires_grad and grad is not None]
    if not pairs:
        return [None] * len(args)
    inputs = [value for value, wanted in zip(args, needed, strict=True) if wanted]
    outputs, incoming = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, inputs, incoming, create_graph=second_order, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]


class HybridOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Declaration, plan: Plan, *args: Any) -> Any:
        out = plan.run(*args)
        ctx.choice = plan.backward_choice
        if op.unused_gradients_are_none:
            ctx.set_materialize_grads(False)
        save(ctx, op, args, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *backward(ctx, ctx.saved_tensors, grads, ctx.needs_input_grad[2:], ctx.choice)
