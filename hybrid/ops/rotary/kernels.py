"""Rotary position embedding of q and k in one launch, in whatever layout they have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import prepare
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
def _halves(base: tl.tensor, strides: Steps, place: tl.tuple) -> tl.tuple:
    row, column, sizes, half = place
    first = base + offsets(row, sizes, strides.rows)[:, None] + (column * strides.column)[None, :]
    return first, first + half * strides.column


@triton.jit
def _load(base: tl.tensor, strides: Steps, place: tl.tuple, mask: tl.tensor, COMPUTE: tl.constexpr) -> tl.tuple:
    return [convert(tl.load(at, mask), COMPUTE) for at in _halves(base, strides, place)]


@triton.jit
def _rotate(
    tensors: Operands,
    layout: tl.tuple,
    tile: tl.tensor,
    half: int,
    INVERSE: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, sizes, strides = layout
    across = (half + COLUMNS - 1) // COLUMNS
    row, column = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)
    place, mask = (row, column, sizes, half), (row < rows)[:, None] & (column < half)[None, :]
    x1, x2 = _load(tensors.x, strides.x, place, mask, COMPUTE)
    cos1, cos2 = _load(tensors.cos, strides.cos, place, mask, COMPUTE)
    sin1, sin2 = _load(tensors.sin, strides.sin, place, mask, COMPUTE)
    first, second = _halves(tensors.out, strides.out, place)
    if INVERSE:
        store(first, x1 * cos1 + x2 * sin2, mask)
        store(second, x2 * cos2 - x1 * sin1, mask)
    else:
        store(first, x1 * cos1 - x2 * sin1, mask)
        store(second, x2 * cos2 + x1 * sin2, mask)


@triton.jit(do_not_specialize=["q_tiles"])
def rope(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_layout: tl.tuple,
    k_layout: tl.tuple,
    q_tiles: int,
    HALF: tl.constexpr,
    INVERSE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    if program < q_tiles:
        _rotate(Operands(q_out, q, cos, sin), q_layout, program, HALF, INVERSE, COMPUTE, ROWS, COLUMNS)
    else:
        _rotate(Operands(k_out, k, cos, sin), k_layout, program - q_tiles, HALF, INVERSE, COMPUTE, ROWS, COLUMNS)


def plan(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, outputs: tuple[Tensor, Tensor], inverse: bool
) -> Callable[..., Any]:
    """The results are laid out like `outputs`."""
    half = q.shape[-1] // 2
    columns = min(ceil_power_of_2(half), PAIRS)
    height = PAIRS // columns
    layouts, tiles, index = [], [], tl.int32
    for x, out in zip((q, k), outputs, strict=True):
        strides = [out.stride(), x.stride(), *(angle.unsqueeze(-3).expand(x.shape).stride() for angle in (cos, sin))]
        rows = walk(x.shape, strides, fastest_first(out.stride(), range(3)))
        steps = Operands(*map(Steps, (each[-1] for each in strides), rows.strides))
        layouts.append((rows.length, rows.divisors, steps))
        tiles.append(ceil_div(rows.length, height) * ceil_div(half, columns))
        index = tl.int64 if index_type(x.shape, strides) == tl.int64 else index
    dtypes: list[torch.dtype] = [out.dtype for out in outputs]
    launch = prepare(
        rope,
        q.device,
        sum(tiles),
        [*dtypes, q, k, cos, sin],
        warps=WARPS,
        q_layout=layouts[0],
        k_layout=layouts[1],
        q_tiles=tiles[0],
        HALF=half,
        INVERSE=inverse,
        COMPUTE=compute_type(*dtypes, q.dtype, k.dtype),
        INDEX=index,
        ROWS=height,
        COLUMNS=columns,
    )
    new_q, new_k = (allocator(out.device, out.shape, out.dtype, out.stride()) for out in outputs)

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        q_out, k_out = new_q(), new_k()
        launch(q_out, k_out, q, k, cos, sin)
        return q_out, k_out

    return run
