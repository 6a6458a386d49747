"""Feeds the new rows of all series to one detector, side by side."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hybrid.anomaly.files.sheet import Series, Sheet
from hybrid.anomaly.interface import Detector

Track = Callable[[Sequence[Any], str], Iterable[Any]]

# Cells in one call, padding included, and the most rows of one series: about a second's work at most.
_CPU_CHUNK = (1 << 10, 1 << 10)
_GPU_CHUNK = (1 << 22, 1 << 15)


def named_series(source: str, sheet: Sheet) -> dict[str, tuple[Sheet, Series]]:
    """By the names that they have in the detector."""
    return {f"{source} {series.key}": (sheet, series) for series in sheet.series}


def score(detector: Detector, named: dict[str, tuple[Sheet, Series]], keep_models: bool, track: Track) -> None:
    """Fills the sheets' scores. Unless `keep_models`, series that have ended leave the detector."""
    for sheet, series in named.values():
        if series.column not in sheet.scores:
            sheet.raw[series.column], sheet.scores[series.column] = np.full((2, len(sheet.new)), np.nan, np.float32)
            sheet.reasons[series.column] = np.zeros(len(sheet.new), np.uint8)
    lengths = {name: len(series.new_rows) for name, (_, series) in named.items()}
    steady = detector.measures_intervals
    for start, stop in track(_chunks(detector, list(lengths.values()), keep_models), "scoring"):
        names = detector.names
        ended = [name for name in names if lengths.get(name, 0) <= start]
        if not keep_models and 2 * len(ended) >= len(names):  # removing copies the others, so wait for half
            detector.remove(ended)
            names = detector.names
        values, seconds = np.full((2, len(names), stop - start), np.nan)
        counts, parts = np.zeros(len(names), np.int64), []
        for index, name in enumerate(names):
            if lengths.get(name, 0) > start:
                sheet, series = named[name]
                rows = series.new_rows[start:stop]
                counts[index] = len(rows)
                values[index, : len(rows)] = sheet.values[series.column][rows]
                seconds[index, : len(rows)] = sheet.times.steady(rows) if steady else sheet.times.wall_clock[rows]
                parts.append((index, sheet, series.column, rows))
        found = detector.update(values, seconds, counts)
        assert found.reason is not None
        raw, scores, reasons = (each.cpu().numpy() for each in (found.raw, found.score, found.reason))
        for index, sheet, column, rows in parts:
            sheet.raw[column][rows] = raw[index, : len(rows)]
            sheet.scores[column][rows] = scores[index, : len(rows)]
            sheet.reasons[column][rows] = reasons[index, : len(rows)]


def _chunks(detector: Detector, lengths: list[int], keep_models: bool) -> list[tuple[int, int]]:
    """Ranges of rows that each take about the same work, so that the progress bar moves evenly."""
    cells, most_rows = _CPU_CHUNK if detector.device.type == "cpu" else _GPU_CHUNK
    ends, chunks, start = np.sort(lengths), [], 0
    series = len(detector.names)
    while len(ends) and start < ends[-1]:
        running = len(ends) - int(np.searchsorted(ends, start, side="right"))
        widest = series if keep_models else min(series, 2 * running)
        size = max(1, min(max(16, cells // running), most_rows, _GPU_CHUNK[0] // widest))
        chunks.append((start, min(start + size, int(ends[-1]))))
        start += size
    return chunks
