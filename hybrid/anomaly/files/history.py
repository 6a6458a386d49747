"""What a state remembers of one series' rows, to tell those that it has scored from those that it has not."""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hybrid.anomaly.files.events import QUIET_ROWS
from hybrid.anomaly.files.sheet import Series, Sheet

TAIL = 24  # rows of a series by which an overlapping file is recognised
MARK = 13  # characters a row in the tail
_MOST_ROWS = 1 << 16  # that are remembered of one series
_MOST_ROWS_IN_ALL = 1 << 21  # they go into the header of a safetensors file, which may have 100 MB
_POINT = np.dtype("<c16")


def points(sheet: Sheet, series: Series, rows: np.ndarray) -> np.ndarray:
    """Each row's time and value as one complex number, which numpy can look up. Infinity stands for none."""
    pairs = np.stack([sheet.times.order[rows], sheet.values[series.column][rows]], axis=1)
    return np.where(np.isnan(pairs), np.inf, pairs).view(np.complex128).ravel()


def marks(sheet: Sheet, series: Series, rows: np.ndarray) -> str:
    """A mark for each row, from its time and value however they are spelled. Spaces keep matches aligned."""
    times = np.where(np.isnan(sheet.times.order[rows]), sheet.times.wall_clock[rows], sheet.times.order[rows])
    pairs = zip(times.tolist(), sheet.values[series.column][rows].tolist(), strict=True)
    return "".join(hashlib.sha256(repr(pair).encode()).hexdigest()[: MARK - 1] + " " for pair in pairs)


@dataclass
class History:
    values: int = 0  # scored so far, which is what probation counts
    tail: str = ""  # marks of the last rows
    newest: float | None = None
    horizon: float | None = None  # rows up to this time may have been forgotten
    quiet: int = QUIET_ROWS  # a pipe's rows since its last alarm
    parts: list[np.ndarray] = field(default_factory=list)  # of `recent`

    @property
    def recent(self) -> np.ndarray:
        """The `points` of the last rows."""
        if len(self.parts) != 1:
            self.parts = [np.concatenate([np.zeros(0, _POINT), *self.parts])]
        return self.parts[0]

    def is_beyond_horizon(self, times: np.ndarray) -> np.ndarray:
        return times <= (-np.inf if self.horizon is None else self.horizon)

    def add(self, sheet: Sheet, series: Series, remember_rows: bool) -> None:
        """Enters the series' new rows."""
        rows = series.new_rows
        times = sheet.times.order[rows]
        if len(times := times[~np.isnan(times)]):
            if series.first_new and self.newest is not None and times.min() < self.newest:
                self.tail, rows = "", series.in_order  # as the next file will have them
            self.newest = float(times.max() if self.newest is None else max(times.max(), self.newest))
        self.tail = (self.tail + marks(sheet, series, rows[-TAIL:]))[-TAIL * MARK :]
        if remember_rows:
            self.parts.append(points(sheet, series, series.new_rows[-_MOST_ROWS:]))
            self._forget(sheet.times.order[series.new_rows[:-_MOST_ROWS]])

    def _forget(self, times: np.ndarray) -> None:
        if len(times := times[np.isfinite(times)]):
            self.horizon = float(times.max() if self.horizon is None else max(times.max(), self.horizon))

    def to_notes(self, series: int) -> dict[str, Any]:
        """Forgets the oldest rows, so that this many `series` fit."""
        forgotten, kept = np.split(self.recent, [-min(_MOST_ROWS, _MOST_ROWS_IN_ALL // series)])
        self._forget(forgotten.real)
        self.parts = [kept.astype(_POINT)]
        notes = {name: value for name, value in vars(self).items() if name != "parts"}
        return notes | {"recent": base64.b64encode(self.parts[0].tobytes()).decode()}

    @classmethod
    def from_notes(cls, recent: str, **notes: Any) -> Self:
        return cls(**notes, parts=[np.frombuffer(base64.b64decode(recent), _POINT)])
