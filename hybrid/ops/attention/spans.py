"""Which tokens see which, as a few integers a token in place of a mask.

Query i sees key j if j <= i < spans[STOP, j]. The other rows follow from that one, and let a kernel skip work.
"""

import numpy as np

# FIRST: a query sees no key before it. CLEAR: a query sees every key from there to itself.
# The orders list the blocks of BLOCK tokens, those with the most work first, so that no long one starts last.
STOP, FIRST, CLEAR, QUERY_ORDER, KEY_ORDER = range(5)
ROWS = 5
BLOCK = 128


def spans_of(sample: np.ndarray, place: np.ndarray, visible: np.ndarray, window: int | None) -> np.ndarray:
    """`sample` numbers each token's sample and `place` its column in the batch; both ascend.

    A query sees the `visible` keys of its sample that are fewer than `window` columns behind it.
    """
    count = len(sample)
    index, extent = np.arange(count), int(place.max(initial=0)) + 1
    reach = extent if window is None else min(window, extent)
    line = sample.astype(np.int64) * 2 * extent + place  # samples lie further apart on it than any reach
    spans = np.zeros((ROWS, count), np.int32)
    spans[STOP] = np.where(visible, np.searchsorted(line, line + reach), index)
    spans[FIRST] = np.searchsorted(line, line - reach, side="right")
    spans[CLEAR] = np.maximum(spans[FIRST], np.maximum.accumulate(np.where(visible, 0, index + 1)))
    if count:
        starts = index[::BLOCK]
        keys, queries = np.minimum.reduceat(spans[FIRST], starts), np.maximum.reduceat(spans[STOP], starts)
        spans[QUERY_ORDER, : len(starts)] = np.argsort(keys - starts, kind="stable")
        spans[KEY_ORDER, : len(starts)] = np.argsort(starts - queries, kind="stable")
    return spans
