"""A fused function of ten ops beside torch.compile: its first call, its rate on 1 GiB, and its host time."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import hybrid
from bench.host_time import host_us
from bench.report import Table
from hybrid.measure import timing

CACHES = ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
PROCESSES, ROUNDS = 3, 31


def ten_ops(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(x > 0, x * torch.sigmoid(x) + y, torch.tanh(y) * 0.5 - x).clamp(-3, 3) * y


FUSERS: dict[str, Callable[..., Callable[..., torch.Tensor]]] = {
    "hybrid.fuse": hybrid.fuse,
    "torch.compile": lambda function: torch.compile(function, dynamic=False),
}


def first_call_ms(name: str) -> float:
    """From decorating the function to its result."""
    x, y = torch.randn(2, 1 << 20, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = FUSERS[name](ten_ops)(x, y)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    torch.testing.assert_close(out, ten_ops(x, y))
    return elapsed * 1e3


def in_a_fresh_process(module: str, name: str) -> list[float]:
    """The figures on the last line that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {cache: str(Path(folder, cache)) for cache in CACHES}
        command = [sys.executable, "-m", module, name]
        printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
        return list(map(float, printed.splitlines()[-1].split()))


def run() -> list[Table]:
    routes = {name: fuse(ten_ops) for name, fuse in FUSERS.items()} | {"eager": ten_ops}
    rows = {name: {"route": name} for name in routes}
    for name in FUSERS:
        rows[name]["first call, ms"] = statistics.median(
            in_a_fresh_process("bench.elementwise", name)[0] for _ in range(PROCESSES)
        )

    copy_rate = timing.copy_rate()
    for dtype in ("float32", "bfloat16"):
        x, y = torch.randn(2, (1 << 30) // getattr(torch, dtype).itemsize, device="cuda", dtype=getattr(torch, dtype))
        assert hybrid.explain(routes["hybrid.fuse"], x, y).backend == "ptx"
        for name, route in routes.items():
            if name in FUSERS:
                torch.testing.assert_close(route(x, y)[-4096:], ten_ops(x[-4096:].double(), y[-4096:].double()).to(x))
            rate = 3 * x.nbytes / timing.device_ms(lambda route=route, x=x, y=y: route(x, y)) / 1e6
            rows[name][f"{dtype}, % of the copy rate"] = 100 * rate / copy_rate

    x, y = torch.randn(2, 1024, device="cuda")
    torch.compiler.reset()  # so that the small call meets only its own guards
    calls = {name: lambda route=route: route(x, y) for name, route in routes.items()}
    for call in calls.values():
        call()
    rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    for name in routes:
        rows[name]["host time, us"] = statistics.median(each[name] for each in rounds)
    note = f"The first call is in a fresh process, with CUDA started and no caches. Copy rate: {copy_rate:.0f} GB/s."
    return [Table("Ten ops, two inputs", list(rows.values()), note)]


if __name__ == "__main__":
    print(first_call_ms(sys.argv[1]))
