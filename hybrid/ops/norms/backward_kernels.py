"""The gradients of the norms. Statistics are computed again from x, which must be read anyway.

Programs are persistent: each keeps one chunk of the columns and walks down the rows, with the gradients of the weight
and the bias in registers. A second kernel adds up the programs' shares in a fixed order.

A row that is too wide for one program is read twice: once for its chunks' moments, and once they are merged.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import numeric, rows
from hybrid.kernels.launch import prepare
from hybrid.kernels.rows import Budget, load, place, products, row_sum, store, sums
from hybrid.ops.norms.forward_kernels import (
    as_rows,
    centre,
    chunk_lengths,
    inverse_deviation,
    less,
    merge_moments,
    per_column,
    row_shape,
    with_copies,
)
from hybrid.runtime.strides import Operand, accumulator, allocator, ceil_div

BACKWARD = Budget(parts=4, widest=8192, chunk=2048, chunk_parts=2, fewest_warps=4)
# For aligned rows of these widths, fewer parts give each program one row, and twice as many warps fit.
ONE_ROW_WIDTHS = range(1025, 4096)
# rms_norm's rows fit up to here, if the weights are read anew for each use rather than kept.
LEAN_WIDTHS = range(8193, 16385)
STAGES = 3  # rows on their way into shared memory
_SHARE_TILE = (256, 16)


@triton.jit
def _moments(
    xs: tl.tuple, weighted: tl.tuple, tile: tl.tuple, count: tl.tensor, x: tl.tensor, CENTRED: tl.constexpr
) -> tl.tuple:
    """x's deviations, and (their squares, their dot product with the weighted gradient[, x's mean, its sum])."""
    if CENTRED:
        xs, mean = centre(xs, tile, count, x)
        moments = (row_sum(products(xs, xs)), row_sum(products(xs, weighted)), mean, row_sum(weighted))
    else:
        moments = (row_sum(products(xs, xs)), row_sum(products(xs, weighted)))
    return xs, moments


@triton.jit
def _factors(moments: tl.tuple, width: int, eps: tl.tensor) -> tl.tuple:
    """What the gradient needs of a row: (1 / deviation, the slope along x[, x's mean, the weighted gradient's])."""
    scale = inverse_deviation(moments[0], width, eps)
    factors = (scale, moments[1] / width * scale)
    if len(moments) > 2:
        factors += (moments[2], moments[3] / width)
    return factors


@triton.jit
def _gradient(
    xs: tl.tuple, grads: tl.tuple, weights: tl.tuple, factors: tl.tuple, shares: tl.tuple, tile: tl.tuple
) -> tl.tuple:
    """dx from x's deviations, and the shares of the weight's and the bias's gradients with this tile added."""
    scale, slope = factors[0], factors[1]
    dxs, for_weight, for_bias = (), (), ()
    for part in tl.static_range(len(xs)):
        normed = xs[part] * scale
        dx = grads[part] * weights[part] - normed * slope
        if len(factors) > 2:
            dx -= factors[3]
        dxs += (dx * scale,)
        if tile[part][2].shape[0] > 1:  # rows past the end are 0 / 0 if eps is 0
            normed = tl.where(tile[part][2], normed, 0)
        for_weight += (shares[0][part] + grads[part] * normed,)
        for_bias += (shares[1][part] + grads[part],)
    return dxs, (for_weight, for_bias)


@triton.jit
def _write_share(
    shares: tl.tensor, values: tl.tuple, group: tl.tensor, tile: tl.tuple, width: int, TILE: tl.constexpr
) -> None:
    for part in tl.static_range(len(tile)):
        if TILE.edges:  # each row of the tile has its own columns
            tl.store(
                shares + (tile[part][0][:, None] * width + tile[part][3][0]) + tile[part][3][2],
                values[part],
                tile[part][2],
            )
        else:
            tl.store(
                shares + group * width + tile[part][1],
                tl.sum(values[part].to(tl.float64), 0, keep_dims=True),
                tile[part][1] < width,
            )


@triton.jit
def _reread(weight: tl.tensor, tile: tl.tuple, width: int, COMPUTE: tl.constexpr, EVICT: tl.constexpr) -> tl.tuple:
    """Reads with another EVICT are not merged by the compiler."""
    return [tl.load(weight + part[1], part[1] < width, 0, eviction_policy=EVICT).to(COMPUTE) for part in tile]


