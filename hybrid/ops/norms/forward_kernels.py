"""rms_norm, add_rms_norm and layer_norm, forward. CENTRED is layer_norm."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import rows
from hybrid.kernels.launch import Example, prepare
from hybrid.kernels.numeric import convert, divide, inverse_root
from hybrid.kernels.rows import (
    LAST_USE,
    Budget,
    Shape,
    load,
    look,
    place,
    post,
    products,
    row_sums,
    store,
    sums,
    visit,
    wait,
)
from hybrid.runtime.strides import Operand, allocator, ceil_div, walk

FORWARD = Budget(parts=4, widest=32768, chunk=4096, chunk_parts=4)
WIDE = FORWARD._replace(parts=8, chunk_parts=8, narrow_edges=True)  # beyond 4,096: fewer warps at each barrier
WIDE_CENTRED = WIDE._replace(widest=16384)  # a program alone on its multiprocessor would idle at its two sums
_SHIFT_BLOCK = 1024


@triton.jit
def per_column(vector: tl.tensor, tile: tl.tuple, shape: Shape, COMPUTE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    if TILE.edges:
        values = [convert(tl.load(vector + part.start_column + part.lane, part.exists, 0), COMPUTE) for part in tile]
    else:
        values = [convert(tl.load(vector + part.column, part.column < shape.width, 0), COMPUTE) for part in tile]
    return values


@triton.jit
def _shift(table: tl.tensor, vector: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    shift, at, pitch = (
        tl.arange(0, 8)[:, None],
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :],
        (width // 8 + 2) * 8,
    )
    column = shift + at - 8
    tl.store(table + shift * pitch + at, tl.load(vector + column, (column >= 0) & (column < width), 0), at < pitch)


@triton.jit
def shift_copies(
    weight_table: tl.tensor, bias_table: tl.tensor, weight: tl.tensor, bias: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    """Eight copies of each vector, so that a row of any alignment finds one that it can read with wide loads."""
    if weight is not None:
        _shift(weight_table, weight, width, BLOCK)
    if bias is not None:
        _shift(bias_table, bias, width, BLOCK)


@triton.jit
def _from_copies(
    vector: tl.tensor, tile: tl.tuple, shape: Shape, COMPUTE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    if TILE.edges:
        pitch, values = (shape.width // 8 + 2) * 8, ()
        for part in tl.static_range(len(tile)):
            at = tile[part].first + 8 + tile[part].lane
            values += (convert(tl.load(vector + tile[part].head * pitch + at, at < pitch, 0), COMPUTE),)
    else:
        values = per_column(vector, tile, shape, COMPUTE, TILE)
    return values


@triton.jit
def less(xs: tl.tuple, mean: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """The deviations from `mean`, and 0 outside the row."""
    found = ()
    for part in tl.static_range(len(tile)):
        found += (tl.where(tile[part].exists, xs[part] - mean, 0),)
    return found


@triton.jit
def chunk_lengths(row: tl.tensor, chunk: tl.tensor, shape: Shape, TILE: tl.constexpr) -> tl.tensor:
    """How many elements these chunks of a row hold. The first has the edges."""
    width, size = shape.width, TILE.parts * TILE.columns
    middle = width
    if TILE.edges:
        middle = (width - (-(row * shape.pitch) & 7)) // 8 * 8
    return tl.minimum(tl.maximum(middle - chunk * size, 0), size) + tl.where(chunk == 0, width - middle, 0)


@triton.jit
def centre(xs: tl.tuple, total: tl.tensor, tile: tl.tuple, count: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The deviations, and the mean. `x` points to the input, whose precision says how much care they need."""
    mean = divide(total, tl.full(total.shape, 1, total.dtype) * tl.maximum(count, 1))
    xs = less(xs, mean, tile)
    if x.dtype.element_ty.primitive_bitwidth > 16:  # a large mean's rounding would show
        rest = row_sums((xs,))[0] / tl.maximum(count, 1)
        xs, mean = less(xs, rest, tile), mean + rest
    return xs, mean


