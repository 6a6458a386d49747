"""Tells quickly whether anything about some modules has changed: a hook, a part, a setting, a weight's place."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (dict, list, set)
_facts_of = operator.attrgetter("requires_grad", "dtype", "shape")


class Snapshot:
    """Every comparison is a loop in C, since a model has thousands of modules."""

    def __init__(self, modules: Sequence[nn.Module], code: Iterable[tuple[Any, str, Any]]) -> None:
        self.modules, self.kinds, self.code = modules, list(map(type, modules)), list(set(code))
        configs = {id(config): config for each in modules if hasattr(config := vars(each).get("config"), "__dict__")}
        attributes = list(map(vars, (*modules, *configs.values())))
        inner = [value for table in attributes for value in table.values() if isinstance(value, _CONTAINERS)]
        self.empty, self.filled = [each for each in inner if not each], attributes + [each for each in inner if each]
        self.copies = [each.copy() for each in self.filled]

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