@triton.jit
def _settle(
    weight: tl.tensor, shape: tl.tuple, chunks: int, COMPUTE: tl.constexpr, INDEX: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """This program's (first tile row, step between its tile rows, chunk, first tile, weights). Its rows align alike."""
    program = tl.program_id(0).to(INDEX)
    group, chunk = program // chunks, program % chunks
    home = place(group, chunk, shape, TILE)
    if weight is None:
        weights = [tl.full((TILE.rows, TILE.columns), 1, COMPUTE) for part in home]
    else:
        weights = per_column(weight, home, shape, COMPUTE, TILE)
    return group, tl.num_programs(0) // chunks, chunk, home, weights


@triton.jit
def chunk_moments(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    shape: tl.tuple,
    chunks: int,
    CENTRED: tl.constexpr,
    STAGES: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group, groups, chunk, _, weights = _settle(weight, shape, chunks, COMPUTE, INDEX, TILE)
    for step in tl.range(group, shape[0], groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile = place(row, chunk, shape, TILE)
        xs, grads = (
            load(x, strides[0], shape, tile, 0, COMPUTE, ""),
            load(grad, strides[1], shape, tile, 0, COMPUTE, ""),
        )
        moments = _moments(xs, products(grads, weights), tile, chunk_lengths(row, chunk, shape, TILE), x, CENTRED)[1]
        for which in tl.static_range(len(moments)):
            tl.store(out + (row * 4 + which) * chunks + chunk + tl.zeros((1, 1), INDEX), moments[which])


@triton.jit
def row_factors(
    out: tl.tensor,
    moments: tl.tensor,
    eps: tl.tensor,
    shape: tl.tuple,
    chunks: int,
    CENTRED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, TILE.chunks)
    at, real = moments + row * 4 * chunks + chunk, chunk < chunks
    squares, dots = tl.load(at, real, 0), tl.load(at + chunks, real, 0)
    if CENTRED:
        means, totals = tl.load(at + 2 * chunks, real, 0), tl.load(at + 3 * chunks, real, 0)
        mean, total = merge_moments(means, squares, chunk_lengths(row, chunk, shape, TILE), shape[1])
        merged = (total, tl.sum(dots + (means - mean) * totals, 0), mean, tl.sum(totals, 0))
    else:
        merged = (tl.sum(squares, 0), tl.sum(dots, 0))
    factors = _factors(merged, shape[1], eps)
    for which in tl.static_range(len(factors)):
        tl.store(out + row * 4 + which, factors[which])


@triton.jit
def norm_backward(
    out: tl.tensor,
    weight_shares: tl.tensor,
    bias_shares: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    extra: tl.tensor,
    weight: tl.tensor,
    known: tl.tensor,
    eps: tl.tensor,
    strides: tl.tuple,
    shape: tl.tuple,
    chunks: int,
    CENTRED: tl.constexpr,
    LEAN: tl.constexpr,
    STAGES: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`known` has the factors of rows that are in several chunks."""
    group, groups, chunk, home, weights = _settle(weight, shape, chunks, COMPUTE, INDEX, TILE)
    zeros = [tl.zeros((TILE.rows, TILE.columns), COMPUTE) for part in home]
    shares, width = (zeros, zeros), shape[1]
    for step in tl.range(group, (shape[0] + TILE.rows - 1) // TILE.rows, groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile = place(row, chunk, shape, TILE)
        xs, grads = (
            load(x, strides[0], shape, tile, 0, COMPUTE, ""),
            load(grad, strides[1], shape, tile, 0, COMPUTE, ""),
        )
        if known is None:
            if LEAN:
                early = _reread(weight, tile, width, COMPUTE, "evict_last")
            else:
                early = weights
            xs, moments = _moments(xs, products(grads, early), tile, width, x, CENTRED)
            factors = _factors(moments, width, eps)
        else:
            factors = ()
            for which in tl.static_range(2 + 2 * CENTRED):
                factors += (tl.load(known + row * 4 + which),)
            if CENTRED:
                xs = less(xs, factors[2], tile)
        if LEAN:
            late = _reread(weight, tile, width, COMPUTE, "")
        else:
            late = weights
        dxs, shares = _gradient(xs, grads, late, factors, shares, tile)
        if extra is not None:
            dxs = sums(dxs, load(extra, strides[2], shape, tile, 0, COMPUTE, ""))
        store(out, strides[3], shape, tile, dxs, "")

    if weight_shares is not None:
        _write_share(weight_shares, shares[0], group, home, width, TILE)
    if bias_shares is not None:
        _write_share(bias_shares, shares[1], group, home, width, TILE)


@triton.jit
def _add_up_shares(
    out: tl.tensor, shares: tl.tensor, count: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column, total = (
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS),
        tl.zeros((ROWS, COLUMNS), tl.float64),
    )
    for first in range(0, count, ROWS):
        row = (first + tl.arange(0, ROWS))[:, None]
        total += tl.load(shares + row * width + column[None, :], (row < count) & (column < width)[None, :], 0)
    numeric.store(out + column, tl.sum(total, 0), column < width)


@triton.jit(do_not_specialize=["count"])
def add_up_shares(
    for_weight: tl.tensor,
    for_bias: tl.tensor,
    weight_shares: tl.tensor,
    bias_shares: tl.tensor,
    count: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if for_weight is not None:
        _add_up_shares(for_weight, weight_shares, count, width, ROWS, COLUMNS)
    if for_bias is not None:
        _add_up_shares(for_bias, bias_shares, count, width, ROWS, COLUMNS)


def _budget(width: int, centred: bool) -> Budget:
    if width % 8 == 0 and width in ONE_ROW_WIDTHS:
        return BACKWARD._replace(parts=2)
    if width % 8 == 0 and width in LEAN_WIDTHS and not centred:
        return BACKWARD._replace(widest=LEAN_WIDTHS[-1])
    return BACKWARD


def _plan_sweep(
    device: torch.device, cover: rows.Cover, examples: list[Any], centred: bool
) -> tuple[Callable[..., None], int]:
    """A launch that takes `norm_backward`'s tensors up to the weight, and how many shares it writes."""
    *tensors, eps = examples
    height, edges, shape = cover.tile.rows.value, cover.tile.edges.value, cover.fixed["shape"]
    period = max(1, 8 // height) if edges else 1  # rows that many apart are aligned alike
    groups = 0

    def programs(at_once: int) -> int:
        nonlocal groups
        groups = min(cover.tiles, max(1, at_once // cover.chunks // period) * period)
        return groups * cover.chunks

    # Deep pipelines of wide float32 rows would not fit in a small GPU's shared memory.
    stages = min(STAGES, 1 + (96 << 10) // (cover.chunk_bytes * height))
    lean = cover.chunks == 1 and shape[1] in LEAN_WIDTHS and tensors[6] is not None
    options: dict[str, Any] = {"warps": cover.warps, "CENTRED": centred, "STAGES": 1 if lean else stages, **cover.fixed}
    wide = accumulator(*(each.dtype for each in tensors[3:5])) if cover.chunks > 1 else None
    sweep = prepare(norm_backward, device, programs, [*tensors, wide, eps], LEAN=lean, **options)
    count = min(shape[0], groups * height) if edges else groups
    if wide is None:
        return lambda *tensors: sweep(*tensors, None, eps), count

    summarise = prepare(chunk_moments, device, programs, [wide, *tensors[3:5], tensors[6]], **options)
    merging: dict[str, Any] = {name: options[name] for name in ("shape", "chunks", "CENTRED", "TILE")}
    merge = prepare(row_factors, device, shape[0], [wide, wide, eps], warps=1, **merging)
    new_moments, new_factors = (allocator(device, [shape[0], 4, each], wide) for each in (cover.chunks, 1))

    def launch(*tensors: Any) -> None:
        moments, factors = new_moments(), new_factors()
        summarise(moments, *tensors[3:5], tensors[6])
        merge(factors, moments, eps)
        sweep(*tensors, factors, eps)

    return launch, count


def plan_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, extra: Tensor | None, dims: int, eps: float, centred: bool,
    wanted: tuple[torch.dtype | None, torch.dtype | None],
) -> Callable[..., Any]:  # fmt: skip
    """A function of (x, grad, extra, weight). It returns dx, then the `wanted` gradients of the weight and the bias."""
    device, shape, eps, wide = x.device, row_shape(x, dims), float(eps), accumulator(x.dtype)
    new_dx = allocator(device, x.shape, x.dtype)
    new_dw, new_db = (allocator(device, x.shape[x.dim() - dims :], each) if each else type(None) for each in wanted)

    def present(*results: Tensor | None) -> Any:
        return tuple([result for result in results if result is not None]) if any(wanted) else results[0]

    def plan(x: Tensor, grad: Tensor, extra: Tensor | None, weight: Tensor | None) -> Callable[..., Any]:
        operands = [as_rows(x, dims), as_rows(grad, dims), None if extra is None else as_rows(extra, dims)]
        budget = _budget(shape[-1], centred)
        cover = rows.cover(shape, len(shape) - 1, [*operands, Operand.new(x.dtype, shape)], budget)
        share_types = [each and wide for each in wanted]
        sweep, count = _plan_sweep(device, cover, [x.dtype, *share_types, x, grad, extra, weight, eps], centred)
        new_weight_shares, new_bias_shares = (
            allocator(device, [count, shape[-1]], wide) if each else type(None) for each in wanted
        )
        height = min(_SHARE_TILE[0], rows.ceil_power_of_2(count))
        columns = _SHARE_TILE[0] * _SHARE_TILE[1] // height
        programs = ceil_div(shape[-1], columns) if any(wanted) else 0
        options: dict[str, Any] = {"count": count, "width": shape[-1], "ROWS": height, "COLUMNS": columns}
        add_up = prepare(add_up_shares, device, programs, [*wanted, *share_types], warps=8, **options)

        def run(x: Tensor, grad: Tensor, extra: Tensor | None, weight: Tensor | None) -> Any:
            dx, dw, db, weight_shares, bias_shares = (
                new_dx(),
                new_dw(),
                new_db(),
                new_weight_shares(),
                new_bias_shares(),
            )
            sweep(dx, weight_shares, bias_shares, x, grad, extra, weight)
            add_up(dw, db, weight_shares, bias_shares)
            return present(dx, dw, db)

        return run

    if not x.numel():
        return lambda *tensors: present(
            *(None if new is None else new.zero_() for new in (new_dx(), new_dw(), new_db()))
        )
    return with_copies(plan, [x, grad, extra], [weight], dims)
