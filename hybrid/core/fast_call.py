"""plain_call.py as straight-line code for one op's signature, where torch's private parts allow it.

A call first tries the shortcut of the call before it, which checks its tensors in one step. Failing that, it builds a
key and looks up its plan.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hybrid.core import choice as choices
from hybrid.core import gradients, plain_call, recording, replays, tracing
from hybrid.core.declaration import Declaration
from hybrid.core.plans import SIMPLE_TYPES, Plan, alignment_of, describe
from hybrid.runtime import private
from hybrid.runtime.generated import execute
from hybrid.runtime.tensors import LOW_ADDRESS, PLAIN_TENSORS

# The names in these templates start with an underscore, so that they cannot meet a parameter's.
_METHOD = """
def bind({signature}):
    return ({names})

def method(_self, {signature}):
    if _compiling():
        _args = ({names})
        return _trace(_self, _self.autocast(*_args) if _self.autocast else _args, _state.choice)
    return _latest[0]({names})
"""

_LOOK_UP = """
def look_up({names}):
    _choice = _state.choice and _current_choice()
    _casting = _autocast and _autocast_enabled()
    if _casting:
        {names} = _autocast({names})
    if _dispatch_modes() or _jit_tracing():
        return _trace(_op, ({names}), _choice)
    _gradient = False
    try:{keys}
        _key = (_choice, _variable(), _gradient, _casting, {key_names})
        _known = _find(_key)
    except (TypeError, RuntimeError):
        _key = _known = None
    if _known is None or _forward_mode._current_level >= 0:
        return _first_call(_key, ({names}), _choice, _casting)
    _plan, _latest[0] = _known
    if _records:
        _latest[0] = look_up
    elif not (_op.mutates or (_gradient and _gradients_enabled())):
        return _plan.run({names})
    return _serve(_op, _plan, ({names}), _choice)
"""

# `plans.describe`, written out for a tensor and for a simple value.
_KEY = """
        _type = _type_of({name})
        if _type is _Tensor or _type is _Parameter:
            _address = {name}.data_ptr()
            _key{position} = (
                {name}.shape, {name}.stride(), {name}.dtype, {name}.device, {name}.is_neg() or {name}.is_conj(),
                _address & 15 | 16 if _address > {low} else _alignment_of({name}),
            )
            _gradient = _gradient or {name}.requires_grad
        elif _type in _simple:
            _key{position} = {simple}
        else:
            _key{position} = _describe({name})
            _gradient = True"""

_SHORTCUT = """
def make(_guard, _choice, _variable_was, _run, _look_up, {constants}):
    def shortcut({names}):
        if (
            _guard({tensors}){checks} and not ({addresses}) & 15
            and (_state.choice and _current_choice()) == _choice
            and _variable() == _variable_was
            and _forward_mode._current_level < 0
        ):
            return _run({names})
        return _look_up({names})
    return shortcut
