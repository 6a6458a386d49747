"""What can be checked of the arguments on the host, and their conversion from Python data."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_COUNT = 2**31 - 1  # a signed literal must fit 32 bits

IDS = (torch.int32, torch.int64)
CODES = (torch.uint8, torch.int8, torch.int32, torch.int64)
PROBABILITIES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
WEIGHTS = (torch.float64, torch.float32)

Data = Tensor | np.ndarray | Sequence[Any]
Device = torch.device | str | int | None


def check_count(name: str, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {count!r}")
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"{name} must be from 0 to {MAX_COUNT}, to fit 32 bits, not {count}")


def as_count(name: str, count: int) -> int:
    count = operator.index(count) if isinstance(count, np.integer) else count
    check_count(name, count)
    return count


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join([str(each) for each in allowed])}, not {dtype}")


def check_tensor(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    check_count(f"the length of {name}", tensor.shape[-1])


def check_tables(log_true: Tensor, log_false: Tensor) -> None:
    check_tensor("log_true", log_true, WEIGHTS)
    check_tensor("log_false", log_false, (log_true.dtype,))
    common_device({"log_true": log_true, "log_false": log_false})
    if log_true.shape != log_false.shape:
        raise ValueError(f"log_true has shape {tuple(log_true.shape)}, but log_false {tuple(log_false.shape)}")


def common_device(named: dict[str, Any]) -> torch.device | None:
    """The one device of those values that are tensors."""
    first, device = "", None
    for name, value in named.items():
        if not isinstance(value, Tensor):
            continue
        if device is None:
            first, device = name, value.device
        elif value.device != device:
            raise ValueError(f"{name} is on {value.device}, but {first} is on {device}")
    return device


def _needs_gradient(data: Any) -> bool:
    if isinstance(data, (list, tuple)):
        return any([_needs_gradient(item) for item in data if type(item) is not float])
    return isinstance(data, Tensor) and data.requires_grad


def as_tensor(name: str, data: Data, device: Device, dtype: torch.dtype) -> Tensor:
    """A tensor as it is; anything else uploaded. `dtype` is float64 or int64, for data that has no type of its own."""
    if isinstance(data, Tensor):
        return data
    try:
        if isinstance(data, np.ndarray):
            # torch would read the values under a mask. The compiler cannot trace this check.
            if not torch.compiler.is_compiling() and np.ma.is_masked(data):
                raise ValueError(f"{name} has masked entries; fill them first")
            return torch.as_tensor(data.copy(), device=device)  # torch takes no negative strides
        if dtype.is_floating_point and _needs_gradient(data):  # torch.tensor would cut the graph
            parts = [as_tensor(name, item, device, dtype) for item in data]
            where = next(part.device for part in parts if part.requires_grad) if device is None else device
            return torch.stack([part.to(where, dtype) for part in parts])
        if dtype.is_floating_point:
            return torch.tensor(data, dtype=dtype, device=device)
        # No dtype is forced on ids: it would cut 1.5 to 1 in silence.
        ids = torch.tensor(data, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        padding = "" if dtype.is_floating_point else ", which takes integers, in rows padded with 0 to one length"
        error.add_note(f"while making a tensor of {name}{padding}")
        raise
    return ids if ids.numel() else ids.to(dtype)
