"""A circuit's log count and its gradient by the weights, beside KLay in its log semiring.

Each result is checked before it is timed: our plain call against the CPU reference, and every other against that call.
KLay's best mode is a CUDA graph of its layers, with its input encoded beforehand; our graph holds the whole call.
At batch 1, KLay gets the faster of a vector and a matrix of one row.
With `--data` the circuits are those files. Without it, PySDD makes circuits of the same kinds, but not d4's two.
"""

import copy
import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hybrid
from bench import circuit_steps as steps
from bench.circuit_loading import find, load_times
from bench.circuit_making import make_circuits, two_digit_sums
from bench.circuit_steps import Cell, Results, Step, Weights, attempt
from bench.cuda_measures import capture, peak_bytes
from bench.report import Table, announced
from hybrid.circuits import Circuit
from hybrid.measure.timing import device_ms, wall_ms

LARGEST = ("rand3_v60_c30.sdd", "rand3_v56_c28.sdd")  # of the data, and of those made here
CIRCUITS = ["sudoku4.sdd", "rand3_v45_c22.sdd", *LARGEST, "rand3_v40_c80.d4.nnf", "bn_alarm.d4.nnf", "hmm50.sdd"]
DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAIN_BATCH = 128
BATCHES = [1, MAIN_BATCH, 1024]
VARIANTS = ["ptx:shared", "ptx:block", "ptx:grid"]
PLAIN_NOTE = (
    "KLay is in its eager mode. Our default call validates its weights, and has its backward pass in autograd's"
    " thread, as KLay's does. The last column is a product of the two tables with its gradient: about the least that"
    " any step takes on this host."
)


def ratio(above: Cell, below: Cell) -> float | None:
    return None if isinstance(above, str) or isinstance(below, str) else above / below


def fastest(cells: list[Cell]) -> Cell:
    return min((cell for cell in cells if not isinstance(cell, str)), default=cells[0])


class Case:
    """One circuit with one batch of weights, and the result that every contender must give."""

    def __init__(self, circuit: Circuit, on_host: Circuit, weights: Weights) -> None:
        self.weights, self.dtype = weights, weights.log_true.dtype
        self.expected = steps.comparable(steps.our_step(circuit, weights)(), weights)
        ends = Weights(*(table[[0, -1]].cpu().double() for table in weights))
        with hybrid.use("torch"):
            reference = steps.comparable(steps.our_step(on_host, ends)(), ends)
        steps.check(tuple(each[[0, -1]].cpu() for each in self.expected), reference, self.dtype, "the CPU reference")

    def check(self, results: Results) -> None:
        steps.check(steps.comparable(results, self.weights), self.expected, self.dtype, "our plain call")

    def plain_ms(self, make_step: Callable[..., Step], *args: Any) -> float:
        step = make_step(*args)
        self.check(step())
        return wall_ms(step, self.weights.log_true.device)

    def replayed_ms(self, make_step: Callable[..., Step], *args: Any) -> float:
        step = make_step(*args)  # it holds the inputs that the graph reads, so it must outlive the replays
        replay, results = capture(step)
        for _ in range(2):  # the second replay starts from whatever the first left in its workspace
            for result in results:
                result.fill_(torch.nan)
            replay()
            self.check(results)
        return device_ms(replay)


def time_case(circuit: Circuit, on_host: Circuit, peer: torch.nn.Module | str, weights: Weights) -> list[dict]:
    """Its columns in the tables of replays, plain calls and variants."""
    case = attempt(Case, circuit, on_host, weights)
    if isinstance(case, str):
        return [{"ours": case, "speed-up": None}, {"ours": case, "speed-up": None}, {"untuned": case}]
    shapes = [weights, Weights(*(table[0] for table in weights))] if len(weights.log_true) == 1 else [weights]

    def ours(timer: Callable[..., float], validate: bool | None) -> Cell:
        return attempt(timer, steps.our_step, circuit, weights, validate)

    def beside_klay(ms: Cell, timer: Callable[..., float], make_step: Callable[..., Step]) -> dict:
        theirs = peer if isinstance(peer, str) else fastest([attempt(timer, make_step, peer, each) for each in shapes])
        return {"ours": ms, "KLay": theirs, "speed-up": ratio(theirs, ms)}

    plain = beside_klay(ours(case.plain_ms, None), case.plain_ms, steps.klay_step)
    plain["ours, validate=False"] = ours(case.plain_ms, False)
    with torch.autograd.set_multithreading_enabled(False):
        plain["ours, in one thread"] = ours(case.plain_ms, None)
    plain["one torch op"] = wall_ms(steps.one_op_step(weights), weights.log_true.device)
    replayed = beside_klay(ours(case.replayed_ms, None), case.replayed_ms, steps.klay_layers_step)
    variants = {}
    for variant in VARIANTS:
        with hybrid.use(circuit_evaluate=variant):
            variants[variant] = ours(case.replayed_ms, None)
    over_best = ratio(replayed["ours"], fastest(list(variants.values())))
    return [replayed, plain, {"untuned": replayed["ours"], **variants, "untuned over the best": over_best}]


def peak_memory(on_host: Circuit, peer: torch.nn.Module | str, weights: Weights) -> dict:
    device = weights.log_true.device

    def peak_mb(make_step: Callable[..., Step], model: Any) -> float:
        return peak_bytes(lambda: make_step(model.to(device), weights)()) / 1e6

    ours = attempt(peak_mb, steps.our_step, on_host)
    theirs = peer if isinstance(peer, str) else attempt(peak_mb, steps.klay_step, copy.deepcopy(peer))
    return {"ours": ours, "KLay": theirs, "ours over KLay": ratio(ours, theirs)}


