import gzip
import json
import os
from pathlib import Path

import pytest

from hybrid.anomaly.files import Model, Reading
from hybrid.anomaly.files.ledger import Ledger
from hybrid.anomaly.files.table import read_table
from hybrid.htm import AnomalyDetector
from tests.anomaly.files.runs import at_once, run, snapshot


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


def stored(version, lines):
    """The file holds the notes of a state after the first 40 rows; the models beside them take megabytes."""
    notes = json.loads(Path(__file__).with_name(f"state_v{version}.json").read_text())
    ledger = Ledger.from_notes(notes, Path("s"), Model())
    Path("b.csv").write_text("".join(lines))
    name, source = ledger.source_of(Path("b.csv"), alone=True)
    sheet = source.interpret(read_table(Path("b.csv"), Reading()), Reading())
    ledger.skip_scored(name, source, sheet)
    return sheet


@pytest.mark.parametrize("version", [1, 2])
def test_stored_bookkeeping_still_resumes(lines, version):
    assert stored(version, lines[:1] + lines[35:]).new.tolist() == [False] * 6 + [True] * 20


def test_version_1_refuses_inserted_rows_and_version_2_finds_them(lines):
    lines.insert(6, "2024-01-30 04:30:00,7\n")
    with pytest.raises(ValueError, match=r"gained 1 values .* lines 2 to 42"):
        stored(1, lines)
    assert stored(2, lines).new.nonzero()[0].tolist() == [5, *range(41, 61)]


def test_version_1_keeps_its_choice_of_columns_but_takes_one_that_was_empty(lines):
    rest = [",other,late"] + [f",{n},{n if n >= 40 else ''}" for n in range(60)]
    sheet = stored(1, [f"{line.strip()}{cells}\n" for line, cells in zip(lines, rest, strict=True)])
    assert list(sheet.values) == ["load", "late"] and "'other' is not scored" in sheet.table.notes[0]


@pytest.mark.parametrize(("gap", "first", "named"), [(10, 1, "11 to 13"), (35, 1, "36 to 38"), (35, 30, "7 to 9")])
def test_inserted_rows_are_scored_once_and_named(lines, gap, first, named):
    run("a.csv", lines[:gap] + lines[gap + 3 : 41])
    report = run("a.csv", lines[:1] + lines[first:45])
    assert report.files[0]["rows"] == 7
    assert any("inserted" in note and note.endswith(f"lines {named}") for note in report.notes)
    assert run("a.csv", lines[:1] + lines[20:]).files[0]["rows"] == 16
    assert sorted(line.rsplit(",", 2)[0] + "\n" for line in Path("out.csv").read_text().splitlines()) == sorted(lines)


def test_changed_and_late_rows_are_named(lines):
    run("a.csv", lines[:41])
    lines[4] = lines[4].replace(",", ",9")
    assert any("changed" in note and note.endswith("line 5") for note in run("a.csv", lines[:50]).notes)
    notes = run("a.csv", [*lines[:50], "2024-01-30 04:30:00,7\n"]).notes
    assert any("older than" in note and note.endswith("line 51") for note in notes)


def test_rows_inserted_where_no_time_can_show_them_are_refused(lines, monkeypatch):
    undated = [line.split(",")[1] for line in lines]
    run("a.csv", undated[:41], state="undated", output="undated.csv")
    with pytest.raises(ValueError, match=r"gained 1 values .* in line 6;"):
        run("a.csv", [*undated[:5], "777\n", *undated[5:]], state="undated", output="undated.csv")
    monkeypatch.setattr("hybrid.anomaly.files.history._MOST_ROWS", 30)
    run("a.csv", lines[:3] + lines[5:45])
    with pytest.raises(ValueError, match=r"gained 2 values .* in lines 2 to 15;"):
        run("a.csv", lines)


def test_a_file_that_grows_at_its_top(lines):
    run("a.csv", lines[:1] + lines[40:0:-1])
    assert run("a.csv", lines[:1] + lines[:0:-1]).files[0]["rows"] == 20
    assert sorted(Path("out.csv").read_text().splitlines()) == sorted(at_once(lines).splitlines())


@pytest.mark.parametrize("first", [1, 25])
def test_a_column_starts_when_it_has_values(lines, first):
    cells = ["late", *(n % 4 if n >= 35 else "" for n in range(60))]
    lines = [f"{cell},{line}" for cell, line in zip(cells, lines, strict=True)]
    assert any("'late' is not scored: empty" in note for note in run("a.csv", lines[:31]).notes)
    assert run("a.csv", lines[:1] + lines[first:51]).files[0]["value_columns"] == ("late", "load")
    run("a.csv", lines[:1] + lines[first:])
    assert Path("out.csv").read_text() == at_once(lines)


def test_json_lines_gain_and_lose_keys():
    rows = [{"load": n % 5} if n < 4 else {"late": n, "load": n % 3} for n in range(8)]
    lines = [json.dumps(row) + "\n" for row in rows]
    run("a.jsonl", lines[:3])
    run("a.jsonl", lines)
    assert Path("out.csv").read_text() == at_once(lines)
    assert run("b.jsonl", lines[:1]).files[0]["value_columns"] == ("load", "late")


def test_the_unit_and_the_ignored_columns_are_remembered():
    lines = ["time,p99,id\n", *(f"2024-01-{n + 13},{'2 s' if n > 1 else f'{n}50 ms'},{n}\n" for n in range(4))]
    run("a.csv", lines[:3], ignore=("id",))
    Path("b.csv.gz").write_bytes(gzip.compress("".join(lines[:1] + lines[3:]).encode()))
    assert any("scored in ms" in note for note in run("b.csv.gz", None).notes)
    assert Path("out.csv").read_text() == at_once(lines, ignore=("id",))
    with pytest.raises(ValueError, match="leave --ignore out"):
        run("a.csv", lines, ignore=("p99",))
