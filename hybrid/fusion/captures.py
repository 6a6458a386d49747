"""What a function reads from outside itself. That becomes part of its kernel, so it is watched."""

import enum
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from hybrid.runtime.bytecode import names_in

_LIBRARIES = {"torch", "numpy", "hybrid", *sys.stdlib_module_names}
_DEPTH = 8
_DATA = numbers.Number | str | tuple | list | dict | set | enum.Enum | torch.dtype | None
_CALLED = FunctionType | BuiltinFunctionType | functools.partial | torch.nn.Module
_TO_THE_CODE = ("__self__", "__func__", "__wrapped__", "func")  # of methods, ops and partials

Reader = Callable[[], object]


class Watch:
    """Its globals and closure, the same for functions it calls, and their attributes that any of that code names."""

    def __init__(self, function: Any) -> None:
        self.names = dict.fromkeys(_TO_THE_CODE)
        self._package, count = "", 0
        while count < len(self.names):  # a function that is found late may name attributes of an earlier object
            count, self._seen = len(self.names), dict[int, object]()
            self.readers = list(self._inside(lambda: function, _DEPTH))
        self._seen.clear()
        self.state = tuple([read() for read in self.readers])

    def has_changed(self) -> bool:
        return tuple([read() for read in self.readers]) != self.state

    def _readers(self, read: Reader, depth: int) -> Iterator[Reader]:
        value: Any = read()
        if isinstance(value, _DATA):
            yield lambda: repr(read())
        elif isinstance(value, torch.Tensor):
            if value.numel() == 1:  # its `item` may be read
                yield lambda: _revision(read())
        else:
            if isinstance(value, _CALLED) or inspect.getattr_static(value, "__wrapped__", None):
                yield read
            if depth:
                yield from self._inside(read, depth)

    def _inside(self, read: Reader, depth: int) -> Iterator[Reader]:
        value: Any = read()
        inner: list[Reader] = []
        if isinstance(value, BuiltinFunctionType) or self._is_library(value):
            return
        if id(value) in self._seen:  # under another name, which may stop meaning it
            yield lambda: id(read())
            return
        self._seen[id(value)] = value  # a method is a new object each time: keeping it keeps its id from reuse
        if isinstance(value, FunctionType):
            names, scope = [*dict.fromkeys(names_in(value.__code__))], value.__globals__
            self.names.update(dict.fromkeys(names))
            inner += [functools.partial(scope.get, name) for name in names if name in scope]
            inner += [functools.partial(_contents, cell) for cell in value.__closure__ or ()]
        else:
            present = set(dir(value))
            names = [name for name in self.names if name in present]
            # A module with parameters cannot be fused, so it only holds the function, and its forward is not ours.
            if isinstance(value, torch.nn.Module) and next(value.parameters(), None) is None:
                names += ["forward", *(name for name, _ in value.named_children())]
            inner += [functools.partial(_attribute, read, name) for name in names]
            if callable(value) and isinstance(type(value).__call__, FunctionType):
                inner.append(lambda: type(value).__call__)
        for reader in inner:
            yield from self._readers(reader, depth - 1)

    def _is_library(self, value: Any) -> bool:
        """The first function that is found belongs to the user's package, even if that is installed."""
        if not isinstance(value, ModuleType | FunctionType | type) or value.__name__ == "forward":
            return False
        package = (value.__name__ if isinstance(value, ModuleType) else value.__module__ or "").split(".")[0]
        if package in _LIBRARIES:
            return True
        self._package = self._package or package
        return package != self._package and "-packages" in (getattr(sys.modules.get(package), "__file__", "") or "")


def _attribute(read: Reader, name: str) -> object:
    return getattr(read(), name, None)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _revision(tensor: Any) -> object:
    return id(tensor), isinstance(tensor, torch.Tensor) and not tensor.is_inference() and tensor._version
