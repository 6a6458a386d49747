"""A plan serves every call with one layout of arguments. This is where plans are kept."""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.runtime.tensors import LOW_ADDRESS, PLAIN_TENSORS, lacks_memory

MOST_PLANS = 4096  # in one cache; they are all dropped and made again beyond that

SIMPLE_TYPES = frozenset((int, bool, float, str, type(None), torch.dtype))

Owner = tuple[str, str]  # an op's module and name


class Plan(NamedTuple):
    run: Callable[..., Any]  # takes every argument by position
    label: str  # the backend, or backend:variant
    transparent: bool  # to autograd
    backward_choice: str = ""
    training: "Plan | None" = None  # for calls with a backward pass, if tuning gave those another winner


class PlanCache(dict[Any, Any]):
    """Bounded, and emptied when the kernels of `owner`, or any tuned choice, change."""

    def __init__(self, owner: Owner | None = None, most: int = MOST_PLANS) -> None:
        self.owner, self._most = owner, most
        self.on_clear: Callable[[], object] = type(None)
        with _lock:
            _caches[next(_numbers)] = self

    def keep(self, key: Any, plan: Any) -> Any:
        if len(self) >= self._most:
            self.clear()
        self[key] = plan
        return plan

    def clear(self) -> None:
        super().clear()
        self.on_clear()


_lock = threading.RLock()
_numbers = itertools.count()
_caches: weakref.WeakValueDictionary[int, PlanCache] = weakref.WeakValueDictionary()


def every_cache() -> list[PlanCache]:
    with _lock:
        return list(_caches.values())


def forget(owner: Owner | None = None) -> None:
    for cache in every_cache():
        if owner in (None, cache.owner):
            cache.clear()


class FreedMemory(RuntimeError):
    """A tensor's storage is smaller than the tensor."""


def alignment_of(tensor: torch.Tensor) -> int:
    """16 plus the address's lowest bits, or 0 where there is no address."""
    address = tensor.data_ptr()
    if address < LOW_ADDRESS and lacks_memory(tensor):
        raise FreedMemory
    return address and address & 15 | 16


def describe(value: Any) -> Any:
    """All of an argument that a plan may depend on."""
    kind = type(value)
    if kind in PLAIN_TENSORS:
        lazy = value.is_neg() or value.is_conj()
        return value.shape, value.stride(), value.dtype, value.device, lazy, alignment_of(value)
    if isinstance(value, tuple | list):
        return kind, *[describe(item) for item in value]
    if isinstance(value, torch.Tensor):
        raise TypeError("plans for tensor subclasses are not kept")
    return kind, repr(value) if kind is float else value  # -0.0 equals 0.0


def layout_of(args: Sequence[Any], varying: Collection[int]) -> tuple[Any, ...] | None:
    """None where the arguments cannot be a key. Numbers at the `varying` positions count by their type alone."""
    try:
        layout = tuple(
            type(value) if position in varying and type(value) in (int, float) else describe(value)
            for position, value in enumerate(args)
        )
        hash(layout)
    except (TypeError, RuntimeError):
        return None
    return layout
