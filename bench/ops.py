"""The tensor ops on 1 GiB, forward, beside eager torch. Times are the GPU's.

The rate counts each input and output once. Reads alone and writes alone can beat the copy rate.
"""

import functools
from collections.abc import Iterator

import torch

import hybrid
from bench.report import Table
from hybrid import ops
from hybrid.core.op import Op
from hybrid.core.samples import Make, total_bytes
from hybrid.measure.inspection import measure_error
from hybrid.measure.timing import copy_rate, device_ms

GIB = 1 << 30


def cases(make: Make) -> Iterator[tuple[str, Op, tuple]]:
    x, y = make.rows(GIB), make.rows(GIB)
    yield "", ops.fill_, (y.clone(), 1.5)
    yield "", ops.copy_, (y.clone(), x)
    yield "transposed", ops.copy_, (y.clone().view(-1, 16384), x.view(16384, -1).t())
    yield "", ops.axpy, (0.5, x, y)
    for op in (ops.sum, ops.mean, ops.amax, ops.amin, ops.argmax, ops.var, ops.logsumexp):
        yield "all", op, (x.view(-1), 0)
        yield "rows 4096 wide", op, (x, 1)
        yield "columns", op, (x, 0)
    yield "rows 8 wide", ops.sum, (x.view(-1, 8), 1)
    for op in (ops.softmax, ops.log_softmax):
        yield "rows 4096 wide", op, (x, 1)


def measure(dtype: torch.dtype, ceiling: float) -> Iterator[dict]:
    for case, op, args in cases(Make("cuda", dtype)):
        with hybrid.use("triton"):
            assert measure_error(op, *args) <= 4 * torch.finfo(dtype).eps, (op, case)
            ours, kernel = device_ms(functools.partial(op, *args)), hybrid.explain(op, *args).kernel.entry_point
            moved = op.bytes_moved(*op.bind(*args)) if op.bytes_moved else total_bytes(*args, op(*args))
        eager, rate = device_ms(functools.partial(op.reference, *args)), moved / ours / 1e6
        yield {
            "op": op.name,
            "case": case,
            "kernel": kernel,
            "ms": ours,
            "GB/s": rate,
            "% of copy": round(100 * rate / ceiling),
            "eager ms": eager,
            "speed-up": eager / ours,
        }


def run() -> list[Table]:
    ceiling = copy_rate()
    note = f"The copy rate is {ceiling:,.0f} GB/s."
    float32, bfloat16 = (list(measure(dtype, ceiling)) for dtype in (torch.float32, torch.bfloat16))
    return [Table("float32", float32, note), Table("bfloat16", bfloat16)]
