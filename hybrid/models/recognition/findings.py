"""The result of a comparison, with the code and the settings that it depended on."""

import concurrent.futures
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hybrid.models.recognition.origins import is_self_contained, is_simple, is_stock
from hybrid.runtime.messages import summary

# It returns a description of what the module computes, or the reason that we have no such thing, as a string.
Compare = Callable[[Any], Any]

_VARYING = {"training", "gradient_checkpointing"}
_READ_BY_MASKS = {"sliding_window", "is_causal", "layer_types"}  # of the config, outside the model's own file
_LOSSES = "transformers.loss.loss_utils"
_MOST_KEPT = 4096


class Finding(NamedTuple):
    value: Any
    kind: type
    code: tuple[tuple[Any, str, Any], ...]  # a class or a Python module, a name in it, and what that was
    settings: tuple[tuple[str, Any], ...]  # of the module
    configured: tuple[tuple[str, Any], ...]  # of its config

    def holds(self, module: Any) -> bool:
        """Whether the code and the settings are still those that were compared."""
        for owner, name, value in self.code:
            if getattr(owner, name, None) is not value:
                return False
        for name, value in self.settings:
            if _differs(getattr(module, name, None), value):
                return False
        for name, value in self.configured:
            if _differs(getattr(module.config, name, None), value):
                return False
        return isinstance(module, self.kind)


_findings: dict[Any, Finding] = {}


def own_class(module: nn.Module) -> type[nn.Module]:
    """Its class before FSDP2 made a subclass of it."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed."))


def takes_one_input(module: nn.Module) -> bool:
    parameters = list(inspect.signature(own_class(module).forward).parameters.values())[1:]
    return len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD


def examine(module: Any, compare: Compare) -> Finding:
    """`compare(module)`, which runs once for all modules of the same class, code, settings and shape."""
    kind = own_class(module)
    names, code = read_by(kind)
    foreign = [(name, value) for _, name, value in code if not is_stock(value)]
    doubt = next((name for name, value in foreign if not _can_vouch_for(value, module)), None)
    # A user's code may read a default, of the class or of getattr, that the instance overrides later.
    settings = _settings(module, (names if foreign else names & vars(module).keys()) - _VARYING)
    config = module.config if _has_config(module) else None
    configured = () if config is None else _settings(config, (names & vars(config).keys()) | _READ_BY_MASKS)
    parts = tuple(name for name, _ in module.named_children())
    shapes = tuple(each.shape for each in module.parameters(recurse=False))
    key = compare, kind, code, settings, configured, parts, shapes, doubt
    if (finding := _findings.get(key)) is None:
        if doubt:
            value = f"{kind.__name__} runs a custom {doubt}, which may do more than a comparison shows"
        else:  # A new thread has none of the caller's autocast, grad mode, default device and transforms.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                value = thread.submit(_attempt, compare, module).result()
        finding = Finding(value, kind, code, settings, configured)
        if len(_findings) >= _MOST_KEPT:
            _findings.clear()
        _findings[key] = finding
    return finding


def _can_vouch_for(function: Any, module: nn.Module) -> bool:
    """A module with more than one input has too many cases: masks, labels, options."""
    return takes_one_input(module) and is_self_contained(function, module)


class _WithoutDropout(TorchFunctionMode):
    """A small rate may drop none of a comparison's few values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.dropout and kwargs["p"] and kwargs["training"]:
            raise NotImplementedError("it has dropout")
        return function(*args, **(kwargs or {}))


def _attempt(compare: Compare, module: nn.Module) -> Any:
    with torch.random.fork_rng(devices=[]), _WithoutDropout():
        torch.default_generator.manual_seed(0)
        try:
            return compare(module)
        except Exception as error:
            return f"{own_class(module).__name__} could not be compared with ours ({summary(error)})"


def _has_config(module: nn.Module) -> bool:
    return hasattr(vars(module).get("config"), "__dict__")


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _differs(now: Any, before: Any) -> bool:
    return isinstance(now, torch.Tensor) or _frozen(now) != before


def _settings(owner: Any, names: set[str]) -> tuple[tuple[str, Any], ...]:
    values = {}
    for name in sorted(names):
        with contextlib.suppress(Exception):  # a config refuses to give what differs from layer to layer
            values[name] = _frozen(getattr(owner, name, None))
    return tuple((name, value) for name, value in values.items() if is_simple(value))


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Strings count too, for getattr."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(code.co_names).union(*inner, (each for each in code.co_consts if isinstance(each, str)))


def read_by(kind: type) -> tuple[set[str], tuple[tuple[Any, str, Any], ...]]:
    """The names that the class's forward reads, and the methods and functions among them, with those that they read."""
    names: set[str] = set()
    code: dict[tuple[Any, str], Any] = {}
    waiting: list[tuple[Any, str]] = [(kind, "forward")]
    while waiting:
        owner, name = place = waiting.pop()
        if place in code:
            continue
        code[place] = getattr(owner, name)
        function = inspect.unwrap(code[place])
        if not inspect.isfunction(function) or (owner is not kind and function.__globals__ is not vars(owner)):
            continue
        read = _names_in(function.__code__)
        names |= read
        waiting += _called(kind, function, read)
    return names, tuple((owner, name, value) for (owner, name), value in code.items())


def _called(kind: type, function: Any, read: frozenset[str]) -> Iterator[tuple[Any, str]]:
    home = sys.modules.get(function.__globals__.get("__name__"))
    for name in sorted(read):
        if name == "forward":  # through super()
            yield from ((base, name) for base in kind.__mro__[1:] if name in vars(base) and base is not nn.Module)
        elif inspect.isfunction(getattr(kind, name, None)) and not hasattr(nn.Module, name):
            yield kind, name
        elif name == "loss_function" and "ForCausalLMLoss" in vars(losses := sys.modules.get(_LOSSES, sys)):
            yield losses, "ForCausalLMLoss"
        value = vars(home).get(name) if home else None
        if inspect.isfunction(value) or isinstance(value, nn.Module):
            yield home, name
        if isinstance(value, nn.Module):  # the `kernels` package hides a function in it, which may call any helper
            own = {key: each for key, each in vars(home).items() if inspect.isfunction(each)}
            yield from (
                (home, key) for key, each in own.items() if each.__globals__ is vars(home) or not is_stock(each)
            )
