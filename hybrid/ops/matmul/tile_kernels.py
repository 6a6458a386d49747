"""What the matrix kernels share: the sizes of a product, its tiles, their order, and the last step of each."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import gpu
from hybrid.kernels.numeric import convert, index_type, offsets, store
from hybrid.runtime.strides import Strides, ceil_div, contiguous_strides, walk

GROUP = tl.constexpr(8)  # rows of tiles that run together, so that they share operands in L2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def arch_of(device: torch.device) -> int:
    return gpu.info(device).arch


class Axes(NamedTuple):
    rows: int
    columns: int


class Layout(NamedTuple):
    """Sizes or strides, for a kernel. Both fields are tuples: beside a number, Triton 3.6 loses a tuple's constants."""

    matrix: Axes
    batch: tuple[int, ...]


class Place(NamedTuple):
    matrix: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Matrices(NamedTuple):
    """The strides of one operand. `batch` goes with `Product.batch`."""

    batch: Strides
    row: int
    column: int

    @property
    def layout(self) -> Layout:
        return Layout(Axes(self.row, self.column), self.batch)


class Product(NamedTuple):
    """[m, k] @ [k, n] for each index of `batch`, whose fastest dimension is first."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    out: Matrices
    a: Matrices
    b: Matrices
    c: Matrices
    index_type: Any

    @classmethod
    def of(cls, a: Tensor, b: Tensor, c: Tensor | None, shape: tuple[int, ...]) -> "Product":
        (*batch, m, n), k = shape, a.shape[-1]
        a, b = a.expand(*batch, m, k), b.expand(*batch, k, n)
        of_out, of_c = contiguous_strides(shape), (0,) * len(shape) if c is None else c.expand(shape).stride()
        indices = [index_type(shape, [of_out, of_c]), *(index_type(x.shape, [x.stride()]) for x in (a, b))]
        # Matrices of `a` that meet the same `b` are just more rows, where the strides allow it.
        strides = [of_out, a.stride(), (*b.stride()[:-2], 0), of_c]
        outer = walk(shape, strides, range(len(batch), -1, -1))
        _, _, along_b, _ = outer.strides
        has_rows = along_b[0] == 0
        rows, rest = outer.pick(range(has_rows)), outer.pick(range(has_rows, len(outer.sizes)))
        (down_out,), (down_a,), _, (down_c,) = rows.strides
        steps = [down_out, down_a, b.stride(-2), down_c]
        in_out, in_a, in_b, in_c = map(Matrices, rest.strides, steps, (1, a.stride(-1), b.stride(-1), of_c[-1]))
        index = tl.int64 if tl.int64 in indices else tl.int32
        return cls(rest.sizes, rows.length, n, k, in_out, in_a, in_b, in_c, index)

    def tiles(self, tile: Tile) -> int:
        return math.prod(self.batch) * ceil_div(self.m, tile.rows) * ceil_div(self.n, tile.columns)

    def arguments(self, tile: Tile) -> dict[str, Any]:
        """Those that both kernels take. `sizes` is m, n and the divisors of the batch."""
        return {
            "sizes": Layout(Axes(self.m, self.n), (*self.batch[:-1], 1)),
            "out_strides": self.out.layout,
            "c_strides": self.c.layout,
            "INDEX": self.index_type,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": tile.depth,
            "STAGES": tile.stages,
        }


@triton.jit
def tile_count(size: int, SIDE: tl.constexpr) -> int:
    return (size - 1) // SIDE + 1  # tl.cdiv overflows just below 2^31


@triton.jit
def locate(program: tl.tensor, sizes: Layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's matrix, and its tile's place down and across that."""
    high, wide = tile_count(sizes.matrix.rows, ROWS), tile_count(sizes.matrix.columns, COLUMNS)
    matrix, tile = program // high // wide, program % (tl.cast(high, program.dtype) * wide)
    top = tile // wide // GROUP * GROUP
    within, height = tile - top * wide, tl.minimum(high - top, GROUP)
    return matrix, top + within % height, within // height


@triton.jit
def addresses(base: tl.tensor, strides: Layout, sizes: Layout, place: Place) -> tl.tensor:
    matrix, row, column = place
    return (
        base
        + offsets(matrix, sizes.batch, strides.batch)
        + (row[:, None] * strides.matrix.rows + column[None, :] * strides.matrix.columns)
    )


@triton.jit
def finish(
    product: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    out_strides: Layout,
    c: tl.tensor,
    c_strides: Layout,
    sizes: Layout,
    place: Place,
) -> None:
    """Stores alpha * product + beta * c."""
    mask = (place.row < sizes.matrix.rows)[:, None] & (place.column < sizes.matrix.columns)[None, :]
    result = product * alpha
    if c is not None:
        if beta != 0:
            result += beta * convert(tl.load(addresses(c, c_strides, sizes, place), mask), result.dtype)
    store(addresses(out, out_strides, sizes, place), result, mask)
