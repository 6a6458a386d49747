"""Gives one module instance another forward, and tells whether a fusion may skip calling a module."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from hybrid.models.recognition.findings import Compare, Finding, examine
from hybrid.runtime import private
from hybrid.runtime.module_calls import REPLICATE

VERSION = 2  # of a pickled patch; version_1.py reads the first
_KERNEL_RESETS = ("set_use_kernels", "reset_kernels")  # transformers calls them from train() and eval()


class Role(NamedTuple):
    description: str
    compare: Compare
    forward: Callable[..., Any]  # takes what `compare` found, the module, and the call's arguments


roles: dict[str, Role] = {}


class Patch:
    """What a module runs, kept as its `_hybrid`. It refers to no module above its children, so it makes no cycle."""

    def __init__(self, role: str, options: dict[str, Any], version: int = VERSION) -> None:
        if version > VERSION:
            raise ValueError(f"this model was patched by a later release of hybrid (format {version}); upgrade hybrid")
        self.role, self.options = role, options
        self.finding: Finding | None = None
        self.kept: Any = None  # by the role, between calls

    def found(self, module: nn.Module) -> Any:
        """What the module computes as it stands now, or a string that says why ours does not."""
        if self.finding is None or not self.finding.holds(module):
            if torch.compiler.is_compiling():
                return "nothing is compared under torch.compile"
            self.finding = examine(module, roles[self.role].compare)
        return self.finding.value

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self.role, self.options, VERSION)

    def __deepcopy__(self, memo: Any) -> "Patch":
        twin = Patch(self.role, self.options)
        twin.finding = self.finding
        return twin


def patch_of(module: nn.Module) -> Patch | None:
    return getattr(module, "_hybrid", None) if "_hybrid" in module.__dict__ else None


def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    patch = patch_of(module)
    found = patch.found(module) if patch is not None else ""
    if patch is None or isinstance(found, str):
        return type(module).forward(module, *args, **kwargs)
    return roles[patch.role].forward(found, module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, which would leave each replica's forward on the original."""
    replica = getattr(type(module), REPLICATE)(module)
    methods = {name: Method(name, replica) for name, value in vars(module).items() if isinstance(value, Method)}
    vars(replica).update(methods, _hybrid=copy.deepcopy(patch_of(module)))
    return replica


def _keeping_forwards(name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The `kernels` package resets the forward of every norm."""
    patched = [(module, vars(module).get("forward")) for module in model.modules() if patch_of(module)]
    try:
        return getattr(type(model), name)(model, *args, **kwargs)
    finally:
        for module, ours in patched:
            if ours is not None:
                vars(module)["forward"] = ours


_METHODS: dict[str, Callable[..., Any]] = {"forward": forward, REPLICATE: _replicate}
_METHODS.update({name: functools.partial(_keeping_forwards, name) for name in _KERNEL_RESETS})


class Method:
    """A bound method in all but this: it does not keep its module alive, and it survives pickling."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.__name__, self.function, self.module = name, _METHODS[name], weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError(f"this patched module was deleted: keep the module, and not only its {self.__name__}")
        return self.function(module, *args, **kwargs)

    @property
    def __self__(self) -> nn.Module | None:
        return self.module()

    @property
    def __func__(self) -> Callable[..., Any]:
        """Trainers wrap this, and choose what to pass from its signature."""
        ours, theirs = self.function, getattr(type(self.module()), self.__name__)

        def function(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return ours(self, *args, **kwargs)

        function.__name__, function.__doc__ = self.__name__, theirs.__doc__
        vars(function)["__signature__"] = inspect.signature(theirs)  # `__wrapped__` would let callers skip ours
        return function

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.module()
        return inspect.signature(getattr(type(module), self.__name__).__get__(module))

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.__name__, self.module())


def install(module: nn.Module, patch: Patch) -> None:
    """A forward that something else has wrapped around ours stays, and runs the new patch."""
    if has_own_forward(module):
        vars(module)["forward"] = Method("forward", module)
    vars(module).update({"_hybrid": patch, REPLICATE: Method(REPLICATE, module)})


def attach(module: nn.Module, patch: Patch) -> None:
    """For a module that keeps its forward, and that only the fusion around it skips."""
    vars(module)["_hybrid"] = patch


def survive_kernel_resets(model: nn.Module) -> None:
    for name in _KERNEL_RESETS:
        if hasattr(type(model), name):
            vars(model).setdefault(name, Method(name, model))
            vars(model).setdefault(REPLICATE, Method(REPLICATE, model))


def uninstall(module: nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if name == "_hybrid" or _is_ours(name, value)]:
        del vars(module)[name]


def _is_ours(name: str, value: Any) -> bool:
    if isinstance(value, functools.partial):  # from a pickle of version 1
        return name in _METHODS and getattr(value.func, "__module__", "").startswith("hybrid.")
    if inspect.ismethod(value):  # accelerate binds `Method.__func__` anew when it unwraps a model
        return name in _METHODS and getattr(value.__func__, "__globals__", {}).get("__name__") == __name__
    return isinstance(value, Method) and value.__name__ == name


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance's forward is its class's, or ours in place of that."""
    if "forward" not in module.__dict__:
        return True
    value = module.forward
    return _is_ours("forward", value) or (inspect.ismethod(value) and value.__func__ is type(module).forward)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """All but those with which transformers collects hidden states, which do nothing unless a call asks for them."""
    return [hook for hook in private.hooks_of(module) if getattr(hook, "__name__", "") != "output_capturing_hook"]


def is_unaltered(module: nn.Module) -> bool:
    """Whether calling the module computes what its class's forward does, and nothing else."""
    return has_own_forward(module) and not private.hooks_of(module)


def found_as(role: str, module: nn.Module) -> Any:
    """What a patched module of this role computes, if a fusion may skip calling it; else None."""
    patch = patch_of(module)
    if patch is None or patch.role != role or not is_unaltered(module):
        return None
    found = patch.found(module)
    return None if isinstance(found, str) else found


def is_fp8(linear: nn.Module) -> bool:
    patch = patch_of(linear)
    return patch is not None and patch.role == "fp8"


def is_unaltered_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_unaltered(module) and nn.Linear.forward is _LINEAR_FORWARD


def is_plain_linear(module: nn.Module) -> bool:
    """False for adapters, hooks, parametrizations, and quantized or sharded weights."""
    return is_unaltered_linear(module) and type(module.weight) in (nn.Parameter, torch.Tensor)


_LINEAR_FORWARD = nn.Linear.forward if nn.Linear.forward.__module__ == nn.Linear.__module__ else None
