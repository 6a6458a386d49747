"""The work around the grouped products: the sort, the GLU, and the sums over each token's experts.

A slot is one of a token's choices, and a row is its place once the slots are sorted by expert.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, Example, prepare
from hybrid.kernels.numeric import compute_type, convert, maximum, store
from hybrid.ops.experts import types
from hybrid.ops.experts.types import Gating
from hybrid.ops.glus.kernels import activate
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2

Optional = Tensor | None
IGNORED, INVALID = tl.constexpr(types.IGNORED), tl.constexpr(types.INVALID)
SORT_SLOTS, SORT_WARPS = 8192, 16  # that a program looks at in one step
TILE = 2048  # values of a program of the other kernels


@triton.jit
def _groups(indices: tl.tensor, slot: tl.tensor, count: int, S: tl.constexpr) -> tl.tuple:
    """Each slot's index, and its group: its expert, or one more for all that have none."""
    index = tl.load(indices + slot, slot < count, 0)
    served = (index >= 0) & (index < S.experts)
    if S.ignores:
        served &= index != S.ignored
    return index, tl.where(slot < count, tl.where(served, index, S.experts), S.experts + 1).to(tl.int32)


@triton.jit
def sort_slots(
    bounds: tl.tensor, slots: tl.tensor, sources: tl.tensor, places: tl.tensor, indices: tl.tensor, count: int,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each group counts the slots of the earlier groups, and then lists its own in order."""
    group, lanes, earlier = tl.program_id(0), tl.arange(0, S.step), tl.zeros((S.step,), tl.int32)
    for start in range(0, count, S.step):
        earlier += (_groups(indices, start + lanes, count, S)[1] < group).to(tl.int32)
    first = tl.sum(earlier)
    tl.store(bounds + group, first)
    for start in range(0, count, S.step):
        slot = start + lanes
        index, groups = _groups(indices, slot, count, S)
        own = groups == group
        row = first + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(slots + row, slot, own)
        tl.store(sources + row, slot // S.choices, own)
        place = tl.where(group < S.experts, row, INVALID)
        if S.ignores:
            place = tl.where(index == S.ignored, IGNORED, place)
        tl.store(places + slot, place, own)
        first += tl.sum(own.to(tl.int32))


@triton.jit
def _tile(rows: int, S: tl.constexpr) -> tl.tuple:
    """This program's rows and first column, and which of the rows exist."""
    across: tl.constexpr = (S.width + S.columns - 1) // S.columns
    row = (tl.program_id(0) // across * S.rows + tl.arange(0, S.rows)).to(tl.int64)[:, None]
    return row, tl.program_id(0) % across * S.columns, row < rows


@triton.jit(do_not_specialize=["rows"])
def sum_rows(out: tl.tensor, x: tl.tensor, places: tl.tensor, weights: tl.tensor, rows: int, S: tl.constexpr) -> None:
    row, first, real = _tile(rows, S)
    column = first + tl.arange(0, S.columns)[None, :]
    total, inside = tl.zeros((S.rows, S.columns), S.compute), column < S.width
    for choice in tl.range(0, S.choices, loop_unroll_factor=S.unrolled):
        place = tl.load(places + row * S.choices + choice, real, IGNORED)
        term = convert(tl.load(x + place.to(tl.int64) * S.width + column, (place >= 0) & inside, 0), S.compute)
        if weights is not None:
            term *= convert(tl.load(weights + row * S.choices + choice, place >= 0, 0), S.compute)
        total += tl.where(place == INVALID, float("nan"), term)
    store(out + row * S.width + column, total, real & inside)


@triton.jit
def _load_pairs(joined: tl.tensor, first: tl.tensor, real: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The gate and up."""
    if S.interleaved:
        column = 2 * first + tl.arange(0, 2 * S.columns)[None, :]
        both = convert(tl.load(joined + column, real & (column < 2 * S.width), 0), S.compute)
        pairs = tl.split(tl.reshape(both, (S.rows, S.columns, 2)))
    else:
        column = first + tl.arange(0, S.columns)[None, :]
        exists = real & (column < S.width)
        pairs = [convert(tl.load(at + column, exists, 0), S.compute) for at in (joined, joined + S.width)]
    return pairs


@triton.jit
def _store_pairs(
    joined: tl.tensor, gate: tl.tensor, up: tl.tensor, first: tl.tensor, real: tl.tensor, S: tl.constexpr
) -> None:
    if S.interleaved:
        column = 2 * first + tl.arange(0, 2 * S.columns)[None, :]
        store(joined + column, tl.interleave(gate, up), real & (column < 2 * S.width))
    else:
        column = first + tl.arange(0, S.columns)[None, :]
        store(joined + column, gate, real & (column < S.width))
        store(joined + S.width + column, up, real & (column < S.width))


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The GLU, and its slopes along the gate and along up."""
    x, y = gate, up
    if S.clamps:
        limit = tl.full((), S.limit, S.compute)
        x, y = -maximum(-gate, -limit), maximum(-maximum(-up, -limit), -limit)
    if S.alpha == 1:
        value, slope = activate(x, S)
    else:
        value, slope = activate(x * tl.full((), S.alpha, S.compute), S)
        value *= tl.full((), 1 / S.alpha, S.compute)
    if S.up_offset != 0:
        y += tl.full((), S.up_offset, S.compute)
    by_gate, by_up = y * slope, value
    if S.clamps:
        by_gate, by_up = tl.where(gate <= limit, by_gate, 0), tl.where(tl.abs(up) <= limit, by_up, 0)
    return value * y, by_gate, by_up


@triton.jit(do_not_specialize=["rows"])
def expert_glu(out: tl.tensor, joined: tl.tensor, rows: int, S: tl.constexpr) -> None:
    row, first, real = _tile(rows, S)
    gate, up = _load_pairs(joined + row * (2 * S.width), first, real, S)
    column = first + tl.arange(0, S.columns)[None, :]
    store(out + row * S.width + column, _gated(gate, up, S)[0], real & (column < S.width))


@triton.jit(do_not_specialize=["rows"])
def expert_glu_backward(
    out: tl.tensor, product: tl.tensor, by_weights: tl.tensor, joined: tl.tensor, grad: tl.tensor, weights: tl.tensor,
    slots: tl.tensor, places: tl.tensor, rows: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program has whole rows, since a routing weight's gradient is a sum along one."""
    row = (tl.program_id(0) * S.rows + tl.arange(0, S.rows)).to(tl.int64)[:, None]
    real, total = row < rows, tl.zeros((S.rows, S.columns), S.compute)
    slot = tl.load(slots + row, real, 0)
    weight, place = convert(tl.load(weights + slot, real, 0), S.compute), tl.load(places + slot, real, 0)
    for first in tl.range(0, S.width, S.columns):
        column = first + tl.arange(0, S.columns)[None, :]
        exists = real & (column < S.width)
        gate, up = _load_pairs(joined + row * (2 * S.width), first, real, S)
        incoming = convert(tl.load(grad + row * S.width + column, exists, 0), S.compute)
        value, by_gate, by_up = _gated(gate, up, S)
        total += incoming * value
        incoming *= weight
        _store_pairs(out + row * (2 * S.width), incoming * by_gate, incoming * by_up, first, real, S)
        store(product + row * S.width + column, value * weight, exists)
    unserved = tl.where(place == IGNORED, 0.0, float("nan"))
    store(by_weights + slot, tl.where(place >= 0, tl.sum(total, 1, keep_dims=True), unserved), real)


def plan_sort(indices: Tensor, experts: int, ignored: int | None) -> Callable[..., tuple[Tensor, ...]]:
    count, device = indices.numel(), indices.device
    step = SORT_SLOTS if device.type == "cuda" else 64  # the interpreter pays for each value
    sizes = {"experts": experts, "choices": max(1, indices.shape[1]), "step": step}
    options = Constants(ignores=ignored is not None, ignored=ignored, **sizes)
    examples: list[Example] = [*[torch.int32] * 4, indices]
    launch = prepare(sort_slots, device, experts + 1, examples, warps=SORT_WARPS, count=count, S=options)
    allocators = [allocator(device, shape, torch.int32) for shape in ([experts + 1], [count], [count], indices.shape)]

    def run(indices: Tensor, *options: Any) -> tuple[Tensor, ...]:
        launch(*(out := tuple([allocate() for allocate in allocators])), indices)
        return out

    return run


def _tiling(width: int, dtype: torch.dtype, values: int = TILE) -> dict[str, Any]:
    """The widest columns that divide a row, if any do."""
    columns = min(ceil_power_of_2(width), values, max(128, width & -width))
    return {"width": width, "rows": values // columns, "columns": columns, "compute": compute_type(dtype)}


def _programs(rows: int, tiling: dict[str, Any]) -> int:
    return ceil_div(rows, tiling["rows"]) * ceil_div(tiling["width"], tiling["columns"])


def plan_sum(x: Tensor, places: Tensor, weights: Optional) -> Callable[..., Tensor]:
    (rows, choices), tiling = places.shape, _tiling(x.shape[1], x.dtype)
    options = Constants(choices=choices, unrolled=max(1, min(choices, 8)), **tiling)
    launch = prepare(sum_rows, x.device, _programs(rows, tiling), [x.dtype, x, places, weights], rows=rows, S=options)
    allocate = allocator(x.device, (rows, x.shape[1]), x.dtype)

    def run(*tensors: Optional) -> Tensor:
        launch(out := allocate(), *tensors)
        return out

    return run


def _glu_options(joined: Tensor, gating: tuple[Any, ...], tiling: dict[str, Any]) -> Constants:
    named = Gating(*gating)
    return Constants(**named._asdict(), clamps=named.limit is not None, precise=joined.itemsize > 2, **tiling)


def plan_glu(joined: Tensor, gating: tuple[Any, ...]) -> Callable[..., Tensor]:
    rows, tiling = len(joined), _tiling(joined.shape[1] // 2, joined.dtype)
    options = _glu_options(joined, gating, tiling)
    launch = prepare(expert_glu, joined.device, _programs(rows, tiling), [joined.dtype, joined], rows=rows, S=options)
    allocate = allocator(joined.device, (rows, tiling["width"]), joined.dtype)

    def run(joined: Tensor, gating: tuple[Any, ...]) -> Tensor:
        launch(out := allocate(), joined)
        return out

    return run


def plan_glu_backward(
    joined: Tensor, grad: Tensor, weights: Tensor, slots: Tensor, places: Tensor, gating: tuple[Any, ...]
) -> Callable[..., tuple[Tensor, ...]]:
    rows, tiling, results = len(joined), _tiling(grad.shape[1], joined.dtype, TILE // 2), (joined, grad, weights)
    examples: list[Example] = [*(each.dtype for each in results), joined, grad, weights, slots, places]
    options = _glu_options(joined, gating, tiling)
    launch = prepare(expert_glu_backward, grad.device, ceil_div(rows, tiling["rows"]), examples, rows=rows, S=options)
    allocators = [allocator(each.device, each.shape, each.dtype) for each in results]

    def run(*args: Any) -> tuple[Tensor, ...]:
        launch(*(out := tuple([allocate() for allocate in allocators])), *args[:-1])
        return out

    return run
