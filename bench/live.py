"""A live update: one new row for each series, from numpy arrays to scores in a numpy array.

The series are noisy daily waves, 5 minutes apart. Each `novelty` detector has first seen 4,200 rows, so its history is
full. The time is the median of 200 updates, each with new values. The targets are 0.5 ms for 1,024 series, and 2 ms for
8,192. `default` takes 4 MB a series, and is measured on 20 updates after 100 rows.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

import hybrid
from bench.contenders import profile_kernels
from bench.report import Table, announced
from hybrid.htm import AnomalyDetector

# The preset, the series, the rows seen before, and the timed updates.
CASES = [*(("novelty", series, 4200, 200) for series in (1, 1024, 8192)), ("default", 1024, 100, 20)]


def measure(preset: str, series: int, seen: int, updates: int) -> tuple[dict[str, object], Callable[[], object]]:
    """The row's times, and one more update."""
    random, steps = np.random.default_rng(0), np.arange(seen + updates + 1)
    values = random.normal(0, 0.1, (series, len(steps))) + np.sin(steps * (2 * np.pi / 288))
    seconds = 1.7e9 + 300 * steps
    detector = AnomalyDetector([str(index) for index in range(series)], preset=preset, device="cuda")
    detector.update(values[:, :seen], seconds[:seen])
    times = []
    for step in steps[seen:-1]:
        row = values[:, step : step + 1].copy()
        start = time.perf_counter()
        scores = detector.update(row, seconds[step : step + 1]).score.cpu().numpy()
        times.append(1e3 * (time.perf_counter() - start))
        assert np.isfinite(scores).all()
    found = {"ms": statistics.median(times), "95th percentile": float(np.percentile(times, 95))}
    return {"preset": preset, "series": f"{series:,}", **found}, lambda: detector.update(values[:, -1:], seconds[-1:])


def launches(update: Callable[[], object], by_name: bool) -> dict[str, object]:
    kernels = [row for row in profile_kernels(update) if "Memcpy" not in row["kernel"]]
    each = {f"{row['kernel']} ms": row["ms"] for row in kernels if by_name}
    return {"launches": sum(row["calls"] for row in kernels), **dict(sorted(each.items()))}


def run() -> list[Table]:
    with hybrid.use("ptx"):
        timed = [measure(*case) for case in CASES]  # all before the profiler, which stays attached to later launches
        rows = [announced(row | launches(update, row["preset"] == "novelty")) for row, update in timed]
    return [Table("One update", rows)]
