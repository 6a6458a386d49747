import io
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Option

from hybrid.cli.output import print_json, show, track

if TYPE_CHECKING:
    from hybrid.anomaly.files import Model, Reading, Report

ALARM_EXIT_CODE = 3  # 1 is bad input, and 2 bad usage
_BROKEN_PIPE_EXIT_CODE = 141  # as a shell reports it


def detect(
    context: typer.Context,
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE_OR_FOLDER", help="CSV, JSON lines or Parquet files, folders of them, or - for a pipe."
        ),
    ],
    output: Annotated[
        str | None,  # a Path would lose the final slash that asks for a folder
        Option("--output", "-o", help="A file for one input, else a folder. [default: NAME.scores.csv beside each]"),
    ] = None,
    time: Annotated[list[str] | None, Option(help="The time column; twice for a date and a time of day.")] = None,
    no_time: Annotated[bool, Option("--no-time", help="Use no column as the time.")] = False,
    value: Annotated[list[str] | None, Option(help="A column to score; repeat it. [default: all numeric]")] = None,
    ignore: Annotated[list[str] | None, Option(help="A column not to score; repeat it.")] = None,
    series: Annotated[list[str] | None, Option(help="A column that names each row's series; repeat it.")] = None,
    preset: Annotated[str | None, Option(help="novelty, default or best. [default: novelty]")] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option("--range", metavar="LOW HIGH", help="The values' range, if known.")
    ] = None,
    probation: Annotated[
        int | None, Option(help="Values to learn from first. [default: 64; 750 if not novelty]")
    ] = None,
    seed: Annotated[int | None, Option(help="Seed of the models. [default: 0]")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: the GPU, if there is one]")] = None,
    top: Annotated[int, Option(help="How many anomalies to list.")] = 10,
    threshold: Annotated[
        float | None, Option(help="The least score of an alarm. [default: 0.5, and events from 0.25 are listed]")
    ] = None,
    fail_on_alarm: Annotated[bool, Option("--fail-on-alarm", help="Exit with 3 if there was an alarm.")] = False,
    events: Annotated[bool, Option("--events", help="From a pipe, write only the alarms.")] = False,
    plot: Annotated[bool, Option("--plot", help="Draw a PNG beside each output, or a NAME.png given next.")] = False,
    state: Annotated[Path | None, Option(help="Resume from this file if it exists, and save to it.")] = None,
    date_order: Annotated[str | None, Option(help="dmy, mdy or ymd, for dates such as 01/02/2024.")] = None,
    time_format: Annotated[str | None, Option(help="A strptime format, for unusual times.")] = None,
    decimal: Annotated[str | None, Option(help="point or comma, for numbers such as 1,234.")] = None,
    delimiter: Annotated[str | None, Option(help="The character between cells.")] = None,
    header_line: Annotated[int | None, Option(help="The line of the column names; 0 if there are none.")] = None,
    encoding: Annotated[str | None, Option(help="For files that are not UTF-8.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table; from a pipe, JSON lines.")] = False,
) -> None:
    """Score each row of time series for anomalies, and list the strongest."""
    from hybrid.anomaly import files as detection  # loads pandas, which the other commands do without

    if time and no_time:
        raise ValueError("give --time or --no-time, not both")
    reading = detection.Reading(
        time=() if no_time else tuple(time) if time else None,
        values=tuple(value) if value else None,
        series=tuple(series) if series else None,
        date_order=date_order,
        time_format=time_format,
        decimal=decimal,
        delimiter=delimiter,
        header_line=header_line,
        encoding=encoding,
        ignore=tuple(ignore) if ignore else None,
    )
    model = detection.Model(preset, value_range, probation, seed)
    ranks = context.obj  # under torchrun
    shared: dict[str, Any] = {"state": state, "threshold": threshold, "device": device}
    if Path("-") in paths:
        if len(paths) > 1 or output or plot or ranks:
            raise ValueError("- writes to standard output, and takes no other input, --output, --plot or torchrun")
        alarms = _follow(reading, model, events=events, as_json=as_json, **shared)
    elif events:
        raise ValueError("--events is for a pipe, as in `hybrid detect - --events`; a file's events are always listed")
    else:
        report = detection.detect(
            paths, reading, model, output=output, plot=plot, top=top, track=track, ranks=ranks, **shared
        )
        alarms = report.alarms
        print_json(asdict(report)) if as_json else _print(report, top)
    if alarms and fail_on_alarm:
        raise typer.Exit(ALARM_EXIT_CODE)


def _note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)


def _print(report: "Report", top: int) -> None:
    for note in report.notes:
        _note(note)
    print(*report.summary(), sep="\n")
    if report.anomalies:
        show(report.table())
    elif top:
        print("No anomalies to list.")


def _follow(reading: "Reading", model: "Model", **options: Any) -> int:
    from hybrid.anomaly.files.pipe import follow

    try:
        ending = follow(cast(io.BufferedIOBase, sys.stdin.buffer), sys.stdout.buffer, _note, reading, model, **options)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains of it as it exits
        raise typer.Exit(_BROKEN_PIPE_EXIT_CODE) from None
    if ending.signal:
        raise typer.Exit(128 + ending.signal)
    return ending.alarms
