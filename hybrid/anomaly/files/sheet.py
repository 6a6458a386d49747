"""A table with its meaning: the times and values of each series."""

import re
import unicodedata
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from hybrid.anomaly.files import cells, influx
from hybrid.anomaly.files.arrays import as_numpy, blocks, distinct, matches, text_array
from hybrid.anomaly.files.cells import are_missing, quoted, tidy
from hybrid.anomaly.files.columns import Columns, NoNumbers, Settled, find_columns
from hybrid.anomaly.files.limits import MOST_SERIES
from hybrid.anomaly.files.numbers import Kind
from hybrid.anomaly.files.options import Reading
from hybrid.anomaly.files.ordering import in_time_order
from hybrid.anomaly.files.table import LISTED, Table
from hybrid.anomaly.files.times import Times, parse_times, unknown

_SUMMARY = r"(?i)^\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt|average|mean):?\s*$"


@dataclass
class Series:
    labels: tuple[str, ...]  # from the --series columns
    column: str
    in_order: np.ndarray  # its rows of the table, by time
    rows: np.ndarray  # the same in the order of scoring, which differs if old ones came late
    first_new: int = 0  # those before were scored in an earlier run
    learning: int = 0  # how many of its new rows fell in probation

    @property
    def label(self) -> str | None:
        return ", ".join(self.labels) if self.labels else None

    @property
    def key(self) -> str:
        """The same in any file that continues it."""
        return repr((self.labels if len(self.labels) > 1 else self.label, self.column.casefold()))

    @property
    def title(self) -> str:
        return cells.printable(self.column if self.label is None else f"{self.label}: {self.column}")

    @property
    def new_rows(self) -> np.ndarray:
        return self.rows[self.first_new :]

    def put_first(self, scored: np.ndarray) -> None:
        self.first_new = int(scored.sum())
        if not scored[: self.first_new].all():
            self.rows = np.concatenate([self.rows[scored], self.rows[~scored]])


@dataclass
class Sheet:
    """Arrays have an entry for each row of the table, and NaN where it is unknown."""

    table: Table
    reading: Reading  # with what was found out
    settled: Settled
    time_columns: list[int]
    empty_columns: list[str]
    times: Times
    values: dict[str, np.ndarray]  # by column, as are the results
    series: list[Series]
    new: np.ndarray  # whether the row is still to be written
    raw: dict[str, np.ndarray] = field(default_factory=dict)
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    reasons: dict[str, np.ndarray] = field(default_factory=dict)

    def time_texts(self, rows: np.ndarray) -> list[str | None]:
        columns = [self.table.take(rows, column).tolist() for column in self.time_columns]
        return [" ".join(map(tidy, parts)).strip() for parts in zip(*columns, strict=True)] or [None] * len(rows)

    def time_text(self, row: int) -> str | None:
        return self.time_texts(np.array([row]))[0]


def interpret(table: Table, reading: Reading, earlier: Settled | None = None, time_style: str | None = None) -> Sheet:
    """`earlier` and `time_style` are from the rows that these continue."""
    if not len(table) or not table.header:
        raise NoNumbers(f"{table.path}: there are no rows below the header; it needs a column of numbers")
    columns = find_columns(table, reading, earlier or Settled())
    # Numbers that were stored as numbers have a point, whatever the other files of the run have.
    typed = table.format != "csv" and reading.decimal == "comma"
    decimal = (None if typed else reading.decimal) or columns.numbers.find_decimal(columns.values)
    values = {name: columns.numbers.finish(name, decimal or "point") for name in columns.values}

    time_columns = [columns.places[name] for name in columns.time]
    times = Times(unknown(len(table)), unknown(len(table)))
    if time_columns:
        texts = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*map(table.column, time_columns), " "))
        times = parse_times(table, texts, reading.date_order, reading.time_format, time_style)
    dated = ~np.isnan(times.wall_clock) | ~np.isnan(times.order)
    data = _data_rows(table, dated, bool(columns.labels) and not time_columns, bool(time_columns))
    if time_columns and len(unread := np.flatnonzero(data & ~dated)):
        listed = table.listing(unread, texts.take(unread[:LISTED]).tolist())
        if 2 * (~are_missing(texts.take(unread))).sum() > data.sum() and not table.continues:
            raise table.error(f"cannot read the times {listed}; give --time-format, --date-order, --time or --no-time")
        table.note(f"rows without a readable time are scored without one: {listed}")
    for name in columns.values:
        _report_values(table, columns, name, data)
    groups = _groups(table, columns, np.flatnonzero(data).astype(np.int32))
    if time_columns:
        groups = dict(zip(groups, in_time_order(table, times, list(groups.values())), strict=True))
    found = replace(
        reading,
        time=tuple(columns.time),
        values=tuple(columns.values),
        series=tuple(columns.labels) if len(columns.labels) > 1 else next(iter(columns.labels), None),
        decimal=decimal,
        date_order=times.date_order,
    )
    series = [Series(labels, name, rows, rows) for labels, rows in groups.items() for name in columns.values]
    new = np.ones(len(table), bool)
    return Sheet(table, found, columns.settled, time_columns, columns.empty, times, values, series, new)


