"""What a state file remembers about the files, so that no row is scored twice and no output is lost.

A source is a file and the files that continue it. Its series keep their models from run to run.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.sheet import Series, Sheet
from hybrid.anomaly.files.table import Table
from hybrid.anomaly.files.writing import output_header

_NOTES_KEY = "hybrid detect"
_VERSION = 1
_TAIL = 24  # rows of a series by which an overlapping file is recognised
_MARK = 12  # hex digits a row
_FLAGS = {"preset": "--preset", "value_range": "--range", "probation": "--probation", "seed": "--seed"}


@dataclass
class Progress:
    """Of one series."""

    values: int = 0  # scored so far, which is what probation counts
    tail: str = ""  # marks of the last rows
    newest: float | None = None


@dataclass
class Source:
    reading: dict[str, Any] = field(default_factory=dict)
    latest: str = ""  # the file that it was last given rows from
    series: dict[str, Progress] = field(default_factory=dict)


@dataclass
class Input:
    source: str
    rows: int
    digest: str
    unfinished: bool


@dataclass
class Output:
    digest: str
    layout: str


@dataclass
class Ledger:
    folder: Path  # paths are kept relative to the state file, so that a project can be moved
    model: Model
    resumed: bool = False
    sources: dict[str, Source] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)

    @classmethod
    def from_notes(cls, notes: dict[str, Any], state: Path, model: Model) -> Self:
        kept = notes.get(_NOTES_KEY)
        if not isinstance(kept, dict):
            raise ValueError(f"{state} was not written by hybrid detect; give another --state")
        if kept.get("version") != _VERSION:
            raise ValueError(f"{state} has version {kept.get('version')}, not {_VERSION}; update the package")
        try:
            bounds = kept["model"]["value_range"]
            ledger = cls(state.parent, Model(**{**kept["model"], "value_range": bounds and tuple(bounds)}), True)
            for name, source in kept["sources"].items():
                series = {key: Progress(**progress) for key, progress in source["series"].items()}
                ledger.sources[name] = Source(source["reading"], source["latest"], series)
            ledger.inputs = {name: Input(**entry) for name, entry in kept["inputs"].items()}
            ledger.outputs = {name: Output(**entry) for name, entry in kept["outputs"].items()}
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{state} is damaged ({error!r}); give another --state") from None
        for name, flag in _FLAGS.items():
            if getattr(model, name) not in (None, was := getattr(ledger.model, name)):
                made = f"without {flag}" if was is None else f"with {flag} {was}"
                raise ValueError(f"{state} was made {made}; leave {flag} out, or give another --state")
        return ledger

    def to_notes(self) -> dict[str, Any]:
        kept = {name: value for name, value in asdict(self).items() if name not in ("folder", "resumed")}
        return {_NOTES_KEY: {"version": _VERSION, **kept}}

    def _name(self, path: Path) -> str:
        return Path(os.path.relpath(os.path.realpath(path), os.path.realpath(self.folder))).as_posix()

    def source_of(self, table: Table, alone: bool) -> str:
        """A file that is named `alone` continues the state's only source. Any other new file starts its own."""
        name = self._name(table.path)
        if name in self.inputs:
            return self.inputs[name].source
        if alone and len(self.sources) == 1:
            name, source = next(iter(self.sources.items()))
            table.note(f"taken to continue {source.latest}; for another series, give another --state")
            return name
        if self.resumed:
            table.note("new to the state, so its series start afresh")
        self.sources[name] = Source()
        return name

    def reading_for(self, source: str, reading: Reading) -> Reading:
        """What earlier rows settled, such as the order of day and month, holds for later ones."""
        kept = self.sources[source].reading
        settled: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in kept.items()}
        return replace(reading, **{key: value for key, value in settled.items() if getattr(reading, key) is None})

    def skip_scored(self, name: str, sheet: Sheet) -> None:
        """Marks the rows of earlier runs in `sheet`, and enters the others as scored."""
        table, source, file = sheet.table, self.sources[name], self._name(sheet.table.path)
        self._keep_reading(source, sheet)
        # The same file grown, or a grown copy of the latest one, starts with exactly the rows that were read.
        known = (known for known in dict.fromkeys([source.latest, file]) if known in self.inputs)
        start = next((n for n in known if _digest(table.rows[: self.inputs[n].rows]) == self.inputs[n].digest), None)
        done = self.inputs[start].rows if start else 0
        sheet.new[:done] = False
        for series in sheet.series:
            if source.latest and series.key not in source.series:
                table.note(f"the series {series.title!r} is new to the state, and starts afresh")
            progress = source.series.setdefault(series.key, Progress())
            series.first_new = int(np.searchsorted(series.rows, done))
            if start != source.latest and progress.tail and len(series.new_rows):
                series.first_new += _overlap(sheet, series, progress, rewritten=file in self.inputs)
            sheet.new[series.rows[: series.first_new]] = False
            _advance(progress, sheet, series)
        if skipped := int((~sheet.new).sum()):
            table.note(f"{skipped:,} of its {len(sheet.new):,} rows were scored in an earlier run")
        if sheet.new.any() or start == source.latest:
            if source.latest not in ("", file) and self.inputs[source.latest].unfinished and not skipped:
                table.note(f"the unfinished last line of {source.latest} was never scored")
            source.latest = file
        self.inputs[file] = Input(name, len(table.rows), _digest(table.rows), table.unfinished)

    def _keep_reading(self, source: Source, sheet: Sheet) -> None:
        found = {key: getattr(sheet.reading, key) for key in ("time", "values", "series", "date_order", "decimal")}
        for key, flag in (("time", "--time"), ("values", "--value"), ("series", "--series")):
            if source.reading and _folded(source.reading[key]) != _folded(found[key]):
                was = source.reading[key] or "none"
                raise sheet.table.error(f"the state has {flag} {was}; leave {flag} out, or give another --state")
        source.reading = found

    def earlier_output(self, sheet: Sheet, output: Path) -> Path | None:
        """`output`, if it holds rows that the new ones must follow."""
        if not self.resumed or not output.exists():
            return None
        entry = self.outputs.get(self._name(output))
        if entry is None or entry.digest != _file_digest(output):
            raise ValueError(f"{output} is not as this state left it; move it away, or give another --output")
        if entry.layout != _layout(sheet):
            raise sheet.table.error(f"its columns or delimiter differ from those in {output}; give another --output")
        return output

    def record_output(self, sheet: Sheet, output: Path, draft: Path) -> None:
        self.outputs[self._name(output)] = Output(_file_digest(draft), _layout(sheet))


