"""Runs of high scores as single events."""

from dataclasses import dataclass

import numpy as np

from hybrid.anomaly.files.sheet import Series, Sheet

LEAST_SCORE = 0.25  # a chance of about 3 in 1,000
_QUIET_ROWS = 24  # end an event. One surprise lifts the scores of ten rows, and its echoes a few more.


@dataclass(frozen=True)
class Event:
    sheet: Sheet
    series: Series
    first: int  # rows of the table
    peak: int
    last: int
    score: float
    weight: float  # the sum of its scores, to rank the many that peak at 1

    def time(self, row: int) -> str | None:
        return self.sheet.time_texts[row] if self.sheet.time_texts else None


def find_events(sheet: Sheet, series: Series) -> list[Event]:
    rows = series.new_rows[series.learning :]
    scores = sheet.scores[series.column][rows]
    high = np.flatnonzero(scores >= LEAST_SCORE)
    events = []
    for run in np.split(high, np.flatnonzero(np.diff(high) > _QUIET_ROWS) + 1) if len(high) else []:
        peak = run[scores[run].argmax()]
        first, top, last = rows[[run[0], peak, run[-1]]].tolist()
        events.append(Event(sheet, series, first, top, last, float(scores[peak]), float(scores[run].sum())))
    return events


def ranked(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (-event.score, -event.weight))
