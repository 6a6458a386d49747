import csv
import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import pytest

from hybrid.cli import tour
from hybrid.htm import HTM, AnomalyDetector

START = 1_706_659_200
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, values, column="load"):
    times = (datetime.fromtimestamp(START + 3600 * n, UTC).isoformat() for n in range(len(values)))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"time,{column}\n" + "".join(f"{t},{v}\n" for t, v in zip(times, values, strict=True)))


def rows_of(name, **dialect):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def test_uneven_files_get_the_scores_that_each_would_get_alone(hybrid_command, monkeypatch):
    monkeypatch.setattr("hybrid.anomaly.files.scoring._CPU_CHUNK", (16, 16))
    series = {"a": [n % 7 for n in range(9)], "b": [n * n % 11 for n in range(70)], "sub/a": [n % 3 for n in range(30)]}
    for name, values in series.items():
        write(f"in/{name}.csv", values)
    assert hybrid_command("detect", "in", "-o", "out", "--probation", 20, "--seed", 3, "--range", 0, 10).code == 0
    for name, values in series.items():
        detector = AnomalyDetector(["x"], preset="novelty", probation=20, seed=3, value_range=(0, 10))
        alone = detector.update([values], [START + 3600 * n for n in range(len(values))])
        header, *rows = rows_of(f"out/{name}.scores.csv")
        assert header == ["time", "load", "raw_score", "anomaly_score"]
        assert [float(row[2]) for row in rows] == pytest.approx(alone.raw[0].tolist(), abs=1e-6)
        assert [float(row[3]) for row in rows] == pytest.approx(alone.score[0].tolist(), abs=1e-6)


def test_top_anomalies_are_distinct_events(hybrid_command, monkeypatch):
    monkeypatch.setattr("hybrid.anomaly.files.plot._CONTEXT_ROWS", 20)  # so that it draws close-ups
    values = [n % 4 for n in range(200)]
    values[100:103], values[170] = [50, 100, 200], -900
    write("a.csv", values, column="[bold]$\\x$")
    report = json.loads(hybrid_command("detect", "a.csv", "--probation", 60, "--top", 2, "--json", "--plot").out)
    assert {(row["line"], row["time"]) for row in report["anomalies"]} == {
        (102, "2024-02-04T04:00:00+00:00"),
        (172, "2024-02-07T02:00:00+00:00"),
    }
    assert Path("a.scores.png").read_bytes().startswith(b"\x89PNG")
    done = hybrid_command("detect", "a.csv", "--probation", 60, "--plot", "b.svg")
    assert "[bold]$\\x$" in done.out and "2024-02-07T02:00" in done.out and "<svg" in Path("b.svg").read_text()


def test_cells_come_out_as_written(hybrid_command):
    Path("a.csv").write_text('a;b;note\n-01,50;1e3;"x;\ny"\n;2; NA\n3;oops;=1+1\n4;5;-A1\n')
    done = hybrid_command("detect", "a.csv")
    header, *rows = rows_of("a.scores.csv", delimiter=";")
    assert header[3:] == ["a_raw_score", "a_anomaly_score", "b_raw_score", "b_anomaly_score"]
    assert [row[:3] for row in rows] == [
        ["-01,50", "1e3", "x;\ny"],
        ["", "2", " NA"],
        ["3", "oops", "'=1+1"],
        ["4", "5", "'-A1"],
    ]
    assert rows[0][3] == "1,000000" and rows[1][3:5] == rows[2][5:] == ["", ""]
    assert "'oops' on line 5" in done.error and "too short" in done.error


