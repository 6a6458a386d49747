"""One run of `hybrid detect`: read and check everything, then score, then write."""

import importlib.util
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.anomaly.detector import AnomalyDetector
from hybrid.anomaly.files import places
from hybrid.anomaly.files.cells import printable
from hybrid.anomaly.files.events import Event, find_events, ranked
from hybrid.anomaly.files.ledger import Ledger
from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.ranks import Ranks
from hybrid.anomaly.files.scoring import Detector, Track, score
from hybrid.anomaly.files.sharding import ShardedDetector
from hybrid.anomaly.files.sheet import MOST_SERIES, Series, Sheet, interpret
from hybrid.anomaly.files.table import read_table
from hybrid.anomaly.files.writing import has_scores, output_header, write_scores
from hybrid.runtime import atomic
from hybrid.runtime.devices import chosen_device

_DEFAULTS = Model(preset="default", probation=750, seed=0)


@dataclass
class Report:
    files: list[dict[str, Any]]
    anomalies: list[dict[str, Any]]
    plots: list[str]
    notes: list[str]

    def summary(self) -> list[str]:
        lines = [
            f"{file['input']}: scored {file['rows']:,} rows of {file['series']:,} series into {file['output']}"
            if file["output"]
            else f"{file['input']}: no new rows"
            for file in self.files
        ]
        return lines + [f"Plotted {plot}" for plot in self.plots]

    def table(self) -> list[dict[str, Any]]:
        """The anomalies, for people."""
        hidden = "file" if len(self.files) == 1 else None
        rows = [{**row, "value": f"{row['value']:.12g}", "score": f"{row['score']:.3f}"} for row in self.anomalies]
        return [
            {key: printable(v) if isinstance(v, str) else v for key, v in row.items() if key != hidden} for row in rows
        ]


@dataclass
class _File:
    job: places.Job
    source: str
    sheet: Sheet
    earlier_output: Path | None


