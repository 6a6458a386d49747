"""Divergences of a student's p = softmax(x) and a teacher's q, and their gradients by x.

    form      divergence                                 gradient
    forward   KL(q, p)                                   p - q
    reverse   KL(p, q)                                   p (log p - log q - KL(p, q))
    mixed     beta KL(q, m) + (1 - beta) KL(p, m)        (1 - beta) p (log p - log m - KL(p, m))

The mixture m = (1 - beta) p + beta q needs both rows' totals, so that form reads the logits twice.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import rows
from hybrid.kernels.launch import Constants, Example, prepare
from hybrid.kernels.numeric import INF, exp, maximum
from hybrid.kernels.rows import Budget, Shape, load, place, store
from hybrid.ops.losses import divergence_steps as layout
from hybrid.ops.losses.bend_kernels import bend_tile, bent, factors, slope
from hybrid.ops.losses.head import Bend
from hybrid.ops.losses.moment_kernels import (
    across_lanes,
    add_moment,
    add_total,
    gather,
    meet,
    row_moment,
    row_total,
    statistic,
    store_statistics,
    weighted,
)
from hybrid.runtime.strides import Operand, accumulator, allocator

# With two operands, half as many parts as cross entropy's fill a thread's registers.
FORWARD = Budget(parts=4, widest=4096, chunk=4096, chunk_parts=4)
BACKWARD = Budget(parts=2, widest=2048, chunk=2048, chunk_parts=2)


@triton.jit
def _over_mixture(log_p: tl.tensor, log_q: tl.tensor, beta: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """log p - log m, and log q - log m."""
    share, rest = tl.cast(beta, log_p.dtype), tl.cast(1 - beta, log_p.dtype)
    top, lesser = maximum(log_p, log_q), exp(-tl.abs(log_p - log_q), PRECISE)
    below_top = tl.log(tl.where(log_p >= log_q, rest + share * lesser, share + rest * lesser))
    return log_p - top - below_top, log_q - top - below_top


@triton.jit
def _differences(these: tl.tuple, those: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(these)):
        found += (these[part] - those[part],)
    return found


@triton.jit(do_not_specialize=["chunks"])
def divergence_forward(
    out: tl.tensor,
    logits: tl.tensor,
    teacher: tl.tensor,
    beta: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    teacher_inner: tl.tensor,
    teacher_outer: tl.tensor,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    FORM: tl.constexpr,
    ENTROPY: tl.constexpr,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    zero = tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    p_peak, p_total, q_peak, q_total, gap, moment = zero - INF, zero, zero - INF, zero, zero, zero
    for chunk in range(chunks):
        tile = place(program, tl.cast(chunk, INDEX), shape, TILE)
        xs = bend_tile(load(logits, strides.logits, shape, tile, -INF, COMPUTE, ""), tile, inner, outer, PRECISE)
        ys = load(teacher, strides.teacher, shape, tile, -INF, COMPUTE, "")
        ys = bend_tile(ys, tile, teacher_inner, teacher_outer, PRECISE)
        p, q = meet(p_peak, xs, PRECISE), meet(q_peak, ys, PRECISE)
        p_below, q_below = [x - p.origin for x in xs], [y - q.origin for y in ys]
        p_terms, q_terms = [exp(x, PRECISE) for x in p_below], [exp(y, PRECISE) for y in q_below]
        if FORM == "forward":
            gap = add_moment(gap, q_total, q.carry, q.drift - p.drift, q_terms, _differences(q_below, p_below))
        if FORM == "reverse":
            gap = add_moment(gap, p_total, p.carry, p.drift - q.drift, p_terms, _differences(p_below, q_below))
        if ENTROPY:
            moment = add_moment(moment, p_total, p.carry, p.drift, p_terms, p_below)
        p_peak, p_total = p.peak, add_total(p_total, p.carry, p_terms)
        q_peak, q_total = q.peak, add_total(q_total, q.carry, q_terms)

    p_last, q_last = gather(p_peak, PRECISE), gather(q_peak, PRECISE)
    p_top, p_whole = row_total(p_total, p_last, PRECISE)
    q_top, q_whole = row_total(q_total, q_last, PRECISE)
    p_log, q_log, entropy = tl.log(p_whole), tl.log(q_whole), tl.zeros_like(p_whole)
    if ENTROPY:
        entropy = p_log - row_moment(moment, p_total, p_last.carry, p_last.drift, PRECISE) / p_whole
    if FORM == "forward":
        mean = row_moment(gap, q_total, q_last.carry, q_last.drift - p_last.drift, PRECISE) / q_whole
        center, divergence = tl.zeros_like(mean), mean + (p_log - q_log)
    elif FORM == "reverse":
        center = row_moment(gap, p_total, p_last.carry, p_last.drift - q_last.drift, PRECISE) / p_whole + (
            q_log - p_log
        )
        divergence = center
    else:
        of_p, of_q = zero, zero
        for chunk in range(chunks):  # from the end, which may still be in the L2 cache
            tile = place(program, tl.cast(chunks - 1 - chunk, INDEX), shape, TILE)
            xs = bend_tile(load(logits, strides.logits, shape, tile, -INF, COMPUTE, ""), tile, inner, outer, PRECISE)
            ys = load(teacher, strides.teacher, shape, tile, -INF, COMPUTE, "")
            ys = bend_tile(ys, tile, teacher_inner, teacher_outer, PRECISE)
            for part in tl.static_range(len(tile)):
                log_p = xs[part] - p_top[:, None] - p_log.to(COMPUTE)[:, None]
                log_q = ys[part] - q_top[:, None] - q_log.to(COMPUTE)[:, None]
                p_ratio, q_ratio = _over_mixture(log_p, log_q, beta, PRECISE)
                of_p += weighted(exp(log_p, PRECISE), p_ratio)
                of_q += weighted(exp(log_q, PRECISE), q_ratio)
        center = across_lanes(of_p, PRECISE)
        divergence = beta * across_lanes(of_q, PRECISE) + (1 - beta) * center
    row = program * TILE.rows + tl.arange(0, TILE.rows)
    store_statistics(out, row, shape.rows, (p_top, p_log, q_top, q_log, center, divergence, entropy))


@triton.jit(do_not_specialize=["chunks", "pitch"])
def divergence_backward(
    logits: tl.tensor,
    teacher: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    beta: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    teacher_inner: tl.tensor,
    teacher_outer: tl.tensor,
    grad_stride: int,
    pitch: int,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    AT: tl.constexpr,
    FORM: tl.constexpr,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    tile = place(program // chunks, program % chunks, shape, TILE)
    xs = load(logits, strides.logits, shape, tile, 0, COMPUTE, "")
    ys = load(teacher, strides.teacher, shape, tile, 0, COMPUTE, "")
    row = tile[0].row
    p_top = statistic(statistics, AT.peak, row, shape.rows, pitch)
    p_log = statistic(statistics, AT.log_total, row, shape.rows, pitch)
    q_top = statistic(statistics, AT.teacher_peak, row, shape.rows, pitch)
    q_log = statistic(statistics, AT.teacher_log_total, row, shape.rows, pitch)
    center = statistic(statistics, AT.center, row, shape.rows, pitch)
    scale = tl.load(grad + row * grad_stride, row < shape.rows, 0)[:, None]
    if FORM == "mixed":
        scale *= tl.cast(1 - beta, COMPUTE)

    found = ()
    for part in tl.static_range(len(tile)):
        log_p = bent(xs[part], inner, outer, PRECISE) - p_top - p_log
        log_q = bent(ys[part], teacher_inner, teacher_outer, PRECISE) - q_top - q_log
        if FORM == "forward":
            gradient = exp(log_p, PRECISE) - exp(log_q, PRECISE)
        elif FORM == "reverse":
            gradient = weighted(exp(log_p, PRECISE), log_p - log_q - center)
        else:
            gradient = weighted(exp(log_p, PRECISE), _over_mixture(log_p, log_q, beta, PRECISE)[0] - center)
        if outer is not None:
            gradient *= slope(xs[part], inner, outer, PRECISE)
        found += (scale * gradient,)
    store(logits, strides.logits, shape, tile, found, "")


def _common(
    logits: Tensor, teacher: Tensor, beta: float, bend: Bend | None, teacher_bend: Bend | None, budget: Budget
) -> tuple[rows.Cover, tuple[float | None, ...], dict[str, Any]]:
    """The cover, the kernel's numbers, and its fixed arguments."""
    cover = rows.cover(logits.shape, 1, {"logits": Operand.of(logits), "teacher": Operand.of(teacher)}, budget)
    form = "forward" if beta == 0 else "reverse" if beta == 1 else "mixed"
    numbers = float(beta) if form == "mixed" else None, *factors(bend), *factors(teacher_bend)
    return cover, numbers, {"warps": cover.warps, "FORM": form, "PRECISE": logits.itemsize > 2, **cover.fixed}


