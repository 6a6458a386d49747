"""Measures that need a GPU: capture in a CUDA graph, and memory."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Results = TypeVar("Results")


def capture(function: Callable[[], Results]) -> tuple[Callable[[], object], Results]:
    """A call that replays `function`, and the tensors that each replay writes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a failed capture does not put the stream back, and this does
        function()
        with torch.cuda.graph(graph, stream=stream):
            results = function()
    torch.cuda.synchronize()
    return graph.replay, results


def release_memory() -> None:
    """Gives torch's cached memory back. For a moment after that the GPU's memory is slower, so this waits."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    time.sleep(0.3)


def peak_bytes(function: Callable[[], object]) -> int:
    """The most that a call holds at once, above what was held before it."""
    gc.collect()  # garbage freed during the call would hide as much of its peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before