def detect(
    paths: Sequence[Path],
    reading: Reading,
    model: Model,
    *,
    output: str | Path | None = None,
    state: Path | None = None,
    plot: bool = False,
    top: int = 10,
    device: str | None = None,
    track: Track = lambda items, description: items,
    ranks: Ranks | None = None,
) -> Report:
    """Scores the files, and writes the outputs, plots and state: all of them, or on an error none.

    With `ranks`, this is rank 0, and the others share the scoring.
    """
    if top < 0:
        raise ValueError(f"--top must be 0 or more, not {top}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    chosen_device(device)  # refuses a bad one before any file is read
    paths, picture = places.split_picture(paths) if plot else (list(paths), None)
    jobs = places.find_jobs(paths, output)
    pictures = [picture] if picture else [_picture_of(job) for job in jobs if plot]
    targets = [*(job.output for job in jobs), *pictures, *([state] if state else [])]
    places.check_targets([job.input for job in jobs], targets)

    if state and state.exists():
        saved = AnomalyDetector.load(state, device="cpu" if ranks else device)
        ledger = Ledger.from_notes(saved.notes, state, model)
    else:
        given = {name: value for name, value in asdict(model).items() if value is not None}
        saved, ledger = None, Ledger(state.parent if state else Path(), replace(_DEFAULTS, **given))
    notes: list[str] = []
    read = [file for job in track(jobs, "reading") if (file := _read(job, reading, ledger, state, len(jobs), notes))]
    if not read:
        raise ValueError("every file already has scores; name the original files")
    named = {f"{file.source} {series.key}": (file.sheet, series) for file in read for series in file.sheet.series}
    if len(named) < sum(len(file.sheet.series) for file in read):
        raise ValueError("two of the files continue the same series in this state; give only the newer one")
    rows = {name: len(series.new_rows) for name, (_, series) in named.items()}
    detector = _with_series(saved, rows, ledger.model, device, ranks)
    del saved  # ranks have taken copies
    for file in read:
        _enter_probation(file, ledger)
    score(detector, named, keep_models=state is not None, track=track)
    events = ranked([event for sheet, series in named.values() for event in find_events(sheet, series)])

    changed, plotted = [file for file in read if file.sheet.new.any()], []
    with atomic.all_or_none() as staging:
        for file in track(changed, "writing"):
            draft = staging.draft(file.job.output)
            write_scores(file.sheet, draft, file.earlier_output)
            ledger.record_output(file.sheet, file.job.output, draft)
        if plot and changed:
            groups = {picture: changed} if picture else {_picture_of(file.job): [file] for file in changed}
            for path, group in track(list(groups.items()), "plotting"):
                notes += _plot([file.sheet for file in group], events, top, path, staging)
                plotted.append(str(path))
        if state and changed:
            detector.notes.update(ledger.to_notes())
            detector.save(staging.draft(state))
    anomalies = [_describe_event(rank, event) for rank, event in enumerate(events[:top], 1)]
    notes = [note for file in read for note in file.sheet.table.notes] + notes
    return Report([_describe_file(file) for file in read], anomalies, plotted, notes)


def _picture_of(job: places.Job) -> Path:
    return job.output.with_suffix(".png")


def _read(
    job: places.Job, reading: Reading, ledger: Ledger, state: Path | None, inputs: int, notes: list[str]
) -> _File | None:
    table = read_table(job.input, reading, growing=state is not None)
    if has_scores(table):
        if job.named:
            raise table.error("it already has raw_score and anomaly_score; name the original file")
        notes.append(f"{job.input}: skipped, as it already has scores")
        return None
    source = ledger.source_of(table, alone=inputs == 1 and job.named)
    sheet = interpret(table, ledger.reading_for(source, reading))
    output_header(sheet)  # refuses a clash of names before the long part
    ledger.skip_scored(source, sheet)
    return _File(job, source, sheet, ledger.earlier_output(sheet, job.output) if sheet.new.any() else None)


def _with_series(
    detector: AnomalyDetector | None, rows: dict[str, int], model: Model, device: str | None, ranks: Ranks | None
) -> Detector:
    names, known = list(rows), set(detector.names if detector else ())
    if not 0 < (count := len(known.union(names))) <= MOST_SERIES:
        raise ValueError(f"found {count:,} series, and a run takes 1 to {MOST_SERIES:,}; give --value, or other files")
    if ranks:
        return ShardedDetector(detector or AnomalyDetector([], device="cpu", **asdict(model)), rows, ranks, device)
    if detector is None:
        return AnomalyDetector(names, device=device, **asdict(model))
    detector.add([name for name in names if name not in known])
    return detector


def _enter_probation(file: _File, ledger: Ledger) -> None:
    """Finds each series' rows in probation, which counts values and not rows."""
    probation, short = ledger.model.probation or 0, []
    for series in file.sheet.series:
        progress = ledger.sources[file.source].series[series.key]
        counts = progress.values + np.cumsum(~np.isnan(file.sheet.values[series.column][series.new_rows]))
        series.learning = int(np.searchsorted(counts, probation, side="right"))
        if len(counts):
            progress.values = int(counts[-1])
            short += [(series, progress.values)] if progress.values <= probation else []
    if short:
        others = f" (and {len(short) - 1:,} more series)" if len(short) > 1 else ""
        file.sheet.table.note(
            f"{short[0][0].title!r}{others} is too short to judge: it has {short[0][1]:,} values, and the first "
            f"{probation:,} are for learning; add rows, or lower --probation"
        )


def _plot(sheets: list[Sheet], events: list[Event], top: int, path: Path, staging: atomic.Staging) -> list[str]:
    from hybrid.anomaly.files import plot  # matplotlib is optional

    panels: list[tuple[Sheet, Series]] = [(sheet, series) for sheet in sheets for series in sheet.series]
    panels = [(sheet, series) for sheet, series in panels if len(series.rows)]
    best = {id(event.series): event.score for event in reversed(events)}
    panels.sort(key=lambda panel: -best.get(id(panel[1]), 0))
    here = {id(series) for _, series in panels}
    plot.draw(
        panels[: plot.MOST_PANELS], [event for event in events if id(event.series) in here][:top], staging.draft(path)
    )
    shown = f"{path} shows the {plot.MOST_PANELS} most anomalous of {len(panels):,} series"
    return [shown] if len(panels) > plot.MOST_PANELS else []


def _describe_file(file: _File) -> dict[str, Any]:
    sheet = file.sheet
    return {
        "input": str(file.job.input),
        "output": str(file.job.output) if sheet.new.any() else None,
        "time_columns": sheet.reading.time,
        "value_columns": sheet.reading.values,
        "series": len(sheet.series),
        "rows": int(sheet.new.sum()),
        "rows_scored_earlier": int((~sheet.new).sum()),
        "missing": sum(int(np.isnan(sheet.values[series.column][series.new_rows]).sum()) for series in sheet.series),
    }


def _describe_event(rank: int, event: Event) -> dict[str, Any]:
    return {
        "rank": rank,
        "file": str(event.sheet.table.path),
        "series": event.series.label,
        "column": event.series.column,
        "time": event.time(event.peak),
        "line": event.sheet.table.lines[event.peak],
        "value": float(event.sheet.values[event.series.column][event.peak]),
        "score": round(event.score, 6),
        "from": event.time(event.first),
        "until": event.time(event.last),
    }
