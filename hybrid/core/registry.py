"""Which kernels exist."""

import builtins
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hybrid.core import plans

__all__ = ["KernelEntry", "KernelId", "KernelNotFound", "clear_cache", "get", "has", "list", "register"]

BACKENDS = ("triton", "ptx", "cuda", "torch")  # in static rank


class KernelNotFound(LookupError):
    """The registry has no such kernel."""


@dataclass(frozen=True)
class KernelId:
    """A `dtype` of None stands for every dtype. It may be given by name."""

    module: str
    op: str
    dtype: torch.dtype | None = None
    variant: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", getattr(torch, self.dtype.removeprefix("torch."), self.dtype))
        if not isinstance(self.dtype, torch.dtype | None):
            raise ValueError(f"{self.dtype!r} is not a torch dtype")

    @property
    def name(self) -> str:
        dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        return ".".join(part for part in (self.module, self.op, dtype, self.variant) if part)


@dataclass(frozen=True)
class KernelEntry:
    """One backend's implementation of an id."""

    id: KernelId
    backend: str
    function: Callable[..., Any]
    supports: Callable[..., bool | str] | None = None  # True, or why not
    entry_point: str = ""
    block: tuple[int, int, int] | None = None  # None: chosen for each call
    shared: int | None = None  # dynamic bytes; None: chosen for each call
    tensor_cores: bool = False
    min_arch: int = 80
    rank: int = 0  # the lowest wins
    composite: bool = False  # `function` calls other ops, and autograd and torch.compile see through it
    planned: bool = False  # `function` returns what to call, for all arguments of that layout
    suits: Callable[..., bool | str] | None = None  # True, or why others are likely to be faster

    @property
    def label(self) -> str:
        return f"{self.backend}:{self.id.variant}" if self.id.variant else self.backend


_lock = threading.RLock()
_entries: dict[tuple[str, str], dict[tuple[KernelId, str], KernelEntry]] = {}
# Caches register here, so that the registry need not know them.
kernel_cache_clearers: builtins.list[Callable[[], None]] = []


def register(entry: KernelEntry, *, replace: bool = False) -> KernelEntry:
    if entry.backend not in BACKENDS:
        raise ValueError(f"unknown backend {entry.backend!r}; choose from {', '.join(BACKENDS)}")
    op = entry.id.module, entry.id.op
    with _lock:
        entries = _entries.setdefault(op, {})
        if (entry.id, entry.backend) in entries and not replace:
            raise ValueError(f"{entry.id.name} has a {entry.backend} kernel already; name a variant, or replace=True")
        entries[entry.id, entry.backend] = entry
        plans.forget(op)
    return entry


def forget(module: str, op: str) -> None:
    with _lock:
        _entries.pop((module, op), None)
        plans.forget((module, op))


def list(module: str | None = None, op: str | None = None, backend: str | None = None) -> builtins.list[KernelEntry]:
    """The entries that match, each op's in static rank."""
    with _lock:
        found = [
            entry
            for (its_module, its_op), entries in _entries.items()
            if module in (None, its_module) and op in (None, its_op)
            for entry in sorted(entries.values(), key=_static_rank)
        ]
    return [entry for entry in found if backend in (None, entry.backend)]


def _static_rank(entry: KernelEntry) -> tuple[int, int, bool]:
    return entry.rank, BACKENDS.index(entry.backend), entry.id.dtype is None


def get(id: KernelId, backend: str | None = None) -> KernelEntry:
    """The best-ranked entry for `id`, of `backend` if given."""
    if not isinstance(id, KernelId):
        raise TypeError(f"id must be a KernelId, not {id!r}; `list(op=name)` finds an op's kernels by name")
    entries = list(id.module, id.op)
    for entry in entries:
        if entry.id.dtype in (None, id.dtype) and entry.id.variant == id.variant and backend in (None, entry.backend):
            return entry
    known = ", ".join(f"{entry.id.name} ({entry.backend})" for entry in entries)
    raise KernelNotFound(f"no {backend + ' ' if backend else ''}kernel {id.name}" + (known and f"; there are {known}"))


def has(id: KernelId, backend: str | None = None) -> bool:
    try:
        get(id, backend)
    except KernelNotFound:
        return False
    return True


def forget_plans() -> None:
    plans.forget()


def clear_cache() -> None:
    """Forgets every dispatch decision and compiled kernel. The entries stay, and captured graphs keep working."""
    with _lock:
        forget_plans()
        for clear in kernel_cache_clearers:
            clear()
