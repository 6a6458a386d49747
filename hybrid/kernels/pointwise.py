"""One kernel for every pointwise op: up to three inputs and two outputs, of any strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybrid.kernels.launch import ABSENT, Constants, Launch, prepare
from hybrid.kernels.numeric import Steps, convert, index_type, offsets, store
from hybrid.runtime.strides import Operand, Walk, ceil_div, ceil_power_of_2, fastest_first, walk

# (bytes of the widest operand a program, warps). Short programs keep the accesses of the whole GPU close together.
STRAIGHT_TILE = (4096, 8)
# A transposing tile is square, so that both its reads and its writes are whole cache lines.
TRANSPOSING_TILE = (32768, 8)


class Operands(NamedTuple):
    out: Steps
    out2: Steps
    a: Steps
    b: Steps
    c: Steps


@triton.jit
def _addresses(base: tl.tensor, strides: Steps, place: tl.tuple) -> tl.tensor:
    row, column, sizes = place
    return base + offsets(row, sizes, strides.rows)[:, None] + (column * strides.column)[None, :]


@triton.jit
def _tile(
    out: tl.tensor,
    out2: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    scalar: tl.tensor,
    strides: Operands,
    place: tl.tuple,
    mask: tl.tensor,
    FORMULA: tl.constexpr,
    OPTIONS: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    x, y, z = scalar, scalar, scalar  # formulas ignore the inputs that they do not have
    if a is not None:
        x = tl.load(_addresses(a, strides.a, place), mask)
        if COMPUTE is not None:
            x = convert(x, COMPUTE)
    if b is not None:
        y = convert(tl.load(_addresses(b, strides.b, place), mask), COMPUTE)
    if c is not None:
        z = convert(tl.load(_addresses(c, strides.c, place), mask), COMPUTE)
    if OPTIONS is None:
        result = FORMULA(x, y, z, scalar)
    else:
        result = FORMULA(x, y, z, scalar, OPTIONS)
    if out2 is not None:
        result, second = result
        store(_addresses(out2, strides.out2, place), second, mask)
    store(_addresses(out, strides.out, place), result, mask)


@triton.jit
def pointwise(
    out: tl.tensor,
    out2: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    scalar: tl.tensor,
    rows: int,
    columns: int,
    sizes: tl.tuple,
    strides: Operands,
    FORMULA: tl.constexpr,
    OPTIONS: tl.constexpr,
    COMPUTE: tl.constexpr,
    SCALAR: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLAT: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(INDEX), (columns + COLUMNS - 1) // COLUMNS
    if FLAT:
        top, left = 0, program * COLUMNS
    else:
        top, left = program // across * ROWS, program % across * COLUMNS
    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    if scalar is None:
        number = tl.zeros((), SCALAR)
    else:
        number = tl.full((), scalar, SCALAR)
    place, mask = (row, column, sizes), (row < rows)[:, None] & (column < columns)[None, :]
    if RAGGED:  # a mask that ends inside a vector makes every access scalar, so only the last tile gets one
        if left + COLUMNS <= columns:
            _tile(out, out2, a, b, c, number, strides, place, None, FORMULA, OPTIONS, COMPUTE)
        else:
            _tile(out, out2, a, b, c, number, strides, place, mask, FORMULA, OPTIONS, COMPUTE)
    else:
        _tile(out, out2, a, b, c, number, strides, place, mask, FORMULA, OPTIONS, COMPUTE)


def _rows_and_columns(whole: Walk) -> tuple[Walk, Walk, bool]:
    """Columns are the output's fastest dimension. Rows start with an input's fastest, where that is another."""
    others = list(range(1, len(whole.sizes)))
    crossing = [dim for strides in whole.strides if strides[0] > 1 for dim in others if 0 < strides[dim] < strides[0]]
    if crossing:
        first = min(crossing, key=lambda dim: min(strides[dim] or math.inf for strides in whole.strides))
        others.sort(key=lambda dim: dim != first)
    return whole.pick(others), whole.pick([0]), bool(crossing)


def plan(
    formula: Any,
    device: torch.device,
    shape: Sequence[int],
    outputs: Sequence[Operand],
    inputs: Sequence[Operand],
    compute: Any,
    scalar: float | int | None = None,
    options: Constants | None = None,
) -> Launch:
    """The launch takes the outputs, the inputs, and the scalar if there is one.

    `formula(a, b, c, scalar[, options])` gets values of type `compute`, or as stored if that is None.
    """
    slots = [*outputs, None][:2] + [*inputs, None, None, None][:3]
    strides = [slot.strides if slot else (0,) * len(shape) for slot in slots]
    rows, columns, transposing = _rows_and_columns(walk(shape, strides, fastest_first(strides[0], range(len(shape)))))

    tile_bytes, warps = TRANSPOSING_TILE if transposing else STRAIGHT_TILE
    tile = tile_bytes // max(2, *(operand.dtype.itemsize for operand in (*outputs, *inputs)))
    flat = rows.length == 1
    width = tile if flat else min(ceil_power_of_2(columns.length), tile)
    if transposing:
        width = min(width, max(ceil_power_of_2(math.isqrt(tile)), tile // ceil_power_of_2(rows.sizes[0])))
    while not flat and width > 64 and -columns.length % width > columns.length // 8:  # too many idle lanes
        width //= 2
    height = tile // width

    return prepare(
        pointwise,
        device,
        ceil_div(rows.length, height) * ceil_div(columns.length, width),
        [*(slot.example if slot else ABSENT for slot in slots), ABSENT if scalar is None else scalar],
        warps=warps,
        rows=rows.length,
        columns=columns.length,
        sizes=rows.divisors,
        strides=Operands(*(Steps(step, down) for (step,), down in zip(columns.strides, rows.strides, strict=True))),
        FORMULA=formula,
        OPTIONS=options,
        COMPUTE=compute,
        SCALAR=compute or (tl.int64 if isinstance(scalar, int) else tl.float64),
        INDEX=index_type(shape, strides),
        ROWS=height,
        COLUMNS=width,
        FLAT=flat,
        RAGGED=flat and columns.length % 8 != 0,
    )
