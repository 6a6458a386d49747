import typer

from hybrid.cli import reports, tour
from hybrid.cli.output import JsonFlag, show, track
from hybrid.measure import benchmark


def demo(as_json: JsonFlag = False) -> None:
    """Run each part of the package once, showing which backend served it and its error."""
    device = benchmark.default_device()
    if not as_json:
        print(f"Running on {reports.device_name(device)}.")
    rows = [step(device) for step in track(tour.STEPS, "running")]
    show(rows, as_json)
    raise typer.Exit(not all(row["ok"] for row in rows))
