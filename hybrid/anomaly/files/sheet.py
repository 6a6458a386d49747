"""A table with its meaning: which columns are the time, the values and the series' names."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from hybrid.anomaly.files import cells
from hybrid.anomaly.files.cells import is_missing, quoted, tidy
from hybrid.anomaly.files.header import is_time_name
from hybrid.anomaly.files.numbers import find_decimal, parse_numbers, reads_as_number
from hybrid.anomaly.files.options import Reading
from hybrid.anomaly.files.table import Table
from hybrid.anomaly.files.times import Times, parse_times

MOST_SERIES = 16_384
_SUMMARY = re.compile(r"(?:grand |sub)?totals?:?|(?:sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_LISTED = 5  # cells that a note names


@dataclass
class Series:
    label: str | None  # from the --series column
    column: str
    rows: np.ndarray  # its rows of the table
    first_new: int = 0  # those before were scored in an earlier run
    learning: int = 0  # how many of its new rows fell in probation

    @property
    def key(self) -> str:
        """The same in any file that continues it."""
        return repr((self.label, self.column.casefold()))

    @property
    def title(self) -> str:
        return cells.printable(self.column if self.label is None else f"{self.label}: {self.column}")

    @property
    def new_rows(self) -> np.ndarray:
        return self.rows[self.first_new :]


@dataclass
class Sheet:
    """Arrays have an entry for each row of the table, and NaN where it is unknown."""

    table: Table
    reading: Reading  # with what was found out
    time_texts: list[str] | None
    times: Times
    values: dict[str, np.ndarray]  # by column, as are the scores
    raw: dict[str, np.ndarray]
    scores: dict[str, np.ndarray]
    series: list[Series]
    new: np.ndarray  # whether the row is still to be written


def interpret(table: Table, reading: Reading) -> Sheet:
    if not table.rows:
        raise table.error("there are no rows below the header; it needs a column of numbers")
    names = _names(table)
    columns = {name: table.column(index) for index, name in enumerate(names)}
    label = None if reading.series is None else _find(table, names, reading.series)
    told = list(dict.fromkeys(_find(table, names, name) for name in reading.values or ()))
    if reading.time is None:
        time = _find_time(table, {name: columns[name] for name in names if name != label and name not in told})
    else:
        time = [_find(table, names, name) for name in reading.time]
    if twice := [name for name, count in Counter([label, *time, *told]).items() if count > 1]:
        raise table.error(f"column {twice[0]!r} can be only one of --time, --value and --series")
    chosen = told or _find_values(table, {name: columns[name] for name in names if name != label and name not in time})
    decimal = reading.decimal or find_decimal(table, [columns[name] for name in chosen])
    values = {name: parse_numbers(columns[name], decimal or "point") for name in chosen}

    texts = [" ".join(parts).strip() for parts in zip(*(columns[name] for name in time), strict=True)] if time else None
    times = Times(np.full(len(table.rows), np.nan), np.full(len(table.rows), np.nan))
    if texts:
        times = parse_times(table, texts, reading.date_order, reading.time_format)
    dated = ~np.isnan(times.wall_clock) | ~np.isnan(times.order)
    data = _data_rows(table, dated, label is not None and not texts)
    if texts:
        _report_times(table, texts, dated, data)
    for name in chosen:
        _report_values(table, name, columns[name], np.isnan(values[name]) & data)
    groups = _groups(table, label, np.flatnonzero(data), names, len(chosen))
    _report_order(table, times.order, list(groups.values()))
    found = replace(
        reading, time=tuple(time), values=tuple(chosen), series=label, decimal=decimal, date_order=times.date_order
    )
    raw, scores = ({name: np.full(len(data), np.nan) for name in chosen} for _ in range(2))
    series = [Series(group, name, rows) for group, rows in groups.items() for name in chosen]
    return Sheet(table, found, texts, times, values, raw, scores, series, np.ones(len(data), bool))


def _names(table: Table) -> list[str]:
    """Distinct, also where the header has blanks or repeats."""
    names = [unicodedata.normalize("NFC", cell).strip() or f"column{n + 1}" for n, cell in enumerate(table.header)]
    while (counts := Counter(name.casefold() for name in names)).most_common(1)[0][1] > 1:
        names = [f"{name}_{n + 1}" if counts[name.casefold()] > 1 else name for n, name in enumerate(names)]
    return names


def _find(table: Table, names: list[str], wanted: str) -> str:
    if wanted in names:
        return wanted
    for name in names:
        if tidy(name).casefold() == tidy(wanted).casefold():
            return name
    raise table.error(f"there is no column {wanted!r}; choose from {', '.join(map(quoted, names[:20]))}")


def _sample(texts: list[str]) -> list[str]:
    present = [text for text in texts if not is_missing(text)]
    return present[:: len(present) // 500 + 1]


def _find_time(table: Table, columns: dict[str, list[str]]) -> list[str]:
    samples = {name: _sample(texts) for name, texts in columns.items()}
    by_name = sorted((name for name in samples if samples[name]), key=lambda name: not is_time_name(name))
    dates, clocks = (
        [name for name in by_name if 2 * sum(map(test, samples[name])) > len(samples[name])]
        for test in (cells.is_date, cells.is_clock)
    )
    named = [name for name in by_name if is_time_name(name)]
    if dates and clocks and not any(":" in text for text in samples[dates[0]]):
        return [dates[0], clocks[0]]
    candidates = dates or named or clocks
    if len(candidates) > 1:
        table.note(f"took {quoted(candidates[0])} as the time, not {quoted(candidates[1])}; --time chooses")
    if not candidates:
        table.note("found no time column, so rows are taken as evenly spaced; if it has one, give --time")
    return candidates[:1]


def _find_values(table: Table, columns: dict[str, list[str]]) -> list[str]:
    chosen = []
    for name, texts in columns.items():
        sample = _sample(texts)
        numbers = sum(map(reads_as_number, sample))
        if name == "column1" and not table.header[0].strip() and all(map(str.isdigit, texts)):
            table.note("the unnamed first column looks like row numbers, and is not scored; --value column1 scores it")
        elif numbers and 2 * numbers >= len(sample):
            chosen.append(name)
        elif numbers:
            table.note(f"column {quoted(name)} is mostly not numbers, and is not scored; --value scores it")
    if not chosen:
        first = quoted(table.delimiter.join(table.rows[0]))
        raise table.error(
            f"found no column of numbers to score (line {table.lines[0]} is {first}); "
            "give --value, --delimiter or --header-line"
        )
    return chosen


def _data_rows(table: Table, dated: np.ndarray, words_are_labels: bool) -> np.ndarray:
    """False for units, totals, comments and repeats of the header."""
    data = np.ones(len(dated), bool)
    for index in np.flatnonzero(~dated).tolist():
        row = table.rows[index]
        summary = not words_are_labels and any(_SUMMARY.fullmatch(cell.strip()) for cell in row[:2] + row[-1:])
        units = index == 0 and dated.any() and not any(cells.is_data(tidy(cell)) for cell in row)
        data[index] = not (units or summary or row[0].startswith("# ") or row == table.header)
    if len(others := np.flatnonzero(~data)):
        listed = _listing(table, others, [table.delimiter.join(table.rows[row]) for row in others[:_LISTED]])
        table.note(f"units, totals, comments and repeated headers are kept but not scored: {listed}")
    return data


def _listing(table: Table, rows: np.ndarray | list[int], texts: list[str]) -> str:
    listed = ", ".join(f"{quoted(text)} on line {table.lines[row]}" for row, text in zip(rows, texts, strict=False))
    return listed + (f" and {len(rows) - len(texts):,} more" if len(rows) > len(texts) else "")


def _report_times(table: Table, texts: list[str], dated: np.ndarray, data: np.ndarray) -> None:
    if len(unread := np.flatnonzero(data & ~dated)):
        listed = _listing(table, unread, [texts[row] for row in unread[:_LISTED]])
        if 2 * sum(not is_missing(texts[row]) for row in unread) > data.sum():
            raise table.error(f"cannot read the times {listed}; give --time-format, --date-order, --time or --no-time")
        table.note(f"rows without a readable time are scored without one: {listed}")


def _report_values(table: Table, name: str, texts: list[str], absent: np.ndarray) -> None:
    rows = np.flatnonzero(absent).tolist()
    if strays := [row for row in rows if not is_missing(texts[row])]:
        listed = _listing(table, strays, [texts[row] for row in strays[:_LISTED]])
        if len(rows) == len(texts):
            raise table.error(f"column {quoted(name)} has no numbers: {listed}; correct --value or --decimal")
        table.note(f"column {quoted(name)} has cells that are not finite numbers, and get no score: {listed}")
    if gaps := [row for row in rows if is_missing(texts[row])]:
        table.note(
            f"column {quoted(name)} has no value, and so no score, in {len(gaps):,} of its rows, "
            f"first on line {table.lines[gaps[0]]}"
        )


def _groups(
    table: Table, label: str | None, rows: np.ndarray, names: list[str], columns: int
) -> dict[str | None, np.ndarray]:
    if label is None:
        return {None: rows}
    index, groups = names.index(label), dict[str | None, list[int]]()
    for row in rows.tolist():
        groups.setdefault(" ".join(unicodedata.normalize("NFC", table.rows[row][index]).split()), []).append(row)
    if len(groups) * columns > MOST_SERIES:
        raise table.error(
            f"--series {label} gives {len(groups) * columns:,} series, over the limit of {MOST_SERIES:,}; "
            "name the column that tells the series apart, or split the file"
        )
    return {name: np.array(members) for name, members in groups.items()}


def _report_order(table: Table, order: np.ndarray, groups: list[np.ndarray]) -> None:
    late = [row for rows in groups for row in rows[1:][np.diff(order[rows]) <= 0].tolist()]
    if late:
        message = f"the time repeats or goes back in {len(late):,} of the rows, first on line {table.lines[min(late)]}"
        advice = "; if one column names several series, give --series" if len(groups) == 1 else ""
        table.note(f"{message}; all are scored in file order{advice if 4 * len(late) > len(order) else ''}")
