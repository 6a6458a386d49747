"""Two kernels for every reduction over any dims: one reduces, and one merges where a row was split."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import prepare
from hybrid.kernels.numeric import compute_type, convert, index_type, offsets, store
from hybrid.kernels.reducers import Loaded, State, absorb, collapse, finish, nothing
from hybrid.runtime.strides import (
    Operand,
    Strides,
    Walk,
    accumulator,
    allocator,
    ceil_div,
    ceil_power_of_2,
    contiguous_strides,
    fastest_first,
    walk,
)


class Effort(NamedTuple):
    warps: int
    loads: int  # of 16 bytes, that a thread has in flight
    programs: int  # to split the rows into. It does not depend on the GPU, so neither does the order of the sums.
    registers: int | None = None  # left alone, ptxas may save some by putting off loads


ALONG_ROWS = {"var": Effort(4, 8, 4096), "logsumexp": Effort(4, 8, 4096), "other": Effort(8, 4, 2048)}
# Where the kept dimension is the fast one.
ACROSS_ROWS = {"var": Effort(2, 8, 1024), "logsumexp": Effort(2, 8, 4096), "other": Effort(4, 4, 1024, 64)}
FEWEST_TILES = 4  # a program; below that a second launch costs more than it gains

_RESULT_OF_NOTHING = {"sum": 0.0, "mean": math.nan, "var": math.nan, "logsumexp": -math.inf}


class Kept(NamedTuple):
    """The dimensions that number the rows."""

    sizes: tuple[int, ...]
    x_strides: Strides
    out_strides: Strides


class Reduced(NamedTuple):
    sizes: tuple[int, ...]
    x_strides: Strides


@triton.jit
def _load(source: tl.tuple, first: tl.tensor, end: tl.tensor, KIND: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """The parts of the tile from column `first` on. With no `end` there is no mask, and loads stay wide."""
    starts, real, lane, pivot, sizes, strides = source
    parts = ()
    for part in tl.static_range(PARTS):
        column = first + part * lane.shape[0] + lane
        if end is None:
            inside = tl.full((1, 1), 1, tl.int1)
        else:
            inside = (column < end)[None, :]
        x = convert(tl.load(starts + offsets(column, sizes, strides)[None, :], real & inside), pivot.dtype)
        if KIND == "var":  # around an element of the row, a large mean costs no digits
            x -= pivot
        if KIND == "amin":
            x *= -1
        parts += (Loaded(x, inside, column[None, :]),)
    # In Triton 3.6, += drops the fields' names.
    return [Loaded(*each) for each in parts]  # type: ignore[var-annotated]


@triton.jit
def _write(
    out: tl.tensor,
    out2: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    state: State,
    divisor: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    if out2 is None:
        store(out + at, finish(state, divisor, KIND), mask)
    else:
        store(out + at, state.a, mask)
        store(out2 + at, state.b, mask)


@triton.jit(do_not_specialize=["splits"])
def reduce_rows(
    x: tl.tensor,
    out: tl.tensor,
    out2: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    divisor: tl.tensor,
    rows: int,
    kept: Kept,
    length: int,
    reduced: Reduced,
    splits: int,
    span: int,
    KIND: tl.constexpr,
    COMPUTE: tl.constexpr,
    PRECISE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    LOOP: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """A program takes ROWS rows and `span` columns. Its lanes reduce apart, and meet only at the end."""
    program, down = tl.program_id(0).to(INDEX), (rows + ROWS - 1) // ROWS
    if partials is None:
        row, split = program * ROWS + tl.arange(0, ROWS), 0
    else:
        row, split = program % down * ROWS + tl.arange(0, ROWS), program // down
    real = (row < rows)[:, None]
    starts = x + offsets(row, kept.sizes, kept.x_strides)[:, None]
    first, lane = split * span, tl.arange(0, COLUMNS).to(INDEX)
    source = (starts, real, lane, convert(tl.load(starts, real), COMPUTE), reduced.sizes, reduced.x_strides)
    state = nothing(tl.zeros((ROWS, COLUMNS), INDEX) + first + lane, KIND, COMPUTE)
    if LOOP:
        end = tl.minimum(first + span, length)
        tiles = (end - first) // (COLUMNS * PARTS)
        for tile in range(tiles):
            state = absorb(state, _load(source, first + tile * COLUMNS * PARTS, None, KIND, PARTS), KIND, PRECISE)
        if TAIL:
            if first + tiles * COLUMNS * PARTS < end:
                state = absorb(
                    state, _load(source, first + tiles * COLUMNS * PARTS, length, KIND, PARTS), KIND, PRECISE
                )
    elif TAIL:
        state = absorb(state, _load(source, 0, length, KIND, PARTS), KIND, PRECISE)
    else:
        state = absorb(state, _load(source, 0, None, KIND, PARTS), KIND, PRECISE)

    state = collapse(state, KIND, PRECISE)
    if partials is None:
        _write(out, out2, offsets(row, kept.sizes, kept.out_strides), row < rows, state, divisor, KIND)
    else:
        at = split * rows + row
        tl.store(partials + at, state.a, row < rows)
        if KIND == "var" or KIND == "logsumexp":
            tl.store(partials + splits * rows + at, state.b, row < rows)
        if counters is not None:
            tl.store(counters + at, state.c, row < rows)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out: tl.tensor,
    out2: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    divisor: tl.tensor,
    rows: int,
    kept: Kept,
    splits: int,
    KIND: tl.constexpr,
    PRECISE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, split = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPLITS)[None, :]
    at, mask = split * rows + row[:, None], (row < rows)[:, None] & (split < splits)
    beyond: tl.constexpr = (1 << INDEX.primitive_bitwidth - 1) - 1
    a, b, c = nothing(tl.full(at.shape, beyond, INDEX), KIND, partials.dtype.element_ty)
    a = tl.where(mask, tl.load(partials + at, mask), a)
    if KIND == "var" or KIND == "logsumexp":
        b = tl.load(partials + splits * rows + at, mask, 0)
    if counters is not None:
        c = tl.where(mask, tl.load(counters + at, mask).to(INDEX), c)
    state = collapse(State(a, b, c), KIND, PRECISE)
    _write(out, out2, offsets(row, kept.sizes, kept.out_strides), row < rows, state, divisor, KIND)


class Tiling(NamedTuple):
    rows: int
    columns: int
    parts: int
    warps: int
    splits: int
    span: int
    registers: int | None


def _tiling(kind: str, kept: Walk, reduced: Walk, itemsize: int) -> Tiling:
    """A thread takes one vector of each part, and keeps a state for each of its elements."""
    across = 0 < kept.strides[0][0] < (reduced.strides[0][0] or math.inf)
    efforts = ACROSS_ROWS if across else ALONG_ROWS
    warps, loads, programs, registers = efforts.get(kind, efforts["other"])
    vector = 16 // itemsize
    lanes, length = 32 * warps * vector, ceil_power_of_2(reduced.length)
    rows = min(ceil_power_of_2(kept.sizes[0]), 32 * vector) if across else 1
    columns = min(lanes // rows, max(length // loads, 1 if across else min(length, 2 * vector)))
    parts = min(loads, ceil_div(reduced.length, columns))
    rows = min(ceil_power_of_2(kept.length), lanes // columns * (2 if parts == 1 else 1))
    tiles = ceil_div(reduced.length, columns * parts)
    splits = max(1, min(programs // ceil_div(kept.length, rows), tiles // FEWEST_TILES))
    span = ceil_div(tiles, splits) * columns * parts
    warps = max(1, min(warps, rows * columns // (32 * vector)))
    return Tiling(rows, columns, parts, warps, ceil_div(reduced.length, span), span, registers)


def plan_launches(
    kind: str, device: torch.device, shape: Sequence[int], x: Operand, dims: Sequence[int], dtype: torch.dtype,
    divisor: float | None = None, raw: bool = False,
) -> Callable[[Tensor, Tensor, Tensor | None], None]:  # fmt: skip
    """Reduces `x` into contiguous `out`; if `raw`, into `out` and `out2` as its state's (a, b)."""
    others = [dim for dim in range(len(shape)) if dim not in dims]
    out_strides = contiguous_strides([1 if dim in dims else size for dim, size in enumerate(shape)])
    kept = walk(shape, [x.strides, out_strides], fastest_first(x.strides, others))
    # argmax counts in the order of the indices; the others may follow memory.
    reduced = walk(
        shape, [x.strides], sorted(dims, reverse=True) if kind == "argmax" else fastest_first(x.strides, dims)
    )
    tiling = _tiling(kind, kept, reduced, x.dtype.itemsize)
    common: dict[str, Any] = {
        "rows": kept.length,
        "kept": Kept(kept.divisors, *kept.strides),
        "splits": tiling.splits,
        "KIND": kind,
        "PRECISE": dtype.itemsize > 2,
        "INDEX": index_type(shape, [x.strides]),
    }
    outputs = [dtype, dtype if raw else None]
    state_type, counted = accumulator(x.dtype, dtype), kind in ("argmax", "var")
    counter_type = torch.int32 if common["INDEX"] == tl.int32 else torch.int64
    scratch = [state_type, counter_type if counted else None]
    first = prepare(
        reduce_rows,
        device,
        ceil_div(kept.length, tiling.rows) * tiling.splits,
        [x.example, *([*outputs, None, None] if tiling.splits == 1 else [None, None, *scratch]), divisor],
        warps=tiling.warps,
        max_registers=tiling.registers,
        length=reduced.length,
        reduced=Reduced(reduced.divisors, *reduced.strides),
        span=tiling.span,
        COMPUTE=compute_type(state_type),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        PARTS=tiling.parts,
        LOOP=reduced.length > tiling.columns * tiling.parts,
        TAIL=reduced.length % (tiling.columns * tiling.parts) != 0,
        **common,
    )
    if tiling.splits == 1:
        return lambda x, out, out2: first(x, out, out2, None, None, divisor)

    width = ceil_power_of_2(tiling.splits)
    height = min(ceil_power_of_2(kept.length), max(1, 2048 // width))
    examples, programs = [*outputs, *scratch, divisor], ceil_div(kept.length, height)
    merge = prepare(merge_splits, device, programs, examples, warps=8, ROWS=height, SPLITS=width, **common)
    new_partials = allocator(device, [2, tiling.splits, kept.length], state_type)
    new_counters = allocator(device, [tiling.splits, kept.length], counter_type) if counted else type(None)

    def run(x: Tensor, out: Tensor, out2: Tensor | None) -> None:
        partials, counters = new_partials(), new_counters()
        first(x, None, None, partials, counters, divisor)
        merge(out, out2, partials, counters, divisor)

    return run


def plan(
    kind: str, x: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype, correction: float = 0
) -> Callable[..., Tensor]:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    allocate = allocator(x.device, shape, dtype)
    if not x.numel():
        return lambda x, *options: allocate().fill_(_RESULT_OF_NOTHING.get(kind, 0))
    count = math.prod(x.shape[dim] for dim in dims)
    divisor = float(max(0, count - correction)) if kind in ("mean", "var") else None
    launch = plan_launches(kind, x.device, x.shape, Operand.of(x), dims, dtype, divisor)

    def run(x: Tensor, *options: Any) -> Tensor:
        out = allocate()
        launch(x, out, None)
        return out

    return run
