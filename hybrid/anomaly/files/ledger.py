"""What a state file remembers about the files, so that no row is scored twice and no output is lost.

A source is a file and the files that continue it. Its series keep their models from run to run.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files import migration, overlap
from hybrid.anomaly.files.arrays import blocks, content, joined, text_array
from hybrid.anomaly.files.cells import quoted
from hybrid.anomaly.files.columns import Settled
from hybrid.anomaly.files.history import History
from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.places import PIPE, file_digest
from hybrid.anomaly.files.sheet import Sheet, interpret
from hybrid.anomaly.files.table import Table
from hybrid.anomaly.files.writing import EarlierOutput, output_header

_NOTES_KEY = "hybrid detect"
_FLAGS = {"preset": "--preset", "value_range": "--range", "probation": "--probation", "seed": "--seed"}
_KEPT_READING = ("time", "series", "ignore", "date_order", "decimal")


@dataclass
class Source:
    reading: dict[str, Any] = field(default_factory=dict)
    settled: Settled = field(default_factory=Settled)
    keys: list[str] = field(default_factory=list)  # of JSON lines, in the order of their columns
    annotations: bool = True  # whether those of InfluxDB are understood
    latest: str = ""  # the file that it was last given rows from
    series: dict[str, History] = field(default_factory=dict)

    def interpret(self, table: Table, reading: Reading, time_style: str | None = None) -> Sheet:
        """What earlier rows settled, such as the order of day and month, holds for later ones."""
        kept: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in self.reading.items()}
        kept |= {"series": ()} if kept and kept["series"] is None else {}
        reading = replace(reading, **{key: value for key, value in kept.items() if getattr(reading, key) is None})
        sheet = interpret(table, reading, self.settled, time_style)
        was = self.reading | {"value": self.settled.values}
        differ = [key for key in ("time", "series") if _folded(was.get(key)) != _folded(getattr(sheet.reading, key))]
        differ += [] if _folded(was["value"]) <= _folded(sheet.reading.values) else ["value"]
        if self.reading and differ:
            flag = "--ignore" if differ == ["value"] and reading.values is None else f"--{differ[0]}"
            raise table.error(
                f"the state has --{differ[0]} {was[differ[0]] or 'none'}; leave {flag} out, or give another --state"
            )
        return sheet

    def enter(self, sheet: Sheet, probation: int, remember_rows: bool) -> None:
        """Takes the sheet's new rows as scored, and finds those in probation, which counts values and not rows."""
        self.reading, self.settled = {key: getattr(sheet.reading, key) for key in _KEPT_READING}, sheet.settled
        self.keys = sheet.table.header if sheet.table.format == "json" else []
        for series in sheet.series:
            series.put_first(~sheet.new[series.rows])
            history = self.series.setdefault(series.key, History())
            counts = history.values + np.cumsum(~np.isnan(sheet.values[series.column][series.new_rows]))
            series.learning = int(np.searchsorted(counts, probation, side="right"))
            if len(counts):
                history.values = int(counts[-1])
                history.add(sheet, series, remember_rows)

    def to_notes(self, series: int) -> dict[str, Any]:
        histories = {key: history.to_notes(series) for key, history in self.series.items()}
        return vars(self) | {"settled": asdict(self.settled), "series": histories}

    @classmethod
    def from_notes(cls, settled: dict[str, Any], series: dict[str, Any], **notes: Any) -> Self:
        histories = {key: History.from_notes(**history) for key, history in series.items()}
        return cls(settled=Settled(**settled), series=histories, **notes)


@dataclass
class Input:
    source: str
    rows: int = 0
    digest: str = ""
    unfinished: bool = False
    width: int | None = None  # of JSON lines, whose rows widen with each new key


