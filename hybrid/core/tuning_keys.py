"""Which calls share a tuned choice, and whether an op is still the one that was tuned."""

import functools
import hashlib
import importlib.metadata
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hybrid import ptx
from hybrid.core import registry
from hybrid.core.declaration import Declaration
from hybrid.core.tuning_file import Key
from hybrid.ptx import driver
from hybrid.runtime.bytecode import names_in
from hybrid.runtime.strides import dtype_name
from hybrid.runtime.version import VERSION

_EXACT_UP_TO = 16  # larger integers are sizes, and are bucketed like them
_MOST_ITEMS = 64  # of a longer list, only the length counts
_CONSTANTS = (int, float, complex, str, bytes, torch.dtype)


def key_of(op: Declaration, args: Sequence[Any], first: torch.Tensor, gradient: bool) -> Key:
    """`first` is the call's first tensor."""
    return Key(gpu_name(first), versions(), op.name, dtype_name(first.dtype), size_class(op, args, first), gradient)


def gpu_name(tensor: torch.Tensor) -> str:
    if tensor.device.type == driver.active.device_type and driver.active.device_count():
        return driver.active.info(driver.active.device_of(tensor)).name
    return tensor.device.type


@functools.cache
def versions() -> str:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "none"
    return f"hybrid {VERSION}, torch {torch.__version__}, triton {triton}"


def size_class(op: Declaration, args: Sequence[Any], first: torch.Tensor) -> str:
    """Such as "input=float32[~1M, last ~4K] dim=-1". It is part of the file's format."""
    words = []
    for name, value in zip(op.parameters, args, strict=True):
        if op.older and op.older.is_default(name, value):
            continue
        if name == "dim":
            value = _from_the_end(value, first.dim())
        if value is not None and (name not in op.varying or isinstance(value, torch.Tensor)):
            words += [f"{name}={text}"] if (text := _describe(value)) else []
    return " ".join(words)


def _from_the_end(dim: Any, rank: int) -> Any:
    """So that rows are in one class, whatever the number of batch dimensions."""
    if isinstance(dim, tuple | list):
        dims = [_from_the_end(each, rank) for each in dim]
        return dims[0] if len(dims) == 1 else dims
    return dim - rank if type(dim) is int and dim >= 0 else dim


def _bucket(count: int) -> str:
    """The power of 4 whose bucket, from half of it to below twice it, holds `count`."""
    thousands, bits = divmod(count.bit_length() // 2 * 2, 10)
    unit = ("", "K", "M", "G", "T")[thousands] if thousands < 5 else f"*2^{10 * thousands}"
    return f"~{1 << bits}{unit}" if count else "0"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        last = f", last {_bucket(value.shape[-1])}" if value.dim() else ""
        return (
            f"{dtype_name(value.dtype)}[{_bucket(value.numel())}{last}{'' if value.is_contiguous() else ', strided'}]"
        )
    if isinstance(value, tuple | list):
        if value and all(isinstance(item, torch.Tensor) for item in value):
            dtypes = "+".join(sorted({dtype_name(item.dtype) for item in value}))
            return f"{dtypes}[{_bucket(sum(item.numel() for item in value))} in {_bucket(len(value))} tensors]"
        items = ",".join(map(_describe, value)) if len(value) <= _MOST_ITEMS else f"{_bucket(len(value))} items"
        return f"({items})"
    if isinstance(value, int) and abs(value) > _EXACT_UP_TO:
        return "-" * (value < 0) + _bucket(abs(value))
    if isinstance(value, float | complex):
        return ""
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return repr(value) if isinstance(value, int | str | None) else type(value).__name__


def fingerprint(op: Declaration) -> str:
    """Of the op's reference and kernels. The package's own code counts by name: its version is in the key."""
    digest = hashlib.sha256()
    for entry in registry.list(op.module, op.name):
        home = getattr(op.reference if entry.function is op.call_reference else entry.function, "__module__", None)
        for part in (entry.id.name, entry.backend, *_parts(entry.function, {}, home)):
            digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:16]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _parts(value: Any, seen: dict[int, Any], home: str | None) -> Iterator[str]:
    """The code and constants that `value` reaches, within the package of `home`. Lists and dicts are state."""
    if isinstance(value, _CONSTANTS):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value
    inner: Sequence[Any] = ()
    if isinstance(value, tuple):
        inner = value
    elif isinstance(value, frozenset):
        inner = sorted(repr(item) for item in value if isinstance(item, _CONSTANTS))
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, *value.keywords.items()
    elif isinstance(value, types.CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, types.FunctionType):
        inner = [value.__name__, *_captured(value)]
        if _package(home) in ("", "hybrid", "functools"):  # so far there were only wrappers
            home = value.__module__
        if _package(value.__module__) == _package(home) != "hybrid":
            inner += [value.__code__, value.__defaults__, *map(value.__globals__.get, names_in(value.__code__))]
    elif isinstance(value, types.BuiltinFunctionType):
        inner = [value.__name__]
    elif isinstance(value, ptx.Kernel | ptx.Module):
        content = (value._entry.image if isinstance(value, ptx.Kernel) else value._image).content
        inner = [content if isinstance(content, bytes) else content.code]
    elif _package(type(value).__module__) == "triton":  # a kernel, perhaps inside an autotuner
        inner = [getattr(value, "fn", None)]
    for item in inner:
        yield from _parts(item, seen, home)


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
