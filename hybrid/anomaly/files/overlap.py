"""Which rows of a sheet a state has already scored."""

from collections import defaultdict

import numpy as np

from hybrid.anomaly.files.cells import quoted
from hybrid.anomaly.files.history import MARK, TAIL, History, marks, points
from hybrid.anomaly.files.sheet import Series, Sheet

Histories = dict[str, History]  # by a series' key

_UNDATED = "it has no dates to show an overlap, so all of its rows are taken as new"


def _groups(sheet: Sheet, histories: Histories) -> list[list[Series]]:
    """The series that share their rows and have a past. The one with the longest comes first, and speaks for all."""
    groups = defaultdict(list)
    for series in sheet.series:
        if series.key in histories and histories[series.key].tail:
            groups[series.labels].append(series)
    return [sorted(group, key=lambda series: -histories[series.key].values) for group in groups.values()]


def mark_overlap(sheet: Sheet, histories: Histories, rewritten: bool) -> None:
    """Clears `sheet.new` for the rows of a file that repeat what was scored, and names those that differ."""
    inserted, changed = np.zeros((2, len(sheet.new)), bool)
    for group in _groups(sheet, histories):
        series, history = group[0], histories[group[0].key]
        if not len(rows := series.rows[sheet.new[series.rows]]):
            continue
        late = _are_late(sheet.times.order[rows], history)
        if not (count := _repeated(sheet, series, rows[~late], history, rewritten)):
            _check_follows(sheet, series, rows, history)
            continue
        old = rows[~late][:count]
        sheet.new[old], inserted[rows[late]] = False, True
        for each in group:
            changed[_changed(sheet, each, old, histories[each.key])] = True
        _check_count(sheet, series, old, history, changed)
    if inserted.any():
        sheet.table.note(
            f"rows were inserted among those of an earlier run, and are scored after them: {_places(sheet, inserted)}"
        )
    if changed.any():
        sheet.table.note(
            f"rows were changed since an earlier run, and keep the scores of that run: {_places(sheet, changed)}"
        )


def mark_replayed(sheet: Sheet, histories: Histories) -> None:
    """As `mark_overlap`, for the rows of a pipe, which cannot wait for those that follow them."""
    for series, *_ in _groups(sheet, histories):
        history, times = histories[series.key], sheet.times.order[series.rows]
        if history.newest is not None and len(rows := series.rows[times <= history.newest]):
            known = np.isin(points(sheet, series, rows), history.recent)
            sheet.new[rows[known | history.is_beyond_horizon(sheet.times.order[rows])]] = False
        elif history.newest is None:
            sheet.table.note(_UNDATED)
    if not sheet.new.all():
        sheet.table.note(f"left out, as an earlier run has passed them: {_places(sheet, ~sheet.new)}")


def late_rows(sheet: Sheet, histories: Histories) -> np.ndarray:
    """The new rows that are older than the newest one scored."""
    late = np.zeros(len(sheet.new), bool)
    for series, *_ in _groups(sheet, histories):
        if (newest := histories[series.key].newest) is not None:
            late[series.rows] = sheet.times.order[series.rows] < newest
    return np.flatnonzero(late & sheet.new)


def _places(sheet: Sheet, chosen: np.ndarray) -> str:
    return sheet.table.spans(np.flatnonzero(chosen))


def _are_late(times: np.ndarray, history: History) -> np.ndarray:
    """Rows with a time that has passed, and that no scored row had."""
    if history.newest is None:
        return np.zeros(len(times), bool)
    return (times < history.newest) & ~history.is_beyond_horizon(times) & ~np.isin(times, history.recent.real)


def _repeated(sheet: Sheet, series: Series, rows: np.ndarray, history: History, rewritten: bool) -> int:
    """How many of the rows lead up to the end of what was scored."""
    written, tail = marks(sheet, series, rows), history.tail
    found = written.find(tail)
    if history.newest is None:
        if found >= 0 and len(tail) == TAIL * MARK and found == written.rfind(tail):
            return found // MARK + TAIL
        if found >= 0 or rewritten:
            raise sheet.table.error(
                "without dates, the rows already scored cannot be told from the new ones; "
                "put only new rows in a file of another name, or give another --state"
            )
        sheet.table.note(_UNDATED)
        return 0
    if found >= 0:
        return (found + len(tail)) // MARK
    return next((size // MARK for size in range(len(tail) - MARK, 0, -MARK) if written.startswith(tail[-size:])), 0)


def _check_follows(sheet: Sheet, series: Series, rows: np.ndarray, history: History) -> None:
    table, times = sheet.table, sheet.times.order[rows]
    if history.newest is None:
        return
    if len(old := rows[times < history.newest]):
        raise table.error(
            f"{table.place(old[0])} is earlier than the last row scored for {series.title!r}, but the file does "
            "not repeat the last rows scored; remove its old rows, or give another --state"
        )
    if len(same := rows[times == history.newest]):
        table.note(f"{table.place(same[0])} repeats the last time scored with another value, and is scored as new")


def _changed(sheet: Sheet, series: Series, old: np.ndarray, history: History) -> np.ndarray:
    """The old rows whose time was scored with another value."""
    old = old if history.newest is not None else old[max(0, len(old) - len(history.recent)) :]
    found = points(sheet, series, old)
    remembered = np.isin(found.real, history.recent.real) & ~history.is_beyond_horizon(found.real)
    return old[remembered & ~np.isin(found, history.recent)]


def _check_count(sheet: Sheet, series: Series, old: np.ndarray, history: History, changed: np.ndarray) -> None:
    """Where times cannot show inserted rows, their number still does."""
    dated = history.newest is not None
    counted = old[~changed[old]] if dated else old
    if (surplus := np.count_nonzero(~np.isnan(sheet.values[series.column][counted])) - history.values) > 0:
        suspects = old[history.is_beyond_horizon(sheet.times.order[old]) if dated else changed[old]]
        where = sheet.table.spans(np.sort(suspects if len(suspects) >= surplus else old))
        raise sheet.table.error(
            f"column {quoted(series.column)} has gained {surplus:,} values among the rows of an earlier run, in "
            f"{where}; remove them, or score the whole file with another --state"
        )
