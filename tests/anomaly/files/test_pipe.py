import io
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from hybrid.anomaly.files import Model, Reading
from hybrid.anomaly.files.pipe import follow
from tests.anomaly.files.runs import at_once, run


def piped(chunks, reading=None, **options):
    """`written` has the lines that were out each time the pipe was read."""
    output, notes, written, chunks = io.BytesIO(), [], [], iter(chunks)

    def read1(size):
        written.append(output.getvalue().count(b"\n"))
        chunk = next(chunks, b"")
        return chunk.encode() if isinstance(chunk, str) else chunk

    buffered = io.BufferedWriter(output)
    ending = follow(
        SimpleNamespace(read1=read1), buffered, notes.append, reading or Reading(), Model(probation=20), **options
    )
    return SimpleNamespace(text=output.getvalue().decode(), notes=notes, written=written, **ending._asdict())


def objects(result, *keys):
    return [tuple(json.loads(line)[key] for key in keys) for line in result.text.splitlines()]


def test_each_row_is_out_before_the_next_is_read(lines):
    result = piped(lines)
    assert result.written == [0, 0, *range(2, 62)]
    assert result.text == at_once(lines) and not result.notes


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_cut_into_chunks_gives_the_same(encoding, size):
    text = 'Titel\r\nZeit;Größe;Text\r\n13.01.2024;1,5;"a\r\nb"\r\n\r\n01.02.2024;2,25;é\r\n02.02.2024;3;c'
    data = text.encode(encoding)
    result = piped([data[at : at + size] for at in range(0, len(data), size)], as_json=True)
    assert objects(result, "column", "line", "value") == [("Größe", 3, 1.5), ("Größe", 6, 2.25), ("Größe", 7, 3)]
    assert sum("'Text' is not scored" in note for note in result.notes) == 1


def test_a_bad_line_is_named_and_does_not_stop_it(lines):
    result = piped([*lines[:3], "1,2,3\n", '2024-01-30 01:30:00,"4\n', *lines[3:20]])
    assert result.text == at_once(lines[:20])
    assert "line 4 has 3 cells" in result.notes[0] and "line 5 has a stray quote" in result.notes[1]


def test_a_column_that_starts_empty_has_its_place_in_the_header():
    lines = ["late,load\n", ",\n", ",1\n", "5,2\n", "6,\n"]
    assert piped(lines).text.splitlines()[0] == "late,load," + ",".join(
        f"{name}_{score}_score" for name in ("late", "load") for score in ("raw", "anomaly")
    )
    assert piped(lines).text.splitlines()[-2:] == at_once(lines).splitlines()[-2:]


def test_json_lines_with_new_series_and_keys():
    lines = ['{"host": "a", "p99": "450 ms"}\n', "oops\n", '{"p99": "2 s", "host": "b", "cpu": 3}\n', '{"host": "a"}\n']
    result = piped(lines, Reading(series="host"), as_json=True)
    assert objects(result, "line", "series", "column", "value") == [
        (1, "a", "p99", 450),
        (3, "b", "p99", 2000),
        (3, "b", "cpu", 3),
        (4, "a", "p99", None),
        (4, "a", "cpu", None),
    ]
    assert any("line 2 is not" in note for note in result.notes)
    as_csv = piped(lines, Reading(series="host"))
    assert {line.count(",") for line in as_csv.text.splitlines()} == {3}
    assert any("'cpu' came too late" in note for note in as_csv.notes)


@pytest.mark.parametrize("size", [1, 200])
def test_an_event_is_written_once_at_its_first_alarm(size):
    values = [n % 4 for n in range(170)]
    values[110:113], values[160] = [50, 100, 200], -900
    lines = ["=load\n", *(f"{value}\n" for value in values)]
    result = piped(["".join(lines[at : at + size]) for at in range(0, len(lines), size)], events=True, threshold=0.7)
    header, *events = (line.split(",") for line in result.text.splitlines())
    assert header == ["series", "column", "time", "line", "value", "score", "reason"] and result.alarms == 2
    assert [event[1:5] for event in events] == [["'=load", "", "112", "50.0"], ["'=load", "", "162", "-900.0"]]


def test_a_state_goes_from_a_file_to_a_pipe_and_back(lines):
    run("a.csv", lines[:21])
    first = piped(lines[:1] + lines[21:31], state=Path("state"))
    replayed = piped(["".join(lines[:41])], state=Path("state"))
    assert replayed.notes[-1].endswith("lines 2 to 31")
    run("a.csv", lines)
    whole = at_once(lines).splitlines()
    assert first.text.splitlines()[1:] + replayed.text.splitlines()[1:] == whole[21:41]
    assert Path("out.csv").read_text().splitlines() == whole[:21] + whole[41:]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_state(lines, number):
    def interrupted():
        yield "".join(lines[:31])
        signal.raise_signal(number)
        yield lines[31]

    handler = signal.getsignal(number)
    first = piped(interrupted(), state=Path("state"))
    assert first.signal == number and signal.getsignal(number) == handler and os.listdir() == ["state"]
    rest = piped(["".join(lines[:1] + lines[31:])], state=Path("state"))
    assert first.text + rest.text.split("\n", 1)[1] == at_once(lines)


def test_the_state_is_saved_on_the_way_and_at_an_error(lines, monkeypatch):
    with pytest.raises(ValueError, match="--decimal"):
        piped([*lines[:3], '2024-02-01,"1,234"\n'], state=Path("state"))
    assert piped(lines[:4], state=Path("state")).text.count("\n") == 2

    def watched():
        yield "".join(lines[:3])
        saved.append(Path("early").exists())

    saved = []
    monkeypatch.setattr("hybrid.anomaly.files.pipe._SECONDS_BETWEEN_SAVES", 0)
    piped(watched(), state=Path("early"))
    assert saved == [True]


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([], "empty"),
        (["time,load\n"], "no rows"),
        (["y\n" * 2000, "1\n"], "no column of numbers"),
        ([b"\x1f\x8b\x08\x00"], "unpack it"),
        (["time,load\n01/02/2024,1\n"], "--date-order"),
        (["x" * (17 << 20)], "over the limit"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_refusals(chunks, cause):
    with pytest.raises(ValueError, match=cause):
        piped(chunks)
