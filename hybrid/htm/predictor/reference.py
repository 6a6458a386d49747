"""The predictor in numpy, which defines the results. Tensors on a GPU are copied there and back.

It is a softmax regression in integers, so that no order of summing can change a bit.
"""

import numpy as np
import torch
from torch import Tensor

from hybrid.htm.predictor.layout import Spec, fields
from hybrid.htm.reference import editing

_MISSING, _INVALID = -1, -2
_CUBIC = 0x0A200000, 0x3B200000, 0xB1000000  # 2^-x = 1 - x (c - x (b - x a)) from 0 to 1, with 32 bits of fraction


def selected_rows(columns: np.ndarray, cells: np.ndarray | None, spec: Spec) -> np.ndarray:
    """[steps, width]: for each active column its row and, if it did not burst, that of its lowest active cell."""
    if cells is None:
        return columns
    known = (columns >= 0) & (columns < spec.columns)
    columns = np.where(known, columns, 0)
    firing = cells[np.arange(len(columns))[:, None], columns]
    own, predicted = columns * (1 + spec.contexts), known & firing.any(2) & ~firing.all(2)
    pairs = np.where(known, own, -1), np.where(predicted, own + 1 + firing.argmax(2) % spec.contexts, -1)
    return np.stack(pairs, 2).reshape(len(columns), spec.width)


@np.errstate(all="ignore")
def positions_of(values: np.ndarray, low: float, high: float, spec: Spec) -> np.ndarray:
    """Places among the buckets, with 16 bits of fraction."""
    last = spec.buckets - 1
    if spec.categorical:
        places = np.where(np.rint(values).clip(0, last) == values, values * 65536, _INVALID)
        return np.where(np.isnan(values) | (values == -1), _MISSING, places).astype(np.int64)
    places = np.fmin(np.fmax((values - low) / (high - low), 0), 1) * last
    return np.where(np.isfinite(values), np.rint(places * 65536), _MISSING).astype(np.int64)


def _shares(rows: np.ndarray) -> np.ndarray:
    """Each bucket's share of the probability, with 2^20 for the likeliest."""
    logits = rows.sum(0, dtype=np.int32).astype(np.int64)
    gaps = logits.max() - logits
    fractions, term = gaps & 0xFFFFF, np.int64(0)
    for coefficient in _CUBIC:
        term = fractions * (coefficient - term) >> 20
    return (0x100000 - (term >> 12)) >> np.minimum(gaps >> 20, 31)


def _learn(weights: np.ndarray, rows: np.ndarray, position: int, step_size: np.float32) -> None:
    """A step of gradient descent that keeps each row's sum, so that rounding cannot make the weights drift."""
    shares = _shares(weights[rows])
    change = -np.rint(shares.astype(np.float32) * (step_size / np.float32(shares.sum()))).astype(np.int32)
    gain, (lower, fraction) = -int(change.sum()), divmod(position, 65536)
    upper_gain = gain * fraction >> 16
    change[lower] += gain - upper_gain
    change[lower + 1 : lower + 2] += upper_gain
    np.add.at(weights, rows, change)


def _walk(
    record: dict[str, np.ndarray],
    rows: np.ndarray,
    values: np.ndarray,
    resets: np.ndarray,
    probabilities: np.ndarray,
    spec: Spec,
    learn: bool,
) -> None:
    """One stream, for one horizon."""

    def existing(listed: np.ndarray) -> np.ndarray:
        return listed[(listed >= 0) & (listed < len(weights))]

    weights, history, (low, high) = record["weights"], record["history"], record["range"]
    horizon = min(max(int(record["horizon"]), 1), spec.longest)
    age = min(max(int(record["age"]), 0), 2 * horizon - 1)
    for step, position in enumerate(positions_of(values, low, high, spec).tolist()):
        age = 0 if resets[step] else age
        if learn and age >= horizon and position >= 0:
            _learn(weights, existing(history[age % horizon]), position, spec.step_size)
        history[age % horizon] = rows[step]
        if position != _INVALID:
            shares = _shares(weights[existing(rows[step])]) + 1  # so that nothing is called impossible
            probabilities[step] = shares.astype(np.float32) / np.float32(shares.sum())
        age = horizon if age == 2 * horizon - 1 else age + 1
    record["age"][...] = age


def run_steps(
    state: Tensor,
    columns: Tensor,
    cells: Tensor | None,
    values: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    probabilities: Tensor,
    spec: Spec,
    learn: bool,
) -> None:
    streams, steps, horizons, _ = probabilities.shape
    if not streams:  # numpy gives an empty array no strides to take views by
        return
    with editing(state, probabilities) as (records, results):
        views = {name: view.numpy() for name, view in fields(torch.from_numpy(records), spec).items()}
        for stream, length in enumerate([steps] * streams if lengths is None else lengths.clamp(max=steps).tolist()):
            if length <= 0:
                continue
            part = stream, slice(length)
            firing = None if cells is None else cells[part].cpu().numpy()
            rows = selected_rows(columns[part].cpu().numpy(), firing, spec)
            targets = np.full(length, np.nan) if values is None else values[part].cpu().numpy()
            starts = np.zeros(length, bool) if resets is None else resets[part].cpu().numpy()
            for which in range(horizons):
                record = {name: view[stream, which, ...] for name, view in views.items()}
                _walk(record, rows, targets, starts, results[stream, :, which], spec, learn)
