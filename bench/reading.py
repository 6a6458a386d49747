"""The time and the memory that `hybrid detect` takes to read 100 MB of CSV, up to the series that it would score.

Each file is read in a new process. Memory is that process's peak, less what it held after its imports. The limits
are 10 s and 12 times the file's size.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.report import Table, announced
from hybrid.anomaly.files import Reading
from hybrid.anomaly.files.sheet import interpret
from hybrid.anomaly.files.table import read_table

SIZE = 100_000_000
ROUNDS = 3
_START = np.datetime64("2020-01-31T00:00:00")
_HOSTS = 1000


class Shape(NamedTuple):
    header: str
    lines: Callable[[np.ndarray, np.ndarray], list[str]]  # from the rows' numbers and their values
    columns: int = 1
    series: tuple[str, ...] | None = None
    values: tuple[float, float] = (100, 1300)


def _times(seconds: np.ndarray) -> list[str]:
    return (_START + seconds).astype(str).tolist()


def _cells(spell: Callable[[float], str], delimiter: str = ",", times: Callable = _times) -> Callable:
    return lambda rows, values: [
        delimiter.join([when, *map(spell, row)]) for when, row in zip(times(rows), values.tolist(), strict=True)
    ]


def _long(rows: np.ndarray, values: np.ndarray) -> list[str]:
    each = zip(_times(rows // _HOSTS * 60), (rows % _HOSTS).tolist(), values[:, 0].tolist(), strict=True)
    return [f"{when},eu-{host % 4},web-{host},{value:.2f}" for when, host, value in each]


def _day_first(rows: np.ndarray) -> list[str]:
    return [f"{when[8:10]}.{when[5:7]}.{when[:4]} {when[11:]}" for when in _times(rows * 60)]


def _duration(value: float) -> str:
    return f"{value:.0f} ms" if value < 1000 else f"{value / 1000:.2f} s"


def _header(columns: int, delimiter: str = ",") -> str:
    return delimiter.join(["time", *(f"metric{number}" for number in range(columns))])


SHAPES = {
    "one series": Shape(_header(1), _cells("{:.2f}".format)),
    "one series, newest first": Shape(_header(1), _cells("{:.2f}".format, times=lambda rows: _times(-rows))),
    "one series, no times": Shape("load", lambda rows, values: [f"{value:.2f}" for value in values[:, 0].tolist()]),
    "wide: 1,000 columns": Shape(_header(1000), _cells("{:.2f}".format), 1000),
    "wide: 17 digits, no two alike": Shape(_header(100), _cells(repr), 100),
    "wide: one digit a cell": Shape(_header(100), _cells("{:.0f}".format), 100, values=(0, 9)),
    "long: 1,000 hosts": Shape("time,region,host,load", _long, series=("region", "host")),
    "units: 450 ms, 1.25 s": Shape(_header(10), _cells(_duration), 10),
    "units: 451.8 °C": Shape(_header(10), _cells("{:.1f} °C".format), 10),
    "31.01.2020 12:00:00;451,80": Shape(
        _header(4, ";"), _cells(lambda value: f"{value:.2f}".replace(".", ","), ";", _day_first), 4
    ),
    "every cell quoted": Shape(
        _header(4), _cells('"{:.2f}"'.format, times=lambda rows: [f'"{when}"' for when in _times(rows)]), 4
    ),
}


def write(path: Path, shape: Shape, size: int) -> tuple[int, float]:
    """Returns the number of values, and their sum."""
    random, rows, total, step = np.random.default_rng(0), 0, 0.0, max(1, min(size // 100, 20_000) // shape.columns)
    with path.open("w", encoding="utf-8") as file:
        file.write(shape.header + "\n")
        while file.tell() < size:
            values = random.uniform(*shape.values, (step, shape.columns))
            values[0] = shape.values[0]  # the first cell sets a column's unit
            file.write("\n".join(shape.lines(np.arange(rows, rows + step), values)) + "\n")
            rows, total = rows + step, total + values.sum()
    return rows * shape.columns, total


def _memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def read(path: Path, reading: Reading, count: int, total: float) -> tuple[float, float, int]:
    before, start, cpu_start = _memory("VmRSS"), time.perf_counter(), time.process_time()
    sheet = interpret(read_table(path, reading), reading)
    cost = time.perf_counter() - start, time.process_time() - cpu_start, _memory("VmHWM") - before
    found = np.concatenate([sheet.values[series.column][series.rows] for series in sheet.series])
    undated = "time" in sheet.table.header and np.isnan(sheet.times.order).any()
    if len(found) != count or not np.isclose(found.sum(), total, rtol=1e-2) or undated:
        raise ValueError(f"{path} was misread")
    return cost


def measure(name: str, size: int = SIZE, rounds: int = ROUNDS) -> dict:
    shape, costs = SHAPES[name], []
    with tempfile.TemporaryDirectory() as folder:
        count, total = write(path := Path(folder, "table.csv"), shape, size)
        size = path.stat().st_size
        for _ in range(rounds):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                costs.append(process.submit(read, path, Reading(series=shape.series), count, total).result())
    seconds, cpu_seconds, _ = np.median(costs, axis=0).tolist()
    peak = max(memory for _, _, memory in costs)
    return {
        "file": name,
        "MB": size / 1e6,
        "values": f"{count:,}",
        "seconds": seconds,
        "CPU seconds": cpu_seconds,
        "peak MB": peak / 1e6,
        "times the file": peak / size,
    }


def run() -> list[Table]:
    note = f"The median time and the highest peak of {ROUNDS} runs."
    return [Table("Reading", [announced(measure(name)) for name in SHAPES], note)]