def test_a_second_run_on_a_folder_leaves_out_its_outputs(hybrid_command):
    write("in/a.csv", [1, 2, 3])
    hybrid_command("detect", "in/a.csv", "-o", "in/named.csv")
    for _ in range(2):
        assert hybrid_command("detect", "in").code == 0
    assert sorted(os.listdir("in")) == ["a.csv", "a.scores.csv", "named.csv"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.csv -o a.csv", "overwrite the input"),
        ("a.csv -o soft.csv", "overwrite the input"),
        ("a.csv -o hard.csv", "overwrite the input"),
        ("a.csv --state soft.csv", "overwrite the input"),
        ("a.csv --state x -o x", "two results"),
        ("a.csv empty.csv -o x.csv", "must be a folder"),
        ("a.csv empty.csv", "empty.csv: the file is empty"),
        ("a.csv --state empty.csv", "empty.csv"),
        ("absent.csv", "absent.csv: No such file"),
        ("a.csv --value lod", "choose from 'time', 'load'"),
        ("a.csv --value time", "has no numbers"),
        ("a.csv --ignore load", "no column of numbers"),
        ("a.csv --ignore load --value load", "only one of"),
        ("a.csv --threshold 50", "--threshold"),
        ("a.csv --events", "for a pipe"),
        ("- -o x.csv", "standard output"),
        ("a.csv --preset fast", "preset must be"),
        ("a.csv --range 5 1", "--range"),
        ("a.csv --probation -1", "probation"),
        ("a.csv --device tpu", "no device 'tpu' here; --device takes"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(hybrid_command, arguments, cause):
    write("a.csv", [1, 2, 3])
    os.symlink("a.csv", "soft.csv")
    os.link("a.csv", "hard.csv")
    Path("empty.csv").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = hybrid_command("detect", *arguments.split())
    assert done.code == 1 and cause in done.error and done.error.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_exit_code_tells_of_an_alarm_on_request(hybrid_command):
    write("calm.csv", [n % 4 for n in range(130)])
    write("spike.csv", [900 if n == 120 else n % 4 for n in range(130)])
    assert hybrid_command("detect", "spike.csv", "--probation", 60).code == 0
    assert hybrid_command("detect", "spike.csv", "--probation", 60, "--fail-on-alarm", "--top", 0).code == 3
    assert hybrid_command("detect", "calm.csv", "--probation", 60, "--fail-on-alarm").code == 0
    low = hybrid_command("detect", "calm.csv", "--probation", 60, "--fail-on-alarm", "--threshold", 1e-6, "--json")
    assert low.code == 3 and len(json.loads(low.out)["anomalies"]) == json.loads(low.out)["alarms"] > 0


def test_series_and_ignore_can_be_repeated(hybrid_command):
    Path("a.csv").write_text("site,host,id,port,load\na,x,1,1,5\na,y,2,2,6\nb,x,3,3,7\n")
    options = "--series site --series host --ignore id --ignore port --json"
    (file,) = json.loads(hybrid_command("detect", "a.csv", *options.split()).out)["files"]
    assert (file["series"], file["value_columns"]) == (3, ["load"])


def test_a_file_with_the_newest_row_first_is_scored_in_time_order_and_written_in_its_own(hybrid_command):
    write("a.csv", [n * n % 11 for n in range(40)])
    header, *rows = Path("a.csv").read_text().splitlines(keepends=True)
    Path("b.csv").write_text("".join([header, *reversed(rows)]))
    hybrid_command("detect", "a.csv", "b.csv", "--probation", 20)
    assert rows_of("b.scores.csv")[:0:-1] == rows_of("a.scores.csv")[1:]


@pytest.mark.parametrize("step", ["add", "update", "save"])
@pytest.mark.parametrize("fault", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_lack_of_memory_gets_one_line_with_the_need_and_the_remedy(hybrid_command, monkeypatch, step, fault):
    Path("a.csv").write_text("a,b,c\n1,2,3\n")
    monkeypatch.setattr(AnomalyDetector, step, mock.Mock(side_effect=fault))
    done = hybrid_command("detect", "a.csv", "--state", "state")
    assert done.code == 1 and os.listdir() == ["a.csv"]
    assert re.fullmatch(r"hybrid: not enough memory: 3 series need [\d.]+ GB .* fewer .*\n", done.error)


def test_a_state_that_could_not_be_saved_is_refused_before_the_scoring(hybrid_command, monkeypatch):
    Path("a.csv").write_text("a,b,c\n1,2,3\n")
    monkeypatch.setattr("hybrid.htm.capacity.free_bytes", lambda device: 1.4e6)  # three series take 0.9 MB
    assert hybrid_command("detect", "a.csv", "--device", "cpu").code == 0
    assert "twice that with --state" in hybrid_command("detect", "a.csv", "--device", "cpu", "--state", "state").error


def test_a_real_pipe_answers_each_row_while_it_is_open():
    command = [sys.executable, "-m", "hybrid", "detect", "-", "--json", "--device", "cpu"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for value in (5, 6):
            process.stdin.write(b'{"load": %d}\n' % value)
            assert json.loads(process.stdout.readline())["value"] == value
        process.terminate()
        assert process.wait() == 143


def test_other_commands_do_without_pandas_and_matplotlib():
    program = "import sys, hybrid.cli; sys.exit(bool({'pandas', 'pyarrow', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_the_demo_runs_htm_and_notices_a_wrong_result(device, monkeypatch):
    row = tour.STEPS[-1](device)
    assert row["op"] == "htm_fused_step" and row["ok"] and row["what"].endswith("1.0 to 0.0")
    forward = HTM.forward
    monkeypatch.setattr(HTM, "forward", lambda model, bits: forward(model, bits, learn=False))
    assert not tour.STEPS[-1](device)["ok"]
