"""Runs of `detect` in the current folder."""

from pathlib import Path

from hybrid.anomaly.files import Model, Reading, detect


def run(name, lines, state="state", output="out.csv", seed=None, **reading):
    if lines is not None:
        Path(name).write_text("".join(lines))
    model = Model(probation=20, seed=seed)
    return detect([Path(name)], Reading(**reading), model, output=output, state=state and Path(state))


def at_once(lines, **reading):
    run("whole.csv", lines, state=None, output="whole.out", **reading)
    return Path("whole.out").read_text()


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.name != "a.csv"}
