"""The reference of novelty/nearest.ptx and views.ptx: each view's distance, and the evidence that it is unusual."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hybrid.anomaly.novelty import layout
from hybrid.anomaly.novelty.layout import BLOCK_ROWS, BLOCKS, INFINITE_WORD, NO_DISTANCE, WIDTHS

_VIEW_WIDTHS = np.array(layout.VIEW_WIDTHS)[:, None]
_WIDEST = WIDTHS[-1]


def _words(distances: np.ndarray) -> np.ndarray:
    return (distances.view(np.uint64) >> np.uint64(32)).astype(np.int64)


def _floats(words: np.ndarray) -> np.ndarray:
    return (np.maximum(words, 0).astype(np.int64) << 32).view(np.float64)


def nearest(signal: np.ndarray, minutes: np.ndarray, now: np.ndarray, lags: int) -> np.ndarray:
    """[12, rows]: the least sum of absolute differences from an earlier window, among all, daily and recent ones.

    `signal` and `minutes` end with the rows, after a history's length of earlier ones.
    """
    rows = len(now)
    shifted = sliding_window_view(signal[-(rows + _WIDEST - 1 + lags) :], lags + 1)  # the lag falls along a row
    sums = np.subtract(shifted[:, -1:], shifted[:, :-1])
    np.abs(sums, out=sums)
    ages = now[:, None] - sliding_window_view(minutes[-(rows + lags) : -1], lags)
    slack = layout.DAILY_SLACK
    daily = np.flatnonzero((ages >= layout.DAILY_LEAST_AGE) & ((ages + slack) % layout.DAY_MINUTES <= 2 * slack))
    daily_rows, daily_places = np.divmod(daily, lags)
    found = np.full((3, len(WIDTHS), rows), np.inf)
    for index, width in enumerate(WIDTHS):
        if step := width // 4:  # four sums of the width before, the latest first
            parts = [sums[(3 - part) * step : len(sums) - part * step] for part in range(4)]
            sums = parts[0] + parts[1]
            sums += parts[2]
            sums += parts[3]
        apart = sums[-rows:, : lags - width + 1]  # windows do not overlap
        found[0, index] = np.fmin.reduce(apart, 1, initial=np.inf)
        kept = daily_places < apart.shape[1]
        np.fmin.at(found[1, index], daily_rows[kept], apart[daily_rows[kept], daily_places[kept]])
        found[2, index] = np.fmin.reduce(apart[:, max(0, lags - layout.RECENT_LAGS) :], 1, initial=np.inf)
    return found.reshape(-1, rows)


def window_sums(series: np.ndarray, rows: int, widths: tuple[int, ...]) -> np.ndarray:
    """[widths, rows], each added from the latest value back."""
    windows = sliding_window_view(series[-(rows + widths[-1] - 1) :], widths[-1])[:, ::-1]
    return np.add.accumulate(windows, 1).T[np.array(widths) - 1]


def of_all_views(
    signal: np.ndarray, minutes: np.ndarray, now: np.ndarray, raws: np.ndarray, means: np.ndarray, floors: np.ndarray,
    age: int,
) -> np.ndarray:  # fmt: skip
    """[views, rows], as words. `age` is that of the first row."""
    rows = len(now)
    excess = window_sums(signal, rows, WIDTHS) - np.array(WIDTHS)[:, None] * means
    levels = [np.where(excess == np.inf, excess, np.where(side > 0, side, 0)) for side in (excess, -excess)]
    surprise = window_sums(raws, rows, layout.VIEW_WIDTHS[layout.FIRST_HTM_VIEW :])
    lags = min(max(age + rows, _WIDEST), layout.LAGS)  # longer ones reach no value
    words = _words(np.concatenate([nearest(signal, minutes, now, lags), *levels, surprise]))
    limits = _VIEW_WIDTHS * floors
    limits[layout.FIRST_HTM_VIEW :] = 0
    return np.where(words >= INFINITE_WORD, NO_DISTANCE, np.where(_floats(words) > limits + layout.TINIEST, words, 0))


def evidence(words: np.ndarray, maxima: np.ndarray, age: int) -> np.ndarray:
    """[views, rows], in EVIDENCE_ONE, for rows of one block. It enters their distances in `maxima`."""
    ages, block = age + np.arange(words.shape[1]), age // BLOCK_ROWS
    unfinished = block - (ages - _VIEW_WIDTHS + 1) // BLOCK_ROWS  # blocks back that the window still reaches
    counted = ((block - np.arange(BLOCKS)) % BLOCKS > unfinished[:, :, None]) & (maxima >= 0)[:, None]
    terms = np.fmin(_floats(maxima)[:, None] * (1 / _floats(words))[:, :, None], 1)
    for _ in range(3):
        terms *= terms
    sums = ((terms * layout.TERM_ONE).astype(np.int32) * counted).sum(2)
    blocks = counted.sum(2)
    found = layout.EVIDENCE_ONE / (1 + sums / layout.TERM_ONE + layout.FEW_BLOCKS / blocks)
    before = maxima[:, block % BLOCKS] if age % BLOCK_ROWS else NO_DISTANCE
    maxima[:, block % BLOCKS] = np.maximum(before, words.max(1))
    return np.where(words > 0, found, 0).astype(np.int64)
