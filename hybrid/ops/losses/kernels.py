"""Cross entropy over the last dimension. Forward reads the logits once; backward reads them and writes once.

With p = softmax(x), t the label, w the class weights and s the smoothing over C classes:

    loss = (1 - s) w[t] (-log p[t]) + s / C sum(w (-log p))
    d loss / d x = mass p - (1 - s) w[t] onehot(t) - s / C w,   where mass = (1 - s) w[t] + s / C sum(w)

A z-loss adds z w[t] logsumexp(x)^2 to the loss, and so 2 z w[t] logsumexp(x) to the mass.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import numeric, rows
from hybrid.kernels.launch import Example, prepare
from hybrid.kernels.numeric import INF, Steps, add_up, convert, divide, exp, offsets
from hybrid.kernels.reducers import Loaded, absorb, collapse, nothing
from hybrid.kernels.rows import Budget, Shape, load, place, store
from hybrid.ops.losses.bend_kernels import bend_tile, bent, factors, slope
from hybrid.ops.losses.head import Bend
from hybrid.ops.norms.forward_kernels import per_column
from hybrid.runtime.strides import Operand, accumulator, allocator, ceil_div

FORWARD = Budget(parts=8, widest=8192, chunk=8192, chunk_parts=8)
# With few rows, the GPU has threads to spare for each.
FEW_ROWS, FORWARD_FOR_FEW = 256, Budget(parts=4, widest=16384, chunk=16384, chunk_parts=4)
BACKWARD = Budget(parts=4, widest=4096, chunk=4096, chunk_parts=4)
_SCALE_BLOCK = 8192


@triton.jit
def labels_of(
    target: tl.tensor, weight: tl.tensor, row: tl.tensor, shape: Shape, ignored: int, COMPUTE: tl.constexpr
) -> tl.tuple:
    """Each row's label, whether it counts, whether it names a class, and its weight: NaN if it is out of range."""
    label = tl.load(target + row, row < shape.rows, 0).to(tl.int64)
    counts = label != ignored
    named = counts & (row < shape.rows) & (label >= 0) & (label < shape.width)
    if weight is None:
        own = tl.full(row.shape, 1, COMPUTE)
    else:
        own = convert(tl.load(weight + label, named, 0), COMPUTE)
    return label, counts, named, tl.where(named, own, tl.where(counts, float("nan"), 0))


