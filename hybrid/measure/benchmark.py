"""Ops on their declared benchmark inputs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from hybrid.core.op import FLOATS, Op, find_op, ops_by_name
from hybrid.core.samples import Make
from hybrid.measure.inspection import compare
from hybrid.runtime.strides import dtype_name

Row = dict[str, Any]

MOST_BENCH_MIB = 16384


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def benchmarked_ops(names: Sequence[str]) -> list[Op]:
    chosen = [find_op(name) for name in names] or [op for op in ops_by_name.values() if op.bench]
    if without := [op.name for op in chosen if not op.bench]:
        raise ValueError(f"{', '.join(without)} declares no benchmark input")
    return chosen


def float_dtype(name: str) -> torch.dtype:
    dtypes = {dtype_name(dtype): dtype for dtype in FLOATS}
    if name not in dtypes:
        raise ValueError(f"unknown dtype {name!r}; choose from {', '.join(dtypes)}")
    return dtypes[name]


def input_bytes(mib: float) -> int:
    if not 0 < mib <= MOST_BENCH_MIB:
        raise ValueError(f"the size must be above 0 and at most {MOST_BENCH_MIB} MiB, not {mib}")
    return max(1, int(mib * 2**20))


def benchmark(op: Op, dtype_name: str, mib: float | None) -> list[Row]:
    device, dtype = default_device(), float_dtype(dtype_name)
    mib = (256 if device.type == "cuda" else 4) if mib is None else mib
    assert op.bench
    try:
        results = compare(op, *op.bench(Make(device, dtype), input_bytes(mib)))
    except torch.OutOfMemoryError:
        raise MemoryError(f"{op.name} at {mib} MiB, with its float64 reference, does not fit on the GPU") from None
    return [{"op": op.name, **asdict(result)} for result in results.values()]
