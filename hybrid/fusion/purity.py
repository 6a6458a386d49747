"""The values that cannot change, and the library calls whose results depend on their arguments alone."""

import enum
import numbers
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from hybrid.fusion.tracing import is_understood

_CONSTANTS = (int, float, bool, complex, str, bytes, range, type(None), torch.dtype, torch.memory_format, torch.Size)
_BUILTINS = (abs, all, any, divmod, isinstance, len, max, min, pow, round, sorted, sum)
_CLASSES = (
    *(bool, int, float, str, tuple, list, dict, type, range, zip, enumerate, reversed, map),
    *(numbers.Number, numbers.Real, numbers.Integral, np.float16, np.float32, np.float64, np.int32, np.int64),
    *(torch.Tensor, torch.finfo, torch.iinfo, torch.autocast),
)
_TORCH_HELPERS = ("is_tensor", "promote_types", "tensor")
_TORCH_IN_PYTHON = ("torch", "torch.functional", "torch.nn.functional")
_ATTRIBUTES = {"eps", "tiny", "smallest_normal", "bits", "append", "get", "items", "keys", "values", "item", "lower"}
_ATTRIBUTES.add("indices")


def is_constant(value: Any) -> bool:
    """It cannot change, and its repr tells it from others of its type. A subclass could read anything."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    return kind in _CONSTANTS or (issubclass(kind, np.number | np.bool_) and kind.__module__ == "numpy")


def is_pure(value: Any) -> bool:
    kind = type(value)
    if kind is BuiltinFunctionType:
        if value.__module__ in ("math", "_operator"):
            return isinstance(value.__self__, ModuleType)
        return value in _BUILTINS or ((value.__module__ or "").partition(".")[0] == "torch" and _is_op(value.__name__))
    if kind is FunctionType:  # functools.wraps copies the names of a function, but not its globals or its code
        return value.__globals__.get("__name__") in _TORCH_IN_PYTHON and _is_op(value.__code__.co_name)
    if kind is MethodDescriptorType:
        return value.__objclass__ in torch.Tensor.__mro__ and _is_op(value.__name__)
    if kind is np.ufunc:
        return vars(np).get(value.__name__) is value
    if issubclass(kind, type):
        return value in _CLASSES or (issubclass(value, Exception) and value.__module__ == "builtins")
    return issubclass(kind, enum.Enum) and _has_no_methods(kind)


def is_pure_attribute(name: str) -> bool:
    """Of a stand-in, a constant, or what a pure call returns."""
    return name in _ATTRIBUTES or (not name.startswith("_") and is_understood(name))


def _is_op(name: str) -> bool:
    return name in _TORCH_HELPERS or is_understood(name)


def _has_no_methods(kind: type) -> bool:
    own = [each for base in kind.__mro__ if base.__module__ not in ("enum", "builtins") for each in vars(base).values()]
    return not any(type(each) is property or (type(each) is FunctionType and each.__module__ != "enum") for each in own)
