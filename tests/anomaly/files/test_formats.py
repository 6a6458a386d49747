"""Parquet, JSON lines and gzip give what the same table gives as CSV."""

import gzip
import io
import json
from pathlib import Path

import pandas as pd
import pytest

from hybrid.anomaly.files import Model, Reading, detect
from tests.anomaly.files.runs import at_once, run

PARQUET = pd.DataFrame({"load": [1.5, 2.5]}).to_parquet()


def frame(lines):
    return pd.read_csv(io.StringIO("".join(lines)), parse_dates=["time"])


def as_json_lines(lines):
    return "".join(json.dumps(row, default=str) + "\n" for row in frame(lines).to_dict("records")).encode()


WRITERS = {
    "a.csv.gz": lambda lines: gzip.compress("".join(lines).encode()),
    "a.jsonl": as_json_lines,
    "a.ndjson.gz": lambda lines: gzip.compress(as_json_lines(lines)),
    "a.parquet": lambda lines: frame(lines).to_parquet(),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_scored_as_csv_is(lines, name):
    Path(name).write_bytes(WRITERS[name](lines))
    run(name, None, state=None, output=None)
    assert Path("a.scores.csv").read_text() == at_once(lines)


def test_a_folder_of_all_formats_keeps_their_outputs_apart_and_names_the_rest(lines):
    for name, write in WRITERS.items():
        Path(name).write_bytes(write(lines[:4]))
    for name, text in {"a.csv": "".join(lines[:4]), "log.jsonl": '{"said": "hello"}\n', "b.xlsx": ""}.items():
        Path(name).write_text(text)
    report = detect([Path()], Reading(), Model())
    assert {file["output"] for file in report.files} == {f"{name}.scores.csv" for name in ["a", *WRITERS]}
    assert "b.xlsx" in report.notes[-2] and report.notes[-1].startswith("skipped log.jsonl")


def test_parquet_with_a_zoned_index_nulls_and_nested_columns(read):
    index = pd.date_range("2024-01-31 12:00", periods=2, freq="h", tz="Europe/Berlin")
    columns = {"load": [1.234, None], "disk": [{"used": 3}, {"used": 4}], "tags": [["a"], []], "up": [True, False]}
    sheet = read(pd.DataFrame(columns, index).to_parquet())
    assert sheet.values["load"][0] == 1.234 and sheet.values["disk.used"].tolist() == [3, 4]
    assert (sheet.times.wall_clock % 86_400 / 3600).tolist() == [12, 13]
    assert "'tags', 'up' are not scored" in sheet.table.notes[0] and "first on row 2" in sheet.table.notes[1]


def test_json_lines_keep_their_values_as_written(read):
    sheet = read('{"id": "007", "cpu": {"user": 1.50}}\n\n{"cpu": {"user": "2"}, "id": null, "tags": [1.0]}\n')
    assert sheet.table.header == ["id", "cpu.user", "tags"] and sheet.table.lines.tolist() == [1, 3]
    assert [sheet.table.row(0), sheet.table.row(1)] == [["007", "1.50", ""], ["", "2", "[1.0]"]]
    assert sheet.values["cpu.user"].tolist() == [1.5, 2]


def test_comments_among_json_lines_are_named(read):
    sheet = read('// exported\n{"load": 1}\n# restart\n{"load": 2}\n')
    assert sheet.values["load"].tolist() == [1, 2] and "2 of the lines, first line 1" in sheet.table.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"load\n1\n", mtime=0)[:-5], "gzip file is damaged"),
        (PARQUET[:-20], "Parquet file is damaged"),
        ('{"load": 1}\n{"load": \n', "line 2 is not one whole JSON object"),
        ('[{"load": 1}]', "one object on each line"),
        (b"load\n\x81\n", "give the right --encoding"),
    ],
)
def test_a_damaged_file_is_refused(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_the_size_limit_holds_for_the_unpacked_file(read, monkeypatch):
    monkeypatch.setattr("hybrid.anomaly.files.limits.MOST_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="over the limit of 1 MiB"):
        read(gzip.compress(b"1\n" * (1 << 20)))