def plan_forward(
    logits: Tensor, teacher: Tensor, beta: float, bend: Bend | None, teacher_bend: Bend | None, entropy: bool
) -> Callable[..., Tensor]:
    cover, numbers, fixed = _common(logits, teacher, beta, bend, teacher_bend, FORWARD)
    wide = accumulator(logits.dtype)
    allocate = allocator(logits.device, [layout.HEIGHT, len(logits)], wide)
    examples: list[Example] = [wide, logits, teacher, *numbers]
    launch = prepare(divergence_forward, logits.device, cover.tiles, examples, ENTROPY=entropy, **fixed)

    def run(logits: Tensor, teacher: Tensor, *options: Any) -> Tensor:
        out = allocate()
        launch(out, logits, teacher, *numbers)
        return out

    return run


def plan_backward(
    logits: Tensor, teacher: Tensor, statistics: Tensor, grad: Tensor, beta: float, bend: Bend | None,
    teacher_bend: Bend | None,
) -> Callable[..., Tensor]:  # fmt: skip
    cover, numbers, fixed = _common(logits, teacher, beta, bend, teacher_bend, BACKWARD)
    examples: list[Example] = [logits, teacher, statistics, grad, *numbers]
    at = Constants(
        peak=layout.PEAK,
        log_total=layout.LOG_TOTAL,
        teacher_peak=layout.TEACHER_PEAK,
        teacher_log_total=layout.TEACHER_LOG_TOTAL,
        center=layout.CENTER,
    )
    fixed |= {"AT": at, "grad_stride": grad.stride(0), "pitch": statistics.stride(0)}
    launch = prepare(divergence_backward, logits.device, cover.tiles * cover.chunks, examples, **fixed)

    def run(logits: Tensor, teacher: Tensor, statistics: Tensor, grad: Tensor, *options: Any) -> Tensor:
        launch(logits, teacher, statistics, grad, *numbers)
        return logits

    return run
