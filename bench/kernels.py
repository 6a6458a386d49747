"""The training ops in bf16, beside eager torch, torch.compile and Liger. Times are the GPU's, in ms, unless marked.

Each peer's result and gradients are checked first. An empty cell is a width that the peer refuses or gets wrong.
Processes compile side by side, and take turns on the GPU.
"""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

import hybrid
from bench.cuda_measures import release_memory
from bench.peers import case
from bench.report import Table
from hybrid.measure.inspection import relative_error
from hybrid.measure.timing import copy_rate, device_ms, wall_ms

SHAPES = [
    ("rms_norm", 32768, 4096),
    ("add_rms_norm", 32768, 4096),
    ("layer_norm", 32768, 4096),
    ("softmax", 32768, 4096),
    ("softmax", 2048, 131072),
    ("swiglu", 8192, 14336),
    ("geglu", 8192, 14336),
    ("rope", 32768, 4096),
    ("cross_entropy", 8192, 128256),
]
SMALL = ("rms_norm", 512, 1024)
SWEPT = ["rms_norm", "layer_norm", "softmax", "swiglu", "cross_entropy"]
WIDTHS = [256, 1023, 2048, 5120, 8191, 16384, 32768, 50257, 131072, 262144]
SWEEP = [(op, (1 << 27) // width, width) for op in SWEPT for width in WIDTHS]
PEERS = ["eager", "compile", "liger"]
TOLERANCE = 0.05  # of the largest value; bf16 peers that round each step need it


def steps(function: Callable, inputs: list[torch.Tensor]) -> tuple[Callable, Callable, list[torch.Tensor]]:
    """Forward, forward with backward, and the first results. All on copies, since Liger overwrites its inputs."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]

    def forward() -> tuple[torch.Tensor, ...]:
        out = function(*leaves)
        return out if isinstance(out, tuple) else (out,)

    outputs = forward()
    torch.manual_seed(0)
    first = [out.detach().clone() for out in outputs]
    incoming = [torch.randn_like(out) if out.dim() else torch.ones_like(out) for out in outputs]
    first += [each.clone() for each in torch.autograd.grad(outputs, leaves, incoming)]
    return forward, lambda: torch.autograd.grad(forward(), leaves, incoming), first


def prepare(point: tuple) -> tuple[dict[str, tuple[Callable, Callable]], tuple[float, float]]:
    """What to time for each contender, and the bytes to move."""
    spelled = case(*point)
    compiled = torch.compile(spelled.eager, dynamic=False)
    *eager, expected = steps(spelled.eager, spelled.inputs)
    ready = {"eager": eager}
    for name, function in (("hybrid", spelled.ours), ("compile", compiled), ("liger", spelled.liger)):
        try:
            with hybrid.use("triton"):
                *calls, results = steps(function, spelled.inputs)
            assert max(map(relative_error, results, expected)) < TOLERANCE, f"{name} is wrong at {point}"
            ready[name] = calls
        except Exception as error:
            if name == "hybrid":
                raise
            print(f"{name} at {point}: {str(error)[:100]}")
    return ready, tuple(passes * spelled.inputs[0].nbytes for passes in spelled.passes)


def measure(points: list[tuple], turn, everyone) -> dict:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def tune_in_turn(*args, tune=CachingAutotuner.benchmark_all_configs, **kwargs):
        with turn:
            return tune(*args, **kwargs)

    CachingAutotuner.benchmark_all_configs = tune_in_turn
    torch._dynamo.config.recompile_limit = 64
    found = {}
    try:
        for point in points:
            ready, moved = prepare(point) if point else ({}, ())
            release_memory()
            everyone.wait()
            timer = wall_ms if point == SMALL else device_ms
            with turn, hybrid.use("triton"):
                times = {name: [timer(call) for call in calls[point in SWEEP :]] for name, calls in ready.items()}
                found[point] = times, moved
                del ready
                release_memory()
            everyone.wait()
    except BaseException:
        everyone.abort()
        raise
    return found


def measure_all() -> dict:
    points, workers = [*SWEEP, *SHAPES, SMALL], min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // (9 << 30))
    points += [None] * (-len(points) % workers)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        turn, everyone = manager.Lock(), manager.Barrier(workers)
        parts = pool.starmap(measure, [(points[first::workers], turn, everyone) for first in range(workers)], 1)
    return {point: result for part in parts for point, result in part.items()}


def row(point: tuple, result: tuple, which: int, rate: float | None) -> dict:
    times = {name: each[which] for name, each in result[0].items()}
    cells = {
        "op": point[0],
        "shape": f"{point[1]}x{point[2]}",
        **{name: times.get(name) for name in ["hybrid", *PEERS]},
    }
    cells["best peer / ours"] = min(times[name] for name in PEERS if name in times) / times["hybrid"]
    return cells | ({"ours / floor": times["hybrid"] / (result[1][which] / rate / 1e6)} if rate else {})


def plot(results: dict, rate: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16, 3.6), layout="constrained")
    for op, axes in zip(SWEPT, figure.subplots(1, len(SWEPT), sharey=True), strict=True):
        for name in ["hybrid", *PEERS]:
            found = [(point[2], *results[point]) for point in SWEEP if point[0] == op]
            line = [(width, moved[1] / times[name][-1] / 1e6) for width, times, moved in found if name in times]
            axes.plot(
                *zip(*line, strict=True),
                marker="o",
                markersize=4,
                linewidth=2.5 if name == "hybrid" else 1.2,
                label=name,
            )
        axes.axhline(rate, color="gray", linestyle=":", label="copy rate")
        axes.set(title=op, xlabel="width", ylim=(0, 1.1 * rate))
        axes.set_xscale("log", base=2)
    figure.axes[0].set_ylabel("GB/s, forward and backward")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def run(folder: Path) -> list[Table]:
    rate, results = copy_rate(), measure_all()
    plot(results, rate, folder / "kernels.png")
    sweep = [row(point, results[point], -1, rate) for point in SWEEP]
    ratios = [each["best peer / ours"] for each in sweep]
    mean = statistics.geometric_mean(ratios)
    summary = f"The best peer's time over ours: geometric mean {mean:.2f}, lowest {min(ratios):.2f}."
    return [
        Table(
            "Forward", [row(point, results[point], 0, rate) for point in SHAPES], f"The copy rate is {rate:,.0f} GB/s."
        ),
        Table("Forward and backward", [row(point, results[point], 1, rate) for point in SHAPES]),
        Table("Wall time when small, forward and backward", [row(SMALL, results[SMALL], 1, None)]),
        Table("Sweep of widths, forward and backward", sweep, f"{summary}\n\n![GB/s against width](kernels.png)"),
    ]
