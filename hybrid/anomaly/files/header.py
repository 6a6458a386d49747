"""Finds a table's header among title rows, export details and units."""

import re
from collections import Counter

from hybrid.anomaly.files.cells import is_data, is_measure, is_missing, tidy

_TIME_NAME = re.compile(
    r"[_@]?(?:(?:unix|epoch|utc|local|event)[ _]?)?"
    r"(?:time[ _]?stamp|date[ _/]?time|time|date|epoch|unix|ts|ds|datum|zeit|uhrzeit|zeitstempel|fecha|hora|heure)"
    r"(?:[ _]?(?:utc|s|ms|us|ns)| ?[(\[].*[)\]])?",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[(\[].*[)\]]|.{0,3}|.{1,4}/.{1,4}")


def is_time_name(name: str) -> bool:
    return _TIME_NAME.fullmatch(tidy(name)) is not None


def find_header(sample: list[list[str]]) -> tuple[int | None, int]:
    """The header's place among the first rows of a file, if it has one, and that of the first row after it."""
    rows = [[tidy(cell) for cell in row] for row in sample]
    rows = _without_units(rows)
    typed = _typed_columns(rows[len(rows) // 2 :])
    if not typed:
        return 0, 1
    if len(rows[0]) > 1 and rows[0] == ["", *map(str, range(len(rows[0]) - 1))]:  # pandas' names for unnamed columns
        return 0, 1
    ranked = []
    for place, row in enumerate(rows):
        cells = [row[column] if column < len(row) else "" for column in typed]
        words = sum(not is_missing(cell) and not is_data(cell) for cell in cells)
        if not words and any(map(is_data, cells)) and len(row) > typed[len(typed) // 2]:
            break
        if words and not is_data(cells[0]) and (len(row) > 1 or typed == [0]):
            units = all(_UNIT.fullmatch(cell) for cell in row)
            ranked.append((any(map(is_time_name, row)) and len(row) > typed[-1], sum(map(bool, row)), not units, place))
    if ranked:
        return max(ranked)[-1], max(ranked)[-1] + 1
    return None, next(place for place, row in enumerate(rows) if any(map(is_data, row)))


def _without_units(rows: list[list[str]]) -> list[list[str]]:
    """450 ms is a number in a column of such cells. Above plain numbers, 15m is a name."""
    votes: Counter[int] = Counter()
    for row in rows[len(rows) // 2 :]:
        for column, cell in enumerate(row):
            votes[column] += 0 if is_missing(cell) else 1 if is_measure(cell) else -1
    return [["0" if votes[at] > 0 and is_measure(cell) else cell for at, cell in enumerate(row)] for row in rows]


def _typed_columns(rows: list[list[str]]) -> list[int]:
    """Those that hold numbers or dates."""
    votes: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if not is_missing(cell):
                votes[column] = votes.get(column, 0) + (2 if is_data(cell) else -1)
    return sorted(column for column, vote in votes.items() if vote > 0)
