from datetime import UTC, datetime

import numpy as np
import pytest

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC).timestamp()
PLAIN = "time,load\n2024-01-31 12:00,1.5\n2024-01-31 13:00,-2\n2024-01-31 14:00,1234.5\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",\r\n\r\n , \r\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", ").replace("1234.5", '"1,234.5"'),
        PLAIN.replace("-2", "\u22122"),
        PLAIN.replace("-2", "(2)"),
        PLAIN.replace("-2", "-$2"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        ("Café\n" + PLAIN).encode("cp1252"),
        "Report, January\nExported,2024-02-01\nRows,3\n\n" + PLAIN,
        PLAIN.replace("load\n", "load\nUTC,kW\n"),
        "Details,Values\n" + PLAIN,
        "```csv\n" + PLAIN + "```\n",
        PLAIN + "Total,1234\n",
        PLAIN + PLAIN.splitlines()[0],
        PLAIN.split("\n", 1)[1],
        PLAIN.replace("time", "date,time").replace(" ", ","),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1234", "1.234"),
        SEMICOLONS.replace("1234", "1\u00a0234"),
    ],
)
def test_layouts(read, content):
    sheet = read(content)
    (series,) = sheet.series
    assert sheet.values[series.column][series.rows].tolist() == [1.5, -2, 1234.5]
    assert sheet.times.wall_clock[series.rows].tolist() == [NOON, NOON + 3600, NOON + 7200]


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-31T12:00:00Z",
        "2024-01-31T12:00:00.000+05:30",
        "2024-01-31 12:00:00 -0400",
        "2024-01-31 12:00:00 CET",
        "2024/01/31 12:00",
        "31/01/2024 12:00",
        "1/31/2024 12:00 PM",
        "31.01.24 12:00",
        "31 Jan 2024 12:00",
        "31-Jan-2024 12:00",
        "January 31, 2024 12:00",
        "Wed, 31 Jan 2024 12:00:00 GMT",
        "20240131120000",
        "1706702400",
        "1706702400000",
        "45322.5",
    ],
)
def test_spellings_of_time(read, time):
    assert read(f'time,load\n"{time}",1\n').times.wall_clock.tolist() == [NOON]


def test_offsets_order_the_rows_but_leave_the_clock(read):
    times = read("time,load\n2024-10-27T02:30+02:00,1\n2024-10-27T02:30+01:00,2\n").times
    assert np.diff(times.wall_clock) == 0 and np.diff(times.order) == 3600


def test_options_settle_what_is_ambiguous(read):
    content = "time;load\n01/02/2024;1.234\n"
    european = read(content, date_order="dmy", decimal="comma")
    american = read(content, date_order="mdy", decimal="point")
    assert (european.values["load"], american.values["load"]) == (1234, 1.234)
    assert european.times.order - american.times.order == 30 * 86400
    assert read("t,load\n2024#031#12,1\n", time=("t",), time_format="%Y#%j#%H").times.order == NOON


@pytest.mark.parametrize("content", ["load\n1,5\n2\n2,25\n", "Title\nload\n1.5\n2\n2.25\n", "1.5\n2\n2.25\n"])
def test_one_column(read, content):
    assert [values.tolist() for values in read(content).values.values()] == [[1.5, 2, 2.25]]


def test_a_stray_word_is_named_even_in_the_first_row(read):
    sheet = read(PLAIN.replace("1.5", "offline") + "2024-01-31 15:00,\n")
    assert np.isnan(sheet.values["load"]).tolist() == [True, False, False, True]
    assert "'offline' on line 2" in sheet.table.notes[0] and "first on line 5" in sheet.table.notes[1]


def test_addresses_versions_and_row_numbers_are_neither_values_nor_times(read):
    sheet = read(",ip,version,load\n0,10.1.2.3,1.2.3,5\n1,10.1.2.4,1.2.4,6\n")
    assert (sheet.reading.time, sheet.reading.values) == ((), ("load",))
    assert read(",0\n0,1.5\n1,2.5\n").values["0"].tolist() == [1.5, 2.5]


def test_a_long_table(read):
    sheet = read("host,cpu,cpu\n01,1,2\n1,3,4\n 01,5,6\n", series="HOST")
    assert [(s.label, s.column, s.rows.tolist()) for s in sheet.series] == [
        ("01", "cpu_2", [0, 2]),
        ("01", "cpu_3", [0, 2]),
        ("1", "cpu_2", [1]),
        ("1", "cpu_3", [1]),
    ]


@pytest.mark.parametrize("end", [b"3,c", b'3,"c\n', b"3,\xc3"])
def test_a_growing_file_keeps_back_its_unfinished_row(read, end):
    sheet = read(b"load,note\n1,a\n2,b\n" + end, growing=True)
    assert sheet.values["load"].tolist() == [1, 2] and sheet.table.unfinished


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("time,load\n", "no rows"),
        ("name\nanna\n", "no column of numbers"),
        (b"PK\x03\x04", "not CSV"),
        ("time,load\n01/02/2024,1\n", "line 2 are ambiguous; give --date-order"),
        ("time,load\n13/02/2024,1\n02/13/2024,1\n", "day first"),
        ('time,load\n2024-01-31,"1,234"\n', "--decimal"),
        ("host,load\n" + "a,1.234\n" * 20 + 'a,"1,5"\n', "--decimal"),
        (PLAIN + "2024-01-31 15:00,1,5\n", "line 5 has 3 cells"),
        (PLAIN.replace("-2", '"-2'), "line 3 has a stray quote"),
        ("time,load\nnow,1\nlater,2\n", "--time-format"),
    ],
)
def test_refusals(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)
