"""Categorical variables, and the weight table of their probabilities."""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hybrid.circuits.constraints import MAX_CHOICES
from hybrid.circuits.formula import Formula, Value
from hybrid.weights.arguments import MAX_COUNT, PROBABILITIES, Data, as_count, as_tensor, check_dtype, common_device
from hybrid.weights.batch import broadcast_batch
from hybrid.weights.building import build
from hybrid.weights.table import WeightTable

Values = int | Iterable[Hashable]


class Categorical:
    """One of several `values`, each with one of the Boolean `variables`. == and != give formulas. See `categorical`."""

    __array_ufunc__ = None  # so that NumPy's integers leave == to this class

    def __init__(self, values: Sequence[Hashable], variables: range, family: tuple[range, ...]) -> None:
        self.values, self.variables = values, variables
        self._formulas = {value: Value(number, family) for value, number in zip(values, variables, strict=True)}
        if len(self._formulas) < len(values):
            raise ValueError("the values of a categorical must differ from each other")

    def __eq__(self, other: object) -> Formula:  # type: ignore[override]
        if isinstance(other, Categorical):
            both = [self._is(value) & other._is(value) for value in self.values if value in other._formulas]
            return Formula(operator.or_, tuple(both)) if both else self.isin([]) | other.isin([])
        return self._is(other)

    def __ne__(self, other: object) -> Formula:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def isin(self, values: Iterable[Hashable]) -> Formula:
        """The formula that it has one of these values."""
        never = self._is(self.values[0]) & False  # unlike False, it brings the constraint along
        return Formula(operator.or_, tuple(map(self._is, values)) or (never,))

    def _is(self, value: Any) -> Formula:
        value = value.item() if isinstance(value, Tensor) else value
        if value not in self._formulas:
            raise ValueError(f"{value!r} is not a value of {self!r}")
        return self._formulas[value]

    def __bool__(self) -> NoReturn:
        raise TypeError("a categorical has no truth value: compare it, as in (a == 1) & (b == 2)")

    def __repr__(self) -> str:
        shown = self.values if isinstance(self.values, range) or len(self.values) < 9 else [*self.values[:8], "..."]
        return f"Categorical({shown!r}, first={self.variables.start})"


def categorical(values: Values, first: int = 1) -> Categorical:
    """A variable with one of these values, or of 0 to `values` - 1, over the Boolean variables from `first` on."""
    return categoricals([values], first)[0]


def categoricals(values: Iterable[Values], first: int = 1) -> tuple[Categorical, ...]:
    """A categorical for each item, over consecutive variables. A formula that has one has the constraints of all."""
    if not isinstance(values, Iterable):
        raise TypeError(f"values must have an item for each categorical, as [10, 10] has, not be {values!r}")
    start, listed, ranges = as_count("first", first), [_listed(each) for each in values], []
    for each in listed:
        ranges.append(range(start, start := start + len(each)))
    if first < 1 or start - 1 > MAX_COUNT:
        raise ValueError(f"variables are numbered from 1 to {MAX_COUNT}, not from {first} to {start - 1}")
    family = tuple(ranges)
    return tuple(Categorical(each, variables, family) for each, variables in zip(listed, family, strict=True))


def _listed(values: Values) -> Sequence[Hashable]:
    if isinstance(values, set | frozenset):
        raise TypeError("the values are a set, which has no order for their variables: pass a list")
    if not isinstance(values, Iterable):
        values = range(as_count("the number of values", values))
    listed = values if isinstance(values, range) else tuple(values.tolist() if isinstance(values, Tensor) else values)
    if not 1 <= len(listed) <= MAX_CHOICES:
        raise ValueError(f"a categorical must have from 1 to {MAX_CHOICES} values, not {len(listed)}")
    return listed


def table(
    probabilities: Mapping[Any, Data | float], num_vars: int | None = None, *, validate: bool | None = None
) -> WeightTable:
    """The weight table of these probabilities, with their gradients. Leading dimensions broadcast.

    A key is a categorical, for [..., values]; a tuple of them, for [..., categoricals, values]; or a `variable`, for
    [...]. `num_vars` defaults to the largest variable of the keys, and any other variable weighs (1, 1).
    """
    if not isinstance(probabilities, Mapping) or not probabilities:
        raise TypeError("probabilities must be a dict with a categorical or a variable as each key, and not empty")
    device = common_device({f"probabilities {index}": each for index, each in enumerate(probabilities.values())})
    columns = [_columns(key, data, device) for key, data in probabilities.items()]
    batch = broadcast_batch({f"probabilities {index}": true for index, (_, true, _) in enumerate(columns)})
    spans = [span for each, _, _ in columns for span in each]
    true = torch.cat([each.expand(*batch, -1) for _, each, _ in columns], -1)
    false = torch.cat([each.expand(*batch, -1) for _, _, each in columns], -1)
    given = [data.dtype for data in probabilities.values() if isinstance(data, Tensor)]
    return build(
        max(span[-1] for span in spans) if num_vars is None else num_vars,
        choice_vars=torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans]),
        choice_true=true,
        choice_false=false,
        dtype=torch.float32 if given and torch.float64 not in given else torch.float64,
        validate=validate,
    )


def _columns(key: Any, data: Any, device: torch.device | None) -> tuple[list[range], Tensor, Tensor]:
    """The key's variables, and their two weights."""
    given = as_tensor("probabilities", data, device, torch.float64)
    check_dtype("probabilities", given.dtype, PROBABILITIES)
    if type(key) is Formula and key._variable:
        true = given[..., None].double()
        return [range(key._variable, key._variable + 1)], true, 1 - true
    members = key if isinstance(key, tuple) else (key,)
    if not members or not all(isinstance(each, Categorical) for each in members):
        raise TypeError(f"a key must be a categorical, a tuple of them or a variable, not {key!r}")
    spans = [each.variables for each in members]
    if len({len(span) for span in spans}) > 1:
        raise ValueError("the categoricals in a tuple must have one size: give each its own key")
    shape = (len(spans), len(spans[0])) if isinstance(key, tuple) else (len(spans[0]),)
    if given.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"the probabilities of {key!r} must have shape [..., {expected}], not {list(given.shape)}")
    true = given.flatten(-len(shape))
    return spans, true, true.new_ones(true.shape[-1])
