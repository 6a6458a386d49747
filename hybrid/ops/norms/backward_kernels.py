"""The gradients of the norms. Statistics are computed again from x, which must be read anyway.

Programs are persistent: each keeps one chunk of the columns and walks down the rows, with the gradients of the weight
and the bias in registers. A second kernel adds up the programs' shares in a fixed order.

A row that is too wide for one program goes to a cluster. Without one it is read twice: once for its chunks' moments,
and once they are merged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import clusters, gpu, numeric, rows
from hybrid.kernels.clusters import Chunk, await_mailboxes, exchange, open_mailbox
from hybrid.kernels.launch import Launch, prepare, with_most_stages
from hybrid.kernels.rows import Budget, Shape, load, place, products, store, sums, two_row_sums
from hybrid.ops.norms.forward_kernels import (
    as_rows,
    centre,
    chunk_lengths,
    inverse_deviation,
    less,
    merge_moments,
    per_column,
    plus,
    row_shape,
    with_copies,
)
from hybrid.runtime.strides import Operand, accumulator, allocator, ceil_div

BACKWARD = Budget(parts=4, widest=8192, chunk=2048, chunk_parts=2, fewest_warps=4, narrow_edges=True)
# For aligned rows of these widths, fewer parts give each program one row, and twice as many warps fit.
ONE_ROW_WIDTHS = range(1025, 4096)
# rms_norm's rows fit up to here, if the weights are read anew for each use rather than kept.
LEAN_WIDTHS = range(8193, 16385)
CLUSTER_CHUNKS = (Chunk(8193, 2048, 4), Chunk(16385, 4096, 4), Chunk(65537, 8192, 4))
STAGES = 3  # rows on their way into shared memory
_SHARE_ROWS, _SHARE_COLUMNS = 256, 16  # a tile of `add_up_shares`, the same for any number of rows


class Moments(NamedTuple):
    """Sums over a row or a chunk. The last two count only if CENTRED."""

    squares: tl.tensor  # of x's deviations
    dot: tl.tensor  # of those with the weighted gradient
    mean: tl.tensor  # of x
    total: tl.tensor  # of the weighted gradient


class Factors(NamedTuple):
    """What the gradient needs of a row. The last two count only if CENTRED."""

    scale: tl.tensor  # 1 / deviation
    slope: tl.tensor  # along x
    mean: tl.tensor  # of x
    shift: tl.tensor  # the weighted gradient's mean


class Shares(NamedTuple):
    """A program's share of each gradient, by part."""

    weight: tl.tuple
    bias: tl.tuple


@triton.jit
def _moments(
    xs: tl.tuple, weighted: tl.tuple, tile: tl.tuple, count: tl.tensor, x: tl.tensor, CENTRED: tl.constexpr
) -> tl.tuple:
    """x's deviations, and the Moments."""
    if CENTRED:
        x_total, total = two_row_sums(xs, weighted)
        xs, mean = centre(xs, x_total, tile, count, x)
    else:
        mean, total = 0.0, 0.0
    squares, dot = two_row_sums(products(xs, xs), products(xs, weighted))
    return xs, Moments(squares, dot, mean, total)


@triton.jit
def _merged(by_chunk: Moments, row: tl.tensor, shape: Shape, CENTRED: tl.constexpr, TILE: tl.constexpr) -> Moments:
    squares, dots, means, totals = by_chunk
    if CENTRED:
        counts = chunk_lengths(row, tl.arange(0, TILE.chunks), shape, TILE)
        mean, total = merge_moments(means, squares, counts, shape.width)
        merged = Moments(total, tl.sum(dots + (means - mean) * totals, 0), mean, tl.sum(totals, 0))
    else:
        merged = Moments(tl.sum(squares, 0), tl.sum(dots, 0), 0.0, 0.0)
    return merged


