"""From raw anomalies to scores: how unlikely their recent mean is, among the means before it.

Sums are integers and the normal tail comes from a table, so no bit depends on the device or on where a call starts.
"""

import functools
import math

import torch

from hybrid.htm.encoders import divide

RAW_ONE = 40_960  # the raw anomaly 1.0, which makes fortieths exact
FIT_ROWS = 8640
REFIT_ROWS = 100
_LEAST_MEAN = 0.03
_LEAST_VARIANCE = 0.0003
ALARM_Z = 4.264853  # q = 1e-5, which scores 0.5
_MOST_Z = 8
_STEPS_PER_Z = 1024
_DEVIATION_ONE = 1 << 22


def history_rows(window: int) -> int:
    """How many earlier rows a score can depend on."""
    return FIT_ROWS + REFIT_ROWS + window


@functools.cache
def _tail_table(device: torch.device) -> torch.Tensor:
    steps = range(-_MOST_Z * _STEPS_PER_Z, _MOST_Z * _STEPS_PER_Z + 2)
    tails = (math.erfc(step / _STEPS_PER_Z / 1.4142) / 2 for step in steps)
    scores = [min(1.0, max(0.0, math.log(1e-10 + tail) / math.log(1e-10))) for tail in tails]
    # Rounded, since math libraries differ in the last bit.
    return torch.tensor([round(score * 2**30) / 2**30 for score in scores], dtype=torch.float64, device=device)


def tail_score(z: torch.Tensor) -> torch.Tensor:
    """ln(1e-10 + q) / ln(1e-10), where q is the normal tail beyond z."""
    place = (z.clamp(-_MOST_Z, _MOST_Z) + _MOST_Z) * _STEPS_PER_Z
    table, step = _tail_table(z.device), place.long()
    return table[step] + (table[step + 1] - table[step]) * (place - step)


def _sums_before(counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(-1, dtype=torch.int64), (1, 0))


def z_scores(
    raw: torch.Tensor, changed: torch.Tensor, seen: torch.Tensor, probation: torch.Tensor, window: int
) -> torch.Tensor:
    """Deviations above the fitted mean, for each new row: [series, rows].

    raw, changed: [series, history_rows(window) + rows], 0 before a series starts: the raw anomaly in RAW_ONE,
    and whether the value differs from the one before. seen, probation: [series, 1].
    """
    history = history_rows(window)
    numbers = torch.arange(-history, raw.shape[1] - history, device=raw.device) + seen
    totals = torch.nn.functional.pad(raw.cumsum(1, dtype=torch.int64), (window, 0))
    recent = (totals[:, window:] - totals[:, :-window]) * window // (numbers + 1).clamp(1, window)

    numbers = numbers[:, history:]
    fitted_at = torch.maximum(numbers // REFIT_ROWS * REFIT_ROWS, probation).minimum(numbers)
    first = torch.maximum(fitted_at - FIT_ROWS, probation // 2).minimum(fitted_at)
    start, end = first - seen + history, fitted_at - seen + history

    def fitted_sum(counts: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        sums = _sums_before(counts)
        return (sums.gather(1, end) - sums.gather(1, start)).double()

    count, one = (end - start).clamp(min=1).double(), RAW_ONE * window
    mean = fitted_sum(recent, start) / (count * one)
    variance = fitted_sum(recent * recent, start) / (count * one * one) - mean * mean
    # Libraries' square roots differ in the last bit. That of a whole number, rounded, does not.
    deviation = (variance.clamp(min=_LEAST_VARIANCE) * _DEVIATION_ONE**2).round().sqrt().round()
    z = (divide(recent[:, history:].double(), one) - mean.clamp(min=_LEAST_MEAN)) * _DEVIATION_ONE / deviation
    # Values that never moved say nothing about what is usual.
    return torch.where((numbers >= probation) & (fitted_sum(changed, start + 1) > 0), z, 0)