@triton.jit
def sum_of_squares(xs: tl.tuple) -> tl.tensor:
    return row_sums((products(xs, xs),))[0]


@triton.jit
def merge_moments(means: tl.tensor, squares: tl.tensor, counts: tl.tensor, width: int) -> tl.tuple:
    """The row's mean and sum of squared deviations, from its chunks'."""
    counts = counts.to(means.dtype)
    rough = tl.sum(means * counts, 0) / width
    mean = rough + tl.sum((means - rough) * counts, 0) / width
    return mean, tl.sum(squares + counts * (means - mean) * (means - mean), 0)


@triton.jit
def inverse_deviation(squares: tl.tensor, width: int, eps: tl.tensor) -> tl.tensor:
    return inverse_root(divide(squares, tl.full(squares.shape, width, squares.dtype)) + tl.cast(eps, squares.dtype))


@triton.jit
def _summed(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    tile: tl.tuple,
    COMPUTE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """x, or x + residual, rounded as it is stored."""
    xs = load(x, strides.x, shape, tile, 0, COMPUTE, EVICT)
    if residual is not None:
        xs = sums(xs, load(residual, strides.residual, shape, tile, 0, COMPUTE, EVICT))
        xs = [convert(convert(value, total.dtype.element_ty), COMPUTE) for value in xs]
    return xs


@triton.jit
def plus(weights: tl.tuple, OFFSET: tl.constexpr) -> tl.tuple:
    if OFFSET != 0:
        weights = [each + OFFSET for each in weights]
    return weights


@triton.jit
def _scaled(
    xs: tl.tuple,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tile: tl.tuple,
    shape: Shape,
    OFFSET: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    ys = [x * scale for x in xs]
    if weight is not None:
        ys = products(ys, plus(_from_copies(weight, tile, shape, scale.dtype, TILE), OFFSET))
    if bias is not None:
        ys = sums(ys, _from_copies(bias, tile, shape, scale.dtype, TILE))
    return ys


@triton.jit(do_not_specialize=["chunks", "lag"])
def norm_forward(
    board: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    lag: int,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if board is None:
        tile = place(tl.program_id(0).to(INDEX), 0, shape, TILE)
        xs = _summed(x, residual, total, strides, shape, tile, COMPUTE, "")
        if total is not None:
            store(total, strides.out, shape, tile, xs, "")
        if CENTRED:
            xs = centre(xs, row_sums((xs,))[0], tile, shape.width, x)[0]
        scale = inverse_deviation(sum_of_squares(xs), shape.width, eps)
        store(out, strides.out, shape, tile, _scaled(xs, scale, weight, bias, tile, shape, OFFSET, TILE), "")
    else:
        row, chunk, first = visit(shape, chunks, lag, INDEX)
        tile = place(row, chunk, shape, TILE)
        if first:
            ahead = _summed(x, residual, total, strides, shape, tile, COMPUTE, "")
            if CENTRED:
                count = chunk_lengths(row, chunk, shape, TILE)
                ahead, own_mean = centre(ahead, row_sums((ahead,))[0], tile, count, x)
                post(board, row, chunk, chunks, (sum_of_squares(ahead), own_mean))
            else:
                post(board, row, chunk, chunks, (sum_of_squares(ahead),))
        else:
            words = look(board, row, chunks, 1 + CENTRED, TILE)
            xs = _summed(x, residual, total, strides, shape, tile, COMPUTE, LAST_USE)
            posted = wait(words, board, row, chunks, COMPUTE, TILE)
            if total is not None:
                store(total, strides.out, shape, tile, xs, LAST_USE)
            if CENTRED:
                counts = chunk_lengths(row, tl.arange(0, TILE.chunks), shape, TILE)
                chunk_squares, chunk_means = posted
                mean, squares = merge_moments(chunk_means, chunk_squares, counts, shape.width)
                xs = [value - mean for value in xs]
            else:
                squares = tl.sum(posted[0], 0)
            scale = inverse_deviation(squares, shape.width, eps)
            store(out, strides.out, shape, tile, _scaled(xs, scale, weight, bias, tile, shape, OFFSET, TILE), LAST_USE)


def as_rows(tensor: Tensor, dims: int) -> Operand | None:
    """`tensor` with its last `dims` dimensions as one; None if its strides do not allow that."""
    lead = tensor.dim() - dims
    row = walk(tensor.shape, [tensor.stride()], range(tensor.dim() - 1, lead - 1, -1))
    # A row in which neighbours lie apart would need a taller tile than a wide one can have.
    scattered = row.strides[0][0] > 1 and row.length > 512
    return None if len(row.sizes) > 1 or scattered else Operand(tensor, (*tensor.stride()[:lead], row.strides[0][0]))


def row_shape(tensor: Tensor, dims: int) -> tuple[int, ...]:
    return (*tensor.shape[: tensor.dim() - dims], math.prod(tensor.shape[tensor.dim() - dims :]))


def with_copies(
    plan: Callable[..., Callable[..., Any]],
    matrices: Sequence[Tensor | None],
    vectors: Sequence[Tensor | None],
    dims: int,
) -> Callable[..., Any]:
    """`plan(*matrices, *vectors)`, after contiguous copies of those that the kernels cannot walk."""
    awkward = [tensor is not None and as_rows(tensor, dims) is None for tensor in matrices]
    awkward += [tensor is not None and not tensor.is_contiguous() for tensor in vectors]
    if not any(awkward):
        return plan(*matrices, *vectors)

    def tidy(tensors: Sequence[Any]) -> list[Any]:
        return [tensor.contiguous() if copy else tensor for tensor, copy in zip(tensors, awkward, strict=True)]

    run = plan(*tidy([*matrices, *vectors]))
    return lambda *tensors: run(*tidy(tensors))


def _plan_copies(weight: Tensor | None, bias: Tensor | None, width: int) -> Callable[..., Any] | None:
    given, pitch = weight if weight is not None else bias, (width // 8 + 2) * 8
    if given is None:
        return None
    dtypes = [None if each is None else each.dtype for each in (weight, bias)]
    new_weight, new_bias = (allocator(given.device, [8, pitch], dtype) if dtype else type(None) for dtype in dtypes)
    programs, examples = ceil_div(pitch, _SHIFT_BLOCK), [*dtypes, weight, bias]
    launch = prepare(shift_copies, given.device, programs, examples, warps=8, width=width, BLOCK=_SHIFT_BLOCK)

    def run(weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any]:
        tables = new_weight(), new_bias()
        launch(*tables, weight, bias)
        return tables

    return run


def plan_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    centred: bool,
    offset: float = 0,
) -> Callable[..., Any]:
    """A function of the four tensors, which returns the result, and with a residual also the sum."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    allocate, shape, eps = allocator(x.device, x.shape, dtype), row_shape(x, dims), float(eps)

    def plan(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Callable[..., Any]:
        operands = {
            "x": as_rows(x, dims),
            "residual": None if residual is None else as_rows(residual, dims),
            "out": Operand.new(dtype, shape),
        }
        budget = FORWARD if shape[-1] <= 4096 else WIDE_CENTRED if centred else WIDE
        cover = rows.cover(shape, len(shape) - 1, operands, budget)
        copy = _plan_copies(weight, bias, shape[-1]) if cover.tile.edges.value else None
        vectors = [each.dtype if copy and each is not None else each for each in (weight, bias)]
        examples: list[Example] = [dtype, None if residual is None else dtype, x, residual, *vectors, eps]
        launch = rows.prepare_visits(
            norm_forward, x.device, cover, examples, 1 + centred, CENTRED=centred, OFFSET=offset
        )

        def run(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Any:
            out, total = allocate(), None if residual is None else allocate()
            if copy:
                weight, bias = copy(weight, bias)
            launch(out, total, x, residual, weight, bias, eps)
            return out if total is None else (out, total)

        return run

    if not x.numel():
        return lambda x, residual, weight, bias: allocate() if residual is None else (allocate(), allocate())
    return with_copies(plan, [x, residual], [weight, bias], dims)