def _folded(names: Any) -> Any:
    return names.casefold() if isinstance(names, str) else sorted(name.casefold() for name in names or ())


def _digest(rows: list[list[str]]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update("\x1f".join(row).encode() + b"\x1e")
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _layout(sheet: Sheet) -> str:
    return _digest([output_header(sheet), [sheet.table.delimiter]])


def _marks(sheet: Sheet, series: Series, rows: np.ndarray) -> str:
    """A mark for each row, from its time and value however they are spelled. Spaces keep matches aligned."""
    times = np.where(np.isnan(sheet.times.order[rows]), sheet.times.wall_clock[rows], sheet.times.order[rows])
    pairs = zip(times.tolist(), sheet.values[series.column][rows].tolist(), strict=True)
    return "".join(hashlib.sha256(repr(pair).encode()).hexdigest()[:_MARK] + " " for pair in pairs)


def _advance(progress: Progress, sheet: Sheet, series: Series) -> None:
    rows = series.new_rows
    progress.tail = (progress.tail + _marks(sheet, series, rows[-_TAIL:]))[-_TAIL * (_MARK + 1) :]
    times = sheet.times.order[rows]
    if len(times := times[~np.isnan(times)]):
        progress.newest = float(times.max() if progress.newest is None else max(times.max(), progress.newest))


def _overlap(sheet: Sheet, series: Series, progress: Progress, rewritten: bool) -> int:
    """How many of the series' remaining rows repeat the end of what was scored."""
    table, rows, tail, width = sheet.table, series.new_rows, progress.tail, _MARK + 1
    marks, times = _marks(sheet, series, rows), sheet.times.order[rows]
    found = marks.find(tail)
    if progress.newest is None:
        if found >= 0 and len(tail) == _TAIL * width and found == marks.rfind(tail):
            return found // width + _TAIL
        if found >= 0 or rewritten:
            raise table.error(
                "without dates, the rows already scored cannot be told from the new ones; "
                "put only new rows in a file of another name, or give another --state"
            )
        if series is sheet.series[0]:
            table.note("it has no dates to show an overlap, so all of its rows are taken as new")
        return 0
    if found >= 0:
        return (found + len(tail)) // width
    for size in range(len(tail) - width, 0, -width):
        if marks.startswith(tail[-size:]):
            return size // width
    if len(old := rows[times < progress.newest]):
        raise table.error(
            f"line {table.lines[old[0]]} is earlier than the last row scored for {series.title!r}, but the file does "
            "not repeat the last rows scored; remove its old rows, or give another --state"
        )
    if len(same := rows[times == progress.newest]):
        table.note(f"line {table.lines[same[0]]} repeats the last time scored with another value, and is scored as new")
    return 0
