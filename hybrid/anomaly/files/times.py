"""A column of text as times."""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from hybrid.anomaly.files.arrays import as_numpy, blocks, chained, distinct, matches, text_array
from hybrid.anomaly.files.cells import are_missing, is_clock, is_date, is_number, quoted
from hybrid.anomaly.files.numbers import parse_plain
from hybrid.anomaly.files.table import Table

_DAY = 86_400
_SHORT_DATE = re.compile(r"(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d),?(.*)", re.DOTALL)
_ZONE = re.compile(r"(?<=[\dMm]) ?(?:Z|(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?|UTC|GMT|[A-Z]{1,3}[SDE]T)$")
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class Times(NamedTuple):
    """NaN where unknown."""

    wall_clock: np.ndarray  # seconds since 1970 on the clock as written, since habits follow local time
    order: np.ndarray  # what tells earlier from later: the instant, or a counter
    date_order: str | None = None
    style: str | None = None  # dates, clock, days, counter, a unit of Unix time, or a format

    def steady(self, rows: np.ndarray) -> np.ndarray:
        """Seconds that do not jump with summer time, where the file has time zones."""
        clock, order = self.wall_clock[rows], self.order[rows]
        return np.where(abs(order - clock) < _DAY, order, clock)


def unknown(count: int) -> np.ndarray:
    return np.broadcast_to(np.nan, count)


def parse_times(
    table: Table, texts: pa.Array, date_order: str | None, time_format: str | None, style: str | None
) -> Times:
    """`style` is that of earlier rows, since one row may not show it."""
    if time_format and not time_format.endswith("%z"):
        wall_clock = _seconds(texts, time_format)
        return Times(wall_clock, wall_clock)
    if time_format:
        halves = _Halves(texts)
        wall_clock = _seconds(halves.rejoined(halves.heads), time_format.removesuffix("%z").rstrip())
        return Times(wall_clock, halves.instants(wall_clock))
    style = style or _find_style(table, texts)
    if style == "clock":
        clocks, at = distinct(texts)
        dated = text_array(f"1970-01-01 {text}" if is_clock(text) else "" for text in clocks.tolist())
        return Times(_from_dates(dated)[at], unknown(len(texts)), date_order, style)
    if style not in ("dates", None):
        return Times(*_from_numbers(texts, style), date_order, style)
    halves = _Halves(texts)
    # pandas would complete a fragment, or the word "now", from today's date.
    heads = [head if is_date(head) else "" for head in halves.heads]
    if short := {place: match for place, head in enumerate(heads) if (match := _SHORT_DATE.match(head))}:
        date_order = date_order or _find_date_order(table, short, halves.first_use, texts)
        for place, match in short.items():
            heads[place] = _year_first(match, date_order or "dmy")
    wall_clock = _from_dates(halves.rejoined(heads))
    return Times(wall_clock, halves.instants(wall_clock), date_order, style)


class _Halves:
    """Times cut at their first colon. Few heads and few tails differ, so each can be looked at in Python."""

    def __init__(self, texts: pa.Array) -> None:
        parts = pc.split_pattern(texts, ":", max_splits=1)
        heads, self._head_at = distinct(pc.list_element(parts, 0))
        tails, self._tail_at = distinct(pc.list_slice(parts, 1, 2, return_fixed_size_list=True).flatten().fill_null(""))
        self.heads: list[str] = heads.tolist()
        # All tails may differ in their fractions of a second, but their zones follow those.
        self._clocks, zones = pc.extract_regex(tails, r"(?s)^(?P<clock>[\d:.,]*)(?P<rest>.*)$").flatten()
        zones, self._zone_at = distinct(zones)
        found = [_without_zone(text) for text in zones.tolist()]
        self._rests, self._offsets = text_array(rest for rest, _ in found), np.array([shift for _, shift in found])

    def first_use(self, head: int) -> int:
        return int(np.argmax(self._head_at == head))

    def rejoined(self, heads: list[str]) -> pa.Array:
        """With these heads, and without zones. An empty head empties the text."""
        tails = pc.binary_join_element_wise(self._clocks, self._rests.take(self._zone_at), "")
        tails = pc.if_else(pc.equal(tails, ""), tails, pc.binary_join_element_wise(":", tails, ""))
        starts = pa.array([head or None for head in heads], pa.string())
        return chained(
            pc.binary_join_element_wise(starts.take(self._head_at[part]), tails.take(self._tail_at[part]), "")
            for part in blocks(len(self._head_at))
        ).fill_null("")

    def instants(self, wall_clock: np.ndarray) -> np.ndarray:
        return wall_clock - self._offsets[self._zone_at][self._tail_at] if self._offsets.any() else wall_clock


def _without_zone(rest: str) -> tuple[str, int]:
    """What follows the digits of a clock, and its zone's seconds ahead of UTC."""
    if not (zone := _ZONE.search("0" + rest, max(0, len(rest) - 9))):
        return rest, 0
    ahead = int(zone[1] + "1") * (3600 * int(zone[2]) + 60 * int(zone[3] or 0)) if zone[1] else 0
    return rest[: zone.start() - 1], ahead


