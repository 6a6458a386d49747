"""Tries to prove that a few cheap checks cover all that a function reads from outside itself.

The proof follows each path in the function's code, and checks each step of it. Where a path ends, the code is free to
do anything with the value. So that must be a constant, a pure library call, a callable that is proved in turn, or a
small container of those. Anything else is a gap, and a function with a gap is traced at every call.
"""

import collections
import enum
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hybrid.core.op import Op
from hybrid.fusion.purity import is_constant, is_pure, is_pure_attribute
from hybrid.fusion.reads import Path, Step, reads_of
from hybrid.runtime import private
from hybrid.runtime.generated import execute
from hybrid.runtime.tensors import PLAIN_TENSORS

MOST_CHECKS = 1000  # beyond which tracing is no slower

_HOLDS = """
def holds(args=None):
    try:
        return (
            {checks}
        )
    except Exception:
        return False
"""
_MISSING = object()
_CONTAINERS = (tuple, list, set, dict, collections.OrderedDict)
_INDEXED = (tuple, list, dict, collections.OrderedDict, nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Reading through these runs none of the user's code.
_PLAIN_DESCRIPTORS = (
    *(types.FunctionType, types.MethodDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(staticmethod, classmethod, enum.property, type(vars(Step)["key"])),
)
# The special methods that give a callable object no behaviour but its call.
_IDLE_METHODS = ("__call__", "__init__", "__post_init__", "__new__", "__setattr__", "__delattr__", "__setstate__")


class Watch(NamedTuple):
    holds: Callable[..., bool]  # whether all that was checked is as it was
    gap: str | None  # why the checks may not cover all that the function reads
    sees_types: bool  # it calls `type`, which would see through the stand-in of a number


class _Gap(Exception):
    pass


def watch_of(function: Any, owned: Sequence[torch.Tensor] = ()) -> Watch:
    """The `owned` tensors are the function's arguments in all but name, so their values need no watch."""
    proof, gap = _Proof(owned), None
    try:
        proof.check("{}()", torch.get_default_dtype, found=torch.get_default_dtype())
        proof.release(function)
        proof.finish()
    except _Gap as error:
        gap = str(error)
    except Exception as error:  # such as a missing attribute, in a branch that may never run
        gap = f"{proof.place}: {type(error).__name__}: {error}"
    source = _HOLDS.format(checks="\n            and ".join(proof.checks))
    holds = execute(source, "watch", {"same": _same, **proof.objects})["holds"]
    if not holds():
        return Watch(lambda args=None: True, gap or "it reads a value that is new each time", False)
    return Watch(holds, gap, id(type) in proof.released)


def _same(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and is_constant(value) and repr(value) == repr(constant)


class _Proof:
    def __init__(self, owned: Sequence[torch.Tensor]) -> None:
        self._owned = set(map(id, owned))
        self.checks: dict[str, None] = {}
        self.objects: dict[str, Any] = {}  # that the checks name
        self.released: dict[int, Any] = {}  # the values at the ends of paths
        self.place = "the function"
        self._names: dict[int, str] = {}
        self._attributes: set[str] = set()
        self._entered: set[tuple[int, ...]] = set()

    def gap(self, what: str) -> _Gap:
        return _Gap(f"{self.place}: {what} cannot be watched")

    def check(self, template: str, *objects: Any, found: Any) -> Any:
        """Notes that an expression of these objects gave `found`."""
        read, name = template.format(*map(self._name, objects)), self._name(found)
        if is_constant(found):
            self.checks[f"((value := {read}) is {name} or same(value, {name}))"] = None
        elif type(found) in (types.MethodType, types.BuiltinMethodType):  # binding makes a new object each time
            self.checks[f"((value := {read}) is {name} or {name}.__eq__(value) is True)"] = None
        else:
            self.checks[f"{read} is {name}"] = None
        if len(self.checks) > MOST_CHECKS:
            raise self.gap("so many values")
        return found

    def _name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.objects[name] = value
        return name

    def release(self, value: Any) -> None:
        """The code may do anything with this value."""
        if is_constant(value) or id(value) in self.released or id(value) in self._owned:
            return
        self.released[id(value)] = value
        if type(value) in _CONTAINERS:
            self._release_items(value)
        elif type(value) is types.BuiltinMethodType and type(value.__self__) in PLAIN_TENSORS:
            if value.__name__ != "item":
                raise self.gap("a tensor")
            self.check("{}()", value, found=value())  # its version would miss a write through `data` or numpy
        else:
            self._call(value, ())

    def _release_items(self, container: Any) -> None:
        if type(container) is set or isinstance(container, dict):
            if not is_constant(keys := tuple(container)):
                raise self.gap("its keys")
            self.check("tuple({})", container, found=keys)
        else:
            self.check("len({})", container, found=len(container))
        if type(container) is not set:
            for key in container if isinstance(container, dict) else range(len(container)):
                self.release(self.check("{}[{}]", container, key, found=container[key]))

    def _call(self, value: Any, bound: Sequence[Any]) -> None:
        """The code may call this value, with `bound` before its own arguments."""
        kind = type(value)
        if is_pure(value) or (isinstance(value, Op) and _is_ours(value)):
            for each in bound:
                self.release(each)
        elif kind is types.FunctionType:
            self._function(value, bound)
        elif kind is types.MethodType:
            self._call(value.__func__, (value.__self__, *bound))
        elif kind is staticmethod:
            self._call(value.__func__, bound)
        elif kind is functools.partial:
            self._release_items(value.keywords)
            self._call(value.func, (*value.args, *bound))
        elif isinstance(value, Op) and (hasattr(value, "__wrapped__") or not value.autocast):
            self.check("{}.replaced", value, found=value.replaced)
            for parameter in value.signature.parameters.values():
                self.release(None if parameter.default is parameter.empty else parameter.default)
            self._call(getattr(value, "__wrapped__", value.reference), bound)
        elif callable(value) and not isinstance(value, type) and _can_only_be_called(kind):
            self._object(value, bound)
        else:
            raise self.gap(f"an object of type {kind.__name__}")

    def _object(self, value: Any, bound: Sequence[Any]) -> None:
        call = self.check("type({}).__call__", value, found=type(value).__call__)
        if call is vars(nn.Module)["__call__"] and call.__module__ == nn.Module.__module__:
            only_runs_forward = private.only_runs_forward
            if not (
                only_runs_forward and self.check("{}({})", only_runs_forward, value, found=only_runs_forward(value))
            ):
                raise self.gap("a module's hooks")
            if type(value) is nn.Sequential:
                self._release_items(value)
            self._call(self._step(value, Step(True, "forward")), bound)
        elif type(inspect.getattr_static(type(value), "__call__")) is types.FunctionType:
            self._function(call, (value, *bound))
        else:
            raise self.gap(f"a call of {type(value).__name__}")

    def _function(self, function: Any, bound: Sequence[Any]) -> None:
        if (key := tuple(map(id, (function, *bound)))) in self._entered:
            return
        self._entered.add(key)
        code = self.check("{}.__code__", function, found=function.__code__)
        self.place = f"the defaults of {code.co_name}"
        self.release(self.check("{}.__defaults__", function, found=function.__defaults__))
        self.release(self.check("{}.__kwdefaults__", function, found=function.__kwdefaults__))
        for each in bound[code.co_argcount :]:
            self.release(each)
        given = dict(zip(code.co_varnames[: code.co_argcount], bound, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        reads = reads_of(code, frozenset([*given, *cells]))
        if reads.unknown:
            self.place = code.co_name
            raise self.gap(reads.unknown[0])
        self._attributes |= reads.attributes
        for path in reads.paths:
            self.place = f"{path} in {code.co_name}"
            if path.is_global:
                root = self._global(function, path.name)
            elif cell := cells.get(path.name):
                root = self.check("{}.cell_contents", cell, found=cell.cell_contents)
            else:
                root = given[path.name]
            self._follow(root, path)

    def _global(self, function: Any, name: str) -> Any:
        for scope in (function.__globals__, function.__builtins__):
            if type(scope) is not dict:
                raise self.gap("such globals")
            if name in scope:
                return self.check("{}[{}]", scope, name, found=scope[name])
            self.check("({} in {})", name, scope, found=False)
        return None  # the code raises if it gets there

    def _follow(self, value: Any, path: Path) -> None:
        steps = list(path.steps)
        while steps and not is_constant(value) and not (steps[0].is_attribute and type(value) in _CONTAINERS):
            if id(value) in self._owned:
                break
            step = steps.pop(0)
            if step.is_attribute and type(getter := _class_attribute(value, step.key)) is property:
                self.check("getattr(type({}), {})", value, step.key, found=getter)
                self._call(getter.fget, (value,))
                value = None  # the getter has released all that it can return
            else:
                value = self._step(value, step)
        self._attributes.update(step.key for step in steps if step.is_attribute)
        self.release(value)

    def _step(self, owner: Any, step: Step) -> Any:
        if not step.is_attribute:
            if type(owner) not in _INDEXED:
                raise self.gap(f"an item of {type(owner).__name__}")
            return self.check("{}[{}]", owner, step.key, found=owner[step.key])
        if not step.key.isidentifier() or not _is_plain_attribute(owner, step.key):
            raise self.gap(f"the computed attribute {step.key}")
        return self.check("{}." + step.key, owner, found=getattr(owner, step.key))

    def finish(self) -> None:
        """An attribute outside any path may be taken of any released value."""
        for name in sorted(self._attributes):
            self.place = f".{name}"
            if not is_pure_attribute(name) or any(_has_own(each, name) for each in self.released.values()):
                raise self.gap("an attribute of a local value")


def _is_ours(op: Op) -> bool:
    return op.module != "user" and getattr(op.reference, "__module__", "").startswith("hybrid.")


def _class_attribute(owner: Any, name: str) -> Any:
    """What the class says for an attribute, unless the class takes over the whole look-up."""
    if type(inspect.getattr_static(type(owner), "__getattribute__")) is not types.WrapperDescriptorType:
        return None
    return next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), _MISSING)


def _is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading it has no effect, so that a check may read it too."""
    if _class_attribute(owner, "__getattribute__") is None:
        return False
    found = inspect.getattr_static(owner, name, _MISSING)
    if found is _MISSING:
        return _class_attribute(owner, "__getattr__") is nn.Module.__getattr__ or isinstance(owner, enum.EnumType)
    if type(found) is classmethod:  # which may wrap a property
        found = found.__func__
    return type(found) in _PLAIN_DESCRIPTORS or not hasattr(type(found), "__get__")


def _can_only_be_called(kind: type) -> bool:
    """No operator, conversion or iteration can read its state."""
    own = [base for base in kind.__mro__ if base not in (object, nn.Module)]
    names = [name for base in own for name, its in vars(base).items() if name.startswith("__") and callable(its)]
    return kind is nn.Sequential or all(name in _IDLE_METHODS for name in names)


def _has_own(value: Any, name: str) -> bool:
    if type(value) in _CONTAINERS or (is_pure(value) and not isinstance(value, enum.Enum)):
        return False
    if isinstance(value, nn.Module):  # its `to` and `float` give nothing new
        return hasattr(value, name) and inspect.getattr_static(value, name, None) is not vars(nn.Module).get(name, ())
    return inspect.getattr_static(value, name, _MISSING) is not _MISSING
