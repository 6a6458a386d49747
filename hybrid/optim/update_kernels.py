"""AdamW on many tensors: a tiny launch counts the step and works out coefficients, and a second one streams.

An element costs 4 reads and 3 writes: parameter, gradient and two moments. Master weights add one of each.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import ABSENT, prepare
from hybrid.kernels.numeric import convert, divide, maximum, store
from hybrid.optim.layouts import dense_strides, lies_as, restrided
from hybrid.optim.rounding_kernels import draws, step_key, store_rounded
from hybrid.optim.table_kernels import Table, address, element_type, locate, pointer
from hybrid.runtime.strides import accumulator, allocator, ceil_div

Tensors = list[Tensor]

WARPS = 8
VECTORS = 1  # 16-byte accesses for each thread and operand
MAX_REGISTERS: int | None = None

_STEP_WARPS = 4
_COEFFICIENTS = tl.constexpr(9)
_GRADS = 1  # the one list that is only read


@triton.jit
def _number(value: tl.tensor) -> tl.tensor:
    if value.dtype.is_ptr():
        result = convert(tl.load(value), tl.float64)
    else:
        result = value.to(tl.float64)
    return result


@triton.jit
def _bias_correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - beta ** step, by square and multiply on the difference itself, which therefore never cancels."""
    result = tl.zeros(step.shape, tl.float64)
    for bit in tl.static_range(24, -1, -1):  # a float32 count stops at 2 ** 24
        result *= 2 - result
        result = tl.where(step >> bit & 1 != 0, 1 - beta + beta * result, result)
    return result


