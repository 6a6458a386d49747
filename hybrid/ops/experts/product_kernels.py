"""Products whose rows are grouped by expert. Expert e has the rows from `bounds[e]` up to `bounds[e + 1]`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import gpu
from hybrid.kernels.launch import Constants, Launch, prepare, with_most_stages
from hybrid.kernels.numeric import compute_type, convert, dot, store
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2

Optional = Tensor | None


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


SM_90_TILE, TILE = Tile(128, 256, 64, 8, 4), Tile(128, 128, 32, 4, 4)  # for 16-bit values
WIDE_TILE = Tile(64, 64, 16, 4, 3)
FEW_ROWS_TILE = Tile(16, 64, 64, 4, 4)  # as in generation, where reading the weights is all the work
BAND = tl.constexpr(8)  # row tiles that go across the columns together, so that the L2 cache holds their operands


@triton.jit
def _accumulate(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if total.dtype == tl.float64:
        result = tl.dot(a, b, total, out_dtype=tl.float64)
    elif a.dtype == tl.float32:  # one long chain would be less accurate than cuBLAS, and Triton makes one of a `+`
        result = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)
    else:
        result = dot(a, b, total)
    return result


@triton.jit
def _within(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    if SIZE % STEP:
        result = index < SIZE
    else:
        result = tl.full(index.shape, 1, tl.int1)
    return result


@triton.jit
def grouped_product(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, bounds: tl.tensor, sources: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Expert e's row tiles are numbered from bounds[e] // rows + e, which leaves room for all without a running sum."""
    across: tl.constexpr = (S.outputs + S.columns - 1) // S.columns
    program, every = tl.program_id(0), tl.arange(0, S.expert_lanes)
    tile, column = program // (BAND * across) * BAND + program % BAND, program // BAND % across * S.columns
    firsts = tl.load(bounds + every, every < S.experts, 0) // S.rows + every
    expert = tl.sum(((firsts <= tile) & (every < S.experts)).to(tl.int32)) - 1
    start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    start += (tile - start // S.rows - expert) * S.rows
    if start < stop:
        row, columns, inner = start + tl.arange(0, S.rows), column + tl.arange(0, S.columns), tl.arange(0, S.depth)
        source = tl.minimum(row, stop - 1)
        if sources is not None:
            source = tl.load(sources + source)
        left = x + source[:, None].to(tl.int64) * S.inputs + inner[None, :]
        right = weight + expert.to(tl.int64) * S.by_expert
        right += inner[:, None].to(S.index) * S.by_input + columns[None, :].to(S.index) * S.by_output
        inside, total = _within(columns, S.outputs, S.columns)[None, :], tl.zeros((S.rows, S.columns), S.compute)
        for done in tl.range(0, S.inputs, S.depth, num_stages=S.stages):
            exists = _within(done + inner, S.inputs, S.depth)
            total = _accumulate(tl.load(left, exists[None, :], 0), tl.load(right, exists[:, None] & inside, 0), total)
            left += S.depth
            right += S.depth * S.by_input
        if bias is not None:
            total += convert(tl.load(bias + expert.to(tl.int64) * S.outputs + columns[None, :], inside), S.compute)
        store(out + row[:, None].to(tl.int64) * S.outputs + columns[None, :], total, (row < stop)[:, None] & inside)


@triton.jit
def grouped_outer(out: tl.tensor, a: tl.tensor, b: tl.tensor, bounds: tl.tensor, S: tl.constexpr) -> None:
    """It does not gather its rows: loading their indices in the loop costs more than a separate gather."""
    down: tl.constexpr = (S.height + S.rows - 1) // S.rows
    across: tl.constexpr = (S.width + S.columns - 1) // S.columns
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band = tile // (BAND * across) * BAND
    height, tile = tl.minimum(-band + down, BAND), tile % (BAND * across)
    rows = (band + tile % height) * S.rows + tl.arange(0, S.rows)
    columns = tile // height * S.columns + tl.arange(0, S.columns)
    in_a, in_b = _within(rows, S.height, S.rows)[:, None], _within(columns, S.width, S.columns)[None, :]
    stop, total = tl.load(bounds + expert + 1), tl.zeros((S.rows, S.columns), S.compute)
    for start in tl.range(tl.load(bounds + expert), stop, S.depth, num_stages=S.stages):
        own = start + tl.arange(0, S.depth)
        real = own < stop
        left = tl.load(a + own[None, :].to(tl.int64) * S.height + rows[:, None], in_a & real[None, :], 0)
        right = tl.load(b + own[:, None].to(tl.int64) * S.width + columns[None, :], in_b & real[:, None], 0)
        total = _accumulate(left, right, total)
    first = expert.to(tl.int64) * S.height + rows[:, None]
    store(out + first * S.width + columns[None, :], total, in_a & in_b)


def _tile(x: Tensor) -> Tile:
    return WIDE_TILE if x.itemsize > 2 else SM_90_TILE if gpu.info(x.device).arch == 90 else TILE


def _prepare(kernel: Any, tile: Tile, programs: int, examples: list[Any], **sizes: Any) -> Launch:
    x = examples[1]

    def attempt(stages: int) -> Launch:
        options = Constants(**tile._replace(stages=stages)._asdict(), compute=compute_type(x.dtype), **sizes)
        return prepare(kernel, x.device, programs, examples, warps=tile.warps, S=options)

    return with_most_stages(tile.stages, attempt)


def plan_product(x: Tensor, weight: Tensor, bias: Optional, bounds: Tensor, sources: Optional) -> Callable[..., Tensor]:
    (experts, outputs, inputs), count = weight.shape, len(x if sources is None else sources)
    few = count <= FEW_ROWS_TILE.rows * experts and x.itemsize == 2
    tile = FEW_ROWS_TILE if few else _tile(x)
    programs = ceil_div(count // tile.rows + experts, BAND.value) * BAND.value * ceil_div(outputs, tile.columns)
    strides = dict(zip(("by_expert", "by_output", "by_input"), weight.stride(), strict=True))
    index = tl.int32 if outputs * weight.stride(1) + inputs * weight.stride(2) < 2**30 else tl.int64
    sizes = {"experts": experts, "expert_lanes": ceil_power_of_2(experts), "inputs": inputs, "outputs": outputs}
    examples = [x.dtype, x, weight, bias, bounds, sources]
    launch = _prepare(grouped_product, tile, programs * bool(count), examples, index=index, **sizes, **strides)
    allocate = allocator(x.device, (count, outputs), x.dtype)

    def run(*tensors: Optional) -> Tensor:
        launch(out := allocate(), *tensors)
        return out

    return run


def plan_outer(a: Tensor, b: Tensor, bounds: Tensor) -> Callable[..., Tensor]:
    shape, tile = torch.Size([len(bounds) - 1, a.shape[1], b.shape[1]]), _tile(a)
    programs = shape[0] * ceil_div(shape[1], tile.rows) * ceil_div(shape[2], tile.columns)
    launch = _prepare(grouped_outer, tile, programs, [a.dtype, a, b, bounds], height=shape[1], width=shape[2])
    allocate = allocator(a.device, shape, a.dtype)

    def run(*tensors: Optional) -> Tensor:
        launch(out := allocate(), *tensors)
        return out

    return run
