"""`@hybrid.fuse`: a function of torch ops on elements and rows, as an op with one emitted kernel."""

import inspect
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hybrid.core import gradients
from hybrid.core.op import COMMON_REALS, Op, define_op, ops_by_name
from hybrid.emit.rendering import to_ptx
from hybrid.emit.types import FLOAT8
from hybrid.emit.values import EmitError
from hybrid.fusion.gradient_launches import gradient_schedule, no_gradient
from hybrid.fusion.launches import Call, forward_schedule
from hybrid.fusion.modules import FusedModule, State, with_state
from hybrid.fusion.plans import GradientCall, Planner
from hybrid.fusion.programs import Programs, Reading
from hybrid.fusion.tracing import is_traced
from hybrid.runtime.strides import allocator
from hybrid.runtime.tensors import tensors_in

_OWN_PARAMETERS = {"needed", "under_autocast", "incoming_gradients", "needed_gradients"}
_naming = threading.Lock()


@dataclass(slots=True)
class _Forward:
    """Takes the place of `under_autocast` among a call's saved arguments, and so reaches its backward pass."""

    autocast: bool
    reading: Reading

    def __bool__(self) -> bool:
        return bool(self.autocast)


def fuse(function: Callable[..., Any]) -> Any:
    """On a GPU the function becomes one PTX kernel, and its gradient another. Elsewhere it just runs.

    The result has the function's signature, and `.ptx(*args, arch="sm_90", gradient=False)`, which gives the text.
    `.unwatched()` says why the function is traced again at each call, or gives None if it is not.
    A module with parameters or buffers gives a module that shares them.
    """
    if isinstance(function, FusedModule):
        return function
    if isinstance(function, torch.nn.Module) and (state := State(function)).names:
        op = _define(with_state(state, _signature(function)), function, state.tensors, type(function).__name__)
        return FusedModule(state, op, fuse)
    return _define(function, function, list, None)


def elementwise(function: Callable[..., Any]) -> Any:
    """The older name of `fuse`."""
    return fuse(function)


def _define(
    function: Callable[..., Any], source: Any, owned: Callable[[], list[Tensor]], kernel_name: str | None
) -> Op:
    """`source` is what the user gave, and `owned` its tensors. Ops with one `kernel_name` share their kernels."""

    def reference(*args: Any, under_autocast: bool = False, **kwargs: Any) -> Any:
        if isinstance(under_autocast, _Forward):
            _refuse_if_random(planner, under_autocast.reading)
            _refuse_if_changed(planner, under_autocast.reading, (*args, *kwargs.values()), under_autocast.autocast)
        if under_autocast and not torch.is_autocast_enabled("cuda"):  # a second derivative calls it again
            with torch.autocast("cuda"):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    signature = _signature(function)
    if taken := _OWN_PARAMETERS.intersection(signature.parameters):
        raise TypeError(f"a fused function cannot have a parameter named {min(taken)}")
    reference.__signature__ = _extended(signature, under_autocast=False)  # type: ignore[attr-defined]
    reference.__doc__ = function.__doc__

    def backward(grad: Any, result: Any, *args: Any, needed: Sequence[bool]) -> list[Tensor | None]:
        incoming = tuple(grad) if isinstance(grad, tuple) else (grad,)
        found = tensors_in([_differentiate(gradient_op, planner, args, incoming, tuple(needed))])
        every = [next(found) if wanted else None for wanted in needed]
        return [None if hasattr(each, "is_no_gradient") else each for each in every]

    with _naming:
        op = define_op(
            _free_name(getattr(function, "__name__", "")),
            reference,
            backward=backward,
            saves=list(signature.parameters),
            varying=list(signature.parameters),
            autocast=_note_autocast,
            fusible=True,
            unused_gradients_are_none=True,
        )
        *parameters, _ = op.parameters
        planner = Planner(
            kernel_name or op.name, Programs(lambda *args: op.call_reference(*args, False), parameters, source, owned)
        )
        gradient_op = _define_gradient(op, planner)

    _register(op, planner.plan)
    _register(gradient_op, planner.plan_gradient)

    def ptx(*args: Any, arch: str = "sm_90", gradient: bool = False, **kwargs: Any) -> str:
        return _text(planner, _note_autocast(*op.bind(*args, **kwargs)), arch, gradient)

    op.ptx, op.__wrapped__ = ptx, function  # type: ignore[attr-defined]
    op.unwatched = lambda: planner.programs.watch().gap  # type: ignore[attr-defined]
    _remember_forward(op, planner)
    if op.parameters[0] == "self":
        type(op).__set_name__ = _refuse_method  # type: ignore[attr-defined]
    return op


def _refuse_method(op: Op, owner: type, name: str) -> None:
    raise TypeError(
        f"{owner.__name__}.{name} is a method, which cannot be fused: fuse the module itself, or use @staticmethod"
    )


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        raise TypeError(f"{function!r} has no signature: wrap it, as in `lambda x: torch.relu(x)`") from None
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()):
        raise TypeError("a fused function must name its parameters, without * or **")
    return signature