"""
_SHORTCUT_CHECKS = {
    "tensor": " and (p{0} := a{0}.data_ptr()) > {low}",
    "empty": "",
    "alias": " and a{0} is ({names})[c{0}]",
    "same": " and a{0} is c{0}",
    "type": " and _type_of(a{0}) is c{0}",
    "number": " and _type_of(a{0}) is _type_of(c{0}) and a{0} == c{0}",
    "sizes": " and _type_of(a{0}) is tuple and len(a{0}) == 1 and _type_of(a{0}[0]) is int and a{0} == c{0}",
    "equal": " and _describe_plain(a{0}) == c{0}",
}


def is_available() -> bool:
    return bool(private.tensor_guard and private.forward_mode and private.environment)


def _scope() -> dict[str, Any]:
    return {
        "_autocast_enabled": private.autocast_is_on,
        "_state": choices.state,
        "_current_choice": choices.current,
        "_variable": private.environment(choices.VARIABLE),
        "_dispatch_modes": private.under_dispatch_mode,
        "_jit_tracing": private.jit_is_tracing,
        "_trace": tracing.call,
        "_forward_mode": private.forward_mode,
        "_gradients_enabled": torch.is_grad_enabled,
        "_records": recording.open_records,
        "_serve": plain_call.serve,
        "_type_of": type,
        "_text_of": repr,
        "_Tensor": torch.Tensor,
        "_Parameter": torch.nn.Parameter,
        "_simple": SIMPLE_TYPES,
        "_numbers": frozenset((int, float)),
        "_alignment_of": alignment_of,
        "_describe": describe,
        "_describe_plain": _describe_plain,
    }


def _describe_plain(value: Any) -> Any:
    """None for anything but a simple value or a flat sequence of them."""
    kind = type(value)
    items = value if kind in (tuple, list, torch.Size) else (value,)
    kinds = [*map(type, items)]
    return (kind, kinds, repr(items) if float in kinds else [*items]) if SIMPLE_TYPES.issuperset(kinds) else None


@functools.cache
def _shortcut_maker(kinds: tuple[str, ...]) -> Callable[..., Callable[..., Any]]:
    names = "".join(f"a{position}, " for position in range(len(kinds)))
    code = _SHORTCUT.format(
        constants=", ".join(f"c{position}" for position in range(len(kinds))),
        names=names,
        tensors=", ".join(f"a{position}" for position, kind in enumerate(kinds) if kind in ("tensor", "empty")),
        addresses=" | ".join(f"p{position}" for position, kind in enumerate(kinds) if kind == "tensor") or "0",
        checks="".join(
            _SHORTCUT_CHECKS[kind].format(position, names=names, low=LOW_ADDRESS) for position, kind in enumerate(kinds)
        ),
    )
    return execute(code, "shortcut", _scope())["make"]


def _as_node(op: Declaration, plan: Plan, example: tuple[Any, ...]) -> Callable[..., Any]:
    if op in replays.BACKWARD_CALLS:
        return functools.partial(private.direct_apply(replays.RepeatedHybridOp), replays.Repeats(op, plan, example))
    return functools.partial(private.direct_apply(gradients.HybridOp), op, plan)


def _shortcut(
    op: Declaration, plan: Plan, args: tuple[Any, ...], choice: str, look_up: Callable[..., Any]
) -> Callable[..., Any]:
    """A function that runs `plan` for arguments just like these, and else calls `look_up`."""
    checks: list[tuple[str, Any]] = []
    for name, value in zip(op.parameters, args, strict=True):
        if type(value) in PLAIN_TENSORS and not value.data_ptr() % 16:
            first = next(position for position, other in enumerate(args) if other is value)
            own = "tensor" if value.numel() else "empty"
            checks.append((own if first == len(checks) else "alias", first))  # the guard refuses repeats
        elif name in op.varying and type(value) in (int, float):
            checks.append(("type", type(value)))
        elif value is None or type(value) in (bool, torch.dtype) or (type(value) is int and -5 <= value <= 256):
            checks.append(("same", value))  # Python has one object for each of these
        elif type(value) in (int, float, str) and value:
            checks.append(("number", value))
        elif type(value) is tuple and [*map(type, value)] == [int]:
            checks.append(("sizes", value))
        elif plain := _describe_plain(value):
            checks.append(("equal", plain))
        else:
            return look_up
    tensors = [args[first] for kind, first in checks if kind in ("tensor", "empty")]
    gradient, writes = any(tensor.requires_grad for tensor in tensors), op.written(args)
    if not tensors or private.under_transform() or (writes and (gradient or any(t.is_inference() for t in tensors))):
        return look_up
    run, training = plan.run, plan.training or plan
    if gradient and (plan.training or not plan.transparent):
        differentiate = training.run if training.transparent else _as_node(op, training, args)

        def run(*args: Any) -> Any:
            return differentiate(*args) if torch.is_grad_enabled() else plan.run(*args)

    kinds, constants = zip(*checks, strict=True)
    variable = private.environment(choices.VARIABLE)()
    return _shortcut_maker(kinds)(private.tensor_guard(tensors), choice, variable, run, look_up, *constants)


def _look_up_of(op: Declaration, latest: list[Callable[..., Any]]) -> Callable[..., Any]:
    def first_call(key: Any, args: tuple[Any, ...], choice: str, casting: bool) -> Any:
        out, plan = plain_call.first_call(op, args, choice)
        if key is not None and private.forward_mode._current_level < 0:
            op.plans.keep(key, (plan, look_up if casting else _shortcut(op, plan, args, choice, look_up)))
        return out

    keys = (
        _KEY.format(
            name=name,
            position=position,
            low=LOW_ADDRESS,
            simple=("_type if _type in _numbers else " if name in op.varying else "")
            + f"(_type, {name} or _text_of({name}))",
        )
        for position, name in enumerate(op.parameters)
    )
    code = _LOOK_UP.format(
        names="".join(f"{name}, " for name in op.parameters),
        keys="".join(keys),
        key_names=", ".join(f"_key{position}" for position in range(len(op.parameters))),
    )
    own = {"_op": op, "_find": op.plans.get, "_latest": latest, "_first_call": first_call, "_autocast": op.autocast}
    look_up = execute(code, f"look-up of {op.name}", _scope() | own)["look_up"]
    return look_up


def _signature_text(signature: inspect.Signature) -> str:
    class Default(str):
        __repr__ = str.__str__

    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Default(f"_defaults[{p.name!r}]"))
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1]


class Entries(NamedTuple):
    bind: Callable[..., tuple[Any, ...]]  # lists a call's arguments in order
    method: Callable[..., Any]  # the op's __call__
    call: Callable[..., Any]  # takes every argument by position


def build(op: Declaration) -> Entries:
    fast = functools.cache(lambda: _look_up_of(op, latest))

    def choose_path(*args: Any) -> Any:
        latest[0] = fast() if is_available() else functools.partial(plain_call.call, op)
        return latest[0](*args)

    latest: list[Callable[..., Any]] = [choose_path]
    op.plans.on_clear = functools.partial(latest.__setitem__, 0, choose_path)
    code = _METHOD.format(signature=_signature_text(op.signature), names="".join(f"{name}, " for name in op.parameters))
    scope: dict[str, Any] = {
        "_compiling": torch.compiler.is_dynamo_compiling,
        "_trace": tracing.call,
        "_state": choices.state,
        "_latest": latest,
        "_defaults": {name: parameter.default for name, parameter in op.signature.parameters.items()},
    }
    execute(code, f"call of {op.name}", scope)
    for function in (scope["bind"], scope["method"]):
        function.__qualname__ = op.name  # Python's own errors about arguments then name the op
    return Entries(scope["bind"], scope["method"], lambda *args: latest[0](*args))