def _data_rows(table: Table, dated: np.ndarray, words_are_labels: bool, timed: bool) -> np.ndarray:
    """False for units, totals, comments and repeats of the header."""
    data, undated, width = np.ones(len(table), bool), np.flatnonzero(~dated), len(table.header)
    for part in blocks(len(undated)):
        rows = undated[part]
        other = matches(table.take(rows, 0), "^# ")
        for column in set() if words_are_labels else {0, min(1, width - 1), width - 1}:
            other |= matches(table.take(rows, column), _SUMMARY)
        data[rows[other]] = False
        for column, name in enumerate(table.header):
            if not len(rows := rows[as_numpy(pc.equal(table.take(rows, column), name))]):
                break
        data[rows] = False
    if influx.is_export(table.header):
        _mark_annotations(table, undated, data)
    if timed and not dated[0] and dated.any() and not table.continues:
        data[0] &= any(cells.is_data(tidy(cell)) or cells.is_measure(tidy(cell)) for cell in table.row(0))
    if len(others := np.flatnonzero(~data)):
        table.note(f"units, totals, comments and repeated headers are kept but not scored: {table.row_listing(others)}")
    return data


def _mark_annotations(table: Table, undated: np.ndarray, data: np.ndarray) -> None:
    """InfluxDB repeats them, and the header, wherever the type of the values or the set of tags changes."""
    data[undated[as_numpy(pc.is_in(table.take(undated, 0), text_array(influx.ANNOTATIONS)))]] = False
    rest = undated[data[undated]]
    if len(headers := rest[as_numpy(pc.equal(table.take(rest, table.header.index("table")), "table"))]):
        raise table.error(f"{table.place(headers[0])} starts a table with other columns; export each by itself")


def _report_values(table: Table, columns: Columns, name: str, data: np.ndarray) -> None:
    kinds = columns.numbers.kinds[name]
    if len(strays := np.flatnonzero((kinds == Kind.WORD) & data)):
        listed = table.listing(strays, columns.numbers.texts(name, strays[:LISTED]))
        if (kinds <= Kind.WORD).all() and data.all() and not table.piped:
            raise table.error(f"column {quoted(name)} has no numbers: {listed}; correct --value or --decimal")
        table.note(f"column {quoted(name)} has cells that are not finite numbers, and count as missing: {listed}")
    if len(gaps := np.flatnonzero((kinds == Kind.MISSING) & data)):
        # A pipe would otherwise get a note for each row of an outage.
        where = "some rows" if table.piped else f"{len(gaps):,} of its rows, first on {table.place(gaps[0])}"
        table.note(f"column {quoted(name)} has no value in {where}")


def _groups(table: Table, columns: Columns, rows: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
    """The rows for each combination of labels, in the order of first use."""
    if not columns.labels or not len(rows):
        return {} if columns.labels else {(): rows}
    labels: list[tuple[str, ...]] = [()]
    group = np.zeros(len(rows), np.int64)
    for name in columns.labels:
        written, at = distinct(table.take(rows, columns.places[name]))
        _check_count(table, columns, len(written) // 16)  # before Python looks at each; a few may be spelled twice
        tidied, same = distinct(text_array(re.sub(r"\s+", " ", _composed(text)) for text in written.tolist()))
        pairs, group = distinct(pc.add(group * len(tidied), same[at]))
        _check_count(table, columns, len(pairs))
        names = tidied.tolist()
        labels = [(*labels[pair // len(names)], names[pair % len(names)]) for pair in pairs.tolist()]
        group = group.astype(np.int64)
    members = np.split(rows[np.argsort(group.astype(np.uint16), kind="stable")], np.cumsum(np.bincount(group))[:-1])
    return dict(zip(labels, members, strict=True))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _check_count(table: Table, columns: Columns, groups: int) -> None:
    if groups * len(columns.values) > MOST_SERIES:
        raise table.error(
            f"--series {', '.join(columns.labels)} gives more series than the limit of {MOST_SERIES:,}; "
            "name the column that tells the series apart, or split the file"
        )
