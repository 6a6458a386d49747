"""The scores or the alarms of a pipe's rows, as CSV or JSON lines."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid.anomaly.files.cells import quoted
from hybrid.anomaly.files.columns import column_names
from hybrid.anomaly.files.events import ROW_FIELDS, describe_row, reason_at
from hybrid.anomaly.files.sheet import Series, Sheet
from hybrid.anomaly.files.writing import check_header, csv_line, output_header, scored_lines

Alarm = tuple[int, Series]  # a row of the table


def _rounded(score: np.floating) -> float | None:
    return None if math.isnan(score) else round(float(score), 6)


def _json_line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


class PipeWriter:
    """`first` is the pipe's first sheet, which fixes the columns of CSV."""

    def __init__(self, first: Sheet, events: bool, as_json: bool) -> None:
        self._events, self._as_json, self._header = events, as_json, first.table.header
        room = {*first.values, *first.empty_columns}
        self._values = list(first.values)
        if first.empty_columns:  # they may get values later
            self._values = [name for name in column_names(self._header) if name in room]
        if not (events or as_json):
            check_header(first.table, self._values)
        columns = [*ROW_FIELDS, "score", "reason"] if events else output_header(self._header, self._values)
        self._start = b"" if as_json else csv_line(columns, "," if events else first.table.delimiter)

    def lines(self, sheet: Sheet, alarms: list[Alarm]) -> Iterator[bytes]:
        yield self._start
        self._start = b""
        if self._events:
            yield from self._alarm_lines(sheet, alarms)
        elif self._as_json:
            yield from self._score_objects(sheet)
        else:
            lacking = [*sheet.table.header[len(self._header) :], *(sheet.values.keys() - set(self._values))]
            for name in dict.fromkeys(lacking):
                sheet.table.note(f"column {quoted(name)} came too late for the output's header; --json has room for it")
            yield from scored_lines(sheet, self._values, len(self._header))

    def _alarm_lines(self, sheet: Sheet, alarms: list[Alarm]) -> Iterator[bytes]:
        for row, series in alarms:
            fields = describe_row(sheet, series, row, sheet.time_text(row))
            fields["score"] = _rounded(sheet.scores[series.column][row])
            fields["reason"] = reason_at(sheet, series, row)
            cells = ("" if cell is None else str(cell) for cell in fields.values())
            yield _json_line(fields) if self._as_json else csv_line(cells)

    def _score_objects(self, sheet: Sheet) -> Iterator[bytes]:
        times = sheet.time_texts(np.arange(len(sheet.table)))
        scored = [(row, series) for series in sheet.series for row in series.new_rows.tolist()]
        for row, series in sorted(scored, key=lambda pair: pair[0]):
            raw, score = (_rounded(of[series.column][row]) for of in (sheet.raw, sheet.scores))
            yield _json_line(describe_row(sheet, series, row, times[row]) | {"raw_score": raw, "anomaly_score": score})
