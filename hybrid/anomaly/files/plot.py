"""Values above scores, with the top anomalies numbered by rank, and close-ups of the first few."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from hybrid.anomaly.files.cells import printable
from hybrid.anomaly.files.events import Event, reason_at
from hybrid.anomaly.files.sheet import Series, Sheet

MOST_PANELS = 6
_MOST_LABELS = 12
_CLOSE_UPS = 4
_CONTEXT_ROWS = 120  # either side of an event in its close-up
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a dollar
    "text.usetex": False,
    "date.converter": "concise",
    "agg.path.chunksize": 10_000,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "font.size": 10,
    "svg.hashsalt": "hybrid",  # or ids are random
}
_UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}  # so that equal plots are equal files
_BLUE, _RED = "#2a6496", "#c81e1e"


def draw(panels: list[tuple[Sheet, Series]], top: list[Event], threshold: float, path: Path) -> None:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        engine = ConstrainedLayoutEngine()
        figure = Figure(figsize=(15, 7.5 if len(panels) == 1 else 6 * len(panels)), dpi=110, layout=engine)
        for part, (sheet, series) in zip(figure.subfigures(len(panels), squeeze=False).flat, panels, strict=True):
            events = [(rank, event) for rank, event in enumerate(top, 1) if event.series is series]
            _draw_series(part, sheet, series, events, threshold)
        engine.execute(figure)
        _freeze(figure)
        figure.savefig(path, dpi="figure", metadata=_UNDATED.get(path.suffix.lower()))


def _freeze(figure: Figure) -> None:
    """Rounds the layout, whose last bits differ from one process to the next and would show in the file."""

    def rounded(box: Bbox) -> Bbox:
        return Bbox(np.floor(box.get_points() * 2**16 + 1 / np.pi) / 2**16)  # no round number lies on a step

    figure.set_layout_engine("none")
    for part in figure.subfigs:
        part.bbox_relative.set(rounded(part.bbox_relative))
    for axes in figure.axes:
        axes.set_position(rounded(axes.get_position()))


def _positions(sheet: Sheet, series: Series) -> tuple[np.ndarray, str]:
    """Times, unless they are mostly unknown or out of order, and would tangle the line."""
    seconds = sheet.times.wall_clock[series.rows]
    known = np.flatnonzero(~np.isnan(seconds))
    if 2 * len(known) > len(seconds) and 50 * (np.diff(seconds[known]) < 0).sum() <= len(known):
        filled = np.interp(np.arange(len(seconds)), known, seconds[known])
        if not np.isnan(sheet.times.order[series.rows]).all():
            return (filled * 1e3).astype(np.int64).astype("datetime64[ms]"), ""
    return sheet.table.lines[series.rows], "line of the file"


def _draw_series(part: Any, sheet: Sheet, series: Series, events: list[tuple[int, Event]], threshold: float) -> None:
    close_ups = events[:_CLOSE_UPS] if len(series.rows) > 4 * _CONTEXT_ROWS else []
    heights = [5, 2, 2.5] if close_ups else [5, 2]
    grid = part.add_gridspec(len(heights), max(1, len(close_ups)), height_ratios=heights)
    above = part.add_subplot(grid[0, :])
    below = part.add_subplot(grid[1, :], sharex=above)
    above.tick_params(labelbottom=False)
    x, axis_name = _positions(sheet, series)
    values, scores = sheet.values[series.column][series.rows], sheet.scores[series.column][series.rows]
    values = values.clip(-1e300, 1e300)  # or the axis overflows
    above.set_title(f"{printable(sheet.table.path.name)}: {series.title}", loc="left", fontweight="bold")
    above.plot(x, values, color=_BLUE, linewidth=0.5 if len(x) > 2000 else 1, marker="." if len(x) < 200 else "")
    above.set_ylabel(printable(series.column)[:40])
    low, high = above.get_ylim()
    above.set_ylim(low, high + 0.2 * (high - low))  # room for the ranks
    for axes in (above, below):
        axes.set_xmargin(0.01)
    below.plot(x, scores, color="0.2", linewidth=0.7)
    below.axhline(threshold, color="0.5", linewidth=0.6, linestyle=":")
    below.set(ylim=(0, 1.08), ylabel="anomaly score", xlabel=axis_name)

    learned = series.first_new + series.learning
    for start, stop, color, name in (
        (0, series.first_new, "#e6eef5", "scored in an earlier run"),
        (series.first_new, learned, "0.9", "probation: still learning"),
    ):
        if stop > start:
            above.axvspan(x[start], x[stop - 1], color=color, zorder=0, label=name)
            below.axvspan(x[start], x[stop - 1], color=color, zorder=0)
    if (missing := np.isnan(values)).any():
        along_bottom = above.get_xaxis_transform()
        above.plot(
            x[missing], np.full(missing.sum(), 0.02), "|", c="darkorange", transform=along_bottom, label="missing"
        )

    for place, (rank, event) in enumerate(events):
        first, peak, last = _places(event)
        for axes in (above, below):
            axes.axvspan(x[first], x[last], color=_RED, alpha=0.18, zorder=1)
        below.plot(x[peak], event.score, "o", color=_RED, markersize=4)
        title = f"{rank}:  {_when(event)}, score {event.score:.2f}"
        why = textwrap.fill(reason_at(sheet, series, event.peak), 44, initial_indent="     ", subsequent_indent="     ")
        label = f"{title}\n{why}" if place < _MOST_LABELS else None
        above.plot(x[peak], _height(values, peak), "o", color=_RED, markersize=5, label=label)
    # Neighbours take turns in height, so that their numbers stay readable.
    for turn, (rank, event) in enumerate(sorted(events[:_MOST_LABELS], key=lambda pair: _places(pair[1]))):
        where = (x[_places(event)[1]], 0.99 - 0.055 * (turn % 3))
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": _RED, "linewidth": 0.6}
        above.annotate(str(rank), where, xycoords=("data", "axes fraction"), ha="center", va="top", c=_RED, bbox=box)
    for place, (rank, event) in enumerate(close_ups):
        _draw_close_up(part.add_subplot(grid[2, place]), x, values, rank, event)
    if above.get_legend_handles_labels()[0]:
        part.legend(loc="outside right upper", frameon=False)


def _places(event: Event) -> list[int]:
    """Of its first row, its peak and its last row, among the series' rows."""
    return [int(np.argmax(event.series.rows == row)) for row in (event.first, event.peak, event.last)]


def _height(values: np.ndarray, place: int) -> float:
    """An outage has no value, and is marked at the last one before it."""
    known = np.flatnonzero(~np.isnan(values[: place + 1]))
    return float(values[known[-1]]) if len(known) else np.nan


def _when(event: Event) -> str:
    return printable(event.sheet.time_text(event.peak) or event.sheet.table.place(event.peak))[:32]


def _draw_close_up(axes: Any, x: np.ndarray, values: np.ndarray, rank: int, event: Event) -> None:
    first, peak, last = _places(event)
    near = slice(max(0, first - _CONTEXT_ROWS), last + _CONTEXT_ROWS)
    axes.plot(x[near], values[near], color=_BLUE, linewidth=1)
    axes.axvspan(x[first], x[last], color=_RED, alpha=0.18)
    axes.plot(x[peak], _height(values, peak), "o", color=_RED, markersize=5)
    axes.set_title(f"{rank}:  {_when(event)}", loc="left", fontsize=10, color=_RED)
    axes.tick_params(labelsize=8)
    if x.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=2, maxticks=5)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, show_offset=False))
