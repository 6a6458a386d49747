"""The sizes, settings and state that the reference and the PTX both read. Saved detectors depend on all of them."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from hybrid.anomaly.interface import State

HISTORY = 4096  # values
WIDTHS = (1, 4, 16, 64)  # of the windows
LAGS = HISTORY - WIDTHS[-1]
RECENT_LAGS = 320
DAY_MINUTES, DAILY_SLACK, DAILY_LEAST_AGE = 1440, 60, 720
UNKNOWN_MINUTE = 1 << 30  # later than every minute, so never an earlier day

# A view is one distance at one width. Four each are nearest, daily, recent, high and low, and two are HTM's.
VIEW_WIDTHS = (*WIDTHS * 5, 4, 16)
VIEWS, FIRST_LEVEL_VIEW, FIRST_LOW_VIEW, FIRST_HTM_VIEW = len(VIEW_WIDTHS), 12, 16, 20
# Of each kind's evidence, in choosing the reason, so that the plainest words win: near the mean, and far from it.
NEAR_WEIGHTS, FAR_WEIGHTS, FAR_SIZE = (3, 2, 2, 2, 2, 2), (3, 2, 2, 5, 5, 2), 3.0
BLOCK_ROWS, BLOCKS = 32, 256  # a view remembers its largest distance in each block
# A distance is kept as the high word of its float64, which orders as it does.
NO_DISTANCE, INFINITE_WORD = -1, 0x7FF00000
TERM_ONE, EVIDENCE_ONE = 2.0**20, 2.0**24  # terms are cut to whole numbers, so the order of their sums is free
FEW_BLOCKS = 6.0  # a record among few blocks says little
SIZE_GAIN, MOST_SIZE = 0.1, 10.0  # what a value's distance from the mean adds, in mean deviations
THRESHOLD = 2.9  # of the summed evidence
HALF_RANK, MOST_SHARE = 10.0, 0.9999  # put a score in the middle of its band, and at its top
QUIET_ROWS, LEAST_QUIET_ROWS, QUIET_SECONDS, ESCALATION = 128.0, 4.0, 16 * 3600.0, 1.5

# Ljung and Box's test, on whether each value is above the mean. Dependence shows first in neighbours.
TEST_LAGS, FIRST_LAG_WEIGHT, TEST_LIMIT, TEST_ONE = 32, 4.0, 80.0, 1024.0
LEAST_STRICTNESS, SKEW_GAIN, MOST_STRICTNESS = 1.35, 6.0, 2.5

FADE = 1 - 2.0**-13  # a row
LARGEST = 1e300  # so that no sum overflows
ROUNDING, TINIEST = 2.0**-34, 1e-300  # a smaller distance, relative and absolute, is 0
LEAST_RISES, RISES_TO_START, RISES_TO_STAY = 16.0, 64.0, 16.0  # of a counter; the last two for each fall
OVERDUE, OUTAGE_SCORE = 4.0, 0.75
ACTIVE, GROUP_COLUMNS, BUCKETS, MOST_BUCKET = 8, 32, 32.0, 2.0**60  # HTM's input

# Records of float64. Times that are unknown are inf in a state, and -inf in a row, so that a difference is -inf.
# The kernels move some neighbouring fields in pairs.
ENCODER = (
    "rows_seen", "values_seen", "probation", "known_range", "age", "last_value", "last_seconds", "interval",
    "last_signal", "rises", "falls", "counter", "missed", "usual_rows", "usual_seconds", "in_outage", "low", "high",
    "older_low", "older_high",
)  # fmt: skip
ROW = ("signal", "seconds", "age", "place", "floor", "judged", "counter", "after_outage")
TALLY = (
    "total", "fresh_total", "weight", "above", "signs", "spread", "quiet_rows", "peak", "deviations",
    "older_deviations", "alarm_seconds",
)  # fmt: skip
RAWS, PRODUCTS = slice(16, 32), slice(32, 32 + TEST_LAGS)  # follow TALLY: HTM's last anomalies, and the test's sums

SHAPES: dict[str, tuple[Any, ...]] = {
    "encoder": (torch.float64, len(ENCODER)),
    "tally": (torch.float64, PRODUCTS.stop),
    "history": (torch.float64, HISTORY),  # at age % HISTORY, as are the minutes; inf where there is none yet
    "minutes": (torch.int32, HISTORY),
    "maxima": (torch.int32, VIEWS, BLOCKS),
}


def record(names: tuple[str, ...], numbers: np.ndarray) -> SimpleNamespace:
    """The first `numbers` as Python floats, by name."""
    return SimpleNamespace(**dict(zip(names, numbers.tolist(), strict=False)))


def new_state(ranges: list[list[float] | None], probations: list[int], device: torch.device) -> State:
    """The rest is cleared at a series' first value."""
    state = {
        key: torch.zeros(len(ranges), *shape, dtype=dtype, device=device) for key, (dtype, *shape) in SHAPES.items()
    }
    known = [min(pair[1] - pair[0], LARGEST) if pair else 0.0 for pair in ranges]
    for name, value in dict(probation=probations, known_range=known, last_seconds=math.inf, interval=1.0).items():
        state["encoder"][:, ENCODER.index(name)] = torch.tensor(value, dtype=torch.float64, device=device)
    return state
