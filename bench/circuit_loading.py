"""The time to load large circuit files."""

import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hybrid
from bench.circuit_steps import attempt
from hybrid import circuits

EDGES, WIDTH = 1_200_000, 1024
ROUNDS = 3


def find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.exists()), None)


def write_diagram(path: Path, edges: int, width: int) -> float:
    """Writes a random decision diagram of at least `edges` edges in c2d's format. Returns its log model count."""
    random, lines = np.random.default_rng(0), ["L 1", "L -1"]
    below, counts = [0, 1], [1, 1]  # the level under the one being written: its nodes, and the models of each
    variable, written = 1, 0

    def add(line: str) -> int:
        lines.append(line)
        return len(lines) - 1

    while len(below) > 1:
        variable += 1
        size = min(width, len(below) ** 2) if written < edges else (len(below) + 1) // 2
        # Every node below gets a parent, and no two nodes are equal: loading can neither drop nor merge one.
        pairs = {(child, (child + 1) % len(below)): None for child in range(0, len(below), 2)}
        while len(pairs) < size:
            high, low = random.integers(len(below), size=2).tolist()
            pairs[high, low] = None
        true, false = add(f"L {variable}"), add(f"L {-variable}")
        highs = {child: add(f"A 2 {true} {below[child]}") for child in sorted({high for high, _ in pairs})}
        lows = {child: add(f"A 2 {false} {below[child]}") for child in sorted({low for _, low in pairs})}
        below = [add(f"O {variable} 2 {highs[high]} {lows[low]}") for high, low in pairs]
        counts = [counts[high] + counts[low] for high, low in pairs]
        written += 2 * (len(highs) + len(lows) + len(pairs))
    path.write_text("\n".join([f"nnf {len(lines)} {written} {variable}", *lines, ""]))
    return math.log(counts[0])


def first_count_seconds(circuit: circuits.Circuit, device: str, log_count: float | None) -> float:
    """What `load` leaves for later shows here. Without `log_count`, the CPU reference gives the count to expect."""
    unit = torch.zeros(circuit.num_vars, dtype=torch.float64)
    start = time.perf_counter()
    found = circuit.to(device).log_wmc(unit.to(device), unit.to(device)).item()
    seconds = time.perf_counter() - start
    with hybrid.use("torch"):
        expected = circuit.log_wmc(unit, unit).item() if log_count is None else log_count
    if not math.isclose(found, expected, rel_tol=1e-9):
        raise ValueError(f"the log count is {found}, not {expected}")
    return seconds


def measure(name: str, path: Path, device: str, limit: float | None, log_count: float | None = None) -> dict:
    times = []
    for _ in range(ROUNDS if limit else 1):
        start = time.perf_counter()
        circuit = attempt(circuits.load, path)
        times.append(time.perf_counter() - start)
        if isinstance(circuit, str):
            return {"file": name, "load": circuit, "at most": limit}
    first_count = attempt(first_count_seconds, circuit, device, log_count)
    return {"file": name, "load": statistics.median(times), "at most": limit, "first count": first_count}


def load_times(circuit_folder: Path, device: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "diagram.nnf"
        log_count = write_diagram(path, EDGES, WIDTH)
        rows = [measure(f"a generated c2d file of {EDGES / 1e6:.1f}M edges", path, device, 5, log_count)]
    for name, limit in (("hmm1000.sdd", 2), ("rand3_v55_c110.d4.nnf", None)):
        if found := find(circuit_folder, name):
            rows.append(measure(name, found, device, limit))
    return rows
