"""Ops as torch operators, for torch.compile and other tracers.

All ops share two schemas. The arguments travel as lists of tensors and numbers, with a `form` that says how to put
them together again, so an op needs no annotations.
"""

import ast
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import gradients
from hybrid.core.declaration import Declaration
from hybrid.runtime.tensors import tensors_in

_ARGUMENTS = "Tensor[] tensors, SymInt[] integers, float[] reals, str form, str choice"
_library = torch.library.Library("hybrid", "FRAGMENT")
_ops: dict[str, Declaration] = {}


def flatten(args: Sequence[Any], written: Sequence[int]) -> tuple[dict[str, list[Any]], str]:
    """Lists of written tensors, other tensors, integers and reals, and the form."""
    lists: dict[str, list[Any]] = {"written": [], "tensors": [], "integers": [], "reals": []}
    forms = [_form(value, lists, "written" if at in written else "tensors") for at, value in enumerate(args)]
    return lists, "(" + ",".join(forms) + ",)"


def _form(value: Any, lists: dict[str, list[Any]], tensor_list: str) -> str:
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        return repr("=" + value)
    if isinstance(value, torch.dtype):
        return "'" + str(value) + "'"
    if isinstance(value, (tuple, list)):
        inner = "".join([_form(item, lists, tensor_list) + "," for item in value])
        return "[" + inner + "]" if isinstance(value, list) else "(" + inner + ")"
    if isinstance(value, torch.Tensor):
        kind = tensor_list
    elif isinstance(value, (int, torch.SymInt)):
        kind = "integers"
    elif isinstance(value, (float, torch.SymFloat)):
        kind = "reals"
    else:
        raise TypeError(f"a traced op takes tensors, numbers, strings, dtypes and lists of them, not {type(value)}")
    lists[kind].append(value)
    return "'" + kind + "'"


_parse = functools.lru_cache(1024)(ast.literal_eval)


def _unflatten(form: str, **lists: Sequence[Any]) -> tuple[Any, ...]:
    return _build(_parse(form), {kind: iter(values) for kind, values in lists.items()})


def _build(node: Any, remaining: dict[str, Iterator[Any]]) -> Any:
    """Not a closure, which would refer to itself and so keep the tensors alive: CUDA graphs then miscount them."""
    if isinstance(node, tuple | list):
        return type(node)([_build(child, remaining) for child in node])
    if not isinstance(node, str):
        return node
    if node in remaining:
        return next(remaining[node])
    return node[1:] if node.startswith("=") else getattr(torch, node.removeprefix("torch."))


def call(op: Declaration, args: tuple[Any, ...], choice: str) -> Any:
    """torch.compile traces this function."""
    word = choices.last_word(choice, op.name) or choices.last_word(os.environ.get(choices.VARIABLE, ""), op.name)
    tensors, written = list(tensors_in(args)), op.written(args)
    gradient = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    if word in ("torch", "~torch") and not op.opaque:
        return op.call_reference(*args)
    if word in ("", "auto") and not op.opaque:
        on_gpu = len(tensors) > 0 and all([tensor.is_cuda and not _is_wrapper(tensor) for tensor in tensors])
        if not on_gpu or op.fusible or (written and gradient):
            return op.call_reference(*args)

    if op.composite is not None and word.split(":")[0] in ("", "auto", op.composite.backend):
        verdict = op.composite.supports(*args) if op.composite.supports else True
        if verdict is True:
            return op.composite.function(*args)
        if word in ("", "auto"):
            return op.call_reference(*args)

    if written and not gradient and not torch.jit.is_tracing():  # TorchScript loses writes to a list of tensors
        lists, form = flatten(args, written)
        op.in_place_operator(lists["written"], lists["tensors"], lists["integers"], lists["reals"], form, choice)
        return args[written[0]]
    lists, form = flatten(args, ())
    out = op.operator(lists["tensors"], lists["integers"], lists["reals"], form, choice)
    if written:
        return gradients.write_back(op, args, out)
    return out[0] if len(out) == 1 else tuple(out)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """DTensor and its kin, as opposed to the fake tensors of tracing."""
    return hasattr(type(tensor), "__tensor_flatten__")


