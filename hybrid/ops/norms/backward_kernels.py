"""The gradients of the norms. Statistics are computed again from x, which must be read anyway.

Programs are persistent: each keeps one chunk of the columns and walks down the rows, with the gradients of the weight
and the bias in registers. A second kernel adds up the programs' shares in a fixed order.

A row that is too wide for one program goes to a cluster. Without one it is read twice: once for its chunks' moments,
and once they are merged.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hybrid.kernels import numeric
from hybrid.kernels.clusters import await_mailboxes, exchange, open_mailbox
from hybrid.kernels.rows import (
    Shape,
    fetch_edges,
    load,
    load_middle,
    lowered,
    place,
    products,
    row_sums,
    store,
    sums,
)
from hybrid.ops.norms.forward_kernels import (
    centre,
    chunk_lengths,
    inverse_deviation,
    merge_moments,
    per_column,
    plus,
)

# From here on, one round of barriers gives all of a row's sums, and only a row with a large mean needs another.
RAW_MOMENTS_WIDTH = tl.constexpr(2048)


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
def _is_nearly_centred(squares: tl.tensor, of_mean: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Whether a row's sum of squares, less the part that its mean makes, keeps the digits that `x` can show."""
    most: tl.constexpr = 0.125 if x.dtype.element_ty.primitive_bitwidth > 16 else 0.9
    return (of_mean <= most * squares) & (squares < numeric.INF)


@triton.jit
def _moments(
    xs: tl.tuple,
    weighted: tl.tuple,
    tile: tl.tuple,
    count: tl.tensor,
    x: tl.tensor,
    CENTRED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """x less some number, the mean of that, and the Moments."""
    if not CENTRED:
        squares, dot = row_sums((products(xs, xs), products(xs, weighted)))
        mean, total, left = 0.0, 0.0, 0.0
    elif TILE.rows == 1 and TILE.parts * TILE.columns >= RAW_MOMENTS_WIDTH:
        squares, dot, x_total, total = row_sums((products(xs, xs), products(xs, weighted), xs, weighted))
        mean = x_total / tl.maximum(count, 1)
        if _is_nearly_centred(squares, mean * x_total, x):
            squares, dot, left = squares - mean * x_total, dot - mean * total, mean
        else:
            xs, mean = centre(xs, x_total, tile, count, x)
            squares, dot = row_sums((products(xs, xs), products(xs, weighted)))
            left = tl.zeros_like(mean)
    else:
        x_total, total = row_sums((xs, weighted))
        xs, mean = centre(xs, x_total, tile, count, x)
        squares, dot = row_sums((products(xs, xs), products(xs, weighted)))
        left = 0.0
    return xs, left, Moments(squares, dot, mean, total)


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
    left: tl.tensor,
    grads: tl.tuple,
    weights: tl.tuple,
    factors: Factors,
    shares: Shares,
    tile: tl.tuple,
    CENTRED: tl.constexpr,
) -> tl.tuple:
    """dx, and the Shares with this tile added. x's deviations are `xs` less `left`."""
    dxs, for_weight, for_bias = (), (), ()
    for part in tl.static_range(len(xs)):
        normed = (xs[part] - left if CENTRED else xs[part]) * factors.scale
        if not CENTRED:
            dx = grads[part] * weights[part] - normed * factors.slope
        elif normed.shape[1] > 1:
            dx = grads[part] * weights[part] - normed * factors.slope - factors.shift
        else:  # in a row of one the other terms cancel, which they would not once the compiler has fused them
            dx = normed * factors.slope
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
def _read(
    x: tl.tensor,
    grad: tl.tensor,
    edges: tl.tuple,
    strides: tl.tuple,
    shape: Shape,
    tile: tl.tuple,
    following: tl.tuple,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile of each, given their edges, and the edges of the `following` tile."""
    xs = load_middle(x, edges[0], strides.x, shape, tile, COMPUTE, TILE)
    grads = load_middle(grad, edges[1], strides.grad, shape, tile, COMPUTE, TILE)
    return xs, grads, (fetch_edges(x, shape, following, TILE), fetch_edges(grad, shape, following, TILE))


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
    group, groups, chunk, home, weights = _settle(weight, shape, chunks, OFFSET, COMPUTE, INDEX, TILE)
    edges = fetch_edges(x, shape, home, TILE), fetch_edges(grad, shape, home, TILE)
    for step in tl.range(group, shape.rows, groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile, following = lowered(home, row - group, shape, TILE), lowered(home, row - group + groups, shape, TILE)
        xs, grads, edges = _read(x, grad, edges, strides, shape, tile, following, COMPUTE, TILE)
        count = chunk_lengths(group, chunk, shape, TILE)
        moments = _moments(xs, products(grads, weights), tile, count, x, CENTRED, TILE)[2]
        for which in tl.static_range(2 + 2 * CENTRED):
            tl.store(out + (row * 4 + which) * chunks + chunk, moments[which])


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
    edges = fetch_edges(x, shape, home, TILE), fetch_edges(grad, shape, home, TILE)
    if TILE.clustered:
        mailbox = open_mailbox()
        await_mailboxes()
    for step in tl.range(group, (shape.rows + TILE.rows - 1) // TILE.rows, groups, num_stages=STAGES):
        row = tl.cast(step, INDEX)
        tile, following = lowered(home, row - group, shape, TILE), lowered(home, row - group + groups, shape, TILE)
        xs, grads, edges = _read(x, grad, edges, strides, shape, tile, following, COMPUTE, TILE)
        if known is None:
            if LEAN:
                early = plus(_reread(weight, tile, width, COMPUTE, "evict_last"), OFFSET)
            else:
                early = weights
            count = chunk_lengths(group, chunk, shape, TILE) if TILE.clustered else width
            xs, left, moments = _moments(xs, products(grads, early), tile, count, x, CENTRED, TILE)
            if TILE.clustered:
                own_mean, turn = moments.mean, turn + 1
                by_chunk = exchange(mailbox, turn - 1, moments, chunks, TILE.chunks)
                moments = _merged(Moments(*by_chunk), group, shape, CENTRED, TILE)
                if CENTRED:
                    left += moments.mean - own_mean
            factors = _factors(moments, width, eps)
        else:
            factors = Factors(*[tl.load(known + row * 4 + which) for which in (0, 1, 2, 3)])
            left = factors.mean
        if LEAN:
            late = plus(_reread(weight, tile, width, COMPUTE, ""), OFFSET)
        else:
            late = weights
        dxs, shares = _gradient(xs, left, grads, late, factors, shares, tile, CENTRED)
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
