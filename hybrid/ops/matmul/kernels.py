"""alpha * a @ b + beta * c from operands of any layout, in their own precision."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Launch, prepare, with_most_stages
from hybrid.kernels.numeric import INF, INTERPRETING, compute_type
from hybrid.ops.matmul import split_kernels
from hybrid.ops.matmul.split_kernels import flag_index
from hybrid.ops.matmul.tile_kernels import Layout, Matrices, Place, Product, Tile, addresses, arch_of, finish, locate
from hybrid.runtime.strides import allocator, ceil_power_of_2

HALF_TILE = Tile(128, 128, 64, 8, 3)
DOUBLE_TILE = Tile(64, 64, 16, 2, 3)
DOUBLE_TILE_WITH_C = Tile(64, 64, 16, 4, 4)  # a tile of c takes as many registers as the sum
SMALL_TILE = Tile(64, 64, 16, 8, 3)  # without tensor cores or wide loads, each element needs more registers
_DOUBLE_TENSOR_CORES = (80, 90)  # where Triton uses them
_LEAST_SIDE = 16  # of tl.dot


@triton.jit
def gemm(
    out: tl.tensor,
    flags: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    k: int,
    sizes: Layout,
    out_strides: Layout,
    a_strides: Layout,
    b_strides: Layout,
    c_strides: Layout,
    FLAG_ROWS: tl.constexpr,
    FLAG_COLUMNS: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With `flags`, it computes only what lies in a flagged tile of FLAG_ROWS x FLAG_COLUMNS."""
    matrix, down, across = locate(tl.program_id(0).to(INDEX), sizes, ROWS, COLUMNS)
    top, left = down * ROWS, across * COLUMNS
    if flags is not None:
        at = flag_index(matrix, top // FLAG_ROWS, left // FLAG_COLUMNS, sizes, FLAG_ROWS, FLAG_COLUMNS)
        if tl.load(flags + at) == 0:
            return
    row, column, inner = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH).to(INDEX)
    a = addresses(a, a_strides, sizes, Place(matrix, row, inner))
    b = addresses(b, b_strides, sizes, Place(matrix, inner, column))
    alpha, beta = alpha.to(COMPUTE), beta.to(COMPUTE)
    total = tl.zeros((ROWS, COLUMNS), COMPUTE)
    lost = total
    for start in tl.range(0, tl.where(alpha == 0, 0, k).to(INDEX), DEPTH, num_stages=STAGES):
        next_a = a + tl.cast(start, INDEX) * a_strides.matrix.columns
        next_b = b + tl.cast(start, INDEX) * b_strides.matrix.rows
        if WHOLE_TILES:
            x, y = tl.load(next_a), tl.load(next_b)
        else:
            inside = inner < k - start
            x = tl.load(next_a, (row < sizes.matrix.rows)[:, None] & inside[None, :], 0)
            y = tl.load(next_b, inside[:, None] & (column < sizes.matrix.columns)[None, :], 0)
        if INTERPRETING:  # its dot takes bfloat16 for integers
            x, y = x.to(COMPUTE), y.to(COMPUTE)
        if a.dtype.element_ty == tl.float32:
            # Kahan's sum of the steps. cuBLAS splits long sums, so a plain one would have five times its error.
            step = tl.dot(x, y, lost, input_precision="ieee")
            lost = step - ((total + step) - total)
            lost = tl.where(tl.abs(lost) < INF, lost, 0)
            total += step
        else:
            total = tl.dot(x, y, total, input_precision="ieee", out_dtype=COMPUTE)
    finish(total, alpha, beta, out, out_strides, c, c_strides, sizes, Place(matrix, row, column))


def _loads_are_wide(x: Tensor, strides: Matrices, rows: int, columns: int) -> bool:
    """Whether Triton can tell that `x` comes in whole runs of 16 bytes."""
    run, across = (columns, strides.row) if strides.column == 1 else (rows, strides.column)
    aligned = not any(count * x.itemsize % 16 for count in (run, across, *strides.batch))
    return aligned and 1 in (strides.row, strides.column) and not x.data_ptr() % 16


def _tile_for(a: Tensor, b: Tensor, c: Tensor | None, product: Product, arch: int) -> Tile:
    m, n, k = product.m, product.n, product.k
    tile = SMALL_TILE
    if _loads_are_wide(a, product.a, m, k) and _loads_are_wide(b, product.b, k, n):
        if a.itemsize == 2:
            tile = HALF_TILE
        elif a.itemsize == 8 and arch in _DOUBLE_TENSOR_CORES:
            tile = DOUBLE_TILE if c is None else DOUBLE_TILE_WITH_C
    rows, columns, depth = (
        min(most, max(ceil_power_of_2(size), _LEAST_SIDE))
        for most, size in ((tile.rows, m), (tile.columns, n), (tile.depth, k))
    )
    return Tile(rows, columns, depth, tile.warps if rows * columns >= 64 * 64 else 4, tile.stages)


def _prepare(a: Tensor, b: Tensor, c: Tensor | None, product: Product, tile: Tile, flagged: Tile | None) -> Launch:
    return prepare(
        gemm,
        a.device,
        product.tiles(tile),
        [a.dtype, flagged and torch.int32, a, b, c, 1.0, 1.0],
        warps=tile.warps,
        k=product.k,
        a_strides=product.a.layout,
        b_strides=product.b.layout,
        FLAG_ROWS=flagged and flagged.rows,
        FLAG_COLUMNS=flagged and flagged.columns,
        WHOLE_TILES=not (product.m % tile.rows or product.n % tile.columns or product.k % tile.depth),
        COMPUTE=compute_type(a.dtype),
        **product.arguments(tile),
    )


def beats_cublas(a: Tensor, b: Tensor, shape: tuple[int, ...]) -> bool:
    """In float32."""
    return 0 not in shape and split_kernels.pays(Product.of(a, b, None, shape), arch_of(a.device))


def plan(a: Tensor, b: Tensor, c: Tensor | None, shape: tuple[int, ...]) -> Callable[..., Tensor]:
    """A function of (a, b, c, alpha, beta), the last two floats, with a result of `shape`."""
    new_out = allocator(a.device, shape, a.dtype)
    if 0 in shape:
        return lambda *args: new_out()
    product, arch = Product.of(a, b, c, shape), arch_of(a.device)
    split_tile = split_kernels.tile_for(product, arch) if a.dtype == torch.float32 else None
    by_planes = split_kernels.plan(a, b, c, product, split_tile) if split_tile else None
    tile = _tile_for(a, b, c, product, arch)
    launch = with_most_stages(
        tile.stages, lambda stages: _prepare(a, b, c, product, tile._replace(stages=stages), split_tile)
    )

    def run(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
        out = new_out()
        flags = by_planes(out, a, b, c, alpha, beta) if by_planes else None
        launch(out, flags, a, b, c, alpha if product.k else 0.0, beta)  # an empty sum is 0 even for an infinite alpha
        return out

    return run
