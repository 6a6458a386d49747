"""What a call of an op does. fast_call.py does the same in fewer steps, and leaves all that is unusual to this."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import dispatch, gradients, planning, recording, tracing
from hybrid.core.declaration import Declaration
from hybrid.core.plans import Plan, layout_of
from hybrid.runtime import checkpointing, private, probes
from hybrid.runtime.tensors import lacks_memory, tensor_obstacle, tensors_in


def call(op: Declaration, *args: Any) -> Any:
    """Takes every argument by position."""
    choice = choices.state.choice and choices.current()
    if op.autocast and private.autocast_is_on():
        args = op.autocast(*args)
    if private.under_dispatch_mode() or private.jit_is_tracing():
        return tracing.call(op, args, choice)
    key = _key(op, args, choice)
    if plan := op.plans.get(key):
        return serve(op, plan, args, choice)
    out, plan = first_call(op, args, choice)
    if key:
        op.plans.keep(key, plan)
    return out


def _key(op: Declaration, args: Sequence[Any], choice: str) -> tuple[Any, ...] | None:
    """None for a call whose plan is not kept."""
    tensors = list(tensors_in(args))
    if any(map(tensor_obstacle, tensors)) or not (layout := layout_of(args, op.varying_positions)):
        return None
    gradient = any(tensor.requires_grad for tensor in tensors)
    return choice, os.environ.get(choices.VARIABLE), gradient, private.autocast_is_on(), layout


def first_call(op: Declaration, args: Sequence[Any], choice: str) -> tuple[Any, Plan]:
    """The result, and the plan that gave it. A kernel without a planner shows only now whether it can launch."""
    check_memory(op, args)
    probes.warn_once()  # of what failed on import
    while True:
        with checkpointing.unseen():  # a check may run torch ops, and a recomputation finds the plan and skips it
            plan = planning.make_plan(op, args, choice)
        try:
            return serve(op, plan, args, choice), plan
        except Exception as error:
            failed = _for_this_call(op, plan, args, choice)
            if failed.transparent or not planning.rule_out(op, failed.label, args, choice, error):
                raise
            if op.written(args):
                error.add_note(f"{op.name} may have written part of its result. Later calls pass over {failed.label}.")
                raise


def check_memory(op: Declaration, args: Sequence[Any]) -> None:
    for name, value in zip(op.parameters, args, strict=True):
        if any(not tensor_obstacle(tensor) and lacks_memory(tensor) for tensor in tensors_in([value])):
            raise RuntimeError(
                f"{op.name}: the storage of {name} was freed or made smaller, as FSDP does with a weight between uses"
            )


def serve(op: Declaration, plan: Plan, args: Sequence[Any], choice: str) -> Any:
    plan = _for_this_call(op, plan, args, choice)
    if op.mutates and not plan.transparent:
        _check_writable(op, args)
    if plan.transparent or not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args))):
        out = plan.run(*args)
    else:
        out = gradients.call(op, plan, args)
        if op.written(args):
            return out  # it called the op on copies, and that call was counted
    if recording.open_records:
        recording.note(op.name, plan.label)
        if plan.transparent:
            recording.watch_backward(op.name, out)
    return out


def _for_this_call(op: Declaration, plan: Plan, args: Sequence[Any], choice: str) -> Plan:
    """A plan is kept whatever the grad mode is, and that can change what runs."""
    if plan.training and dispatch.needs_gradient(op, args):
        plan = plan.training
    if plan.transparent or not (obstacle := dispatch.gradient_obstacle(op, args)):
        return plan
    request = choices.request(choice, op.name)
    if not (request and request.forced):
        return Plan(op.call_reference, "torch", transparent=True)
    if obstacle != dispatch.IN_PLACE_GRADIENT:
        message = f"{op.name} cannot run on {plan.label}, which {request.origin} forces: {obstacle}"
        raise dispatch.BackendNotSupported(message)
    return plan


def _check_writable(op: Declaration, args: Sequence[Any]) -> None:
    written = tensors_in([args[position] for position in op.mutates])
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written):
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
