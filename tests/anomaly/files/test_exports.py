"""Files as dashboards and databases write them."""

from pathlib import Path

import numpy as np
import pytest

from hybrid.anomaly.files import Reading
from hybrid.anomaly.files.table import read_table

INFLUX = """#group,false,false,true,false,false,true,true
#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,double,string,string
#default,_result,,,,,,
,result,table,_start,_time,_value,_field,sensor
,,0,2024-01-01T00:00:00Z,2024-01-31T12:00:00Z,1.5,co,a
,,0,2024-01-01T00:00:00Z,2024-01-31T13:00:00Z,2.5,co,a
,,1,2024-01-01T00:00:00Z,2024-01-31T12:00:00Z,3.5,co,b
,,2,2024-01-01T00:00:00Z,2024-01-31T12:00:00Z,4.5,heat,a
"""


def column(name, *cells):
    return f"time,{name}\n" + "".join(f'2024-01-{13 + day},"{cell}"\n' for day, cell in enumerate(cells))


def scored(sheet):
    return {series.title: sheet.values[series.column][series.rows].tolist() for series in sheet.series}


@pytest.mark.parametrize(
    ("name", "cells", "values", "note"),
    [
        ("p99", ["450 ms", "2.50 s", "1 min", "500 µs", "0"], [450, 2500, 60_000, 0.5, 0], "scored in ms"),
        ("requests", ["518", "25.0 K", "1.5 Mil"], [518, 25_000, 1.5e6], "K read as 1,000"),
        ("requests", ["24.0 K", "25.0 K"], [24_000, 25_000], "if K means kelvin"),
        ("temperature", ["290 K", "291.5 K"], [290, 291.5], "read as kelvin"),
        ("temp", ["51.8 °C", "-4.5°C"], [51.8, -4.5], ""),
        ("memory", ["512 MiB", "1.5 GiB"], [512, 1536], "scored in MiB"),
        ("rate", ["900 req/s", "1.2K req/s"], [900, 1200], "scored in req/s"),
        ("temp", ["20 °C", "70 °F", "21 °C"], [20, np.nan, 21], "'70 °F' on line 3"),
    ],
)
def test_a_column_is_scored_in_one_unit(read, name, cells, values, note):
    sheet = read(column(name, *cells))
    assert sheet.values[name].tolist() == pytest.approx(values, nan_ok=True)
    assert note in "".join(sheet.table.notes) and bool(note) == bool(sheet.table.notes)


def test_every_column_that_is_not_scored_is_named(read):
    header = ["time", "load", "host", "code", "void", "mixed", "id"]
    rows = [f"2024-01-{13 + n},{n},web,5xx,,{'no' if n else 1},{n}\n" for n in range(3)]
    sheet = read(",".join(header) + "\n" + "".join(rows), ignore=("ID", "absent"))
    notes = "".join(sheet.table.notes)
    assert list(sheet.values) == ["load"] and all(repr(name) in notes for name in [*header[2:], "absent"])
    assert "'id' are not scored" in "".join(read(",".join(header) + "\n" + rows[0], values=("load",)).table.notes)


@pytest.mark.parametrize(
    "content", [INFLUX, INFLUX.split("\n", 3)[3], INFLUX.replace(",,2,", INFLUX.split(",,0")[0] + ",,2,")]
)
def test_influxdb(read, content):
    sheet = read(content)
    assert sheet.reading.time == ("_time",)
    assert scored(sheet) == {"co, a: _value": [1.5, 2.5], "co, b: _value": [3.5], "heat, a: _value": [4.5]}


def test_a_state_of_version_1_finds_the_columns_of_influxdb_under_the_names_that_it_gave_them():
    Path("a.csv").write_text(INFLUX)
    assert read_table(Path("a.csv"), Reading(), annotations=False).header[:3] == ["#datatype", "string", "long"]


def test_a_constant_date_is_never_the_time(read):
    assert read("date,seen,load\n2024-01-31,2024-01-13,1\n2024-01-31,2024-01-14,2\n").reading.time == ("seen",)
    sheet = read("date,load\n2024-01-31,1\n2024-01-31,2\n")
    assert sheet.reading.time == () and "never changes" in sheet.table.notes[0]


def test_several_columns_name_a_series(read):
    sheet = read("site,host,load\na,x,1\na,y,2\nb,x,3\na,x,4\n", series=("site", "host"))
    assert scored(sheet) == {"a, x: load": [1, 4], "a, y: load": [2], "b, x: load": [3]}


@pytest.mark.parametrize(
    ("hours", "order"),
    [([3, 2, 1, 0], [3, 2, 1, 0]), ([0, 2, 1, 3], [0, 2, 1, 3]), ([1, 2, 3, 2, 3, 4], [0, 1, 2, 3, 4, 5])],
    ids=["newest first", "one late", "clocks go back"],
)
def test_rows_are_scored_in_time_order(read, hours, order):
    sheet = read("time,load\n" + "".join(f"2024-10-27 0{hour}:00,1\n" for hour in hours))
    assert sheet.series[0].rows.tolist() == order and "goes back" in sheet.table.notes[0]


@pytest.mark.parametrize(
    ("name", "series", "peak"),
    [("grafana_mixed", 2, 2500), ("grafana_short", 1, 25_000), ("newest_first", 1, 500)],
)
def test_the_spike_of_a_real_export_is_read(read, data_dir, name, series, peak):
    sheet = read((data_dir / "exports" / f"{name}.csv").read_bytes())
    values = list(scored(sheet).values())[-1]
    assert (len(sheet.series), max(values), np.argmax(values)) == (series, peak, 850)
