"""Whatever holds a user's numbers or times, as a float64 tensor. NaN stands for what is unknown."""

import datetime
import math
from typing import Any

import numpy as np
import torch

_EPOCH = datetime.datetime(1970, 1, 1)
_LAST_SECOND = 253_402_300_800  # of the year 9999


def as_numbers(data: Any, name: str = "values") -> torch.Tensor:
    if isinstance(data, torch.Tensor):
        if data.is_complex():
            raise TypeError(f"{name} must be real numbers, not {data.dtype}")
        return data.detach().double()
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"got {array.dtype.name}")
        numbers = np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if np.ma.isMaskedArray(data):
        numbers[np.ma.getmaskarray(data)] = math.nan
    return torch.from_numpy(numbers)


def _wall_clock(time: Any) -> float:
    if time is None or time != time:  # NaN and NaT
        return math.nan
    if isinstance(time, datetime.datetime):
        return (time.replace(tzinfo=None) - _EPOCH).total_seconds()
    if isinstance(time, datetime.date):
        return (time - _EPOCH.date()).total_seconds()
    if isinstance(time, np.datetime64):
        return float(as_seconds(time))
    if isinstance(time, int | float | np.number):
        return float(time)
    raise TypeError(f"timestamps must be seconds since 1970, datetime64 or datetimes, not {type(time).__name__}")


def _largest_finite(seconds: torch.Tensor) -> float:
    if seconds.numel() == 1:  # a live update, for which four torch ops would be slow
        return abs(only) if math.isfinite(only := seconds.item()) else 0
    return seconds.nan_to_num(0, 0, 0).abs_().max().item()


def as_seconds(times: Any) -> torch.Tensor:
    """Seconds since 1970 on the wall clock: a datetime's time zone is dropped, not converted."""
    if not isinstance(times, torch.Tensor):
        times = np.asarray(times)
        if times.dtype.kind == "M":
            times = (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        elif times.dtype.kind not in "iuf":
            times = np.array([_wall_clock(time) for time in times.ravel().tolist()]).reshape(times.shape)
    seconds = as_numbers(times, "timestamps")
    largest = _largest_finite(seconds) if seconds.numel() else 0
    if largest > _LAST_SECOND:
        raise ValueError("timestamps lie beyond the year 9999: give seconds since 1970, not milli- or nanoseconds")
    if times.dtype in (torch.float32, torch.bfloat16, np.float32) and largest > 2**24:
        raise ValueError(f"{times.dtype} rounds such timestamps, today's by minutes: give them as int64 or float64")
    return seconds


def is_nested(data: Any) -> bool:
    """Whether this is a list of series, which may differ in length."""
    return isinstance(data, list | tuple) and len(data) > 0 and all(np.ndim(series) == 1 for series in data)


def pad_series(series: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(series, batch_first=True, padding_value=math.nan)
