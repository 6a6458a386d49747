"""Values given by name, as the columns of one tensor."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

MOST_PLANS = 256

Key = str | tuple[str, ...]  # a tuple names the last dimension of its value
ByName = Mapping[Any, Any]
Plan = TypeVar("Plan")


def keys_of(argument: str, given: ByName) -> tuple[Key, ...]:
    if not hasattr(given, "keys"):
        raise TypeError(f"{argument} must map names to values, not be a {type(given).__name__}")
    return tuple(given.keys())


def remembered(plans: dict[Any, Plan], key: Hashable, make: Callable[[], Plan]) -> Plan:
    plan = plans.get(key)
    if plan is None:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        with torch.inference_mode(False):  # a later call may need gradients
            plan = plans[key] = make()
    return plan


def side_by_side(keys: Sequence[Key], values: list[Tensor], device: torch.device) -> Tensor:
    """float64 [..., names] on the device. Values that are all on the host take one copy."""
    first = values[0]
    if any(value.device != first.device for value in values):
        values = [value.to(device) for value in values]
    alike = all(value.shape == first.shape and value.dtype == first.dtype for value in values)
    if alike and all(type(key) is str for key in keys):
        return torch.stack(values, -1).to(device, torch.float64)
    columns = [
        value.double().expand(shape_with_columns(key, value.shape)) if type(key) is tuple else value.double()[..., None]
        for key, value in zip(keys, values, strict=True)
    ]
    if len(columns) == 1:
        return columns[0].to(device)
    batch = common_batch(dict(zip(keys, columns, strict=True)))
    return torch.cat([each.expand(*batch, -1) for each in columns], -1).to(device)


def shape_with_columns(names: tuple[str, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape[-1:] not in ((), (1,), (len(names),)):
        raise ValueError(f"the value for {str(names)[:60]} must have the shape [..., {len(names)}], not {list(shape)}")
    return *shape[:-1], len(names)


def common_batch(named: dict[Key, Tensor]) -> tuple[int, ...]:
    batches = {tuple(tensor.shape[:-1]): name for name, tensor in named.items()}
    try:
        return np.broadcast_shapes(*batches) if len(batches) > 1 else next(iter(batches))
    except ValueError:
        listed = ", ".join(f"{str(name)[:60]} has {list(batch)}" for batch, name in batches.items())
        raise ValueError(f"the batches do not broadcast: {listed}") from None


def first_place(bad: Tensor) -> tuple[tuple[int, ...], int, str]:
    """Of the first true element of [..., columns]: its index, its column, and its row in words."""
    *row, column = bad.nonzero()[0].tolist()
    return (*row, column), column, f" in row {row[0] if len(row) == 1 else row}" if row else ""
