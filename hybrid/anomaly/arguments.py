"""What users pass to a detector, checked and put in the form that it works on."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from hybrid.htm.arrays import as_numbers, as_seconds, is_nested, pad_series


def as_names(names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    distinct = set()
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"names must be strings, not {name!r}")
        if name in distinct:
            raise ValueError(f"the series {name!r} is named twice")
        distinct.add(name)
    return listed


def is_shared(setting: Any, dims: int) -> bool:
    """Whether this is one number (dims 0) or one pair (dims 1) for all series."""
    if isinstance(setting, Mapping):
        return False
    if not isinstance(setting, Iterable) or getattr(setting, "ndim", 1) == 0:
        return True
    return dims == 1 and all(item is not None and is_shared(item, 0) for item in setting)


def for_each(names: list[str], label: str, setting: Any, dims: int, default: Any) -> list[Any]:
    if is_shared(setting, dims):
        return [setting] * len(names)
    if isinstance(setting, Mapping):
        if unknown := setting.keys() - set(names):
            raise ValueError(f"{label} names the unknown series {unknown.pop()!r}")
        return [setting.get(name, default) for name in names]
    if len(setting := list(setting)) != len(names):
        raise ValueError(f"{label} has {len(setting)} entries for {len(names)} series")
    return setting


def check_range(value_range: Any) -> list[float] | None:
    if value_range is None:
        return None
    pair = as_numbers(value_range, "value_range")
    if pair.shape != (2,) or not pair.isfinite().all() or pair[0] > pair[1]:
        raise ValueError(f"value_range must be a finite (low, high) with low <= high, not {value_range!r}")
    return pair.tolist()


def check_probation(probation: Any) -> int:
    rows = probation.item() if isinstance(probation, torch.Tensor | np.ndarray) else probation
    if not isinstance(rows, numbers.Integral) or not 0 <= int(rows) < 1 << 62:
        raise ValueError(f"probation must be a whole number of rows, 0 or more, not {probation!r}")
    return int(rows)


def read_rows(
    series: int, values: Any, timestamps: Any, lengths: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """`update`'s arguments as tensors, still on the devices they came on. Without lengths, all series have all rows."""
    sizes = None
    if is_nested(values):
        sizes = [len(row) for row in values]
        values = pad_series([as_numbers(row) for row in values])
    else:
        values = as_numbers(values)
    if values.ndim != 2 or len(values) != series:
        raise ValueError(f"values must be [{series} series, rows], not {list(values.shape)}")

    if timestamps is None:
        seconds = values.new_full((1, 1), math.nan).expand_as(values)
    elif is_nested(timestamps):
        needed = sizes or [values.shape[1]] * series
        if len(timestamps) == series and any(len(row) < size for row, size in zip(timestamps, needed, strict=True)):
            raise ValueError("timestamps must be as long as the values of their series")
        seconds = pad_series([as_seconds(row) for row in timestamps])
    else:
        seconds = as_seconds(timestamps)
    if seconds.shape not in (values.shape, values.shape[1:], (1, values.shape[1])):
        raise ValueError(f"timestamps must be {list(values.shape)} or [{values.shape[1]}], not {list(seconds.shape)}")

    counts = None if sizes is None else torch.tensor(sizes, dtype=torch.int64, device="cpu")
    if lengths is not None:
        lengths = as_numbers(lengths, "lengths").cpu()
        most = values.shape[1] if counts is None else counts
        if lengths.shape != (series,) or not ((lengths >= 0) & (lengths <= most) & (lengths % 1 == 0)).all():
            raise ValueError(f"lengths must be {series} whole numbers, each from 0 to its series' number of rows")
        counts = lengths.long()
    return values, seconds.expand_as(values), counts