@triton.jit
def _factors(moments: Moments, width: int, eps: tl.tensor) -> Factors:
    scale = inverse_deviation(moments.squares, width, eps)
    return Factors(scale, moments.dot / width * scale, moments.mean, moments.total / width)


@triton.jit
def _gradient(
    xs: tl.tuple,
    grads: tl.tuple,
    weights: tl.tuple,
    factors: Factors,
    shares: Shares,
    tile: tl.tuple,
    CENTRED: tl.constexpr,
) -> tl.tuple:
    """dx from x's deviations, and the Shares with this tile added."""
    dxs, for_weight, for_bias = (), (), ()
    for part in tl.static_range(len(xs)):
        normed = xs[part] * factors.scale
        if CENTRED and normed.shape[1] == 1:  # a row of one: `shift` must cancel this, which a fused product would not
            dx = numeric.rounded_product(grads[part], weights[part]) - normed * factors.slope
        else:
            dx = grads[part] * weights[part] - normed * factors.slope
        if CENTRED:
            dx -= factors.shift
        dxs += (dx * factors.scale,)
        if tile[part].exists.shape[0] > 1:  # rows past the end are 0 / 0 if eps is 0
            normed = tl.where(tile[part].exists, normed, 0)
        for_weight += (shares.weight[part] + grads[part] * normed,)
        for_bias += (shares.bias[part] + grads[part],)
    return dxs, Shares(for_weight, for_bias)


@triton.jit
def _write_share(
    shares: tl.tensor, values: tl.tuple, group: tl.tensor, tile: tl.tuple, width: int, TILE: tl.constexpr
) -> None:
    for at in tl.static_range(len(tile)):
        part = tile[at]
        if TILE.edges:  # each row of the tile has its own columns
            tl.store(shares + (part.row[:, None] * width + part.start_column) + part.lane, values[at], part.exists)
        else:
            target = shares + group * width + part.column
            tl.store(target, tl.sum(values[at].to(tl.float64), 0, keep_dims=True), part.column < width)


@triton.jit
def _reread(weight: tl.tensor, tile: tl.tuple, width: int, COMPUTE: tl.constexpr, EVICT: tl.constexpr) -> tl.tuple:
    """Reads with another EVICT are not merged by the compiler."""
    return [tl.load(weight + part.column, part.column < width, 0, eviction_policy=EVICT).to(COMPUTE) for part in tile]


