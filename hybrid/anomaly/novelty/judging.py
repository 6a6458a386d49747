"""The reference of novelty/score.ptx and verdict.ptx: from one series' encoded rows to scores and reasons."""

import math
from types import SimpleNamespace as Record

import numpy as np

from hybrid.anomaly.novelty import distances, layout
from hybrid.anomaly.novelty.layout import BLOCK_ROWS, FADE, HISTORY, PRODUCTS, RAWS, THRESHOLD
from hybrid.anomaly.results import OF_RATE, Reason

_LAGS = np.arange(layout.TEST_LAGS)
_KINDS = np.arange(0, layout.VIEWS, len(layout.WIDTHS))
_AGE = layout.ROW.index("age")


def score(
    tally: np.ndarray, history: np.ndarray, minutes: np.ndarray, maxima: np.ndarray, rows: np.ndarray,
    anomalies: np.ndarray, scores: np.ndarray, reasons: np.ndarray,
) -> None:  # fmt: skip
    """Writes the score and the raw anomaly, and the reason, at each row's place."""
    starts = [0, *(1 + np.flatnonzero(rows[1:, _AGE] % BLOCK_ROWS == 0)).tolist()]
    with np.errstate(all="ignore"):  # what is absent is infinite
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            block, raws = [layout.record(layout.ROW, row) for row in rows[start:stop]], anomalies[start:stop]
            if not block[0].age:
                tally[:], history[:], maxima[:] = 0, np.inf, layout.NO_DISTANCE
            own = layout.record(layout.TALLY, tally)
            means, fours, words = _measure(own, tally[RAWS], history, minutes, block, raws)
            by_kind = np.add.reduceat(distances.evidence(words, maxima, int(block[0].age)), _KINDS).T
            for row, mean, four, raw, kinds in zip(block, means, fours, raws, by_kind, strict=True):
                evidence, (size, lasting) = int(kinds.sum()) / layout.EVIDENCE_ONE, _sizes(own, row, mean, four)
                weight = row.judged / _strictness(own, tally[PRODUCTS])
                _learn_dependence(own, tally[PRODUCTS], row.signal > mean)
                strength = (evidence + layout.SIZE_GAIN * min(size, layout.MOST_SIZE)) * weight
                found = _verdict(own, row, strength, (evidence + (size + lasting) * 0.5) * weight)
                kinds *= layout.FAR_WEIGHTS if size >= layout.FAR_SIZE else layout.NEAR_WEIGHTS
                reason = 1 + kinds.argmax() + OF_RATE * row.counter if evidence * weight else 0
                if row.after_outage and found < layout.OUTAGE_SCORE:
                    found, reason = layout.OUTAGE_SCORE, Reason.OUTAGE
                scores[:, int(row.place)], reasons[int(row.place)] = (found, raw), reason
            tally[: len(layout.TALLY)] = list(vars(own).values())


def _continued(ring: np.ndarray, age: int, new: np.ndarray) -> np.ndarray:
    """The ring in order of age and then `new`, which also enters the ring."""
    joined = np.concatenate([ring[age % len(ring) :], ring[: age % len(ring)], new.astype(ring.dtype)])
    ring[(age + np.arange(len(new)))[-len(ring) :] % len(ring)] = new[-len(ring) :]
    return joined


def _measure(
    own: Record, last_raws: np.ndarray, history: np.ndarray, minutes: np.ndarray, block: list[Record], raws: np.ndarray
) -> tuple[list[float], list[float], np.ndarray]:
    """At each row, the mean of the history, the sum of the last four values, and the views' distances."""
    age, means = int(block[0].age), []
    signal = _continued(history, age, np.array([row.signal for row in block]))
    for row, oldest in zip(block, signal[: len(block)].tolist(), strict=True):
        own.total = own.total - (oldest if row.age >= HISTORY else 0) + row.signal
        own.fresh_total += row.signal
        if row.age % HISTORY == HISTORY - 1:  # drops the rounding that a huge value has left
            own.total, own.fresh_total = own.fresh_total, 0.0
        means.append(own.total / min(row.age + 1, HISTORY))
    unknown = layout.UNKNOWN_MINUTE
    now = np.array([math.floor(row.seconds / 60) % unknown if row.seconds > -math.inf else -1 for row in block], "i")
    stamps = _continued(minutes, age, np.where(now < 0, unknown, now))
    floors = np.array([row.floor for row in block])
    words = distances.of_all_views(signal, stamps, now, _continued(last_raws, age, raws), np.array(means), floors, age)
    return means, distances.window_sums(signal, len(block), (4,))[0].tolist(), words


def _sizes(own: Record, row: Record, mean: float, four: float) -> tuple[float, float]:
    """How far the value and the last four are from the mean, in mean deviations of the last one or two histories."""
    place, deviation = row.age % HISTORY, abs(row.signal - mean)
    if not place:
        own.older_deviations, own.deviations = own.deviations, 0.0
    own.deviations += deviation
    usual = (own.deviations + own.older_deviations) / (place + 1 + min(row.age - place, HISTORY))
    usual, lasting = usual + row.floor + layout.TINIEST, abs(four * 0.25 - mean) if four < math.inf else 0.0
    return deviation / usual, min(lasting / usual, layout.LARGEST)


def _strictness(own: Record, products: np.ndarray) -> float:
    """Where values are independent, every view sees the same one draw, and a long tail would often alarm."""
    terms = np.fmin(products * products * own.weight / (own.spread * own.spread), layout.TEST_LIMIT)
    terms[0] *= layout.FIRST_LAG_WEIGHT
    if (terms * layout.TEST_ONE).astype(np.int64).sum() >= layout.TEST_LIMIT * layout.TEST_ONE:
        return 1.0
    return min(layout.LEAST_STRICTNESS + layout.SKEW_GAIN * abs(own.above / own.weight - 0.5), layout.MOST_STRICTNESS)


def _learn_dependence(own: Record, products: np.ndarray, above: bool) -> None:
    own.weight, own.above = own.weight * FADE + 1, own.above * FADE + above
    share, signs = own.above / own.weight, int(own.signs)
    centred = above - share
    products[:] = products * FADE + centred * ((signs >> _LAGS & 1) - share)
    own.spread, own.signs = own.spread * FADE + centred * centred, (signs << 1 | above) % (1 << layout.TEST_LAGS)


def _verdict(own: Record, row: Record, strength: float, rank: float) -> float:
    """Alarms score from 0.5, the rows that only repeat one from 0.25, and the rest less. `rank` orders each band."""
    expired = row.seconds - own.alarm_seconds > layout.QUIET_SECONDS
    quiet = own.quiet_rows > (layout.QUIET_ROWS - layout.LEAST_QUIET_ROWS if expired else 0)
    alarm = strength >= THRESHOLD and (not quiet or rank >= own.peak * layout.ESCALATION)
    own.quiet_rows, own.peak = max(own.quiet_rows - 1, 0), max(own.peak, rank if strength >= THRESHOLD else 0)
    if alarm:
        own.quiet_rows, own.peak = layout.QUIET_ROWS, rank
        own.alarm_seconds = row.seconds if row.seconds > -math.inf else math.inf
    share = min(rank / (rank + layout.HALF_RANK), layout.MOST_SHARE)
    return (share + (strength >= THRESHOLD)) * (0.5 if alarm else 0.25)