def _find_style(table: Table, texts: pa.Array) -> str | None:
    if not (sample := texts.take(np.flatnonzero(~are_missing(texts))[:200]).tolist()):
        return None
    if 2 * sum(map(is_clock, sample)) > len(sample):
        return "clock"
    if 2 * sum(is_number(text) and not is_date(text) for text in sample) <= len(sample):
        return "dates"
    numbers = parse_plain(texts)
    if not len(known := numbers[~np.isnan(numbers)]):
        return "counter"
    middle = float(np.median(known))
    layout = _COMPACT.get(len(digits := f"{middle:.0f}")) if f"{middle:.0f}".startswith(("19", "20")) else None
    if layout and 2 * np.isfinite(_compact(texts, len(digits))).sum() > len(known):
        return layout
    for unit, per_second in _PER_SECOND.items():
        if 3e8 <= middle / per_second < 5e9:  # 1979 to 2128
            return unit
    if known.min() >= 25_569 and known.max() < 73_051:  # 1970 to 2099
        table.note("read the times as a spreadsheet's day numbers; if they are not, give --no-time and --value")
        return "days"
    table.note("the time column holds no dates, so the time of day is not used")
    return "counter"


def _find_date_order(
    table: Table, dates: dict[int, re.Match[str]], row_of: Callable[[int], int], texts: pa.Array
) -> str | None:
    def where(date: int) -> str:
        return f"{quoted(texts[row_of(date)].as_py())} on {table.place(row_of(date))}"

    day_first = next((place for place, date in dates.items() if int(date[1]) > 12 >= int(date[3])), None)
    month_first = next((place for place, date in dates.items() if int(date[3]) > 12 >= int(date[1])), None)
    if day_first is not None and month_first is not None:
        raise table.error(f"{where(day_first)} has the day first, but {where(month_first)} the month; correct one")
    if day_first is None and month_first is None:
        doubt = next((place for place, date in dates.items() if int(date[1]) != int(date[3])), None)
        if doubt is None:
            return None
        raise table.error(f"the day and month of {where(doubt)} are ambiguous; give --date-order dmy or mdy")
    if len(dates[first := next(iter(dates))][4]) == 2:
        table.note(f"read {where(first)} with the year last; if it comes first, give --date-order ymd")
    return "mdy" if day_first is None else "dmy"


def _year_first(date: re.Match[str], order: str) -> str:
    parts = dict(zip(order, (int(date[1]), int(date[3]), int(date[4])), strict=True))
    if parts["m"] > 12 or parts["d"] > 31:
        return ""  # or pandas would swap them
    year = parts["y"] + (0 if parts["y"] >= 100 else 2000 if parts["y"] < 69 else 1900)
    return f"{year}-{parts['m']:02}-{parts['d']:02}{date[5]}"


def _parsed(texts: pa.Array, time_format: str) -> np.ndarray:
    if time_format == "ISO8601":
        with contextlib.suppress(pa.ArrowInvalid):  # Arrow is much faster, but takes all of the texts or none
            return as_numpy(texts.cast(pa.timestamp("us")))
    parsed = pd.to_datetime(pd.Series(as_numpy(texts), dtype=object), format=time_format, errors="coerce", utc=True)
    return parsed.dt.tz_localize(None).to_numpy("datetime64[us]")


def _seconds(texts: pa.Array, time_format: str) -> np.ndarray:
    seconds = np.empty(len(texts))
    for part in blocks(len(texts)):
        found = _parsed(texts[part], time_format)
        # In year 1, the text had none.
        seconds[part] = np.where(found >= np.datetime64("1001"), found.astype(np.int64) / 1e6, np.nan)
    return seconds


def _from_dates(texts: pa.Array) -> np.ndarray:
    """Tries the fast parsers first, and the lenient one on what is left."""
    seconds = _seconds(texts, "ISO8601")
    written = as_numpy(pc.not_equal(texts, ""))
    with warnings.catch_warnings(action="ignore"):
        for guess in (True, False):
            if len(left := np.flatnonzero(np.isnan(seconds) & written)):
                time_format = guess_datetime_format(texts[left[0]].as_py()) if guess else "mixed"
                if time_format and not re.match("%Y.%d", time_format):
                    seconds[left] = _seconds(texts.take(left), time_format)
    return seconds


def _compact(texts: pa.Array, digits: int) -> np.ndarray:
    return _seconds(pc.if_else(matches(texts, rf"^\d{{{digits}}}$"), texts, ""), _COMPACT[digits])


def _from_numbers(texts: pa.Array, style: str) -> tuple[np.ndarray, np.ndarray]:
    """The wall clock and the order."""
    if style in _COMPACT.values():
        seconds = _compact(texts, next(digits for digits, layout in _COMPACT.items() if layout == style))
    elif style == "counter":
        return unknown(len(texts)), parse_plain(texts)
    elif style == "days":
        seconds = np.round((parse_plain(texts) - 25_569) * _DAY)
    else:
        seconds = parse_plain(texts) / _PER_SECOND[style]
        seconds[np.abs(seconds) >= 9e9] = np.nan
    return seconds, seconds
