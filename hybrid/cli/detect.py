import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from hybrid.cli.output import JsonFlag, print_json, show, track


def detect(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="FILE_OR_FOLDER", help="CSV files, or folders of them.")],
    output: Annotated[
        str | None,  # a Path would lose the final slash that asks for a folder
        Option("--output", "-o", help="A file for one input, else a folder. [default: NAME.scores.csv beside each]"),
    ] = None,
    time: Annotated[list[str] | None, Option(help="The time column; twice for a date and a time of day.")] = None,
    no_time: Annotated[bool, Option("--no-time", help="Use no column as the time.")] = False,
    value: Annotated[list[str] | None, Option(help="A column to score; repeat it. [default: all numeric]")] = None,
    series: Annotated[str | None, Option(help="The column that names each row's series, in a long table.")] = None,
    preset: Annotated[str | None, Option(help="The detector's preset. [default: default]")] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option("--range", metavar="LOW HIGH", help="The values' range, if known.")
    ] = None,
    probation: Annotated[int | None, Option(help="Values to learn from before HTM scores. [default: 750]")] = None,
    seed: Annotated[int | None, Option(help="Seed of the models. [default: 0]")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: the GPU, if there is one]")] = None,
    top: Annotated[int, Option(help="How many anomalies to list.")] = 10,
    plot: Annotated[bool, Option("--plot", help="Draw a PNG beside each output, or a NAME.png given next.")] = False,
    state: Annotated[Path | None, Option(help="Resume from this file if it exists, and save to it.")] = None,
    date_order: Annotated[str | None, Option(help="dmy, mdy or ymd, for dates such as 01/02/2024.")] = None,
    time_format: Annotated[str | None, Option(help="A strptime format, for unusual times.")] = None,
    decimal: Annotated[str | None, Option(help="point or comma, for numbers such as 1,234.")] = None,
    delimiter: Annotated[str | None, Option(help="The character between cells.")] = None,
    header_line: Annotated[int | None, Option(help="The line of the column names; 0 if there are none.")] = None,
    encoding: Annotated[str | None, Option(help="For files that are not UTF-8.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score each row of CSV time series for anomalies, and list the strongest."""
    from hybrid.anomaly import files as detection  # loads pandas, which the other commands do without

    if time and no_time:
        raise ValueError("give --time or --no-time, not both")
    reading = detection.Reading(
        time=() if no_time else tuple(time) if time else None,
        values=tuple(value) if value else None,
        series=series,
        date_order=date_order,
        time_format=time_format,
        decimal=decimal,
        delimiter=delimiter,
        header_line=header_line,
        encoding=encoding,
    )
    model = detection.Model(preset, value_range, probation, seed)
    ranks = context.obj  # under torchrun
    report = detection.detect(
        paths, reading, model, output=output, state=state, plot=plot, top=top, device=device, track=track, ranks=ranks
    )
    if as_json:
        return print_json(asdict(report))
    for note in report.notes:
        print(f"note: {note}", file=sys.stderr)
    print(*report.summary(), sep="\n")
    if report.anomalies:
        show(report.table())
    elif top:
        print("No anomalies to list.")
