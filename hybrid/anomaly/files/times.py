"""A column of text as times."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from hybrid.anomaly.files.cells import is_clock, is_date, is_missing, is_number, quoted
from hybrid.anomaly.files.numbers import parse_numbers
from hybrid.anomaly.files.table import Table

_DAY = 86_400
_SHORT_DATE = re.compile(r"(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d),?(.*)", re.DOTALL)
_ZONE = re.compile(r"(?<=[\dMm]) ?(?:Z|(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?|UTC|GMT|[A-Z]{1,3}[SDE]T)$")
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class Times(NamedTuple):
    """NaN where unknown."""

    wall_clock: np.ndarray  # seconds since 1970 on the clock as written, since habits follow local time
    order: np.ndarray  # what tells earlier from later: the instant, or a counter
    date_order: str | None = None


def parse_times(table: Table, texts: list[str], date_order: str | None, time_format: str | None) -> Times:
    unknown = np.full(len(texts), np.nan)
    if time_format:
        if time_format.endswith("%z"):
            texts, offsets = _without_zones(texts)
            wall_clock = _seconds(texts, time_format.removesuffix("%z").rstrip())
            return Times(wall_clock, wall_clock - offsets)
        wall_clock = _seconds(texts, time_format)
        return Times(wall_clock, wall_clock)
    sample = [text for text in texts if not is_missing(text)][:200]
    if 2 * sum(is_number(text) and not is_date(text) for text in sample) > len(sample):
        return _from_numbers(table, texts)
    if 2 * sum(map(is_clock, sample)) > len(sample):
        return Times(_from_dates([f"1970-01-01 {text}" if is_clock(text) else "" for text in texts]), unknown)
    # pandas would complete a fragment, or the word "now", from today's date.
    texts, offsets = _without_zones([text if is_date(text) else "" for text in texts])
    short = {row: match for row, text in enumerate(texts) if (match := _SHORT_DATE.match(text))}
    if short:
        date_order = date_order or _find_date_order(table, short)
        for row, match in short.items():
            texts[row] = _year_first(match, date_order or "dmy")
    wall_clock = _from_dates(texts)
    return Times(wall_clock, wall_clock - offsets, date_order)


def _without_zones(texts: list[str]) -> tuple[list[str], np.ndarray]:
    bare, offsets = list(texts), np.zeros(len(texts))
    for row, text in enumerate(texts):
        if (colon := text.find(":")) > 0 and (zone := _ZONE.search(text, max(colon, len(text) - 10))):
            bare[row] = text[: zone.start()]
            if zone[1]:
                offsets[row] = int(zone[1] + "1") * (3600 * int(zone[2]) + 60 * int(zone[3] or 0))
    return bare, offsets


def _find_date_order(table: Table, dates: dict[int, re.Match[str]]) -> str | None:
    def where(row: int) -> str:
        return f"{quoted(dates[row][0])} on line {table.lines[row]}"

    day_first = next((row for row, date in dates.items() if int(date[1]) > 12 >= int(date[3])), None)
    month_first = next((row for row, date in dates.items() if int(date[3]) > 12 >= int(date[1])), None)
    if day_first is not None and month_first is not None:
        raise table.error(f"{where(day_first)} has the day first, but {where(month_first)} the month; correct one")
    if day_first is None and month_first is None:
        doubt = next((row for row, date in dates.items() if int(date[1]) != int(date[3])), None)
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


def _seconds(texts: list[str], time_format: str) -> np.ndarray:
    parsed = pd.to_datetime(pd.Series(texts, dtype=object), format=time_format, errors="coerce", utc=True)
    seconds = parsed.dt.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64) / 1e6
    return np.where(parsed.notna() & (parsed.dt.year > 1000), seconds, np.nan)  # year 1: the text had none


def _from_dates(texts: list[str]) -> np.ndarray:
    """Tries the fast parsers first, and the lenient one on what is left."""
    seconds = _seconds(texts, "ISO8601")
    with warnings.catch_warnings(action="ignore"):
        for guess in (True, False):
            if left := [row for row in np.flatnonzero(np.isnan(seconds)).tolist() if texts[row]]:
                time_format = guess_datetime_format(texts[left[0]]) if guess else "mixed"
                if time_format and not re.match("%Y.%d", time_format):
                    seconds[left] = _seconds([texts[row] for row in left], time_format)
    return seconds


def _from_numbers(table: Table, texts: list[str]) -> Times:
    numbers = parse_numbers([text.replace(",", ".") for text in texts], "point")
    known = numbers[~np.isnan(numbers)]
    if not len(known):
        return Times(numbers, numbers)
    middle = float(np.median(known))
    digits = f"{middle:.0f}"
    if digits.startswith(("19", "20")) and (layout := _COMPACT.get(len(digits))):
        seconds = _seconds([text if len(text) == len(digits) else "" for text in texts], layout)
        if 2 * np.isfinite(seconds).sum() > len(known):
            return Times(seconds, seconds)
    for per_second in (1, 1e3, 1e6, 1e9):
        if 3e8 <= middle / per_second < 5e9:  # 1979 to 2128
            seconds = np.where(np.abs(numbers / per_second) < 9e9, numbers / per_second, np.nan)
            return Times(seconds, seconds)
    if known.min() >= 25_569 and known.max() < 73_051:  # 1970 to 2099
        table.note("read the times as a spreadsheet's day numbers; if they are not, give --no-time and --value")
        seconds = np.round((numbers - 25_569) * _DAY)
        return Times(seconds, seconds)
    table.note("the time column holds no dates, so the time of day is not used")
    return Times(np.full(len(texts), np.nan), numbers)