@dataclass
class Output:
    digest: str
    layout: str
    values: list[str] | None = None  # the columns that it has scores for. None: those of its source.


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
        if kept.get("version") not in (1, migration.VERSION):
            raise ValueError(f"{state} has version {kept.get('version')}, not {migration.VERSION}; update the package")
        try:
            kept = migration.from_version_1(kept) if kept["version"] == 1 else kept
            bounds = kept["model"]["value_range"]
            ledger = cls(state.parent, Model(**{**kept["model"], "value_range": bounds and tuple(bounds)}), True)
            ledger.sources = {name: Source.from_notes(**entry) for name, entry in kept["sources"].items()}
            ledger.inputs = {name: Input(**entry) for name, entry in kept["inputs"].items()}
            ledger.outputs = {name: Output(**entry) for name, entry in kept["outputs"].items()}
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{state} is damaged ({error!r}); give another --state") from None
        for name, flag in _FLAGS.items():
            if getattr(model, name) not in (None, was := getattr(ledger.model, name)):
                made = f"without {flag}" if was is None else f"with {flag} {was}"
                raise ValueError(f"{state} was made {made}; leave {flag} out, or give another --state")
        return ledger

    def to_notes(self) -> dict[str, Any]:
        series = sum(len(source.series) for source in self.sources.values())
        kept = {
            "version": migration.VERSION,
            "model": asdict(self.model),
            "sources": {name: source.to_notes(series) for name, source in self.sources.items()},
            "inputs": {name: asdict(entry) for name, entry in self.inputs.items()},
            "outputs": {name: asdict(entry) for name, entry in self.outputs.items()},
        }
        return {_NOTES_KEY: kept}

    def _name(self, path: Path) -> str:
        if path == PIPE:
            return str(PIPE)
        return Path(os.path.relpath(os.path.realpath(path), os.path.realpath(self.folder))).as_posix()

    def source_of(self, path: Path, alone: bool) -> tuple[str, Source]:
        """A file that is named `alone` continues the state's only source. Any other new file starts its own."""
        name = self._name(path)
        if name in self.inputs:
            name = self.inputs[name].source
        elif alone and len(self.sources) == 1:
            name = next(iter(self.sources))
        return name, self.sources.get(name) or Source()

    def introduce(self, name: str, source: Source, sheet: Sheet) -> None:
        """Notes what is new to the state in `sheet`, before that is entered."""
        table, file = sheet.table, self._name(sheet.table.path)
        if file not in self.inputs and source.latest:
            table.note(f"taken to continue {source.latest}; for another series, give another --state")
        elif self.resumed and name not in self.sources:
            table.note("new to the state, so its series start afresh")
        for series in sheet.series if self.resumed and source.latest else ():
            if series.key not in source.series:
                table.note(f"the series {series.title!r} is new to the state, and starts afresh")
        self.sources[name] = source
        self.inputs.setdefault(file, Input(name))

    def skip_scored(self, name: str, source: Source, sheet: Sheet) -> None:
        """Marks the rows of earlier runs in a file's `sheet`."""
        table, file = sheet.table, self._name(sheet.table.path)
        # The same file grown, or a grown copy of the latest one, starts with exactly the rows that were read.
        known = {known: self.inputs[known] for known in (source.latest, file) if known in self.inputs}
        start = next((n for n, was in known.items() if _rows_digest(table, was.rows, was.width) == was.digest), None)
        self.introduce(name, source, sheet)
        sheet.new[: known[start].rows if start else 0] = False
        if start != source.latest:
            overlap.mark_overlap(sheet, source.series, rewritten=file in known)
        elif len(late := overlap.late_rows(sheet, source.series)):
            table.note(f"rows are older than those of an earlier run, and are scored after them: {table.spans(late)}")
        if skipped := int((~sheet.new).sum()):
            table.note(f"{skipped:,} of its {len(sheet.new):,} rows were scored in an earlier run")
        for column in (name for name in sheet.values if name.casefold() not in _folded(source.settled.values)):
            if len(rows := np.flatnonzero(~sheet.new & ~np.isnan(sheet.values[column]))):
                table.note(
                    f"column {quoted(column)} is not scored in rows that an earlier run wrote: {table.spans(rows)}"
                )
        if sheet.new.any() or start == source.latest:
            if source.latest not in ("", file) and self.inputs[source.latest].unfinished and not skipped:
                table.note(f"the unfinished last line of {source.latest} was never scored")
            source.latest = file
        width = len(table.header) if table.format == "json" else None
        self.inputs[file] = Input(name, len(table), _rows_digest(table, len(table), width), table.unfinished, width)

    def earlier_output(self, source: Source, sheet: Sheet, output: Path) -> EarlierOutput | None:
        """`output`, if it holds rows that the new ones must follow. `source` has not entered the sheet yet."""
        if not self.resumed or not output.exists():
            return None
        entry = self.outputs.get(self._name(output))
        if entry is None or entry.digest != file_digest(output):
            raise ValueError(f"{output} is not as this state left it; move it away, or give another --output")
        table, values = sheet.table, entry.values or source.settled.values
        # Since then, JSON lines may have gained keys, and any table columns with values.
        header = source.keys if source.keys and table.format == "json" else table.header
        if entry.layout != _layout(table, header, values) or not set(values) <= set(sheet.values):
            raise table.error(f"its columns or delimiter differ from those in {output}; give another --output")
        return EarlierOutput(output, len(header), values)

    def record_output(self, sheet: Sheet, output: Path, draft: Path) -> None:
        layout = _layout(sheet.table, sheet.table.header, values := list(sheet.values))
        self.outputs[self._name(output)] = Output(file_digest(draft), layout, values)


def _folded(names: Any) -> set[str]:
    return {name.casefold() for name in ([names] if isinstance(names, str) else names or ())}


def _as_bytes(cells: pa.Array, width: int) -> bytes:
    return content(pc.binary_join_element_wise(joined(cells, width, "\x1f"), "\x1e", ""))


def _rows_digest(table: Table, rows: int, width: int | None) -> str:
    digest, columns = hashlib.sha256(), np.arange(len(table.header))[:width]
    for part in blocks(min(rows, len(table)), len(columns)):
        digest.update(_as_bytes(table.take(np.arange(part.start, part.stop)[:, None], columns), len(columns)))
    return digest.hexdigest()


def _layout(table: Table, header: list[str], values: list[str]) -> str:
    rows = [output_header(header, values), [table.delimiter]]
    return hashlib.sha256(b"".join(_as_bytes(text_array(row), len(row)) for row in rows)).hexdigest()