@triton.jit
def _settle(
    weight: tl.tensor,
    shape: Shape,
    chunks: int,
    OFFSET: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """This program's (first tile row, step between its tile rows, chunk, first tile, weights). Its rows align alike."""
    program = tl.program_id(0).to(INDEX)
    group, chunk = program // chunks, program % chunks
    home = place(group, chunk, shape, TILE)
    if weight is None:
        weights = [tl.full(part.exists.shape, 1, COMPUTE) for part in home]
    else:
        weights = plus(per_column(weight, home, shape, COMPUTE, TILE), OFFSET)
    return group, tl.num_programs(0) // chunks, chunk, home, weights


@triton.jit
def chunk_moments(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    STAGES: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group, groups, chunk, _, weights = _settle(weight, shape, chunks, OFFSET, COMPUTE, INDEX, TILE)
    for step in tl.range(group, shape.rows, groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile = place(row, chunk, shape, TILE)
        xs, grads = (
            load(x, strides.x, shape, tile, 0, COMPUTE, ""),
            load(grad, strides.grad, shape, tile, 0, COMPUTE, ""),
        )
        moments = _moments(xs, products(grads, weights), tile, chunk_lengths(row, chunk, shape, TILE), x, CENTRED)[1]
        for which in tl.static_range(2 + 2 * CENTRED):
            tl.store(out + (row * 4 + which) * chunks + chunk + tl.zeros((1, 1), INDEX), moments[which])


@triton.jit
def row_factors(
    out: tl.tensor,
    moments: tl.tensor,
    eps: tl.tensor,
    shape: Shape,
    chunks: int,
    CENTRED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, TILE.chunks)
    by_chunk = [tl.load(moments + (row * 4 + which) * chunks + chunk, chunk < chunks, 0) for which in (0, 1, 2, 3)]
    factors = _factors(_merged(Moments(*by_chunk), row, shape, CENTRED, TILE), shape.width, eps)
    for which in tl.static_range(2 + 2 * CENTRED):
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
    shape: Shape,
    chunks: int,
    CENTRED: tl.constexpr,
    LEAN: tl.constexpr,
    OFFSET: tl.constexpr,
    STAGES: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`known` has the factors of rows that are in several chunks, but in no cluster."""
    group, groups, chunk, home, weights = _settle(weight, shape, chunks, OFFSET, COMPUTE, INDEX, TILE)
    zeros = [tl.zeros(part.exists.shape, COMPUTE) for part in home]
    shares, width, turn = Shares(zeros, zeros), shape.width, 0
    if TILE.clustered:
        mailbox = open_mailbox()
        await_mailboxes()
    for step in tl.range(group, (shape.rows + TILE.rows - 1) // TILE.rows, groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile = place(row, chunk, shape, TILE)
        xs, grads = (
            load(x, strides.x, shape, tile, 0, COMPUTE, ""),
            load(grad, strides.grad, shape, tile, 0, COMPUTE, ""),
        )
        if known is None:
            if LEAN:
                early = plus(_reread(weight, tile, width, COMPUTE, "evict_last"), OFFSET)
            else:
                early = weights
            count = chunk_lengths(row, chunk, shape, TILE) if TILE.clustered else width
            xs, moments = _moments(xs, products(grads, early), tile, count, x, CENTRED)
            if TILE.clustered:
                own_mean, turn = moments.mean, turn + 1
                by_chunk = exchange(mailbox, turn - 1, moments, chunks, TILE.chunks)
                moments = _merged(Moments(*by_chunk), row, shape, CENTRED, TILE)
                if CENTRED:
                    xs = [value + (own_mean - moments.mean) for value in xs]
            factors = _factors(moments, width, eps)
        else:
            factors = Factors(*[tl.load(known + row * 4 + which) for which in (0, 1, 2, 3)])
            if CENTRED:
                xs = less(xs, factors.mean, tile)
        if LEAN:
            late = plus(_reread(weight, tile, width, COMPUTE, ""), OFFSET)
        else:
            late = weights
        dxs, shares = _gradient(xs, grads, late, factors, shares, tile, CENTRED)
        if extra is not None:
            dxs = sums(dxs, load(extra, strides.extra, shape, tile, 0, COMPUTE, ""))
        store(out, strides.out, shape, tile, dxs, "")

    if weight_shares is not None:
        _write_share(weight_shares, shares.weight, group, home, width, TILE)
    if bias_shares is not None:
        _write_share(bias_shares, shares.bias, group, home, width, TILE)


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


def _stages(device: torch.device, tile_bytes: int) -> int:
    """So that two programs share a multiprocessor, with room for their sums: 96 KiB of tiles each on an H100."""
    room = gpu.info(device).max_shared * 3 // 7 // 4096 * 4096
    return min(STAGES, 1 + room // tile_bytes)


def _plan_sweep(
    cover: rows.Cover, share_types: list[torch.dtype | None], x: Tensor, grad: Tensor, extra: Tensor | None,
    weight: Tensor | None, eps: float, centred: bool, offset: float,
) -> tuple[Launch, int]:  # fmt: skip
    """A launch that takes `norm_backward`'s tensors up to the weight, and how many shares it writes."""
    device, height, edges, shape = x.device, cover.tile.rows.value, cover.tile.edges.value, cover.shape
    period = max(1, 8 // height) if edges else 1  # rows that many apart are aligned alike
    groups = 0

    def programs(at_once: int) -> int:
        nonlocal groups
        groups = min(cover.tiles, max(1, at_once // cover.chunks // period) * period)
        return groups * cover.chunks

    lean = cover.chunks == 1 and shape.width in LEAN_WIDTHS and weight is not None
    stages = 1 if lean else _stages(device, cover.chunk_bytes * height)
    options: dict[str, Any] = {"warps": cover.warps, "CENTRED": centred, "OFFSET": offset, **cover.fixed}
    options["cluster"] = cover.cluster

    def pipelined(kernel: Any, examples: list[Any], **own: Any) -> Launch:
        return with_most_stages(
            stages, lambda depth: prepare(kernel, device, programs, examples, STAGES=depth, **options, **own)
        )

    wide = accumulator(x.dtype, grad.dtype) if cover.chunks > cover.cluster else None
    sweep = pipelined(norm_backward, [x.dtype, *share_types, x, grad, extra, weight, wide, eps], LEAN=lean)
    count = min(shape.rows, groups * height) if edges else groups
    if wide is None:
        return lambda *tensors: sweep(*tensors, None, eps), count

    summarise = pipelined(chunk_moments, [wide, x, grad, weight])
    merging: dict[str, Any] = {name: options[name] for name in ("shape", "chunks", "CENTRED", "TILE")}
    merge = prepare(row_factors, device, shape.rows, [wide, wide, eps], warps=1, **merging)
    new_moments, new_factors = (allocator(device, [shape.rows, 4, each], wide) for each in (cover.chunks, 1))

    def launch(
        out: Tensor, weight_shares: Any, bias_shares: Any, x: Tensor, grad: Tensor, extra: Any, weight: Any
    ) -> None:
        moments, factors = new_moments(), new_factors()
        summarise(moments, x, grad, weight)
        merge(factors, moments, eps)
        sweep(out, weight_shares, bias_shares, x, grad, extra, weight, factors, eps)

    return launch, count


def plan_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, extra: Tensor | None, dims: int, eps: float, centred: bool,
    wanted: tuple[torch.dtype | None, torch.dtype | None], offset: float = 0,
) -> Callable[..., Any]:  # fmt: skip
    """A function of (x, grad, extra, weight). It returns dx, then the `wanted` gradients of the weight and the bias."""
    device, shape, eps, wide = x.device, row_shape(x, dims), float(eps), accumulator(x.dtype)
    new_dx = allocator(device, x.shape, x.dtype)
    new_dw, new_db = (allocator(device, x.shape[x.dim() - dims :], each) if each else type(None) for each in wanted)

    def present(*results: Tensor | None) -> Any:
        return tuple([result for result in results if result is not None]) if any(wanted) else results[0]

    def plan(x: Tensor, grad: Tensor, extra: Tensor | None, weight: Tensor | None) -> Callable[..., Any]:
        inputs = {"x": x, "grad": grad, "extra": extra}
        operands = {name: None if each is None else as_rows(each, dims) for name, each in inputs.items()}
        operands["out"], share_types = Operand.new(x.dtype, shape), [each and wide for each in wanted]

        def plan_sweep(cover: rows.Cover) -> tuple[Launch, int]:
            return _plan_sweep(cover, share_types, x, grad, extra, weight, eps, centred, offset)

        cover = rows.cover(shape, len(shape) - 1, operands, _budget(shape[-1], centred))
        # With edges, the groups come in eights, and so many clusters rarely fill a GPU.
        chunks = CLUSTER_CHUNKS if cover.chunks > 1 and not cover.tile.edges.value else ()
        sweep, count = clusters.plan(device, shape, len(shape) - 1, operands, chunks, plan_sweep) or plan_sweep(cover)
        new_weight_shares, new_bias_shares = (
            allocator(device, [count, shape[-1]], wide) if each else type(None) for each in wanted
        )
        height, columns = (_SHARE_ROWS, _SHARE_COLUMNS) if device.type == "cuda" else (4, 1024)  # for the interpreter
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
