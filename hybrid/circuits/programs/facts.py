"""Probabilities by name, as those of a program's leaves and choices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.circuits.programs.columns import ByName, Key, first_place, side_by_side
from hybrid.circuits.programs.description import Description
from hybrid.runtime.faults import DataError
from hybrid.weights.arguments import as_tensor

SUM_TOLERANCE = 1e-5  # well above the rounding of a float32 softmax


class FactPlan:
    """For one list of names. It works on a row whose column v is variable v; column 0 is the 0 that pads."""

    def __init__(self, keys: Sequence[Key], names: list[str], description: Description, device: torch.device) -> None:
        self._keys, self._names, self._device = keys, names, device
        self._description = description
        variables = [description.facts[name] for name in names]
        given = set(variables)
        if len(set(names)) < len(names):
            twice = next(name for name, later in zip(sorted(names), sorted(names)[1:], strict=False) if name == later)
            raise ValueError(f"the probabilities name {twice} twice")
        for name, variable in description.facts.items():
            if variable and variable not in given and description.probabilities[variable - 1] is None:
                raise ValueError(f"{name} is learnable and has no probability yet: pass one, or write t(0.5) for t(_)")

        def indices(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        defaults = [0.0, *(probability or 0.0 for probability in description.probabilities)]
        self._defaults = torch.tensor(defaults, dtype=torch.float64, device=device)
        self._used = indices(np.flatnonzero(variables)) if 0 in given else None
        self._variables = indices([variable for variable in variables if variable])

        self._changed = changed = [each for each in description.disjunctions if not given.isdisjoint(each.outcomes)]
        self._width = width = max((len(each.outcomes) for each in changed), default=0)
        self._outcomes = indices([outcomes + [0] * (width - len(outcomes)) for outcomes, _ in changed])
        self._rests = indices([rest for _, rest in changed]) if all(rest for _, rest in changed) else None

    def probabilities(self, given: ByName) -> Tensor:
        """[..., leaves and choices]. A row in which a disjunction has the wrong sum is NaN."""
        if not self._names:
            return self._defaults[1:]
        columns, rounding = self._columns(given)
        row = self._row(columns)
        if self._changed:
            left, bad = self._left(row, rounding)
            if self._rests is not None:
                # What rounding leaves must not make "none" possible. The slope stays that of 1 - sum.
                noise = left.detach().masked_fill(left > rounding + self._width * math.ulp(1), 0)
                row = row.index_copy(-1, self._rests, left - noise)
            row = row.masked_fill(bad.any(-1, keepdim=True), math.nan)
        return row[..., 1:]

    def raise_fault(self, given: ByName) -> None:
        if not self._names:
            return
        columns, rounding = self._columns(given)
        if (bad := columns.clamp(0, 1) != columns).any():
            index, column, row = first_place(bad)
            raise DataError(f"the probability of {self._names[column]}{row} is {columns[index]}, not from 0 to 1")
        if self._changed and (found := self._left(self._row(columns), rounding))[1].any():
            index, column, row = first_place(found[1])
            outcomes, rest = self._changed[column]
            name = next(name for name, variable in self._description.facts.items() if variable == outcomes[0])
            total = f"{1 - found[0][index]:g}, {'over' if rest else 'not'} 1"
            raise DataError(f"the probabilities of {name} and its alternatives{row} sum to {total}")

    def _columns(self, given: ByName) -> tuple[Tensor, float]:
        """And how far rounding may have moved a sum of them."""
        values = [_as_probability(key, given[key]) for key in self._keys]
        rounding = 2 * max(torch.finfo(value.dtype).eps for value in values)
        return side_by_side(self._keys, values, self._device), rounding

    def _row(self, columns: Tensor) -> Tensor:
        columns = columns if self._used is None else columns.index_select(-1, self._used)
        return self._defaults.expand(*columns.shape[:-1], -1).index_copy(-1, self._variables, columns)

    def _left(self, row: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
        """What each changed disjunction leaves of 1, and whether it may not."""
        left = 1 - row.index_select(-1, self._outcomes.view(-1)).unflatten(-1, self._outcomes.shape).sum(-1)
        return left, (left.abs() if self._rests is None else -left) > max(SUM_TOLERANCE, rounding)


def _as_probability(key: Key, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        data = np.asarray(value) if hasattr(value, "to_numpy") else value  # pandas would be indexed by label
        value = as_tensor(f"the probability of {str(key)[:60]}", data, None, torch.float64)
    return value if value.is_floating_point() else value.double()
