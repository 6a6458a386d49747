"""What users pass to a predictor, checked and put in the form that its op takes."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hybrid.htm import inputs
from hybrid.htm.arrays import as_numbers
from hybrid.htm.config import Config
from hybrid.htm.modules import Output
from hybrid.htm.predictor.layout import Spec
from hybrid.runtime.faults import should_validate

MOST_BUCKETS = 1024  # a thread each
LONGEST_HORIZON = 1 << 20
HIGHEST_RATE = 32.0  # keeps a step far below the range of the int32 logits
_DEFAULT_BUCKETS = 32


def _count(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} takes integers, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, not {value}")
    return int(value)


def horizons_of(horizons: Any) -> tuple[int, ...]:
    given = horizons.tolist() if hasattr(horizons, "tolist") else horizons
    each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = tuple(_count("horizons", horizon, 1, LONGEST_HORIZON) for horizon in each)
    if not found or len(set(found)) < len(found):
        raise ValueError(f"horizons must be one or more distinct numbers of steps, not {list(found)}")
    return found


def spec_of(config: Any, horizons: tuple[int, ...], buckets: Any, categories: Any, contexts: Any, rate: Any) -> Spec:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a hybrid.htm.Config, not {type(config).__name__}")
    if categories is None:
        buckets = _count("buckets", _DEFAULT_BUCKETS if buckets is None else buckets, 2, MOST_BUCKETS)
    elif buckets is None:
        buckets = _count("categories", categories, 2, MOST_BUCKETS)
    else:
        raise ValueError("give buckets, for a value, or categories, but not both")
    cells = config.cells_per_column or 0
    if contexts is None:
        contexts = cells if cells > 1 else 0  # a lone cell says nothing that its column does not
    contexts = _count("contexts", contexts, 0, cells)
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(f"rate must be a number, not {rate!r}")
    if not 0 < float(rate) <= HIGHEST_RATE:
        raise ValueError(f"rate must be above 0 and at most {HIGHEST_RATE:g}, not {rate}")
    sizes = config.columns, config.active_columns, cells if contexts else 0, contexts
    spec = Spec(*sizes, buckets, categories is not None, max(horizons), float(rate))
    if spec.rate < spec.lowest_rate:
        raise ValueError(
            f"rate must be at least {1.05 * spec.lowest_rate:.2g} for {buckets} buckets or categories and"
            f" {spec.active} active columns, not {rate}: the steps of learning would round to nothing"
        )
    return spec


def ranges_of(low: Any, high: Any, streams: int, spec: Spec) -> Tensor:
    """float64 [streams, 2], on the host."""
    if spec.categorical:
        if low is not None or high is not None:
            raise ValueError("give low and high, for a value, or categories, but not both")
        low, high = 0, spec.buckets - 1
    elif low is None or high is None:
        raise ValueError("give both low and high, the range of the value, or else the number of categories")
    ends = {"low": as_numbers(low, "low").cpu(), "high": as_numbers(high, "high").cpu()}
    for name, end in ends.items():
        if end.shape not in ((), (streams,)):
            raise ValueError(f"{name} must be a number, or one for each of {streams} streams, not {list(end.shape)}")
    ranges = torch.stack([end.expand(streams) for end in ends.values()], 1)
    check_ranges(ranges)
    return ranges


def check_ranges(ranges: Tensor) -> None:
    spans = ranges[..., 1] - ranges[..., 0]
    if len(bad := ranges[~((spans > 0) & spans.isfinite())]):
        raise ValueError("low must be below high, and both finite, not {} and {}".format(*bad[0].tolist()))


def activity_of(output: Any, state: Tensor, spec: Spec) -> tuple[Tensor, Tensor | None]:
    """The active columns, and the active cells if the predictor reads them."""
    columns, cells = (output.active_columns, output.active_cells) if isinstance(output, Output) else (output, None)
    if not isinstance(columns, Tensor) or columns.dtype != torch.int32:
        found = columns.dtype if isinstance(columns, Tensor) else type(columns).__name__
        raise TypeError(f"output must be what an HTM returns, or its int32 active columns, not {found}")
    if columns.ndim != 3 or (columns.shape[0], columns.shape[2]) != (state.shape[0], spec.active):
        expected = f"[streams = {state.shape[0]}, steps, active_columns = {spec.active}]"
        raise ValueError(f"output's active columns must be {expected}, not {list(columns.shape)}")
    if columns.device != state.device:
        raise ValueError(f"output is on {columns.device}, but the predictor is on {state.device}")
    if not spec.contexts:
        return columns.contiguous(), None
    if cells is None:
        raise ValueError("output has no cells: call the HTM with cells=True, or make the predictor with contexts=0")
    if cells.shape != (shape := (*columns.shape[:2], spec.columns, spec.cells)):
        raise ValueError(f"output's cells must be {list(shape)} for the predictor's config, not {list(cells.shape)}")
    return columns.contiguous(), cells.contiguous()


def check_columns(columns: Tensor, lengths: Tensor | None, spec: Spec, validate: bool | None) -> None:
    """Without cells, no shape shows that the columns are of an HTM larger than the predictor's."""
    if should_validate(validate, columns.device) and not spec.contexts:
        bad = _within(lengths, (columns < -1) | (columns >= spec.columns))
        problem = f"not from 0 to {spec.columns - 1}, or -1 for none, as the predictor's config has it"
        inputs.refuse(bad, validate, "active_columns", problem, columns)


def values_of(values: Any, columns: Tensor, lengths: Tensor | None, spec: Spec, validate: bool | None) -> Tensor:
    """float64 on the device of `columns`."""
    given, (streams, steps, _) = as_numbers(values), columns.shape
    if given.shape != (streams, steps):
        raise ValueError(f"values must be [streams = {streams}, steps = {steps}], not {list(given.shape)}")
    placed = inputs.moved("values", given, columns.device)
    if should_validate(validate, given.device) and spec.categorical:
        bad = _within(lengths, (given.round().clamp(-1, spec.buckets - 1) != given) & ~given.isnan())
        problem = f"not a category from 0 to {spec.buckets - 1}, or -1 or NaN for a missing one"
        inputs.refuse(bad, validate, "values", problem, given)
    return placed


def _within(lengths: Tensor | None, bad: Tensor) -> Tensor:
    """`bad` [streams, steps, ...] without the padding, which may hold anything."""
    if lengths is None or (bad.is_cpu and not lengths.is_cpu and not bad.any()):  # good data must not wait for the GPU
        return bad
    used = torch.arange(bad.shape[1], device=bad.device) < lengths.to(bad.device)[:, None]
    return bad & (used if bad.ndim == 2 else used[:, :, None])
