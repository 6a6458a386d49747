"""Rotary position embedding of q and k in one launch, in whatever layout they have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, prepare
from hybrid.kernels.numeric import Steps, compute_type, convert, index_type, offsets, store
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2, fastest_first, walk

PAIRS = 2048  # a program
WARPS = 4


class Operands(NamedTuple):
    """The pointers of q's or k's rotation, or their Steps."""

    out: Any
    x: Any
    cos: Any
    sin: Any


@triton.jit
def _pointers(base: tl.tensor, strides: Steps, row: tl.tensor, column: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return base + offsets(row, sizes, strides.rows)[:, None] + (column * strides.column)[None, :]


@triton.jit
def _load(base: tl.tensor, strides: Steps, place: tl.tuple, mask: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The pairs' first and second values."""
    first = _pointers(base, strides, *place)
    if S.interleaved:
        pairs = tl.split(tl.reshape(convert(tl.load(first, mask), S.compute), (S.rows, S.columns, 2)))
    else:
        pairs = [convert(tl.load(at, mask), S.compute) for at in (first, first + S.half * strides.column)]
    return pairs


@triton.jit
def _rotate(tensors: Operands, layout: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> None:
    rows, sizes, strides = layout
    across: tl.constexpr = (S.half + S.columns - 1) // S.columns
    together: tl.constexpr = 1 + S.interleaved  # values of a pair that one load takes
    row = tile // across * S.rows + tl.arange(0, S.rows)
    column = tile % across * (S.columns * together) + tl.arange(0, S.columns * together)
    place, mask = (row, column, sizes), (row < rows)[:, None] & (column < S.half * together)[None, :]
    x1, x2 = _load(tensors.x, strides.x, place, mask, S)
    cos1, cos2 = _load(tensors.cos, strides.cos, place, mask, S)
    sin1, sin2 = _load(tensors.sin, strides.sin, place, mask, S)
    first = _pointers(tensors.out, strides.out, *place)
    if S.inverse:
        y1, y2 = x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
    else:
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    if S.interleaved:
        store(first, tl.interleave(y1, y2), mask)
    else:
        store(first, y1, mask)
        store(first + S.half * strides.out.column, y2, mask)
    if S.dim > 2 * S.half:
        for start in range(2 * S.half, S.dim, across * S.columns):
            rest = start + tile % across * S.columns + tl.arange(0, S.columns)
            exists = (row < rows)[:, None] & (rest < S.dim)[None, :]
            values = convert(tl.load(_pointers(tensors.x, strides.x, row, rest, sizes), exists), S.compute)
            store(_pointers(tensors.out, strides.out, row, rest, sizes), values, exists)


@triton.jit(do_not_specialize=["q_tiles"])
def rope(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_layout: tl.tuple,
    k_layout: tl.tuple, q_tiles: int, S: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(S.index)
    if program < q_tiles:
        _rotate(Operands(q_out, q, cos, sin), q_layout, program, S)
    else:
        _rotate(Operands(k_out, k, cos, sin), k_layout, program - q_tiles, S)


def plan(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, outputs: tuple[Tensor, Tensor], inverse: bool, interleaved: bool
) -> Callable[..., Any]:
    """The results are laid out like `outputs`."""
    half = cos.shape[-1] // 2
    columns = min(ceil_power_of_2(half), PAIRS)
    height = PAIRS // columns
    layouts, tiles, index = [], [], tl.int32
    for x, out in zip((q, k), outputs, strict=True):
        angles = (angle.unsqueeze(-3).expand(*x.shape[:3], -1) for angle in (cos, sin))
        strides = [out.stride(), x.stride(), *(angle.stride() for angle in angles)]
        rows = walk(x.shape, strides, fastest_first(out.stride(), range(3)))
        steps = Operands(*map(Steps, (each[-1] for each in strides), rows.strides))
        layouts.append((rows.length, rows.divisors, steps))
        tiles.append(ceil_div(rows.length, height) * ceil_div(half, columns))
        index = tl.int64 if index_type(x.shape, strides) == tl.int64 else index
    dtypes: list[torch.dtype] = [out.dtype for out in outputs]
    compute = compute_type(*dtypes, q.dtype, k.dtype)
    tile = {"half": half, "dim": q.shape[-1], "rows": height, "columns": columns}
    options = Constants(inverse=inverse, interleaved=interleaved, compute=compute, index=index, **tile)
    fixed: dict[str, Any] = {"q_layout": layouts[0], "k_layout": layouts[1], "q_tiles": tiles[0], "S": options}
    launch = prepare(rope, q.device, sum(tiles), [*dtypes, q, k, cos, sin], warps=WARPS, **fixed)
    new_q, new_k = (allocator(out.device, out.shape, out.dtype, out.stride()) for out in outputs)

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q_out, k_out, q, k, cos, sin)
        return q_out, k_out

    return run
