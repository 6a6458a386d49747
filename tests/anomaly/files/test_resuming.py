import json
import os
from pathlib import Path

import pytest

from hybrid.anomaly.files import Model, Reading, detect
from hybrid.anomaly.files.ledger import Ledger
from hybrid.anomaly.files.sheet import interpret
from hybrid.anomaly.files.table import read_table
from hybrid.htm import AnomalyDetector


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, lines, state="state", output="out.csv", seed=None, **reading):
    Path(name).write_text("".join(lines))
    model = Model(probation=20, seed=seed)
    return detect([Path(name)], Reading(**reading), model, output=output, state=state and Path(state))


def at_once(lines, **reading):
    run("whole.csv", lines, state=None, output="whole.out", **reading)
    return Path("whole.out").read_text()


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.name != "a.csv"}


@pytest.mark.parametrize("dated", [True, False])
def test_a_file_that_grows_through_a_half_written_line(lines, dated):
    lines[31] = lines[5]  # time goes back just where the first run stops
    lines = lines if dated else [line.split(",")[1] for line in lines]
    assert run("a.csv", [*lines[:31], lines[31][:-2]]).files[0]["rows"] == 30
    assert run("a.csv", lines).files[0]["rows"] == 30
    assert run("a.csv", lines).files[0]["rows"] == 0
    assert Path("out.csv").read_text() == at_once(lines)


@pytest.mark.parametrize(("name", "first"), [("b.csv", 41), ("b.csv", 38), ("b.csv", 5), ("b.csv", 1), ("a.csv", 30)])
def test_a_file_that_continues_or_overlaps(lines, name, first):
    run("a.csv", lines[:41])
    assert run(name, lines[:1] + lines[first:]).files[0]["rows"] == 20
    assert Path("out.csv").read_text() == at_once(lines)


def test_an_older_file_is_not_scored_again(lines):
    run("a.csv", lines[:41])
    run("b.csv", lines[:1] + lines[41:])
    before = snapshot()
    assert run("a.csv", lines[:41]).files[0]["rows"] == 0 and snapshot() == before


def test_a_long_table_gains_a_series(lines):
    hosts = ["host", *("ab"[n % 2] if n < 45 else "abc"[n % 3] for n in range(60))]
    lines = [f"{host},{line}" for host, line in zip(hosts, lines, strict=True)]
    run("a.csv", lines[:41], series="host")
    run("b.csv", lines[:1] + lines[34:])
    assert Path("out.csv").read_text() == at_once(lines, series="host")


def test_the_date_order_is_remembered():
    run("a.csv", ["time,load\n31/01/2024,1\n"])
    assert run("b.csv", ["time,load\n01/02/2024,2\n"]).files[0]["rows"] == 1


def test_what_cannot_be_continued_is_refused(lines):
    run("a.csv", lines[:41])
    before = snapshot()
    with pytest.raises(ValueError, match="line 2 is earlier"):
        run("a.csv", [line.replace(":00,", ":00,9") for line in lines])
    with pytest.raises(ValueError, match="--seed 0"):
        run("a.csv", lines, seed=1)
    with pytest.raises(ValueError, match="the state has --time"):
        run("a.csv", lines, time=())
    assert snapshot() == before
    Path("out.csv").write_text("mine")
    with pytest.raises(ValueError, match="not as this state left it"):
        run("a.csv", lines)


def test_a_failure_at_the_last_step_undoes_the_others(lines, monkeypatch):
    run("a.csv", lines[:41])
    before, replace = snapshot(), os.replace

    def failing(source, target):
        if Path(target).name == "state":
            raise OSError("disk full")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="disk full"):
        run("a.csv", lines)
    assert snapshot() == before


def test_a_foreign_or_newer_state_is_refused(lines):
    detector = AnomalyDetector(["x"])
    for notes, cause in [({}, "not written by"), ({"hybrid detect": {"version": 99}}, "version 99")]:
        detector.notes = notes
        detector.save("state")
        with pytest.raises(ValueError, match=cause):
            run("a.csv", lines)


def test_bookkeeping_of_version_1_still_resumes(lines):
    """The file holds the notes of a state after the first 40 rows; the models beside them take megabytes."""
    ledger = Ledger.from_notes(json.loads(Path(__file__).with_name("state_v1.json").read_text()), Path("s"), Model())
    Path("b.csv").write_text("".join(lines[:1] + lines[35:]))
    table = read_table(Path("b.csv"), Reading())
    source = ledger.source_of(table, alone=True)
    sheet = interpret(table, ledger.reading_for(source, Reading()))
    ledger.skip_scored(source, sheet)
    assert sheet.new.tolist() == [False] * 6 + [True] * 20
