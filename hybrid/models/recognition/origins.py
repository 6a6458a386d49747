"""Whose code a function is. A comparison sees a few inputs, so a user's code must also have no way to do more."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

_LIBRARIES = frozenset({"builtins", "math", "torch", "transformers", "kernels", "peft"})
_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"})


def _layers_of(value: Any) -> Iterator[Any]:
    """A wrapper, and all that it wraps."""
    while value is not None:
        yield value
        value = vars(value).get("__wrapped__") if inspect.isfunction(value) else None


def _is_from_a_library(value: Any) -> bool:
    if inspect.isfunction(value):  # functools.wraps forges its __module__
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package in _LIBRARIES or package in sys.stdlib_module_names
    kind = value if inspect.isclass(value) else type(value)
    home = value.__name__ if inspect.ismodule(value) else kind.__module__
    return home.partition(".")[0] in _LIBRARIES and not inspect.ismethod(value)


def is_stock(value: Any) -> bool:
    """Whether a function, class or Python module is a library's own, with no wrapper of a user's around it."""
    return all(map(_is_from_a_library, _layers_of(value)))


@functools.cache
def _operations(code: types.CodeType) -> tuple[tuple[str, Any], ...]:
    inner = [step for each in code.co_consts if isinstance(each, types.CodeType) for step in _operations(each)]
    return (*((each.opname, each.argval) for each in dis.get_instructions(code)), *inner)


def is_self_contained(function: Any, module: nn.Module) -> bool:
    """Whether it keeps nothing, and reads only libraries and what can be watched on the module."""
    if not inspect.isfunction(function) or set(function.__code__.co_freevars) - {"__class__"}:
        return False
    for operation, name in _operations(function.__code__):
        if operation in _STORES:
            return False
        if operation == "LOAD_GLOBAL" and name in function.__globals__:
            value = function.__globals__[name]
            if not ((callable(value) or inspect.ismodule(value)) and is_stock(value)):
                return False
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(name, str):
            value = vars(module).get(name, getattr(type(module), name, None))
            if not (is_simple(value) or inspect.isfunction(value)):
                return False
    return True


def stores_on_self(method: Any) -> bool:
    steps = _operations(inspect.unwrap(method).__code__)
    loaded = [name[-1] if isinstance(name, tuple) and name else name for _, name in steps]  # one step may load two
    return any(name == "self" and step[0] in _STORES for name, step in zip(loaded, steps[1:], strict=False))


def is_simple(value: Any) -> bool:
    simple = (bool, int, float, str, type(None))
    return isinstance(value, simple) or (isinstance(value, tuple) and all(isinstance(x, simple) for x in value))
