"""Evidence by name, as the signed literals that a weight table takes."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.circuits.programs.columns import ByName, Key, first_place, shape_with_columns, side_by_side
from hybrid.circuits.programs.description import Description
from hybrid.runtime.faults import DataError

_TRUTH = {"true": True, "yes": True, "t": True, "y": True, "false": False, "no": False, "f": False, "n": False}
_UNKNOWN = {"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "unknown"}


class Observable:
    """An atom, or a network's variable. Each state has a number, by which tensors name it."""

    def __init__(self, name: str, description: Description) -> None:
        self.name, self.is_atom = name, name not in description.states
        if self.is_atom:
            self.states, self.literals = ["false", "true"], [-description.atoms[name], description.atoms[name]]
        else:
            self.states = description.states[name]
            self.literals = [description.atoms[f"{name}={state}"] for state in self.states]
        # If states are called 1, 2 and 3, then 1 must not mean the second.
        own = [int(state) if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", state) else None for state in self.states]
        by_place = all(number is None for number in own)
        self.numbers = [at if by_place else at + 0.5 if number is None else number for at, number in enumerate(own)]

        lower = [state.lower() for state in self.states]
        self._truths = {_TRUTH[word]: at for word, at in zip(lower, self.numbers, strict=True) if word in _TRUTH}
        if self.is_atom or sorted(self.states) == ["0", "1"]:
            self._truths = {False: 0, True: 1}
        self._words: dict[str, float] = dict.fromkeys(_UNKNOWN, math.nan)
        self._words |= {word: self._truths[truth] for word, truth in _TRUTH.items() if truth in self._truths}
        if self.is_atom or not by_place:  # numbers as text, also from a column of floats
            self._words |= {"-1": math.nan} | {form.format(n): n for n in self.numbers for form in ("{}", "{}.0")}
        self._words |= dict(zip(lower, self.numbers, strict=True)) if len(set(lower)) == len(lower) else {}
        self._words |= dict(zip(self.states, self.numbers, strict=True))

    def number(self, value: Any) -> float:
        """NaN if the value says that the state is unknown."""
        if isinstance(value, bool | np.bool_):
            if bool(value) not in self._truths:
                raise self.refusal(value)
            return self._truths[bool(value)]
        if isinstance(value, numbers.Real):
            return float(value)
        word = str(value).strip()
        number = self._words.get(word, self._words.get(word.lower()))
        if number is None:
            raise self.refusal(value)
        return number

    def refusal(self, value: Any, row: str = "") -> DataError:
        states = ", ".join(self.states[:12]) + ", ..." * (len(self.states) > 12)
        return DataError(f"the evidence on {self.name}{row} is {value!r:.60}, not one of {states} or unknown")

    def as_numbers(self, values: Tensor | np.ndarray) -> Tensor:
        if isinstance(values, Tensor):
            return torch.where(values, float(self.number(True)), float(self.number(False)))
        return torch.from_numpy(np.array([*map(self.number, values.ravel().tolist())], float).reshape(values.shape))


class EvidencePlan:
    """For one list of names. A row of its tables lists what a column may hold: the states, and then unknown."""

    def __init__(
        self, keys: Sequence[Key], names: list[str], description: Description, keep: bool, device: torch.device
    ) -> None:
        self._keys, self._device = keys, device
        self._columns = columns = [Observable(name, description) for name in names]
        ends = np.cumsum([len(key) if isinstance(key, tuple) else 1 for key in keys]).tolist()
        self._by_key = [columns[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        self._only_atoms = all(column.is_atom for column in columns)

        stated = {name: description.atoms[name] * (1 if value else -1) for name, value in description.evidence.items()}
        stated = stated if keep else {}
        width = max((len(column.states) for column in columns), default=0) + 2
        values, literals = [], []
        claimed: set[int] = set()
        for column in columns:
            variables = set(map(abs, column.literals))
            if variables & claimed:
                raise ValueError(f"the evidence names {column.name} twice")
            claimed |= variables
            padding = width - len(column.states)
            values.append([*column.numbers, -1, *[-math.inf] * (padding - 1)])
            literals.append([*column.literals, *[stated.pop(column.name, 0)] * padding])
        self._values = torch.tensor(values, dtype=torch.float64, device=device).view(-1, width)
        self._literals = torch.tensor(literals, dtype=torch.int32, device=device).view(-1)
        self._starts = torch.arange(len(columns), device=device) * width
        self._stated = torch.tensor([*stated.values()], dtype=torch.int32, device=device) if stated else None

    def literals(self, evidence: ByName) -> Tensor | None:
        """[..., k]. A value that is no state gives a literal out of range, which the weights refuse."""
        if not self._columns:
            return self._stated
        found, state = self._match(self._numbers(evidence))
        literals = torch.where(found, self._literals.take(state + self._starts), -(2**31))
        if self._stated is None:
            return literals
        return torch.cat([literals, self._stated.expand(*literals.shape[:-1], -1)], -1)

    def raise_fault(self, evidence: ByName) -> None:
        if self._columns and not (found := self._match(given := self._numbers(evidence))[0]).all():
            index, column, row = first_place(~found)
            raise self._columns[column].refusal(given[index].item(), row)

    def _match(self, given: Tensor) -> tuple[Tensor, Tensor]:
        return (given.nan_to_num(-math.inf)[..., None] == self._values).max(-1)

    def _numbers(self, evidence: ByName) -> Tensor:
        parts = [self._part(key, evidence[key], each) for key, each in zip(self._keys, self._by_key, strict=True)]
        return side_by_side(self._keys, parts, self._device)

    def _part(self, key: Key, value: Any, columns: list[Observable]) -> Tensor:
        if not isinstance(value, Tensor):
            value = np.where(value.mask, None, value.data) if np.ma.is_masked(value) else value
            # As objects, or numpy would make 1 of the True in [True, nan], which is not a network's state True.
            exact = isinstance(value, list | tuple) and not self._only_atoms
            value = np.array(value, dtype=object if exact else None)
            value = torch.from_numpy(value) if value.dtype.kind in "biuf" else value
        if isinstance(value, Tensor) and (self._only_atoms or value.dtype != torch.bool):
            return value
        if not isinstance(key, tuple):
            return columns[0].as_numbers(value)
        shape = shape_with_columns(key, value.shape)
        spread = value.expand(shape) if isinstance(value, Tensor) else np.broadcast_to(value, shape)
        return torch.stack([column.as_numbers(spread[..., at]) for at, column in enumerate(columns)], -1)
