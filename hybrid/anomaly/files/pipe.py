"""`hybrid detect -`: scores rows as they arrive, and writes each result at once."""

import copy
import functools
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from hybrid.anomaly.files import detectors, guarding, overlap, places
from hybrid.anomaly.files.events import QUIET_ROWS, Thresholds, high_rows
from hybrid.anomaly.files.ledger import Source
from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.pipe_reading import read_sheets
from hybrid.anomaly.files.pipe_writing import Alarm, PipeWriter
from hybrid.anomaly.files.scoring import named_series, score
from hybrid.anomaly.files.sheet import Sheet
from hybrid.anomaly.files.stopping import StoppableInput, Stopped
from hybrid.runtime.devices import chosen_device

_SECONDS_BETWEEN_SAVES = 60
_REMEMBERED_NOTES = 4096


class Ending(NamedTuple):
    alarms: int
    signal: int | None  # that stopped it


def follow(
    stream: io.BufferedIOBase,
    output: BinaryIO,
    note: Callable[[str], None],
    reading: Reading,
    model: Model,
    *,
    events: bool = False,
    as_json: bool = False,
    state: Path | None = None,
    threshold: float | None = None,
    device: str | None = None,
) -> Ending:
    """Results are written before the state is saved, so a kill may repeat some but loses none."""
    least = Thresholds.of(threshold).alarm
    chosen_device(device)
    places.check_targets([], [state] if state else [])
    note = functools.lru_cache(_REMEMBERED_NOTES)(note)  # most would come again with every row
    with guarding.sole_use(state) as recovery, StoppableInput(stream) as pipe:
        for message in recovery:
            note(message)
        run, writer, count = _Run(state, model, device), None, 0
        sheets = read_sheets(pipe.chunks(), run.source, reading, note)
        while True:
            try:
                sheet = next(sheets)
            except (StopIteration, Stopped):
                run.save()
                return Ending(count, pipe.signal)
            except (ValueError, OSError):  # bad input has not touched the models
                run.save()
                raise
            writer = writer or PipeWriter(sheet, events, as_json)
            run.score(sheet)
            count += len(alarms := _alarms(sheet, run.source, least))
            lines = b"".join(writer.lines(sheet, alarms))
            for message in sheet.table.notes:
                note(message)
            output.write(lines)
            output.flush()
            run.save(after_seconds=_SECONDS_BETWEEN_SAVES)


class _Run:
    def __init__(self, state: Path | None, model: Model, device: str | None) -> None:
        self._state, self._saved_at, self._unsaved = state, time.monotonic(), False
        self._detector, self._ledger = detectors.resume(state, model, device)
        self._name, self.source = self._ledger.source_of(places.PIPE, alone=True)
        self._earlier = copy.deepcopy(self.source.series)

    def score(self, sheet: Sheet) -> None:
        table, source = sheet.table, self.source
        self._ledger.introduce(self._name, source, sheet)
        overlap.mark_replayed(sheet, self._earlier)
        if len(late := overlap.late_rows(sheet, source.series)):
            table.note(f"the time goes back in {table.spans(late)}; rows are scored as they come")
        source.enter(sheet, self._ledger.model.probation or 0, remember_rows=self._state is not None)
        if named := named_series(self._name, sheet):
            with detectors.memory_for(self._detector, detectors.count_with(self._detector, list(named))):
                detectors.with_series(self._detector, dict.fromkeys(named, 0), None, None)
                score(self._detector, named, keep_models=True, track=lambda items, description: items)
        if named and sheet.new.any():
            source.latest, self._unsaved = str(places.PIPE), True

    def save(self, after_seconds: float = 0) -> None:
        if self._state and self._unsaved and time.monotonic() - self._saved_at >= after_seconds:
            memory = detectors.memory_for(self._detector, detectors.count_with(self._detector, []))
            with memory, guarding.all_or_none(self._state) as staging:
                detectors.save(self._detector, self._ledger, staging.draft(self._state))
            self._saved_at, self._unsaved = time.monotonic(), False


def _alarms(sheet: Sheet, source: Source, least: float) -> list[Alarm]:
    """The rows that start an event. Its peak and its end are not known yet."""
    alarms = []
    for series in sheet.series:
        history, high = source.series[series.key], high_rows(sheet, series, least)
        last = -1 - history.quiet
        alarms += [(row, series) for row in series.new_rows[high[np.diff(high, prepend=last) > QUIET_ROWS]].tolist()]
        history.quiet = min(QUIET_ROWS, len(series.new_rows) - 1 - int(high[-1] if len(high) else last))
    return sorted(alarms, key=lambda alarm: alarm[0])