@triton.jit
def logit_at(
    logits: tl.tensor, strides: Steps, shape: Shape, row: tl.tensor, label: tl.tensor, named: tl.tensor,
    COMPUTE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if strides is None:
        at = row * shape.pitch + label
    else:
        at = offsets(row, shape.sizes, strides.rows) + label * strides.column
    return convert(tl.load(logits + at, named, 0), COMPUTE)


@triton.jit(do_not_specialize=["chunks", "ignored"])
def cross_entropy_forward(
    out: tl.tensor,
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    ignored: int,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    row = program * TILE.rows + tl.arange(0, TILE.rows)
    label, counts, named, own = labels_of(target, weight, row, shape, ignored, COMPUTE)
    chosen = bent(logit_at(logits, strides.logits, shape, row, label, named, COMPUTE), inner, outer, PRECISE)
    pivot = tl.where(tl.abs(chosen) < INF, chosen, 0)  # around it, large logits cost the smoothing no digits

    state = nothing(tl.zeros((TILE.rows, TILE.columns), tl.int32), "logsumexp", COMPUTE)
    below, weights = state.b, state.b
    for chunk in range(chunks):
        tile = place(program, tl.cast(chunk, INDEX), shape, TILE)
        xs = load(logits, strides.logits, shape, tile, -INF, COMPUTE, "")
        xs = bend_tile(xs, tile, inner, outer, PRECISE)
        state = absorb(state, [Loaded(x, tl.full((1, 1), 1, tl.int1), x) for x in xs], "logsumexp", PRECISE)
        if smoothing is not None:
            if weight is None:
                ws = [part.exists.to(COMPUTE) for part in tile]
            else:
                ws = per_column(weight, tile, shape, COMPUTE, TILE)
            for part in tl.static_range(len(tile)):
                below += tl.where(tile[part].exists, ws[part] * (pivot[:, None] - xs[part]), 0)
            weights += add_up(ws)
    peak, total, _ = collapse(state, "logsumexp", PRECISE)

    log_total = tl.where(tl.abs(peak) == INF, float("nan"), tl.log(total))
    loss, mass = own * (peak - chosen + log_total), own
    if smoothing is not None:
        keep, each = tl.cast(1 - smoothing, COMPUTE), tl.cast(smoothing / shape.width, COMPUTE)
        all_weights = tl.sum(weights, 1)
        loss = keep * loss + each * (tl.sum(below, 1) + all_weights * (peak - pivot + log_total))
        mass = keep * own + each * all_weights
    if z_loss is not None:
        pull = tl.cast(z_loss, COMPUTE) * own * (peak + log_total)
        loss, mass = loss + pull * (peak + log_total), mass + 2 * pull
    results = (peak, log_total, tl.where(counts, mass, 0), tl.where(counts, loss, 0), own)
    for which in tl.static_range(len(results)):
        tl.store(out + tl.cast(shape.rows, tl.int64) * which + row, results[which], row < shape.rows)


@triton.jit(do_not_specialize=["chunks", "ignored"])
def cross_entropy_backward(
    out: tl.tensor,
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    divisor: tl.tensor,
    smoothing: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    ignored: int,
    grad_stride: int,
    strides: tl.tuple,
    shape: Shape,
    chunks: int,
    PRECISE: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    tile = place(program // chunks, program % chunks, shape, TILE)
    xs = load(logits, strides.logits, shape, tile, 0, COMPUTE, "")
    row, count = tile[0].row, tl.cast(shape.rows, tl.int64)
    label, counts, _, own = labels_of(target, weight, row, shape, ignored, COMPUTE)
    peak = tl.load(statistics + row, row < count)[:, None]
    log_total = tl.load(statistics + count + row, row < count)[:, None]
    scale = convert(tl.load(grad + row * grad_stride, row < count), COMPUTE)
    if divisor is not None:
        scale = divide(scale, tl.load(divisor + row * 0))
    scale = tl.where(counts, scale, 0)  # also where no row counts, and the divisor is 0
    mass, own = (scale * tl.load(statistics + 2 * count + row, row < count))[:, None], (scale * own)[:, None]
    label = label.to(INDEX)[:, None]

    found = ()
    if smoothing is not None:
        own *= tl.cast(1 - smoothing, COMPUTE)
        each = scale[:, None] * tl.cast(smoothing / shape.width, COMPUTE)
        if weight is not None:
            ws = per_column(weight, tile, shape, COMPUTE, TILE)
    for part in tl.static_range(len(tile)):
        x = bent(xs[part], inner, outer, PRECISE)
        gradient = mass * exp(x - peak - log_total, PRECISE) - tl.where(tile[part].column == label, own, 0)
        if smoothing is not None:
            if weight is None:
                gradient -= each
            else:
                gradient -= each * ws[part]
        if outer is not None:
            gradient *= slope(xs[part], inner, outer, PRECISE)
        found += (gradient,)
    store(out, strides.out, shape, tile, found, "")


@triton.jit
def scale_in_place(x: tl.tensor, factor: tl.tensor, count: int, COMPUTE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    value = convert(tl.load(factor), COMPUTE)
    if value != 1:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        numeric.store(x + at, convert(tl.load(x + at, at < count), COMPUTE) * value, at < count)


def _options(logits: Tensor, ignore_index: int, cover: rows.Cover) -> dict[str, Any]:
    return {"warps": cover.warps, "ignored": ignore_index, "PRECISE": logits.itemsize > 2, **cover.fixed}


def plan_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    bend: Bend | None,
    z_loss: float,
    *,
    few_rows: int = FEW_ROWS,
) -> Callable[..., Tensor]:
    wide, amount = accumulator(logits.dtype), float(smoothing) or None
    allocate = allocator(logits.device, [5, target.numel()], wide)
    if not logits.numel():
        return lambda *args: allocate()
    # The rows must come in the order of the labels, which one row of them in any layout does.
    order = Operand.of(logits) if logits.dim() == 2 else Operand.new(logits.dtype, logits.shape)
    budget = FORWARD_FOR_FEW if target.numel() <= few_rows and logits.shape[-1] > FORWARD.widest else FORWARD
    cover = rows.cover(logits.shape, logits.dim() - 1, {"order": order, "logits": Operand.of(logits)}, budget)
    numbers = amount, float(z_loss) or None, *factors(bend)
    examples: list[Example] = [wide, logits, target, weight, *numbers]
    launch = prepare(
        cross_entropy_forward, logits.device, cover.tiles, examples, **_options(logits, ignore_index, cover)
    )

    def run(logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
        out = allocate()
        launch(out, logits, target, weight, *numbers)
        return out

    return run


def plan_backward(
    logits: Tensor, target: Tensor, weight: Tensor | None, statistics: Tensor, grad: Tensor, divisor: Tensor | None,
    ignore_index: int, smoothing: float, out: Tensor | None, bend: Bend | None,
) -> Callable[..., Tensor]:  # fmt: skip
    allocate, amount = allocator(logits.device, logits.shape, logits.dtype), float(smoothing) or None
    if not logits.numel():
        return lambda *args: allocate()
    result = Operand.new(logits.dtype, logits.shape) if out is None else Operand.of(out)
    cover = rows.cover(logits.shape, logits.dim() - 1, {"out": result, "logits": Operand.of(logits)}, BACKWARD)
    numbers = amount, *factors(bend)
    examples = [result.example, logits, target, weight, statistics, grad, divisor, *numbers]
    options = {"grad_stride": grad.stride(0) if grad.dim() else 0, **_options(logits, ignore_index, cover)}
    launch = prepare(cross_entropy_backward, logits.device, cover.tiles * cover.chunks, examples, **options)

    def run(
        logits: Tensor, target: Tensor, weight: Tensor | None, statistics: Tensor, grad: Tensor, divisor: Tensor | None,
        ignore_index: int, smoothing: float, out: Tensor | None, bend: Bend | None,
    ) -> Tensor:  # fmt: skip
        out = allocate() if out is None else out
        launch(out, logits, target, weight, statistics, grad, divisor, *numbers)
        return out

    return run


def plan_scale(x: Tensor, factor: Tensor) -> Callable[..., None]:
    compute = tl.float64 if x.dtype == torch.float64 else tl.float32
    programs = ceil_div(x.numel(), _SCALE_BLOCK)
    return prepare(
        scale_in_place, x.device, programs, [x, factor], warps=8, count=x.numel(), COMPUTE=compute, BLOCK=_SCALE_BLOCK
    )
