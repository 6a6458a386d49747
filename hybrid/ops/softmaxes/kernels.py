"""softmax and log_softmax, and their gradients. Each operand crosses the memory bus once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import clusters, pointwise, reduce, rows
from hybrid.kernels.clusters import Chunk, await_mailboxes, exchange, open_mailbox
from hybrid.kernels.numeric import INF, compute_type, divide, exp, flushed_exp
from hybrid.kernels.rows import (
    LAST_USE,
    Budget,
    Shape,
    load,
    look,
    place,
    post,
    products,
    row_max,
    row_sum,
    store,
    visit,
    wait,
)
from hybrid.runtime.strides import Operand, accumulator, allocator, contiguous_strides

FORWARD = Budget(parts=4, widest=16384, chunk=8192, chunk_parts=8)
BACKWARD = Budget(parts=4, widest=16384, chunk=4096, chunk_parts=4)
CLUSTER_CHUNKS = (Chunk(16385, 8192, 8),)
HEADROOM = tl.constexpr(10)  # doublings of each power, so that none that bfloat16 can hold is flushed


@triton.jit
def _powers(xs: tl.tuple, peak: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    return [flushed_exp(x - peak, PRECISE, 0 if PRECISE else HEADROOM) for x in xs]


@triton.jit
def _exponentials(xs: tl.tuple, PRECISE: tl.constexpr) -> tl.tuple:
    peak = row_max(xs)
    powers = _powers(xs, tl.where(peak == -INF, 0, peak), PRECISE)  # a chunk may be all -inf in a row that is not
    return powers, peak, row_sum(powers)


@triton.jit
def _merged(peaks: tl.tensor, totals: tl.tensor, chunks: int) -> tl.tuple:
    peaks = tl.where(tl.arange(0, peaks.shape[0]) < chunks, peaks, -INF)
    peak = tl.max(peaks, 0)
    return peak, tl.sum(totals * exp(peaks - peak, True), 0)


@triton.jit
def _normalised(
    xs: tl.tuple, powers: tl.tuple, peak: tl.tensor, total: tl.tensor, LOG: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    if LOG:
        log_total = tl.log(total if PRECISE else total * 0.5**HEADROOM)
        results = [x - peak - log_total for x in xs]
    else:
        scale = divide(tl.full(total.shape, 1, total.dtype), total)
        results = [power * scale for power in powers]
    return results


@triton.jit(do_not_specialize=["chunks", "lag"])
def softmax_forward(
    board: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    lag: int,
    LOG: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PRECISE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth > 16
    if TILE.clustered:
        mailbox, program = open_mailbox(), tl.program_id(0).to(INDEX)
        tile = place(program // chunks, program % chunks, shape, TILE)
        xs = load(source, strides.source, shape, tile, -INF, COMPUTE, "")
        powers, own_peak, own_total = _exponentials(xs, PRECISE)
        await_mailboxes()
        peak, total = _merged(*exchange(mailbox, 0, (own_peak, own_total), chunks, TILE.chunks), chunks)
        if LOG:
            results = _normalised(xs, powers, peak, total, LOG, PRECISE)
        else:
            scale = divide(exp(own_peak - peak, True), total)
            results = [power * scale for power in powers]
        store(out, strides.out, shape, tile, results, "")
    elif board is None:
        tile = place(tl.program_id(0).to(INDEX), 0, shape, TILE)
        xs = load(source, strides.source, shape, tile, -INF, COMPUTE, "")
        powers, peak, total = _exponentials(xs, PRECISE)
        store(out, strides.out, shape, tile, _normalised(xs, powers, peak, total, LOG, PRECISE), "")
    else:
        row, chunk, first = visit(shape, chunks, lag, INDEX)
        tile = place(row, chunk, shape, TILE)
        if first:
            _unused, own_peak, own_total = _exponentials(
                load(source, strides.source, shape, tile, -INF, COMPUTE, ""), PRECISE
            )
            post(board, row, chunk, chunks, (own_peak, own_total))
        else:
            words = look(board, row, chunks, 2, TILE)
            xs = load(source, strides.source, shape, tile, -INF, COMPUTE, LAST_USE)
            peak, total = _merged(*wait(words, board, row, chunks, COMPUTE, TILE), chunks)
            powers = _powers(xs, peak, PRECISE)
            store(out, strides.out, shape, tile, _normalised(xs, powers, peak, total, LOG, PRECISE), LAST_USE)


@triton.jit
def _dot(grads: tl.tuple, ys: tl.tuple, LOG: tl.constexpr) -> tl.tensor:
    if not LOG:
        grads = products(grads, ys)
    return row_sum(grads)


@triton.jit
def _gradients(grads: tl.tuple, ys: tl.tuple, dot: tl.tensor, LOG: tl.constexpr, PRECISE: tl.constexpr) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(ys)):
        if LOG:
            found += (grads[part] - exp(ys[part], PRECISE) * dot,)
        else:
            found += (ys[part] * (grads[part] - dot),)
    return found


@triton.jit(do_not_specialize=["chunks", "lag"])
def softmax_backward(
    board: tl.tensor,
    out: tl.tensor,
    grads: tl.tensor,
    results: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    lag: int,
    LOG: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PRECISE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth > 16
    if TILE.clustered:
        mailbox, program = open_mailbox(), tl.program_id(0).to(INDEX)
        tile = place(program // chunks, program % chunks, shape, TILE)
        ys = load(results, strides.results, shape, tile, 0, COMPUTE, "")
        gs = load(grads, strides.grads, shape, tile, 0, COMPUTE, "")
        own_dot = _dot(gs, ys, LOG)
        await_mailboxes()
        dot = tl.sum(exchange(mailbox, 0, (own_dot,), chunks, TILE.chunks)[0], 0)
        store(out, strides.out, shape, tile, _gradients(gs, ys, dot, LOG, PRECISE), "")
    elif board is None:
        tile = place(tl.program_id(0).to(INDEX), 0, shape, TILE)
        ys = load(results, strides.results, shape, tile, 0, COMPUTE, "")
        gs = load(grads, strides.grads, shape, tile, 0, COMPUTE, "")
        store(out, strides.out, shape, tile, _gradients(gs, ys, _dot(gs, ys, LOG), LOG, PRECISE), "")
    else:
        row, chunk, first = visit(shape, chunks, lag, INDEX)
        tile = place(row, chunk, shape, TILE)
        if first:
            ys = load(results, strides.results, shape, tile, 0, COMPUTE, "")
            gs = load(grads, strides.grads, shape, tile, 0, COMPUTE, "")
            post(board, row, chunk, chunks, (_dot(gs, ys, LOG),))
        else:
            words = look(board, row, chunks, 1, TILE)
            ys = load(results, strides.results, shape, tile, 0, COMPUTE, LAST_USE)
            gs = load(grads, strides.grads, shape, tile, 0, COMPUTE, LAST_USE)
            dot = tl.sum(wait(words, board, row, chunks, COMPUTE, TILE)[0], 0)
            store(out, strides.out, shape, tile, _gradients(gs, ys, dot, LOG, PRECISE), LAST_USE)


@triton.jit
def _normalise(x: tl.tensor, peak: tl.tensor, total: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(peak) == INF, float("nan"), divide(exp(x - peak, True), total))


@triton.jit
def _log_normalise(x: tl.tensor, peak: tl.tensor, total: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(peak) == INF, float("nan"), x - peak - tl.log(total))


@triton.jit
def _product(grad: tl.tensor, y: tl.tensor, c: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return grad * y


@triton.jit
def _gradient(grad: tl.tensor, y: tl.tensor, dot: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return y * (grad - dot)


@triton.jit
def _log_gradient(grad: tl.tensor, y: tl.tensor, total: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return grad - exp(y, True) * total


def _statistic(like: Tensor, dim: int, dtype: torch.dtype) -> tuple[Callable[[], Tensor], Operand]:
    """How to allocate a value for each row, and to broadcast it."""
    shape = [1 if other == dim else size for other, size in enumerate(like.shape)]
    strides = tuple(0 if other == dim else stride for other, stride in enumerate(contiguous_strides(shape)))
    return allocator(like.device, shape, dtype), Operand(dtype, strides)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() else x[None]


def plan_forward(x: Tensor, dim: int, dtype: torch.dtype, log: bool) -> Callable[..., Tensor]:
    allocate, x = allocator(x.device, x.shape, dtype), _as_rows(x)
    if not x.numel():
        return lambda x, *options: allocate()
    target = Operand.new(dtype, x.shape)
    operands = {"source": Operand.of(x), "out": target}
    cover = rows.cover(x.shape, dim, operands, FORWARD)
    if not rows.can_visit(cover):
        return _plan_forward_in_passes(x, dim, target, log)
    prepare = functools.partial(
        rows.prepare_visits, softmax_forward, x.device, examples=[dtype, x], statistics=2, LOG=log
    )
    launch = clusters.plan(x.device, x.shape, dim, operands, CLUSTER_CHUNKS, prepare) or prepare(cover)

    def run(x: Tensor, *options: Any) -> Tensor:
        out = allocate()
        launch(out, x)
        return out

    return run


def _plan_forward_in_passes(x: Tensor, dim: int, target: Operand, log: bool) -> Callable[..., Tensor]:
    """For rows that no group of programs can hold: reduce, then read again."""
    source, wide = Operand.of(x), accumulator(target.dtype)
    allocate, (new_statistic, statistic) = allocator(x.device, x.shape, target.dtype), _statistic(x, dim, wide)
    summarise = reduce.plan_launches("logsumexp", x.device, x.shape, source, [dim], wide, raw=True)
    formula = _log_normalise if log else _normalise
    finish = pointwise.plan(formula, x.device, x.shape, [target], [source, statistic, statistic], compute_type(wide))

    def run(x: Tensor, *options: Any) -> Tensor:
        out, peak, total = allocate(), new_statistic(), new_statistic()
        summarise(x, peak, total)
        finish(out, x, peak, total)
        return out

    return run


def plan_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype, log: bool) -> Callable[..., Tensor]:
    allocate, grad, y = allocator(y.device, y.shape, dtype), _as_rows(grad), _as_rows(y)
    if not y.numel():
        return lambda grad, y, *options: allocate()
    target = Operand.new(dtype, y.shape)
    operands, examples = {"results": Operand.of(y), "grads": Operand.of(grad), "out": target}, (dtype, grad, y)
    cover = rows.cover(y.shape, dim, operands, BACKWARD)
    if not rows.can_visit(cover):
        return _plan_backward_in_passes(grad, y, dim, target, log)
    prepare = functools.partial(
        rows.prepare_visits, softmax_backward, y.device, examples=examples, statistics=1, LOG=log
    )
    launch = clusters.plan(y.device, y.shape, dim, operands, CLUSTER_CHUNKS, prepare) or prepare(cover)

    def run(grad: Tensor, y: Tensor, *options: Any) -> Tensor:
        out = allocate()
        launch(out, grad, y)
        return out

    return run


def _plan_backward_in_passes(grad: Tensor, y: Tensor, dim: int, target: Operand, log: bool) -> Callable[..., Tensor]:
    device, shape, inputs, wide = y.device, y.shape, [Operand.of(grad), Operand.of(y)], accumulator(y.dtype)
    allocate, (new_statistic, statistic) = allocator(y.device, shape, target.dtype), _statistic(y, dim, wide)
    new_terms, terms = allocator(y.device, shape, wide), inputs[0] if log else Operand.new(wide, shape)
    multiply = None if log else pointwise.plan(_product, device, shape, [terms], inputs, compute_type(wide))
    add_up = reduce.plan_launches("sum", device, shape, terms, [dim], wide)
    formula = _log_gradient if log else _gradient
    finish = pointwise.plan(formula, device, shape, [target], [*inputs, statistic], compute_type(wide))

    def run(grad: Tensor, y: Tensor, *options: Any) -> Tensor:
        out, total, terms = allocate(), new_statistic(), grad
        if multiply:
            terms = new_terms()
            multiply(terms, grad, y)
        add_up(terms, total, None)
        finish(out, grad, y, total)
        return out

    return run
