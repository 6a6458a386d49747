"""A label's log-probability and the entropy H of p = softmax(x). Each kernel reads the logits once.

d log p[t] / d x = onehot(t) - p
d H / d x = -p (log p + H)
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import rows
from hybrid.kernels.launch import Constants, Example, prepare
from hybrid.kernels.numeric import INF, exp
from hybrid.kernels.rows import Budget, Shape, load, place, store
from hybrid.ops.losses import log_prob_steps as layout
from hybrid.ops.losses.bend_kernels import bend_tile, bent, factors, slope
from hybrid.ops.losses.head import Bend
from hybrid.ops.losses.kernels import BACKWARD, FORWARD, labels_of, logit_at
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

WITH_METRICS = Budget(parts=4, widest=4096, chunk=4096, chunk_parts=4)  # they take registers of their own


@triton.jit(do_not_specialize=["chunks", "ignored"])
def log_prob_forward(
    out: tl.tensor,
    logits: tl.tensor,
    target: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    ignored: int,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    ENTROPY: tl.constexpr,
    METRICS: tl.constexpr,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    row = program * TILE.rows + tl.arange(0, TILE.rows)
    label, counts, named, own = labels_of(target, None, row, shape, ignored, COMPUTE)
    chosen = bent(logit_at(logits, strides.logits, shape, row, label, named, COMPUTE), inner, outer, PRECISE)

    zero = tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    peak, total, moment, logit_sum, earlier = zero - INF, zero, zero, zero, zero - INF
    for chunk in range(chunks):
        tile = place(program, tl.cast(chunk, INDEX), shape, TILE)
        xs = bend_tile(load(logits, strides.logits, shape, tile, -INF, COMPUTE, ""), tile, inner, outer, PRECISE)
        move = meet(peak, xs, PRECISE)
        below = [x - move.origin for x in xs]
        terms = [exp(x, PRECISE) for x in below]
        if ENTROPY:
            moment = add_moment(moment, total, move.carry, move.drift, terms, below)
        peak, total = move.peak, add_total(total, move.carry, terms)
        if METRICS:
            for part in tl.static_range(len(tile)):
                logit_sum += tl.where(tile[part].exists, xs[part], 0)
                earlier = tl.where(tile[part].column < label.to(INDEX)[:, None], tl.maximum(earlier, xs[part]), earlier)

    last = gather(peak, PRECISE)
    row_peak, whole = row_total(total, last, PRECISE)
    log_total = tl.log(whole)
    log_prob = own * (chosen - row_peak - log_total)
    entropy, mean, first = tl.zeros_like(own), tl.zeros_like(own), tl.zeros_like(own)
    if ENTROPY:
        entropy = (log_total - row_moment(moment, total, last.carry, last.drift, PRECISE) / whole).to(COMPUTE)
    if METRICS:
        mean = (across_lanes(logit_sum, PRECISE) / shape.width).to(COMPUTE)
        first = (named & (chosen == row_peak) & (chosen > tl.max(earlier, 1))).to(COMPUTE)  # as argmax breaks ties
    results = (row_peak, log_total, tl.where(counts, log_prob, 0), tl.where(counts, entropy, 0))
    store_statistics(out, row, shape.rows, results + (tl.where(counts, mean, 0), first))


@triton.jit(do_not_specialize=["chunks", "ignored", "pitch"])
def log_prob_backward(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    entropy_grad: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    ignored: int,
    pitch: int,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    AT: tl.constexpr,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    tile = place(program // chunks, program % chunks, shape, TILE)
    xs = load(logits, strides.logits, shape, tile, 0, COMPUTE, "")
    row = tile[0].row
    label, counts, _, own = labels_of(target, None, row, shape, ignored, COMPUTE)
    peak = statistic(statistics, AT.peak, row, shape.rows, pitch)
    log_total = statistic(statistics, AT.log_total, row, shape.rows, pitch)
    scale = tl.where(counts, own * tl.load(grad + row, row < shape.rows), 0)[:, None]
    if entropy_grad is not None:
        entropy = statistic(statistics, AT.entropy, row, shape.rows, pitch)
        entropy_scale = tl.where(counts, tl.load(entropy_grad + row, row < shape.rows), 0)[:, None]

    found = ()
    for part in tl.static_range(len(tile)):
        log_p = bent(xs[part], inner, outer, PRECISE) - peak - log_total
        p = exp(log_p, PRECISE)
        gradient = tl.where(tile[part].column == label.to(INDEX)[:, None], scale, 0) - scale * p
        if entropy_grad is not None:
            gradient -= entropy_scale * weighted(p, log_p + entropy)
        if outer is not None:
            gradient *= slope(xs[part], inner, outer, PRECISE)
        found += (gradient,)
    store(logits, strides.logits, shape, tile, found, "")


def plan_forward(
    logits: Tensor, target: Tensor, ignore_index: int, bend: Bend | None, entropy: bool, metrics: bool
) -> Callable[..., Tensor]:
    wide, numbers = accumulator(logits.dtype), factors(bend)
    allocate = allocator(logits.device, [layout.HEIGHT, len(logits)], wide)
    cover = rows.cover(logits.shape, 1, {"logits": Operand.of(logits)}, WITH_METRICS if metrics else FORWARD)
    examples: list[Example] = [wide, logits, target, *numbers]
    options = {"ignored": ignore_index, "ENTROPY": entropy, "METRICS": metrics, "PRECISE": logits.itemsize > 2}
    launch = prepare(
        log_prob_forward, logits.device, cover.tiles, examples, warps=cover.warps, **options, **cover.fixed
    )

    def run(logits: Tensor, target: Tensor, *options: Any) -> Tensor:
        out = allocate()
        launch(out, logits, target, *numbers)
        return out

    return run


def plan_backward(
    logits: Tensor, target: Tensor, statistics: Tensor, grad: Tensor, entropy_grad: Tensor | None, ignore_index: int,
    bend: Bend | None,
) -> Callable[..., Tensor]:  # fmt: skip
    cover, numbers = rows.cover(logits.shape, 1, {"logits": Operand.of(logits)}, BACKWARD), factors(bend)
    examples: list[Example] = [logits, target, statistics, grad, entropy_grad, *numbers]
    at = Constants(peak=layout.PEAK, log_total=layout.LOG_TOTAL, entropy=layout.ENTROPY)
    options: dict[str, Any] = {"ignored": ignore_index, "pitch": statistics.stride(0), "AT": at}
    options |= {"warps": cover.warps, "PRECISE": logits.itemsize > 2, **cover.fixed}
    launch = prepare(log_prob_backward, logits.device, cover.tiles * cover.chunks, examples, **options)

    def run(
        logits: Tensor, target: Tensor, statistics: Tensor, grad: Tensor, entropy_grad: Any, *options: Any
    ) -> Tensor:
        launch(logits, target, statistics, grad, entropy_grad, *numbers)
        return logits

    return run
