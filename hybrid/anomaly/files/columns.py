"""Which columns of a table are the time, the values and the series' names."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hybrid.anomaly.files import cells, influx
from hybrid.anomaly.files.arrays import distinct, joined
from hybrid.anomaly.files.cells import quoted, tidy
from hybrid.anomaly.files.header import is_time_name
from hybrid.anomaly.files.numbers import Kind, Numbers
from hybrid.anomaly.files.options import Reading
from hybrid.anomaly.files.table import LISTED, Table

_SAMPLED_CELLS = 50_000  # of all columns that may be the time


class NoNumbers(ValueError):
    """Nothing to score, at least in the rows so far."""


@dataclass
class Settled:
    """What earlier rows showed about the columns."""

    values: list[str] = field(default_factory=list)  # those that are scored
    units: dict[str, str] = field(default_factory=dict)
    passed: list[str] | None = field(default_factory=list)  # not scored, despite content. None: no others may join.
    unrecorded_rows: int = 0  # first rows whose columns with content count as passed


class Columns(NamedTuple):
    places: dict[str, int]  # of all
    labels: list[str]
    time: list[str]
    values: list[str]
    empty: list[str]  # those that will be scored if they get numbers
    numbers: Numbers
    settled: Settled


def find_columns(table: Table, reading: Reading, earlier: Settled) -> Columns:
    index = {name: place for place, name in enumerate(column_names(table.header))}
    folded = {tidy(name).casefold(): name for name in reversed(index)}

    def find(wanted: tuple[str, ...] | list[str] | None) -> list[str]:
        for name in wanted or ():
            if name not in index and tidy(name).casefold() not in folded:
                raise table.error(f"there is no column {name!r}; choose from {_listing(list(index), 20)}")
        return list(dict.fromkeys(name if name in index else folded[tidy(name).casefold()] for name in wanted or ()))

    time, told = find(reading.time), find(reading.values)
    # In a folder, or in JSON lines, a column to ignore need not be everywhere.
    ignored = find([name for name in reading.ignore or () if tidy(name).casefold() in folded])
    if absent := [name for name in reading.ignore or () if tidy(name).casefold() not in folded]:
        table.note(f"there is no column {_listing(absent)} to ignore")
    labels = find(reading.series_columns)
    if reading.series is None and (labels := [n for n in find(table.series_columns) if n not in time + told + ignored]):
        table.note(f"an export of InfluxDB, with a series for each {_listing(labels)}; --series chooses others")
    if twice := [name for name, count in Counter([*labels, *time, *told, *ignored]).items() if count > 1]:
        raise table.error(f"column {twice[0]!r} can be only one of --time, --value, --series and --ignore")
    kept = [] if told else [name for name in find(earlier.values) if name not in ignored]
    own = {name for name, cell in zip(index, table.header, strict=True) if cell in influx.OWN_COLUMNS}
    own = own if influx.is_export(table.header) else set()
    taken = {*labels, *time, *ignored}
    numbers = Numbers(table, {name: place for name, place in index.items() if name not in taken})
    taken |= {*told, *kept}
    if reading.time is None:
        free = [name for name in index if name not in taken and name not in own]
        taken.update(time := _find_time(table, numbers, free, [index[name] for name in labels]))

    units = {name.casefold(): unit for name, unit in earlier.units.items()}
    scales = {name: numbers.unify(name, units.get(name.casefold())) for name in numbers.kinds if name not in time}
    closed = bool(told) or earlier.passed is None
    passed = {name.casefold() for name in earlier.passed or ()}
    reasons = {
        name: "not among the values"
        if closed or name.casefold() in passed or numbers.kinds[name][: earlier.unrecorded_rows].any()
        else "part of InfluxDB's layout"
        if name in own
        else _reason_to_pass(table, numbers, name)
        for name in index
        if name not in taken
    }
    joining = [name for name, reason in reasons.items() if reason is None]
    chosen = {*kept, *joining}
    values = told or ([name for name in index if name in chosen] if joining else kept)
    if not values:
        raise NoNumbers(
            f"{table.path}: found no column of numbers to score ({table.place(0)} is "
            f"{quoted(table.delimiter.join(table.row(0)))}); give --value, --delimiter or --header-line"
        )
    filled = {name for name in reasons if numbers.count(name)[1]}
    named = {name: reason for name, reason in reasons.items() if name in filled or table.header[index[name]].strip()}
    if table.continues:  # they have had their note
        named = {name: reason for name, reason in named.items() if name.casefold() not in passed}
    _report_passed(table, named | dict.fromkeys(ignored, "ignored"))
    for name in values:
        if remark := scales[name][1]:
            table.note(f"column {quoted(name)} {remark}")
    settled = Settled(
        values,
        earlier.units | {name: unit for name in values if (unit := scales[name][0]) is not None},
        None if closed else sorted(passed | {name.casefold() for name in filled - chosen}),
    )
    empty = [name for name, reason in named.items() if reason == "empty"]
    return Columns(index, labels, time, values, empty, numbers, settled)


def column_names(header: list[str]) -> list[str]:
    """Distinct, also where the header has blanks or repeats."""
    names = [unicodedata.normalize("NFC", cell).strip() or f"column{n + 1}" for n, cell in enumerate(header)]
    while max((counts := Counter(name.casefold() for name in names)).values(), default=0) > 1:
        names = [f"{name}_{n + 1}" if counts[name.casefold()] > 1 else name for n, name in enumerate(names)]
    return names


def _listing(names: list[str], most: int = 4 * LISTED) -> str:
    return ", ".join(map(quoted, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _reason_to_pass(table: Table, numbers: Numbers, name: str) -> str | None:
    found, present = numbers.count(name)
    if name == "column1" and not table.header[0].strip() and found == len(table):
        is_index = table.column(0).filter(numbers.kinds[name] == Kind.WHOLE)
        if len(is_index) == len(table) and all(map(str.isdigit, is_index[:10_000].tolist())):
            return "row numbers, by the look of it"
    if not found:
        return "not numbers" if present else "empty"
    return None if 2 * found >= present else "mostly not numbers"


def _report_passed(table: Table, reasons: dict[str, str | None]) -> None:
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = [name for name in reasons if reasons[name] == reason]
        advice = "" if reason in ("ignored", "empty", "not numbers") else "; --value chooses what is scored"
        subject = f"column {_listing(names)} is" if len(names) == 1 else f"columns {_listing(names)} are"
        table.note(f"{subject} not scored: {reason}{advice}")


def _find_time(table: Table, numbers: Numbers, names: list[str], labels: list[int]) -> list[str]:
    def may_be_time(name: str) -> bool:
        found, present = numbers.count(name)
        return present > 0 and (2 * found < present or is_time_name(name))

    def sample(name: str, size: int) -> list[str]:
        rows = np.flatnonzero(numbers.kinds[name])
        return numbers.texts(name, np.union1d(rows[:: len(rows) // size + 1], rows[-1:]))

    by_name = sorted(filter(may_be_time, names), key=lambda name: not is_time_name(name))
    samples = {name: sample(name, min(500, _SAMPLED_CELLS // len(by_name) + 1)) for name in by_name}
    dates, clocks = (
        [name for name in by_name if 2 * sum(map(test, samples[name])) > len(samples[name])]
        for test in (cells.is_date, cells.is_clock)
    )
    constant = [name for name in dates if len(set(samples[name])) == 1]
    if constant and not _has_successive_rows(table, labels):
        constant = []
    varying = [name for name in dates if name not in constant]
    # One day's rows have a constant date beside their clock.
    if (day := (varying or dates)[:1]) and clocks and not any(":" in text for text in samples[day[0]]):
        return [*day, clocks[0]]
    named = [name for name in by_name if is_time_name(name) and name not in constant]
    # The first rows of a growing table may all fall within one second.
    candidates = varying or named or clocks or [name for name in constant if table.growing and is_time_name(name)]
    if len(candidates) > 1:
        table.note(f"took {quoted(candidates[0])} as the time, not {quoted(candidates[1])}; --time chooses")
    if not candidates:
        cause = f"the date in {quoted(constant[0])} never changes" if constant else "found no time column"
        table.note(f"{cause}, so rows are taken as evenly spaced; if it has one, give --time")
    return candidates[:1]


def _has_successive_rows(table: Table, labels: list[int]) -> bool:
    """Whether any series has two rows, whose times would differ."""
    if not labels:
        return len(table) > 1
    keys = joined(table.take(np.arange(len(table))[:, None], np.array(labels)), len(labels), "\x1f")
    return len(distinct(keys)[0]) < len(table)
