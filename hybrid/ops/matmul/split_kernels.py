"""A float32 product on bfloat16 tensor cores.

A float32 is exactly the sum of three bfloat16: high, middle and low. Of the nine products of two such sums, the three
smallest are below float32's rounding, which leaves six. Tiles for which this does not hold are flagged, not stored.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Launch, prepare, with_most_stages
from hybrid.kernels.numeric import INTERPRETING, convert, offsets
from hybrid.ops.matmul.tile_kernels import (
    Axes,
    Layout,
    Matrices,
    Place,
    Product,
    Tile,
    addresses,
    finish,
    locate,
    tile_count,
)
from hybrid.runtime.strides import Strides, allocator, ceil_div, walk

SMALLEST = tl.constexpr(2.0**-100)  # from here up, the low part is a normal number
LARGEST = tl.constexpr(2.0**60)  # up to here, no step of the sum overflows
NAN_BITS = tl.constexpr(0x7FC00000)
# Small enough for two blocks a multiprocessor. Only sm_90 keeps the parts out of registers, so others need more warps.
SM_90_TILE = Tile(128, 64, 32, 4, 3)
TILE = Tile(128, 64, 32, 8, 3)


def tile_for(product: Product, arch: int) -> Tile | None:
    """None for a thin product: its planes would be mostly padding, and its sum too short to hide their error."""
    if min(product.m, product.n) < 64 or product.k < 128:
        return None
    return SM_90_TILE if arch == 90 else TILE


def pays(product: Product, arch: int) -> bool:
    """Whether it beats plain float32. The split must be small beside the product, and the tiles must fill the GPU."""
    m, n, k = product.m, product.n, product.k
    large = m * n >= 250 * (m + n) and k >= 128 and math.prod(product.batch) * m * n * k >= 2**29
    return arch == 90 and large and product.tiles(SM_90_TILE) >= 96


@triton.jit
def gemm_split(
    planes: tl.tensor,
    x: tl.tensor,
    sizes: Layout,
    strides: Layout,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes [matrix, tile, step, part, ROWS, DEPTH], padded with zeros. NaN stands for a value out of range."""
    program = tl.program_id(0).to(INDEX)
    tiles, steps = tile_count(sizes.matrix.rows, ROWS), tile_count(sizes.matrix.columns, DEPTH)
    row = program // steps % tiles * ROWS + tl.arange(0, ROWS)
    inner = program % steps * DEPTH + tl.arange(0, DEPTH)
    mask = (row < sizes.matrix.rows)[:, None] & (inner < sizes.matrix.columns)[None, :]
    rest = tl.load(addresses(x, strides, sizes, Place(program // steps // tiles, row, inner)), mask, 0)
    in_range = (rest == 0) | ((tl.abs(rest) >= SMALLEST) & (tl.abs(rest) <= LARGEST))
    rest = tl.where(in_range, rest, tl.full((), NAN_BITS, tl.int32).to(tl.float32, bitcast=True))
    block = planes + program.to(tl.int64) * (3 * ROWS * DEPTH)
    block += tl.arange(0, ROWS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    for part in tl.static_range(3):
        rounded = convert(rest, tl.bfloat16)
        tl.store(block + part * ROWS * DEPTH, rounded)
        rest -= rounded.to(tl.float32)


@triton.jit
def _parts(block: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    parts = tl.load(block), tl.load(block + SIZE), tl.load(block + 2 * SIZE)
    if INTERPRETING:  # its dot takes bfloat16 for integers
        parts = [part.to(tl.float32) for part in parts]
    return parts


@triton.jit
def gemm_planes(
    out: tl.tensor,
    flags: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    steps: int,
    sizes: Layout,
    out_strides: Layout,
    a_tiles: tl.tuple,
    b_tiles: tl.tuple,
    c_strides: Layout,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`a_tiles` and `b_tiles` are batch strides, counted in tiles. `flags` is [matrix, down, across]."""
    matrix, down, across = locate(tl.program_id(0).to(INDEX), sizes, ROWS, COLUMNS)
    a += (offsets(matrix, sizes.batch, a_tiles) + down).to(tl.int64) * steps * (3 * ROWS * DEPTH)
    b += (offsets(matrix, sizes.batch, b_tiles) + across).to(tl.int64) * steps * (3 * COLUMNS * DEPTH)
    in_a = tl.arange(0, ROWS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    in_b = tl.arange(0, COLUMNS)[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]
    alpha, beta = alpha.to(tl.float32), beta.to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in tl.range(tl.where(alpha == 0, 0, steps), num_stages=STAGES):
        a_high, a_middle, a_low = _parts(a + in_a, ROWS * DEPTH)
        b_high, b_middle, b_low = _parts(b + in_b, COLUMNS * DEPTH)
        # Tensor cores truncate their sums. So the smallest terms go first, and the running sum stays out of them.
        step = tl.dot(a_low, b_high)
        step = tl.dot(a_high, b_low, step)
        step = tl.dot(a_middle, b_middle, step)
        step = tl.dot(a_middle, b_high, step)
        step = tl.dot(a_high, b_middle, step)
        total += tl.dot(a_high, b_high, step)
        a += 3 * ROWS * DEPTH
        b += 3 * COLUMNS * DEPTH

    # NaN fails this test, and so does a sum small enough for the underflow of its terms to show.
    trusted = (total == 0) | (tl.abs(total) >= SMALLEST)
    flag = tl.max(tl.where(trusted, 0, 1))
    tl.store(flags + flag_index(matrix, down, across, sizes, ROWS, COLUMNS), flag)
    if flag == 0:
        place = Place(matrix, down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS))
        finish(total, alpha, beta, out, out_strides, c, c_strides, sizes, place)


@triton.jit
def flag_index(
    matrix: tl.tensor, down: tl.tensor, across: tl.tensor, sizes: Layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return (matrix * tile_count(sizes.matrix.rows, ROWS) + down) * tile_count(sizes.matrix.columns, COLUMNS) + across


def _plan_split(
    x: Tensor, product: Product, strides: Matrices, rows: int, height: int, depth: int
) -> tuple[Callable[[Tensor], Tensor], Strides]:
    """What makes the planes of [rows, k] matrices, and their batch strides in tiles. Broadcast ones are split once."""
    tiles, batch_strides = ceil_div(rows, height), []
    for size, stride in zip(product.batch, strides.batch, strict=True):
        batch_strides.append(tiles if stride else 0)
        tiles *= size if stride else 1
    own = walk(product.batch, [strides.batch], [dim for dim, stride in enumerate(strides.batch) if stride])
    blocks = tiles * ceil_div(product.k, depth)
    new_planes = allocator(x.device, (blocks, 3, height, depth), torch.bfloat16)
    launch = prepare(
        gemm_split,
        x.device,
        blocks,
        [torch.bfloat16, x],
        sizes=Layout(Axes(rows, product.k), own.divisors),
        strides=strides._replace(batch=own.strides[0]).layout,
        INDEX=product.index_type,
        ROWS=height,
        DEPTH=depth,
    )

    def split(x: Tensor) -> Tensor:
        planes = new_planes()
        launch(planes, x)
        return planes

    return split, tuple(batch_strides)


def plan(a: Tensor, b: Tensor, c: Tensor | None, product: Product, tile: Tile) -> Callable[..., Tensor]:
    """A function of (out, a, b, c, alpha, beta), which returns the flags of the tiles that it left unwritten."""
    b_transposed = Matrices(product.b.batch, product.b.column, product.b.row)
    split_a, a_tiles = _plan_split(a, product, product.a, product.m, tile.rows, tile.depth)
    split_b, b_tiles = _plan_split(b, product, b_transposed, product.n, tile.columns, tile.depth)
    new_flags = allocator(a.device, (product.tiles(tile),), torch.int32)

    def attempt(stages: int) -> Launch:
        return prepare(
            gemm_planes,
            a.device,
            product.tiles(tile),
            [torch.float32, torch.int32, torch.bfloat16, torch.bfloat16, c, 1.0, 1.0],
            warps=tile.warps,
            steps=ceil_div(product.k, tile.depth),
            a_tiles=a_tiles,
            b_tiles=b_tiles,
            **product.arguments(tile._replace(stages=stages)),
        )

    launch = with_most_stages(tile.stages, attempt)

    def run(out: Tensor, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
        flags = new_flags()
        launch(out, flags, split_a(a), split_b(b), c, alpha, beta)
        return flags

    return run
