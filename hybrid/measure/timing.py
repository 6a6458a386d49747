"""Timers for `compare`, `tune` and the benchmarks."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from hybrid.runtime import private

_ROUNDS = 5
_ROUND_MS = 4.0
_MOST_CALLS = 200


def wall_ms(function: Callable[[], object], device: torch.device | str = "cuda") -> float:
    """The median time of a call as a program sees it: the host's or the device's, whichever is slower."""
    device = torch.device(device)

    def timed(calls: int) -> float:
        _wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        _wait(device)
        return (time.perf_counter() - start) * 1e3 / calls

    timed(1)
    calls = _calls_per_round(timed(1))
    return statistics.median(timed(calls) for _ in range(_ROUNDS))


def device_ms(function: Callable[[], object]) -> float:
    """The median GPU time of a call, without the host's: the GPU is held back until a whole round is queued."""
    calls = min(20, _calls_per_round(one_call := wall_ms(function)))
    return statistics.median(_round_ms(function, calls, one_call) for _ in range(_ROUNDS))


def _round_ms(function: Callable[[], object], calls: int, one_call_ms: float) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    private.hold_gpu(int((1.5 * calls * one_call_ms + 0.2) * 2e6))  # cycles, at 2 GHz
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def call_ms(function: Callable[[], object], device: torch.device, reset: Callable[[], object] | None = None) -> float:
    """The median time of a call on `device`: the GPU's, if it is one. `reset` runs before each call, untimed."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if reset is None:
            return device_ms(function) if device.type == "cuda" else wall_ms(function, device)
        timed = functools.partial(_once_ms, function, device, reset)
        timed()
        one_call = timed()
        if device.type == "cuda":
            timed = functools.partial(_once_device_ms, function, reset, one_call)
        return statistics.median(timed() for _ in range(_ROUNDS))


def _once_ms(function: Callable[[], object], device: torch.device, reset: Callable[[], object]) -> float:
    reset()
    _wait(device)
    start = time.perf_counter()
    function()
    _wait(device)
    return (time.perf_counter() - start) * 1e3


def _once_device_ms(function: Callable[[], object], reset: Callable[[], object], one_call_ms: float) -> float:
    reset()
    return _round_ms(function, 1, one_call_ms)


def copy_rate() -> float:
    """GB/s of a 1 GiB copy on the current GPU, reads and writes together: the ceiling of memory-bound ops."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_ms(lambda: target.copy_(source)) / 1e6


def _calls_per_round(one_call_ms: float) -> int:
    return max(1, min(_MOST_CALLS, round(_ROUND_MS / max(one_call_ms, 1e-3))))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
