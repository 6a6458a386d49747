"""The reference of novelty/encode.ptx: from one series' values to its signal, its outages and HTM's columns."""

import math
import sys
from types import SimpleNamespace as Encoder

import numpy as np

from hybrid.anomaly.novelty import layout
from hybrid.anomaly.novelty.layout import FADE, LARGEST
from hybrid.anomaly.results import Reason

_GROUPS = np.arange(layout.ACTIVE)


def encode(
    state: np.ndarray, values: np.ndarray, seconds: np.ndarray, rows: np.ndarray, columns: np.ndarray,
    score: np.ndarray, flags: np.ndarray,
) -> int:  # fmt: skip
    """Fills `rows` and `columns` from the front, one for each value that is present, and returns their count."""
    own, count = layout.record(layout.ENCODER, state), 0
    for place, (value, given) in enumerate(zip(values.tolist(), seconds.tolist(), strict=True)):
        now = given if math.isfinite(given) else -math.inf
        silence = now - own.last_seconds
        overdue = _is_overdue(own, silence)
        starts_outage = overdue and not own.in_outage
        own.rows_seen += 1
        if not math.isfinite(value):
            flags[:, place] = 1, Reason.OUTAGE * overdue
            own.missed += own.values_seen > 0
            if overdue:
                score[place], own.in_outage = layout.OUTAGE_SCORE * (1 if starts_outage else 0.5), 1.0
            continue
        _learn_pace(own, silence)
        signal = _signal(own, _clamped(value, LARGEST))
        floor = (abs(signal) + abs(own.last_signal)) * layout.ROUNDING
        rows[count] = signal, now, own.age, place, floor, own.age >= own.probation, own.counter, starts_outage
        columns[count] = (
            _GROUPS * layout.GROUP_COLUMNS + (_bucket(own, signal) + _GROUPS) // layout.ACTIVE % layout.GROUP_COLUMNS
        )
        own.last_signal, own.last_seconds = signal, now if now > -math.inf else math.inf
        own.age, own.values_seen, count = own.age + 1, own.values_seen + 1, count + 1
    state[:] = list(vars(own).values())
    return count


def _clamped(value: float, limit: float) -> float:
    return max(-limit, min(limit, value)) + 0.0  # no negative zero, on which min and max differ between devices


def _is_overdue(own: Encoder, silence: float) -> bool:
    if own.values_seen < max(own.probation, 1):
        return False
    if silence > 0 and own.usual_seconds > 0:
        return silence > layout.OVERDUE * own.usual_seconds
    return own.missed + 1 > layout.OVERDUE * own.usual_rows


def _learn_pace(own: Encoder, silence: float) -> None:
    def usual(before: float, gap: float) -> float:
        """An outage at most doubles it: the next one is reported too, and a nightly one soon is not."""
        return max(before * FADE, gap if own.values_seen < own.probation or not before else min(gap, 2 * before))

    own.usual_rows, own.missed, own.in_outage = usual(own.usual_rows, own.missed + 1), 0.0, 0.0
    if silence > 0:
        own.usual_seconds, own.interval = usual(own.usual_seconds, silence), silence


def _signal(own: Encoder, value: float) -> float:
    """The value, or a counter's rate. A series that changes between the two starts anew."""
    last, own.last_value = own.last_value if own.values_seen else value, value
    own.rises, own.falls = own.rises * FADE + (value > last), own.falls * FADE + (value < last)
    if own.counter:
        counter = own.falls * layout.RISES_TO_STAY <= own.rises
    else:
        counter = own.rises >= layout.LEAST_RISES and own.falls * layout.RISES_TO_START <= own.rises
    if counter != own.counter:
        own.counter, own.age = float(counter), 0.0
    if not counter:
        return value
    was_reset = 0 <= value < last * 0.5  # what it counted before the reset is unknown
    return own.last_signal if was_reset else _clamped((value - last) / own.interval, LARGEST)


def _bucket(own: Encoder, signal: float) -> int:
    """The resolution follows the range of the last one or two histories, in powers of two so that it seldom moves."""
    if own.age % layout.HISTORY == 0:
        own.older_low, own.older_high = (own.low, own.high) if own.age else (signal, signal)
        own.low = own.high = signal
    own.low, own.high = min(own.low, signal), max(own.high, signal)
    span = max(max(own.high, own.older_high) - min(own.low, own.older_low), 0 if own.counter else own.known_range)
    if span < sys.float_info.min:
        return 0
    unit = math.ldexp(0.5, math.frexp(span)[1])
    return math.floor(_clamped(signal / unit * layout.BUCKETS, layout.MOST_BUCKET))
