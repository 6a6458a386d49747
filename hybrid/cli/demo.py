import typer

from hybrid.cli import reports, tour
from hybrid.cli.output import JsonFlag, show, track
from hybrid.measure import benchmark


def demo(as_json: JsonFlag = False) -> None:
    """Run some ops, a circuit and an HTM, showing each one's backend and error."""
    device = benchmark.default_device()
    if not as_json:
        print(f"Running on {reports.device_name(device)}.")
    rows = [step(device) for step in track(tour.STEPS, "running")]
    show(rows, as_json)
    raise typer.Exit(not all(row["ok"] for row in rows))
