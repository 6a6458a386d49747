"""One run of `hybrid detect` on files: read and check everything, then score, then write."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.anomaly.files import detectors, guarding, limits, memory, places
from hybrid.anomaly.files.columns import NoNumbers
from hybrid.anomaly.files.events import Event, Thresholds, find_events, ranked
from hybrid.anomaly.files.ledger import Ledger, Source
from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.ranks import Ranks
from hybrid.anomaly.files.report import Report, describe_event, describe_file
from hybrid.anomaly.files.scoring import Track, named_series, score
from hybrid.anomaly.files.sheet import Series, Sheet
from hybrid.anomaly.files.table import read_table
from hybrid.anomaly.files.writing import EarlierOutput, check_header, has_scores, write_scores
from hybrid.runtime import atomic
from hybrid.runtime.devices import chosen_device


@dataclass
class _File:
    job: places.Job
    source: str
    sheet: Sheet
    earlier_output: EarlierOutput | None


def detect(
    paths: Sequence[Path],
    reading: Reading,
    model: Model,
    *,
    output: str | Path | None = None,
    state: Path | None = None,
    plot: bool = False,
    top: int = 10,
    threshold: float | None = None,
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
    least = Thresholds.of(threshold)
    chosen_device(device)  # refuses a bad one before any file is read
    paths, picture = places.split_picture(paths) if plot else (list(paths), None)
    jobs, notes = places.find_jobs(paths, output, state)
    pictures = [picture] if picture else [_picture_of(job) for job in jobs if plot]
    targets = [*(job.output for job in jobs), *pictures, *([state] if state else [])]
    places.check_targets([job.input for job in jobs], targets)

    with guarding.sole_use(state) as recovery:
        start, ledger = detectors.resume(state, model, "cpu" if ranks else device)
        read = _read_all(jobs, reading, ledger, state is not None, track, notes)
        named = {name: pair for file in read for name, pair in named_series(file.source, file.sheet).items()}
        changed, plotted = [file for file in read if file.sheet.new.any()], []
        with detectors.memory_for(start, count := detectors.count_with(start, list(named))):
            if state and changed:
                detectors.check_room_to_save(start, count)
            rows = {name: len(series.new_rows) for name, (_, series) in named.items()}
            detector = detectors.with_series(start, rows, ranks, device)
            del start  # ranks have taken copies
            score(detector, named, keep_models=state is not None, track=track)
            events = ranked([event for pair in named.values() for event in find_events(*pair, least.listed)])
            with guarding.all_or_none(state) as staging:
                for file in track(changed, "writing"):
                    draft = staging.draft(file.job.output)
                    write_scores(file.sheet, draft, file.earlier_output)
                    ledger.record_output(file.sheet, file.job.output, draft)
                if plot and changed:
                    groups = {picture: changed} if picture else {_picture_of(file.job): [file] for file in changed}
                    for path, group in track(list(groups.items()), "plotting"):
                        notes += _plot([file.sheet for file in group], events, top, least.listed, path, staging)
                        plotted.append(str(path))
                if state and changed:
                    detectors.save(detector, ledger, staging.draft(state))
    return Report(
        files=[describe_file(file.job, file.sheet) for file in read],
        anomalies=[describe_event(rank, event) for rank, event in enumerate(events[:top], 1)],
        plots=plotted,
        notes=recovery + [note for file in read for note in dict.fromkeys(file.sheet.table.notes)] + notes,
        alarms=sum(event.score >= least.alarm for event in events),
    )


def _picture_of(job: places.Job) -> Path:
    return job.output.with_suffix(".png")


def _read_all(
    jobs: list[places.Job], reading: Reading, ledger: Ledger, growing: bool, track: Track, notes: list[str]
) -> list[_File]:
    """Enters the files in the ledger, and those that it skips in the `notes`."""
    read: dict[str, _File] = {}
    size, skipped = 0, None
    for job in track(jobs, "reading"):
        name, source = ledger.source_of(job.input, alone=len(jobs) == 1 and job.named)
        if name in read:
            raise ValueError("two of the files continue the same series in this state; give only the newer one")
        need = f"reading {job.input} takes about {limits.MEMORY_FACTOR} times its unpacked size"
        with memory.explained(need, "score it in parts, with --state"):
            try:
                sheet = _read(job, source, reading, growing)
            except NoNumbers as error:
                if job.named or job.input.suffix.lower() in places.DELIMITED:
                    raise
                notes.append(f"skipped {(skipped := error)}")  # JSON lines beside the tables are often logs
                continue
            if sheet is None:
                notes.append(f"{job.input}: skipped, as it already has scores")
                continue
            limits.check_size(size := size + sheet.table.size)
            if growing:
                ledger.skip_scored(name, source, sheet)
            earlier = ledger.earlier_output(source, sheet, job.output) if sheet.new.any() else None
            source.enter(sheet, ledger.model.probation or 0, remember_rows=growing)
        _note_short_series(sheet, source, ledger.model.probation or 0)
        read[name] = _File(job, name, sheet, earlier)
    if not read:
        raise skipped or ValueError("every file already has scores; name the original files")
    return list(read.values())


def _read(job: places.Job, source: Source, reading: Reading, growing: bool) -> Sheet | None:
    table = read_table(job.input, reading, growing, source.annotations, source.keys)
    if has_scores(table):
        if job.named:
            raise table.error("it already has raw_score and anomaly_score; name the original file")
        return None
    sheet = source.interpret(table, reading)
    check_header(table, list(sheet.values))  # before the long part
    return sheet


def _note_short_series(sheet: Sheet, source: Source, probation: int) -> None:
    counts = [(series, source.series[series.key].values) for series in sheet.series if len(series.new_rows)]
    if short := [(series, count) for series, count in counts if count <= probation]:
        others = f" (and {len(short) - 1:,} more series)" if len(short) > 1 else ""
        sheet.table.note(
            f"{short[0][0].title!r}{others} is too short to judge: it has {short[0][1]:,} values, and the first "
            f"{probation:,} are for learning; add rows, or lower --probation"
        )


def _plot(
    sheets: list[Sheet], events: list[Event], top: int, least: float, path: Path, staging: atomic.Staging
) -> list[str]:
    from hybrid.anomaly.files import plot  # matplotlib is optional

    panels: list[tuple[Sheet, Series]] = [(sheet, series) for sheet in sheets for series in sheet.series]
    panels = [(sheet, series) for sheet, series in panels if len(series.rows)]
    best = {id(event.series): event.score for event in reversed(events)}
    panels.sort(key=lambda panel: -best.get(id(panel[1]), 0))
    here = {id(series) for _, series in panels}
    marked = [event for event in events if id(event.series) in here][:top]
    plot.draw(panels[: plot.MOST_PANELS], marked, least, staging.draft(path))
    shown = f"{path} shows the {plot.MOST_PANELS} most anomalous of {len(panels):,} series"
    return [shown] if len(panels) > plot.MOST_PANELS else []