def _as_list(out: Any) -> list[torch.Tensor]:
    return list(out) if isinstance(out, tuple | list) else [out]


def _run(name: str, tensors: Any, integers: Any, reals: Any, form: str, choice: str) -> list[torch.Tensor]:
    op, args = _ops[name], _unflatten(form, tensors=tensors, integers=integers, reals=reals)
    with torch.no_grad():
        out = _as_list(gradients.without_writing(op, functools.partial(choices.call_under, choice, op.call), args))
        if op.fake is None or op.written(args):
            return [tensor.contiguous() for tensor in out]
        # The compiler was promised the fake's strides, whichever backend served.
        promised = _as_list(op.fake(*args))
        return [got if got.stride() == to.stride() else to.copy_(got) for got, to in zip(out, promised, strict=True)]


def _fake(name: str, tensors: Any, integers: Any, reals: Any, form: str, choice: str) -> list[torch.Tensor]:
    op, args = _ops[name], _unflatten(form, tensors=tensors, integers=integers, reals=reals)
    if op.fake and not op.written(args):
        return _as_list(op.fake(*args))
    out = [args[position] for position in op.written(args)] or op.call_reference(*args)
    if isinstance(out, tuple) and len(out) == 1:
        raise TypeError(f"{name} returns a tuple of one tensor, which cannot be traced; return the tensor")
    out = _as_list(out)
    return [tensor.new_empty(tensor.shape) for tensor in out]


def _run_in_place(name: str, written: Any, tensors: Any, integers: Any, reals: Any, form: str, choice: str) -> None:
    args = _unflatten(form, written=written, tensors=tensors, integers=integers, reals=reals)
    with torch.no_grad():
        choices.call_under(choice, _ops[name].call, *args)


def _save(name: str, ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    tensors, integers, reals, form, choice = inputs
    op, args = _ops[name], _unflatten(form, tensors=tensors, integers=integers, reals=reals)
    ctx.needed = [isinstance(value, torch.Tensor) and value.requires_grad for value in args]
    ctx.tensor_counts = [len(list(tensors_in([value]))) for value in args]
    if any(t.requires_grad for value in args if isinstance(value, tuple | list) for t in tensors_in(value)):
        raise NotImplementedError(f"{op.name}: kernels give no gradient to a list of tensors")
    request = choices.request(choice, op.name)
    ctx.choice = (
        choices.preferring(request.backend, request.forced and request.backend != "torch") if request else "auto"
    )
    # An empty list of numbers looks like a list of tensors to torch.library, which then wants one back.
    ctx.others = [[] if value == [] else None for value in inputs[1:]]
    gradients.save(ctx, op, args, tuple(output) if len(output) > 1 or op.written(args) else output[0])


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    results = gradients.backward(ctx, ctx.saved_tensors, grads, ctx.needed, ctx.choice)
    return [result for result, count in zip(results, ctx.tensor_counts, strict=True) for _ in range(count)], *ctx.others


def define_operators(op: Declaration) -> tuple[Any, Any]:
    """`torch.ops.hybrid.<name>`, which writes to no argument, and `<name>_in_place`."""
    name, in_place = op.name, f"{op.name}_in_place"
    if name not in _ops:
        _library.define(f"{name}({_ARGUMENTS}) -> Tensor[]")
        _library.impl(name, functools.partial(_run, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"hybrid::{name}", functools.partial(_fake, name), lib=_library)
        save = functools.partial(_save, name)
        torch.library.register_autograd(f"hybrid::{name}", _backward, setup_context=save, lib=_library)
        _library.define(f"{in_place}(Tensor(a!)[] written, {_ARGUMENTS}) -> ()")
        _library.impl(in_place, functools.partial(_run_in_place, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"hybrid::{in_place}", lambda *args: None, lib=_library)
    _ops[name] = op
    return getattr(torch.ops.hybrid, name).default, getattr(torch.ops.hybrid, in_place).default