@triton.jit(do_not_specialize=["count"])
def begin_step(
    table: tl.tensor,
    coefficients: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    grad_norm: tl.tensor,
    max_grad_norm: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    STEPS: tl.constexpr,
    SIGN: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    if found_inf is not None:
        if tl.load(found_inf) != 0:
            return
    columns = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    live = columns < count
    steps = address(table, count, tl.minimum(columns, count - 1), STEPS).to(tl.pointer_type(tl.float32))
    step = tl.load(steps, live, 0.0) + 1
    tl.store(steps, step, live)
    if keys is not None:
        seeds = address(table, count, tl.minimum(columns, count - 1), STEPS + 1)
        tl.store(keys + columns, step_key(seeds, step), live)

    factor = tl.full([], SIGN, tl.float64)
    if grad_norm is not None:
        clip = _number(max_grad_norm) / (_number(grad_norm) + 1e-6)
        factor *= tl.where(clip > 1, 1, clip)  # NaN stays, as in clip_grad_norm_
    if grad_scale is not None:
        factor /= _number(grad_scale)
    rate, keep1, keep2 = _number(lr), _number(beta1), _number(beta2)
    step_size = rate / _bias_correction(keep1, step.to(tl.int32))
    unbias = 1 / tl.sqrt(_bias_correction(keep2, step.to(tl.int32)))
    decay = 1 - rate * _number(weight_decay)
    values = factor, keep1, 1 - keep1, keep2, 1 - keep2, unbias, _number(eps), decay, step_size
    for at in tl.static_range(_COEFFICIENTS):
        store(coefficients + columns * _COEFFICIENTS + at, values[at], live)


@triton.jit
def _update(
    pointers: tl.tuple, lanes: tl.tensor, mask: tl.tensor, coefficients: tl.tensor, key: tl.tensor, start: tl.tensor,
    MASTER: tl.constexpr,
) -> None:  # fmt: skip
    COMPUTE: tl.constexpr = coefficients.dtype.element_ty
    params, grads, means, squares = pointers[:4]  # amsgrad's largest squares may follow, then master weights
    param, grad, mean, square = [convert(tl.load(at + lanes, mask), COMPUTE) for at in (params, grads, means, squares)]
    if MASTER:
        masters = pointers[len(pointers) - 1]
        master = tl.load(masters + lanes, mask)
        # Others may have written to the parameter since the last step, and then its value holds.
        current = convert(convert(master, params.dtype.element_ty), COMPUTE) == param
        param = tl.where(current, convert(master, COMPUTE), param)
    if key is None:
        weight_draw, mean_draw, square_draw = None, None, None
    else:
        weight_draw, mean_draw, square_draw = draws(tl.load(key), start.to(tl.int32) + lanes)
    factor, keep1, take1, keep2, take2, unbias, eps, decay, step_size = [
        tl.load(coefficients + at) for at in (0, 1, 2, 3, 4, 5, 6, 7, 8)
    ]
    grad *= factor
    # Explicit fma, so that whole tiles and ragged ones round alike.
    mean = tl.fma(keep1, mean, take1 * grad)
    square = tl.fma(keep2, square, take2 * grad * grad)
    largest = square
    if len(pointers) == 5 + MASTER:
        maxima = pointers[4]
        largest = maximum(convert(tl.load(maxima + lanes, mask), COMPUTE), square)
        store_rounded(maxima + lanes, largest, mask, square_draw)  # by one draw, so that it stays the larger
    store_rounded(means + lanes, mean, mask, mean_draw)
    store_rounded(squares + lanes, square, mask, square_draw)
    if (MASTER or params.dtype.element_ty == tl.float32) and tl.float32 == COMPUTE:
        ratio = divide(mean, tl.fma(tl.sqrt_rn(largest), unbias, eps))
    else:  # exact in float64; in float32 off by an ulp or two, which 16 bits cannot show
        ratio = mean / tl.fma(tl.sqrt(largest), unbias, eps)
    targets = params + lanes
    param = tl.fma(param, decay, -step_size * ratio)
    if MASTER:
        store(masters + lanes, param, mask)
    store_rounded(targets, param, mask, weight_draw)


@triton.jit
def _pointers(bases: tl.tuple, start: tl.tensor, DTYPES: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    result = ()
    for at in tl.static_range(len(bases)):
        result += (pointer(bases[at], start, DTYPES[at], ALIGNED),)
    return result


@triton.jit(do_not_specialize=["count"])
def adamw(
    table: tl.tensor,
    coefficients: tl.tensor,
    found_inf: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    DTYPES: tl.constexpr,
    MASTER: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    if found_inf is not None:
        if tl.load(found_inf) != 0:
            return
    column, start, left = locate(table, count, TILE)
    coefficients += column * _COEFFICIENTS
    if keys is not None:
        keys += column
    bases = ()
    low_bits = start * 0
    for at in tl.static_range(len(DTYPES)):
        bases += (address(table, count, column, at),)
        low_bits |= bases[at] & 15
    if (left >= TILE) & (low_bits == 0):
        _update(_pointers(bases, start, DTYPES, True), tl.arange(0, TILE), None, coefficients, keys, start, MASTER)
    else:  # an element a thread at a time, so that this rare case does not set the kernel's register count
        length = tl.minimum(left, TILE).to(tl.int32)
        done = length * 0
        while done < length:
            lanes = done + tl.arange(0, THREADS)
            _update(_pointers(bases, start, DTYPES, False), lanes, lanes < length, coefficients, keys, start, MASTER)
            done += THREADS


def plan_update(
    params: Tensors, grads: Tensors, means: Tensors, squares: Tensors, maxima: Tensors | None, steps: Tensors,
    lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any, maximize: bool,
    grad_norm: Tensor | None, max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None,
    masters: Tensors | None, seeds: list[int] | None, *, irregular: Iterable[int],
) -> Callable[..., Callable[[], None]]:  # fmt: skip
    """Takes the arguments of `adamw_`, as does the plan, which allocates and returns the function that then writes.

    The plan holds for any alignment. Only at the `irregular` positions may a tensor not lie as the kernel wants.
    """
    operands = [tensors for tensors in (params, grads, means, squares, maxima, masters) if tensors is not None]
    device, count, wide = params[0].device, len(params), accumulator(*(tensors[0].dtype for tensors in operands))
    tile = 32 * WARPS * VECTORS * 16 // (masters or params)[0].itemsize
    table, new_coefficients = Table(params, tile), allocator(device, [count, _COEFFICIENTS.value], wide)
    new_keys = None if seeds is None else allocator(device, [count], torch.int32)
    optional = found_inf, ABSENT if seeds is None else torch.int32
    # The kernel walks memory in order, so a tensor that does not lie as its parameter should goes through a copy.
    scattered = [
        (row, at, strides)
        for at, strides in ((at, dense_strides(params[at])) for at in irregular)
        for row, tensors in enumerate(operands)
        if not lies_as(tensors[at], strides)
    ]
    begin = prepare(
        begin_step,
        device,
        ceil_div(count, 32 * _STEP_WARPS),
        [Table.DTYPE, wide, lr, beta1, beta2, eps, weight_decay, grad_norm, max_grad_norm, grad_scale, *optional],
        warps=_STEP_WARPS,
        count=count,
        STEPS=len(operands),
        SIGN=-1 if maximize else 1,
        THREADS=32 * _STEP_WARPS,
    )
    update = prepare(
        adamw,
        device,
        table.tiles,
        [Table.DTYPE, wide, *optional],
        warps=WARPS,
        max_registers=MAX_REGISTERS,
        count=count,
        DTYPES=tuple(element_type(tensors[0]) for tensors in operands),
        MASTER=masters is not None,
        TILE=tile,
        THREADS=32 * WARPS,
    )

    def stage(
        params: Tensors, grads: Tensors, means: Tensors, squares: Tensors, maxima: Tensors | None, steps: Tensors,
        lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any, maximize: bool,
        grad_norm: Tensor | None, max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None,
        masters: Tensors | None, seeds: list[int] | None,
    ) -> Callable[[], None]:  # fmt: skip
        given = [tensors for tensors in (params, grads, means, squares, maxima, masters, steps) if tensors is not None]
        dense = [list(tensors) for tensors in given]
        for row, at, strides in scattered:
            dense[row][at] = restrided(given[row][at], strides)
        addresses, coefficients = table.of(dense, seeds), new_coefficients()
        keys = [new_keys()] if new_keys else []
        numbers = lr, beta1, beta2, eps, weight_decay, grad_norm, max_grad_norm, grad_scale

        def write() -> None:
            begin(addresses, coefficients, *numbers, found_inf, *keys)
            update(addresses, coefficients, found_inf, *keys)
            for row, at, _ in scattered:
                if row != _GRADS:
                    given[row][at].copy_(dense[row][at])

        return write

    return stage
