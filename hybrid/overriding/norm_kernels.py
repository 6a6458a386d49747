"""The norms' forward pass with the statistics that torch's operators return, for rows that fit in registers."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import rows
from hybrid.kernels.launch import prepare
from hybrid.kernels.rows import Shape, load, place, products, row_sums, store, sums
from hybrid.ops.norms.forward_kernels import (
    FORWARD,
    WIDE,
    centre,
    inverse_deviation,
    per_column,
    row_shape,
    sum_of_squares,
)
from hybrid.ptx.driver import CannotLaunch
from hybrid.runtime.strides import Operand, allocator, contiguous_strides


@triton.jit
def norm_with_statistics(
    out: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `means`, it is rms_norm."""
    tile = place(tl.program_id(0).to(INDEX), 0, shape, TILE)
    row = tile[0].row[:, None]
    xs = load(x, strides.x, shape, tile, 0, COMPUTE, "")
    if means is not None:
        xs, mean = centre(xs, row_sums((xs,))[0], tile, shape.width, x)
        tl.store(means + row, mean, row < shape.rows)
    scale = inverse_deviation(sum_of_squares(xs), shape.width, eps)
    tl.store(scales + row, scale, row < shape.rows)
    ys = [value * scale for value in xs]
    if weight is not None:
        ys = products(ys, per_column(weight, tile, shape, COMPUTE, TILE))
    if bias is not None:
        ys = sums(ys, per_column(bias, tile, shape, COMPUTE, TILE))
    store(out, strides.out, shape, tile, ys, "")


def plan_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, centred: bool
) -> Callable[..., tuple[Tensor, ...]]:
    """A function of the three tensors, all contiguous. It returns the result, any means, and the inverse deviations."""
    shape = row_shape(x, dims)
    operands = {"x": Operand(x, contiguous_strides(shape)), "out": Operand.new(x.dtype, shape)}
    cover = rows.cover(shape, len(shape) - 1, operands, WIDE if shape[-1] > 4096 else FORWARD)
    if cover.chunks > 1:
        raise CannotLaunch(f"a row of {shape[-1]:,} does not fit in registers")
    fixed = {name: value for name, value in cover.fixed.items() if name != "chunks"}
    examples = [x.dtype, torch.float32 if centred else None, torch.float32, x, weight, bias, eps]
    launch = prepare(norm_with_statistics, x.device, cover.tiles, examples, warps=cover.warps, **fixed)
    new_out = allocator(x.device, x.shape, x.dtype)
    new_statistic = allocator(x.device, (*shape[:-1], *[1] * dims), torch.float32)

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
        out, means, scales = new_out(), new_statistic() if centred else None, new_statistic()
        launch(out, means, scales, x, weight, bias, eps)
        return (out, scales) if means is None else (out, means, scales)

    return run
