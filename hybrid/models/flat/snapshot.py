"""Tells quickly whether anything about some modules has changed: a hook, a part, a setting, a weight's place."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (dict, list, set)
_facts_of = operator.attrgetter("requires_grad", "dtype", "shape")


class _SameCall:
    """Equals any partial that makes the same call: each time checkpointing is turned on, a layer gets a new one."""

    def __init__(self, call: functools.partial) -> None:
        self.parts = call.func, call.args, dict(call.keywords)

    def __eq__(self, other: object) -> bool:
        return type(other) is functools.partial and (other.func, other.args, other.keywords) == self.parts


class Snapshot:
    """Every comparison is a loop in C, since a model has thousands of modules."""

    def __init__(self, modules: Sequence[nn.Module], code: Iterable[tuple[Any, str, Any]]) -> None:
        self.modules, self.kinds, self.code = modules, list(map(type, modules)), list(set(code))
        configs = {id(config): config for each in modules if hasattr(config := vars(each).get("config"), "__dict__")}
        attributes = list(map(vars, (*modules, *configs.values())))
        inner = [value for table in attributes for value in table.values() if isinstance(value, _CONTAINERS)]
        self.empty, self.filled = [each for each in inner if not each], attributes + [each for each in inner if each]
        self.copies: list[Any] = [each.copy() for each in self.filled]
        for table in self.copies[: len(attributes)]:
            table.update({name: _SameCall(each) for name, each in table.items() if type(each) is functools.partial})

    def holds(self) -> bool:
        try:
            same = self.filled == self.copies
        except (RuntimeError, ValueError):  # another tensor has taken one's place, and was compared with it
            return False
        same = same and not any(self.empty) and list(map(type, self.modules)) == self.kinds
        return same and all([getattr(owner, name, None) is value for owner, name, value in self.code])


def facts_of(tensors: Sequence[Tensor]) -> list[Any]:
    """What can change about a parameter without its module noticing, but for its address."""
    return list(map(_facts_of, tensors))
