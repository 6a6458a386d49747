"""Each of these products takes the GPU less time than a call of cuBLAS takes the host. Sizes are not compiled in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, Launch, prepare, with_most_stages
from hybrid.kernels.numeric import convert, dot, store
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2

FEWEST_RANKS = 64  # so that all of a layer's groups share one kernel


class Tiles(NamedTuple):
    kept: int  # rows that a program owns
    step_bytes: int  # of the ranks' matrix at a time
    warps: int
    stages: int


PRODUCTS, GRADIENTS = Tiles(16, 1 << 15, 4, 3), Tiles(64, 1 << 14, 4, 4)


@triton.jit
def _tile(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Of a contiguous matrix, or of the transpose of one."""
    if TRANSPOSED:
        pointers = x + rows[:, None] + columns[None, :].to(tl.int64) * height
    else:
        pointers = x + rows[:, None].to(tl.int64) * width + columns[None, :]
    return tl.load(pointers, (rows[:, None] < height) & (columns[None, :] < width), 0)


@triton.jit
def two_products(
    out: tl.tensor, narrow: tl.tensor, x: tl.tensor, down: tl.tensor, up: tl.tensor, tokens: int, inputs: int,
    rank: int, outputs: int, S: tl.constexpr,
) -> None:  # fmt: skip
    rows, ranks = tl.program_id(0).to(tl.int64) * S.kept + tl.arange(0, S.kept), tl.arange(0, S.ranks)
    real, total = rows[:, None] < tokens, tl.zeros((S.kept, S.ranks), tl.float32)
    for start in tl.range(0, inputs, S.step, num_stages=S.stages):
        inner = start + tl.arange(0, S.step)
        left = _tile(x, rows, inner, tokens, inputs, False)
        total = dot(left, _tile(down, inner, ranks, inputs, rank, S.transposed), total)
    rounded = convert(tl.where(ranks[None, :] < rank, total, 0), x.dtype.element_ty)  # an infinity times 0 was NaN
    store(narrow + rows[:, None] * rank + ranks[None, :], rounded, real & (ranks[None, :] < rank))
    for start in tl.range(0, outputs, S.step, num_stages=S.stages):
        columns = start + tl.arange(0, S.step)
        right = _tile(up, ranks, columns, rank, outputs, S.transposed)
        values = dot(rounded, right, tl.zeros((S.kept, S.step), tl.float32))
        store(out + rows[:, None] * outputs + columns[None, :], values, real & (columns[None, :] < outputs))


@triton.jit
def two_gradients(
    by_a: tl.tensor, by_b: tl.tensor, x: tl.tensor, grad: tl.tensor, narrow: tl.tensor, by_narrow: tl.tensor,
    tokens: int, inputs: int, rank: int, outputs: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs own columns of x, and the others columns of grad."""
    later = tl.program_id(0) - tl.cdiv(inputs, S.kept)
    ranks, own = tl.arange(0, S.ranks), tl.arange(0, S.kept)
    if later < 0:
        columns = tl.program_id(0) * S.kept + own
        total = _over_tokens(x, by_narrow, columns, tokens, inputs, rank, S)
        pointers = by_a + columns[:, None] + ranks[None, :].to(tl.int64) * inputs
        store(pointers, total, (columns[:, None] < inputs) & (ranks[None, :] < rank))
    else:
        columns = later * S.kept + own
        total = _over_tokens(grad, narrow, columns, tokens, outputs, rank, S)
        pointers = by_b + columns[:, None].to(tl.int64) * rank + ranks[None, :]
        store(pointers, total, (columns[:, None] < outputs) & (ranks[None, :] < rank))


@triton.jit
def _over_tokens(
    wide: tl.tensor, narrow: tl.tensor, columns: tl.tensor, tokens: int, width: int, rank: int, S: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((S.kept, S.ranks), tl.float32)
    for start in tl.range(0, tokens, S.step, num_stages=S.stages):
        rows = start + tl.arange(0, S.step)
        left = _tile(wide, columns, rows, width, tokens, True)
        total = dot(left, _tile(narrow, rows, tl.arange(0, S.ranks), tokens, rank, False), total)
    return total


def _prepare(kernel: Any, tiles: Tiles, programs: int, examples: list[Any], transposed: bool, **sizes: Any) -> Launch:
    x, ranks = examples[2], max(FEWEST_RANKS, ceil_power_of_2(sizes["rank"]))
    step = tiles.step_bytes // (ranks * x.itemsize)

    def attempt(stages: int) -> Launch:
        options = Constants(kept=tiles.kept, ranks=ranks, step=step, stages=stages, transposed=transposed)
        return prepare(kernel, x.device, programs, examples, warps=tiles.warps, S=options, **sizes)

    return with_most_stages(tiles.stages, attempt)


def plan_products(x: Tensor, a: Tensor, b: Tensor, backward: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    (tokens, inputs), rank, outputs = x.shape, len(a), a.shape[1] if backward else len(b)
    new_out, new_narrow = (allocator(x.device, (tokens, width), x.dtype) for width in (outputs, rank))
    examples = [x.dtype, x.dtype, x, *((b, a) if backward else (a, b))]
    sizes = {"tokens": tokens, "inputs": inputs, "rank": rank, "outputs": outputs}
    launch = _prepare(two_products, PRODUCTS, ceil_div(tokens, PRODUCTS.kept), examples, not backward, **sizes)

    def run(x: Tensor, a: Tensor, b: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
        launch(out := new_out(), narrow := new_narrow(), x, b if backward else a, a if backward else b)
        return out, narrow

    return run


def plan_gradients(
    x: Tensor, grad: Tensor, narrow: Tensor, by_narrow: Tensor, by_a: Tensor, by_b: Tensor
) -> Callable[..., None]:
    (tokens, inputs), (outputs, rank) = x.shape, by_b.shape
    programs = ceil_div(inputs, GRADIENTS.kept) + ceil_div(outputs, GRADIENTS.kept)
    sizes = {"tokens": tokens, "inputs": inputs, "rank": rank, "outputs": outputs}
    launch = _prepare(two_gradients, GRADIENTS, programs, [by_a, by_b, x, grad, narrow, by_narrow], False, **sizes)
    return lambda x, grad, narrow, by_narrow, by_a, by_b: launch(by_a, by_b, x, grad, narrow, by_narrow)
