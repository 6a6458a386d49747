"""The order in which a series' rows are scored."""

import numpy as np

from hybrid.anomaly.files.table import Table
from hybrid.anomaly.files.times import Times


def in_time_order(table: Table, times: Times, groups: list[np.ndarray]) -> list[np.ndarray]:
    """Each group has a series' rows in file order. Notes what was not in the order of time."""
    ordered, moved, repeats = [], [], []
    for rows in groups:
        known = rows[~np.isnan(times.order[rows])]
        steps = np.diff(times.order[known])
        if not table.piped and (steps < 0).any():
            before, rows = rows, _sorted(rows, times, newest_first=(steps < 0).sum() > (steps > 0).sum())
            moved += [known[1:][steps < 0][0]] if (rows != before).any() else []
            known = rows[~np.isnan(times.order[rows])]
            steps = np.diff(times.order[known])
        ordered.append(rows)
        repeats.append(known[1:][steps <= 0])
    if moved:
        table.note(f"the time goes back, first on {table.place(min(moved))}; rows are scored in time order")
    if groups and len(late := np.concatenate(repeats)):
        advice = "; if one column names several series, give --series"
        table.note(
            f"the time repeats or goes back in {len(late):,} of the rows, first on {table.place(late.min())}; each is "
            f"scored after the row before it{advice if len(groups) == 1 and 4 * len(late) > len(table) else ''}"
        )
    return ordered


def _sorted(rows: np.ndarray, times: Times, newest_first: bool) -> np.ndarray:
    """A row whose time is unknown or seen before, as when clocks go back in autumn, stays behind its neighbour."""
    rows = rows[::-1] if newest_first else rows
    if np.isnan(times.wall_clock[rows]).all():  # a counter may start again
        return rows
    order = times.order[rows]
    leads = np.zeros(len(rows), bool)
    leads[np.unique(order, return_index=True)[1]] = True
    leads &= ~np.isnan(order)
    keys = order[np.maximum.accumulate(np.where(leads, np.arange(len(rows)), np.argmax(leads)))]
    return rows[np.argsort(keys, kind="stable")]