def targets(
    replayed: list[dict], plain: list[dict], sums: list[dict], memory: list[dict], loads: list[dict]
) -> list[dict]:
    def target(what: str, figures: list, summary: Callable, sign: str, limit: float) -> dict:
        row = {"what": what, "target": f"{sign} {limit}"}
        if not figures or not all(isinstance(figure, float) for figure in figures):
            return {**row, "measured": "a case failed", "met": "unknown"}  # leaving it out could flatter us
        figure = summary(figures)
        met = figure >= limit if sign == ">=" else figure <= limit
        return {**row, "measured": figure, "met": "yes" if met else "no"}

    def speed_ups(rows: list[dict], dtype: str, batch: int) -> list:
        return [row["speed-up"] for row in rows if (row["dtype"], row["batch"]) == (dtype, batch)]

    rows = []
    for dtype in DTYPES:
        what = f"{dtype}, replayed, batch {MAIN_BATCH}: geometric mean speed-up"
        rows.append(target(what, speed_ups(replayed, dtype, MAIN_BATCH), statistics.geometric_mean, ">=", 40))
        for batch in BATCHES:
            what = f"{dtype}, replayed, batch {batch}: least speed-up"
            rows.append(target(what, speed_ups(replayed, dtype, batch), min, ">=", 12))
        what = f"{dtype}, plain call, batch {MAIN_BATCH}: least speed-up"
        rows.append(target(what, speed_ups(plain, dtype, MAIN_BATCH), min, ">=", 10))
        what = f"{dtype}, 199 sums, batch {MAIN_BATCH}: the lesser speed-up, replayed or plain"
        rows.append(target(what, speed_ups(sums, dtype, MAIN_BATCH), min, ">=", 10))
        shares = [row["ours over KLay"] for row in memory if row["dtype"] == dtype and row["circuit"] in LARGEST]
        rows.append(target(f"{dtype}, peak memory on the largest circuit, over KLay's", shares, max, "<=", 0.5))
    for row in loads:
        if row["at most"]:
            rows.append(target(f"seconds to load {row['file']}", [row["load"]], max, "<=", row["at most"]))
    return rows


def time_sums(device: str) -> list[dict]:
    nodes, rows = two_digit_sums(), []
    on_host, peer = hybrid.circuits.compile(nodes), attempt(lambda: steps.klay_of_nodes(nodes).to(device))
    for dtype in DTYPES:
        weights = steps.random_weights(MAIN_BATCH, on_host.num_vars, DTYPES[dtype], device)
        for mode, cells in zip(
            ("replayed", "plain"), time_case(on_host.to(device), on_host, peer, weights)[:2], strict=True
        ):
            rows.append(announced({"dtype": dtype, "batch": MAIN_BATCH, "call": mode, **cells}))
    return rows


def run(data: Path | None, device: str = "cuda", backend: str = "ptx") -> list[Table]:
    if data is not None:
        return measure(data / "circuits" / "generated", device, backend)
    with tempfile.TemporaryDirectory() as folder:
        make_circuits(Path(folder))
        return measure(Path(folder), device, backend)


def measure(folder: Path, device: str, backend: str) -> list[Table]:
    replayed, plain, variants, memory = [], [], [], []

    def record(table: list[dict], row: dict) -> None:
        table.append(announced(row))

    for name in CIRCUITS:
        if (path := find(folder, name)) is None:
            continue
        on_host, peer = hybrid.circuits.load(path), attempt(steps.load_klay, path)
        weights = functools.partial(steps.random_weights, num_vars=on_host.num_vars, device=device)
        with hybrid.use(backend):
            for dtype in DTYPES:  # first, so that whatever a first call keeps for later ones is counted
                peaks = peak_memory(on_host, peer, weights(MAIN_BATCH, dtype=DTYPES[dtype]))
                record(memory, {"circuit": name, "dtype": dtype, **peaks})
            circuit, peer = on_host.to(device), peer if isinstance(peer, str) else attempt(peer.to, device)
            for dtype, batch in itertools.product(DTYPES, BATCHES):
                columns = time_case(circuit, on_host, peer, weights(batch, dtype=DTYPES[dtype]))
                for table, cells in zip((replayed, plain, variants), columns, strict=True):
                    record(table, {"circuit": name, "dtype": dtype, "batch": batch, **cells})
    with hybrid.use(backend):
        sums, loads = time_sums(device), load_times(folder, device)
    return [
        Table("Targets", targets(replayed, plain, sums, memory, loads)),
        Table("Replayed from CUDA graphs, GPU ms", replayed, f"Ours is `circuit_evaluate`, forced to `{backend}`."),
        Table("Plain calls, wall ms", plain, PLAIN_NOTE),
        Table("The 199 sums of two two-digit numbers, ms", sums, "Both get the same PySDD node for each sum."),
        Table("Each variant, replayed, GPU ms", variants, "`ptx:shared` needs the circuit to fit shared memory."),
        Table(f"Peak memory at batch {MAIN_BATCH}, MB", memory, "It covers the circuit itself and one plain call."),
        Table("Loading, seconds", loads, "`load` checks the circuit. The first count includes the move to the GPU."),
    ]
