"""Refuses a model that will not fit, before any of it is allocated."""

import contextlib
import math
import os
from pathlib import Path

import torch

from hybrid.htm.layout import Spec, state_layout, work_layout


def stream_bytes(spec: Spec) -> int:
    return state_layout(spec).size + work_layout(spec).size


def _free_on_host() -> float:
    """Linux grants more than it has and kills the process later, so a failed allocation cannot be relied on."""
    free = math.inf
    with contextlib.suppress(AttributeError, OSError, ValueError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError, ValueError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(OSError, ValueError):  # a container's limit, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return _free_on_host()


def check_fits(spec: Spec, streams: int, device: torch.device) -> None:
    check_room(stream_bytes(spec), streams, device, "max_segments, columns or input_bits")


def check_room(each: int, streams: int, device: torch.device, settings: str) -> None:
    """`each` is a stream's bytes, and `settings` names what they grow with."""
    free = free_bytes(device)
    if streams * each > free:
        raise MemoryError(
            f"{streams:,} streams of {each / 1e6:,.2f} MB need {streams * each / 1e9:,.2f} GB, but {device} has"
            f" {free / 1e9:,.2f} GB free; use fewer streams, or lower {settings}"
        )