def _remember_forward(op: Op, planner: Planner) -> None:
    """Leaves with each node of the graph the reading that its forward pass ran."""
    call, handover = type(op).__call__, planner.handover

    def call_and_remember(self: Op, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        outer, handover.served = handover.served, None  # this may be a call from a saved-tensor hook
        out = call(self, *args, **kwargs)
        reading, handover.served = handover.served, outer
        if reading is not None:  # otherwise another backend served
            for each in out if type(out) is tuple else (out,):
                if (node := each.grad_fn) is not None and getattr(node, "op", None) is op:
                    *saved, autocast = node.args
                    node.args = [*saved, _Forward(autocast, reading)]
                    break
        return out

    type(op).__call__ = call_and_remember  # type: ignore[method-assign]


def _differentiate(gradient_op: Op, planner: Planner, call: Sequence[Any], incoming: Any, needed: Any) -> Any:
    *args, forward = call
    if not isinstance(forward, _Forward) or is_dynamo_compiling():
        return gradient_op.call(*args, bool(forward), incoming, needed)
    if not forward.reading.watch.gap:  # with a gap, each reading may differ, as one that draws a random number does
        _refuse_if_changed(planner, forward.reading, args, forward.autocast)
    handover = planner.handover
    outer, handover.to_differentiate = handover.to_differentiate, forward.reading
    try:
        return gradient_op.call(*args, forward.autocast, incoming, needed)
    finally:
        handover.to_differentiate = outer


def _refuse_if_random(planner: Planner, reading: Reading) -> None:
    if reading.program.draws:
        raise EmitError(f"{planner.name} has dropout, so it has no second derivative, and only its kernel has a first")


def _refuse_if_changed(planner: Planner, reading: Reading, args: Sequence[Any], autocast: bool) -> None:
    if not reading.serves(args) and not reading.computes_as(planner.programs.read(args, autocast)):
        raise EmitError(
            f"{planner.name} reads a global, a closure or an attribute that has changed since the forward pass: "
            "pass that value as an argument"
        )


def _extended(signature: inspect.Signature, **defaults: Any) -> inspect.Signature:
    more = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    return signature.replace(parameters=[*signature.parameters.values(), *more])


def _free_name(name: str) -> str:
    """Functions may share a name, and ops may not."""
    name = re.sub(r"[^A-Za-z0-9_]", "", name).lstrip("_0123456789")
    name = name if name not in ("", "lambda") else "elementwise"
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in candidates if _is_free(each) and _is_free(f"{each}_gradient"))


def _is_free(name: str) -> bool:
    taken = (name, f"{name}_in_place", name.removesuffix("_in_place"))
    return not any(each in ops_by_name for each in taken) and not hasattr(torch.ops.hybrid, name)


def _note_autocast(*args: Any) -> tuple[Any, ...]:
    """CUDA autocast runs some of the ops in float32, which changes the result's type."""
    first = next(tensors_in(args), None)
    on_gpu = first is not None and not is_traced(first) and first.is_cuda
    *own, autocast = args
    return *own, autocast or (on_gpu and torch.is_autocast_enabled("cuda"))


def _define_gradient(op: Op, planner: Planner) -> Op:
    def reference(*args: Any, incoming_gradients: Any, needed_gradients: Any, **keywords: Any) -> tuple[Tensor, ...]:
        args = (*args, *keywords.values())
        if reading := planner.handover.to_differentiate:  # the function is about to run again
            *own, autocast = args
            _refuse_if_random(planner, reading)
            _refuse_if_changed(planner, reading, own, autocast)
        found = gradients.differentiate_reference(op, args, incoming_gradients, needed_gradients)
        needed = itertools.compress(zip(found, args, strict=True), needed_gradients)
        return tuple(no_gradient(value) if gradient is None else gradient for gradient, value in needed)

    def fake(*given: Any) -> tuple[Tensor, ...]:
        call = GradientCall.of(given)
        return tuple(torch.empty_like(value) for value in itertools.compress(call.args, call.needed))

    reference.__signature__ = _extended(op.signature, incoming_gradients=(), needed_gradients=())  # type: ignore[attr-defined]
    return define_op(f"{op.name}_gradient", reference, varying=op.varying, fake=fake, opaque=True)


def _supports(*args: Any) -> bool | str:
    rare = [tensor.dtype for tensor in tensors_in(args) if tensor.dtype not in (*COMMON_REALS, *FLOAT8)]
    return f"it has no kernel for {rare[0]}" if rare else True


def _register(op: Op, plan: Callable[..., Any]) -> None:
    op.register("ptx", supports=_supports, entry=op.name, planned=True)(plan)


def _text(planner: Planner, call: Sequence[Any], arch: str, gradient: bool) -> str:
    *args, autocast = call
    reading = planner.programs.read(args, autocast)
    placed = Call(reading.program, reading.placement, args)
    schedule = forward_schedule(planner.name, placed)
    if gradient:  # only the layout of a result's gradient matters, so its memory is never touched
        results = [schedule.buffers[f"out{at}"] for at in range(len(schedule.buffers))]
        incoming = [
            allocator(torch.device("cpu"), each.shape, each.dtype, each.strides)()
            if each.dtype.is_floating_point
            else None
            for each in results
        ]
        floats = [isinstance(each, Tensor) and each.is_floating_point() for each in args]
        marked = [is_float and each.requires_grad for is_float, each in zip(floats, args, strict=True)]
        schedule = gradient_schedule(planner.name, placed, incoming, marked if any(marked) else floats)
    return to_ptx([descriptor for launch in schedule.launches for descriptor in launch.job.descriptors], arch)
