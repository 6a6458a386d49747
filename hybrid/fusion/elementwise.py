"""`@hybrid.elementwise`: a function of pointwise torch ops, as an op with one emitted kernel."""

import functools
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core import gradients
from hybrid.core.op import COMMON_REALS, Op, define_op, ops_by_name
from hybrid.emit import pointwise
from hybrid.emit.rendering import to_ptx
from hybrid.emit.values import EmitError
from hybrid.fusion.captures import Watch
from hybrid.fusion.plans import Fusion, no_gradient
from hybrid.fusion.tracing import is_traced
from hybrid.runtime.tensors import tensors_in

_OWN_PARAMETERS = {"needed", "under_autocast", "incoming_gradients", "needed_gradients"}
_naming = threading.Lock()


def elementwise(function: Callable[..., Any]) -> Op:
    """On a GPU the function becomes one PTX kernel, and its gradient another. Elsewhere it just runs.

    The result has the function's signature, and `.ptx(*args, arch="sm_90", gradient=False)`, which gives the text.
    """

    def reference(*args: Any, under_autocast: bool = False, **kwargs: Any) -> Any:
        if under_autocast and not torch.is_autocast_enabled("cuda"):  # a second derivative calls it again
            with torch.autocast("cuda"):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    signature = _signature(function)
    if taken := _OWN_PARAMETERS.intersection(signature.parameters):
        raise TypeError(f"an elementwise function cannot have a parameter named {min(taken)}")
    reference.__signature__ = _extended(signature, under_autocast=False)  # type: ignore[attr-defined]
    reference.__doc__ = function.__doc__

    def backward(grad: Any, result: Any, *args: Any, needed: Sequence[bool]) -> list[Tensor | None]:
        incoming = tuple(grad) if isinstance(grad, tuple) else (grad,)
        found = tensors_in([gradient_op.call(*args, incoming, tuple(needed))])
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
        gradient_op = _define_gradient(op)

    fusion = Fusion(op.name, lambda *args: op.call_reference(*args, False), op.parameters[:-1], function)
    _register(op, lambda *args: fusion.plan(args[:-1], args[-1]))
    _register(gradient_op, lambda *args: fusion.plan_gradient(args[:-3], *args[-3:]))

    def ptx(*args: Any, arch: str = "sm_90", gradient: bool = False, **kwargs: Any) -> str:
        return _text(fusion, _note_autocast(*op.bind(*args, **kwargs)), arch, gradient)

    op.ptx, op.__wrapped__ = ptx, function  # type: ignore[attr-defined]
    _refuse_stale_gradients(op, fusion)
    if op.parameters[0] == "self":
        type(op).__set_name__ = _refuse_method  # type: ignore[attr-defined]
    return op


def _refuse_method(op: Op, owner: type, name: str) -> None:
    raise TypeError(f"{owner.__name__}.{name} is a method, which cannot be fused: use @staticmethod, without self")


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        raise TypeError(f"{function!r} has no signature: wrap it, as in `lambda x: torch.relu(x)`") from None
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()):
        raise TypeError("an elementwise function must name its parameters, without * or **")
    return signature


def _refuse_stale_gradients(op: Op, fusion: Fusion) -> None:
    """The backward pass runs the function again, so what it captures must be as it was in the forward pass."""
    call = type(op).__call__

    def call_and_watch(self: Op, /, *args: Any, **kwargs: Any) -> Any:
        out = call(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or not fusion.watch.readers:
            return out
        nodes = (each.grad_fn for each in tensors_in([out]) if type(each) is Tensor)
        if node := next((each for each in nodes if each and getattr(each, "op", None) is op), None):
            node.register_prehook(functools.partial(refuse_if_changed, fusion.current_watch()))
        return out

    def refuse_if_changed(watch: Watch, gradients: Any) -> None:
        if watch.has_changed():
            raise EmitError(
                f"{op.name} reads a global, a closure or an attribute that has changed since the forward pass, "
                "so its gradient would be wrong: pass that value as an argument"
            )

    type(op).__call__ = call_and_watch  # type: ignore[method-assign]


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
    return *args[:-1], args[-1] or (on_gpu and torch.is_autocast_enabled("cuda"))


def _define_gradient(op: Op) -> Op:
    def reference(*args: Any, incoming_gradients: Any, needed_gradients: Any, **keywords: Any) -> tuple[Tensor, ...]:
        args = (*args, *keywords.values())
        found = gradients.differentiate_reference(op, args, incoming_gradients, needed_gradients)
        needed = itertools.compress(zip(found, args, strict=True), needed_gradients)
        return tuple(no_gradient(value) if gradient is None else gradient for gradient, value in needed)

    def fake(*args: Any) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(value) for value in itertools.compress(args, args[-1]))

    reference.__signature__ = _extended(op.signature, incoming_gradients=(), needed_gradients=())  # type: ignore[attr-defined]
    return define_op(f"{op.name}_gradient", reference, varying=op.varying, fake=fake, opaque=True)


def _supports(*args: Any) -> bool | str:
    rare = [tensor.dtype for tensor in tensors_in(args) if tensor.dtype not in COMMON_REALS]
    return f"it has no kernel for {rare[0]}" if rare else True


def _register(op: Op, plan: Callable[..., Any]) -> None:
    op.register("ptx", supports=_supports, entry=op.name, planned=True)(plan)


def _text(fusion: Fusion, call: Sequence[Any], arch: str, gradient: bool) -> str:
    *args, autocast = call
    traced = fusion.trace(args, autocast)
    launches = list(fusion.launches(traced, args))
    if gradient:
        incoming: list[Tensor | None] = [None] * len(traced.outputs)
        for launch in launches:
            for output, result in zip(launch.outputs, launch.results, strict=True):
                if result.dtype.is_floating_point:  # only the layout matters, so the memory is never touched
                    incoming[output] = torch.empty_strided(
                        launch.shape, result.strides, dtype=result.dtype, device="cpu"
                    )
        floats = [isinstance(each, Tensor) and each.is_floating_point() for each in args]
        marked = [is_float and each.requires_grad for is_float, each in zip(floats, args, strict=True)]
        launches = list(fusion.gradient_launches(traced, args, incoming, marked if any(marked) else floats))
    return to_ptx([pointwise.describe(launch.job.form) for launch in launches], arch)
