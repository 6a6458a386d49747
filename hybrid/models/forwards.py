"""Gives one module instance another forward, and tells whether a fusion may skip calling a module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

Forward = Callable[..., Any]

_HOMES = ("hybrid.models.", "hybrid.nn.")


class Replacement(NamedTuple):
    description: str
    forward: Forward
    leading: tuple[Any, ...] = ()  # arguments that come before the module
    idle: str | None = None  # why its calls take the unfused path as the module stands now


def install(module: nn.Module, replacement: Replacement) -> None:
    # Unlike a bound method, a partial survives pickling; unlike a closure, it follows its module through deepcopy.
    forward = functools.partial(replacement.forward, *replacement.leading, module)
    # Trainer and generate choose what to pass from the signature. Annotations need not be picklable.
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    vars(forward)["__signature__"] = signature
    vars(module).update(forward=forward, _replicate_for_data_parallel=functools.partial(_replicate, module))


def uninstall(module: nn.Module) -> None:
    del module.forward, module._replicate_for_data_parallel


def is_installed(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, functools.partial) and getattr(forward.func, "__module__", "").startswith(_HOMES)


def was_installed(module: nn.Module) -> bool:
    return getattr(vars(module).get("_replicate_for_data_parallel"), "func", None) is _replicate


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, which would leave each replica's forward on the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if is_installed(module):
        forward = vars(module)["forward"]
        replica.forward = functools.partial(forward.func, *forward.args[:-1], replica)
    return replica


def is_hooked(module: nn.Module) -> bool:
    return bool(
        len(module._forward_hooks)
        or len(module._forward_pre_hooks)
        or len(module._backward_hooks)
        or len(module._backward_pre_hooks)
        or len(torch_module._global_forward_hooks)
        or len(torch_module._global_forward_pre_hooks)
        or len(torch_module._global_backward_hooks)
        or len(torch_module._global_backward_pre_hooks)
    )


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """All that `is_hooked` counts. That one runs in every call, and under torch.compile."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    tables = [table for kind in kinds for table in (getattr(module, kind), getattr(torch_module, "_global" + kind))]
    return [hook for table in tables for hook in table.values()]


def is_unaltered(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward and nothing else."""
    return "forward" not in module.__dict__ and not is_hooked(module)


def runs_only(module: nn.Module, forward: Forward) -> bool:
    """Whether calling the module runs this installed forward and nothing else."""
    return isinstance(module.forward, functools.partial) and module.forward.func is forward and not is_hooked(module)


def is_unaltered_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_unaltered(module)


def is_plain_linear(module: nn.Module) -> bool:
    """False for adapters, hooks, parametrizations, and quantized or sharded weights."""
    return is_unaltered_linear(module) and type(module.weight) in (nn.Parameter, torch.Tensor)
