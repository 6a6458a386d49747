"""Runs of high scores as single events."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid.anomaly.files.sheet import Series, Sheet
from hybrid.anomaly.results import in_words

ROW_FIELDS = ("series", "column", "time", "line", "value")
QUIET_ROWS = 24  # end an event. One surprise lifts the scores of ten rows, and its echoes a few more.


class Thresholds(NamedTuple):
    """The least scores."""

    listed: float = 0.25
    alarm: float = 0.5

    @classmethod
    def of(cls, threshold: float | None) -> Self:
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"--threshold is a score above 0 and up to 1, not {threshold}")
        # Scores are float32, and one that is written as 0.3 must reach a threshold of 0.3.
        return cls() if threshold is None else cls(*[float(np.float32(threshold))] * 2)


@dataclass(frozen=True)
class Event:
    sheet: Sheet
    series: Series
    first: int  # rows of the table
    peak: int
    last: int
    score: float
    weight: float  # the sum of its scores, to rank the many that peak at 1


def describe_row(sheet: Sheet, series: Series, row: int, time: str | None) -> dict[str, Any]:
    value = float(sheet.values[series.column][row])
    fields = series.label, series.column, time, int(sheet.table.lines[row]), None if math.isnan(value) else value
    return dict(zip(ROW_FIELDS, fields, strict=True))


def reason_at(sheet: Sheet, series: Series, row: int) -> str:
    return in_words(int(sheet.reasons[series.column][row]))


def high_rows(sheet: Sheet, series: Series, least: float) -> np.ndarray:
    """The places among the series' new rows that score `least` or more after the probation."""
    return series.learning + np.flatnonzero(sheet.scores[series.column][series.new_rows[series.learning :]] >= least)


def find_events(sheet: Sheet, series: Series, least: float) -> list[Event]:
    high, events = high_rows(sheet, series, least), []
    for run in np.split(high, np.flatnonzero(np.diff(high) > QUIET_ROWS) + 1) if len(high) else []:
        rows = series.new_rows[run]
        scores = sheet.scores[series.column][rows].astype(np.float64)
        first, peak, last = rows[[0, scores.argmax(), -1]].tolist()
        events.append(Event(sheet, series, first, peak, last, float(scores.max()), float(scores.sum())))
    return events


def ranked(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (-event.score, -event.weight))
