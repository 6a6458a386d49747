"""The joint 2-norm of many tensors: a sum of squares for each tile, then their total in a fixed order."""

from collections.abc import Callable, Iterable

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import prepare
from hybrid.kernels.numeric import convert, store
from hybrid.optim.layouts import dense_strides, lies_as, restrided
from hybrid.optim.table_kernels import Table, address, element_type, locate, pointer
from hybrid.runtime.strides import accumulator, allocator

WARPS = 8
VECTORS = 4  # 16-byte loads in flight for each thread
TOTAL_WARPS = 32
TOTAL_BYTES = 65536  # of sums, read at a time by the one program that adds them


@triton.jit
def _squares(values: tl.tensor, grad_scale: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    wide = convert(values, COMPUTE)
    if grad_scale is not None:  # first, since the square of a scaled gradient may overflow
        wide *= 1 / tl.load(grad_scale).to(COMPUTE)
    return wide * wide


@triton.jit(do_not_specialize=["count"])
def sum_squares(
    table: tl.tensor,
    sums: tl.tensor,
    grad_scale: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column, start, left = locate(table, count, TILE)
    base = address(table, count, column, 0)
    lanes = tl.arange(0, TILE)
    if (left >= TILE) & (base & 15 == 0):
        values = tl.load(pointer(base, start, DTYPE, True) + lanes)
    else:
        values = tl.load(pointer(base, start, DTYPE, False) + lanes, lanes < tl.minimum(left, TILE).to(tl.int32), 0.0)
    # Both branches add in the same order, so the bits do not depend on where a gradient was allocated.
    tl.store(sums + tl.program_id(0), tl.sum(_squares(values, grad_scale, sums.dtype.element_ty)))


@triton.jit(do_not_specialize=["count"])
def root_of_total(sums: tl.tensor, norm: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    lanes = tl.arange(0, TILE)
    totals = tl.zeros([TILE], tl.float64)
    start = count * 0
    while start < count:
        totals += tl.load(sums + start + lanes, start + lanes < count, 0.0).to(tl.float64)
        start += TILE
    store(norm, tl.sqrt(tl.sum(totals)), None)


def plan_norm(grads: list[Tensor], grad_scale: Tensor | None, irregular: Iterable[int]) -> Callable[..., Tensor]:
    """Only the gradients at the `irregular` positions may have gaps or overlaps."""
    device, wide = grads[0].device, accumulator(grads[0].dtype)
    tile = 32 * WARPS * VECTORS * 16 // grads[0].itemsize
    table = Table(grads, tile)
    scattered = {at: strides for at in irregular if not lies_as(grads[at], strides := dense_strides(grads[at]))}
    fixed = {"count": len(grads), "DTYPE": element_type(grads[0]), "TILE": tile}
    add_tiles = prepare(sum_squares, device, table.tiles, [Table.DTYPE, wide, grad_scale], warps=WARPS, **fixed)
    fixed = {"count": table.tiles, "TILE": TOTAL_BYTES // wide.itemsize}
    add_sums = prepare(root_of_total, device, 1, [wide, wide], warps=TOTAL_WARPS, **fixed)
    new_sums, new_norm = allocator(device, [max(table.tiles, 1)], wide), allocator(device, [], wide)

    def run(grads: list[Tensor], grad_scale: Tensor | None) -> Tensor:
        grads, sums, norm = list(grads), new_sums(), new_norm()
        for at, strides in scattered.items():
            grads[at] = restrided(grads[at], strides)
        add_tiles(table.of([grads]), sums, grad_scale)
        add_sums(sums, norm)
        return norm

    return run
