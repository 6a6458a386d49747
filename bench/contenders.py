"""Contenders in processes of their own, with empty compiler caches, and the profile of a step."""

import collections
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
COLD = "HYBRID_BENCH_COLD"  # is set in a process that starts with empty caches
MARK = "bench "  # sets a contender's messages apart from whatever its libraries print


def chosen(variable: str, known: Sequence[str]) -> list[str]:
    """The names in an environment variable's comma list; all, if it is not set."""
    names = [name.strip() for name in os.environ.get(variable, ",".join(known)).split(",") if name.strip()]
    if unknown := set(names) - set(known):
        raise ValueError(f"{variable}: unknown name {', '.join(unknown)}; choose from {', '.join(known)}")
    return names


def is_installed(peer: str) -> bool:
    return peer != "liger" or importlib.util.find_spec("liger_kernel") is not None


def start(module: str, contender: str, stack: contextlib.ExitStack, cold: bool = True) -> subprocess.Popen[str]:
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    process = subprocess.Popen(
        [sys.executable, "-m", module, contender],
        cwd=Path(__file__).parents[1],
        env={**os.environ, **{name: os.path.join(folder, name.lower()) for name in (*CACHES, COLD) if cold}},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return stack.enter_context(process)


def send(result: dict[str, Any]) -> None:
    print(MARK + json.dumps(result), flush=True)


def message(process: subprocess.Popen[str]) -> dict[str, Any] | None:
    """The next one, or None if the process has ended."""
    assert process.stdout
    return next((json.loads(line.removeprefix(MARK)) for line in process.stdout if line.startswith(MARK)), None)


def profile_kernels(step: Callable[[], Any], repeats: int = 1) -> list[dict[str, Any]]:
    """Of the mean step. A GPU that has rested runs its first one at a higher clock."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            times[event.name].append(event.time_range.elapsed_us() / 1000)
    rows: list[dict[str, Any]] = [
        {"kernel": f"`{_shortened(name)}`", "calls": len(each) // repeats, "ms": sum(each) / repeats}
        for name, each in times.items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _shortened(kernel: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::", "|"):
        kernel = kernel.replace(noise, "")
    return kernel[:110]
