"""An op of ours may gain options. Kernels that users wrote before then go on serving the calls that use none."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from hybrid.core.signatures import Function, by_position


class Growth(NamedTuple):
    added: tuple[str, ...] = ()  # the last parameters
    is_new_form: Function | None = None  # of the arguments: whether the older ones are used in a new way
    hints: tuple[str, ...] = ()  # those of `added` that only save work, and that an older kernel can do without


class Older:
    """The op as its first release declared it."""

    def __init__(self, signature: inspect.Signature, growth: Growth) -> None:
        self.growth, every = growth, list(signature.parameters.values())
        self.parameters = [each.name for each in every[: len(every) - len(growth.added)]]
        self.defaults = {each.name: each.default for each in every[len(self.parameters) :]}
        assert tuple(self.defaults) == growth.added

    def is_all_known_to(self, function: Function) -> bool:
        """Whether it is another's, and names no added parameter."""
        inner = function.func if isinstance(function, functools.partial) else function
        if (getattr(inner, "__module__", None) or "").partition(".")[0] == "hybrid":
            return False
        try:
            return not inspect.signature(function).parameters.keys() & self.defaults.keys()
        except ValueError:
            return True

    def calling(self, function: Function) -> Function:
        """`function`, taking all of today's arguments by position."""
        count = len(self.parameters)
        with contextlib.suppress(ValueError):  # a builtin may have no signature
            function = by_position(function, self.parameters)
        return lambda *args: function(*args[:count])

    def planning(self, plan: Function) -> Function:
        count, older = len(self.parameters), self.calling(plan)

        def planned(*args: Any) -> Function:
            run = older(*args)
            return lambda *args: run(*args[:count])

        return planned

    def supporting(self, supports: Function | None) -> Function:
        older = supports and self.calling(supports)
        return lambda *args: self._obstacle(args) or (older(*args) if older else True)

    def _obstacle(self, args: Sequence[Any]) -> str | None:
        for name, value in zip(self.defaults, args[len(self.parameters) :], strict=True):
            if name not in self.growth.hints and not self.is_default(name, value):
                return f"it does not take {name}"
        new = self.growth.is_new_form and self.growth.is_new_form(*args)
        return "it was written for the op's older form" if new else None

    def is_default(self, name: str, value: Any) -> bool:
        return name in self.defaults and isinstance(value, int | float | None) and value == self.defaults[name]
