"""Runs a model's own forward with a head that computes nothing yet, so that the loss can take its input instead.

All else stays the model's code: its vision tower, its router's loss, and what it returns.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scaling(NamedTuple):
    """cap * tanh(logits * times / over), or without a cap, logits * times / over."""

    times: float = 1.0
    over: float = 1.0  # kept apart, so that a cap of 30 leaves a scale of exactly 1
    cap: float | None = None

    def options(self) -> dict[str, float]:
        """As `linear_cross_entropy` takes it."""
        scale = self.times * (self.cap or 1.0) / self.over
        return {**({} if scale == 1 else {"logit_scale": scale}), **({"softcap": self.cap} if self.cap else {})}


def _is_factor(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _computed(value: Any) -> Any:
    return value.computed() if isinstance(value, LazyLogits) else value


def _computing(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operation(*map(_computed, operands))


class LazyLogits:
    """Follows a scale and a soft cap. Any other use computes the logits, so a model that reads them stays right."""

    def __init__(self, hidden: Tensor, classes: int, compute: Callable[[], Tensor], scaling: Scaling) -> None:
        self.hidden, self.compute, self.scaling = hidden, compute, scaling
        self.shape, self.device = torch.Size((*hidden.shape[:-1], classes)), hidden.device
        self.value: Tensor | None = None

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = self.compute()
        return self.value

    def _then(self, step: Callable[[Tensor], Tensor], scaling: Scaling | None) -> Any:
        if scaling is None or self.value is not None:  # it may have been written to since
            return step(self.computed())
        return LazyLogits(self.hidden, self.shape[-1], lambda: step(self.computed()), scaling)

    def __mul__(self, factor: Any) -> Any:
        (times, over, cap), scaling = self.scaling, None
        if _is_factor(factor):
            scaling = Scaling(times * factor, over) if cap is None else Scaling(times, over, cap * factor)
        return self._then(lambda x: x * _computed(factor), scaling)

    def __truediv__(self, divisor: Any) -> Any:
        (times, over, cap), scaling = self.scaling, None
        if _is_factor(divisor):
            scaling = Scaling(times, over * divisor) if cap is None else Scaling(times, over, cap / divisor)
        return self._then(lambda x: x / _computed(divisor), scaling)

    def tanh(self) -> Any:
        times, over, cap = self.scaling
        return self._then(torch.tanh, Scaling(times, over, 1.0) if cap is None else None)

    def float(self) -> Any:
        return self._then(Tensor.float, self.scaling)

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous, self.scaling)

    __rmul__ = __mul__
    __add__ = __radd__ = _computing(operator.add)
    __sub__ = _computing(operator.sub)
    __getitem__ = _computing(operator.getitem)
    __setitem__ = _computing(operator.setitem)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args = [list(map(_computed, each)) if isinstance(each, list | tuple) else _computed(each) for each in args]
        return function(*args, **{name: _computed(value) for name, value in (kwargs or {}).items()})


class View:
    """A module as a forward sees it, but for a few attributes. The module itself stays as it is, for other threads."""

    def __init__(self, module: Any, replaced: dict[str, Any], call: Callable[..., Any] | None = None) -> None:
        self._module, self._replaced, self._call = module, replaced, call

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return self._call(*args, **kwargs)
        return type(self._module).forward(self, *args, **kwargs)


def _lazy(head: Any, hidden: Tensor) -> LazyLogits:
    return LazyLogits(hidden, head.weight.shape[0], lambda: head(hidden), Scaling())


def with_lazy_head(module: Any, path: tuple[str, ...], replaced: dict[str, Any]) -> View:
    """`path` names the children from the module down to its head."""
    if not path:
        return View(module, replaced, functools.partial(_lazy, module))
    return View(module, {**replaced, path[0]: with_lazy_head(getattr(module, path[0]), path[1:], {})})
