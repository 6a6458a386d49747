"""The cache that a call gets by its config's default, though training code hardly ever reads it."""

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache

_ATTRIBUTES = frozenset(vars(DynamicCache()))


class DeferredCache(DynamicCache):
    """Its first use runs the model's own code on the same inputs, and takes the cache from that."""

    def __init__(self, fill: Callable[[], DynamicCache]) -> None:
        self._fill = fill

    def _resolve(self) -> None:
        self.__dict__.update(vars(self.__dict__.pop("_fill")()) | self.__dict__)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES or "_fill" not in vars(self):
            raise AttributeError(name)
        self._resolve()
        return getattr(self, name)

    def __getstate__(self) -> dict[str, Any]:
        if "_fill" in vars(self):
            self._resolve()
        return self.__dict__
