"""How the kernels of backward_kernels.py cover a norm's rows, and their launches."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.kernels import clusters, gpu, rows
from hybrid.kernels.clusters import Chunk
from hybrid.kernels.launch import Launch, prepare, with_most_stages
from hybrid.kernels.rows import Budget
from hybrid.ops.norms.backward_kernels import add_up_shares, chunk_moments, norm_backward, row_factors
from hybrid.ops.norms.forward_kernels import as_rows, row_shape, with_copies
from hybrid.runtime.strides import Operand, accumulator, allocator, ceil_div, round_up

BACKWARD = Budget(parts=4, widest=8192, chunk=2048, chunk_parts=4, fewest_warps=4, narrow_edges=True)
# For aligned rows of these widths, fewer parts give each program one row, and twice as many warps fit.
ONE_ROW_WIDTHS = range(1025, 4096)
# rms_norm's rows fit up to here, if the weights are read anew for each use rather than kept.
LEAN_WIDTHS = range(8193, 16385)
CLUSTER_CHUNKS = (Chunk(8193, 2048, 4), Chunk(16385, 4096, 4), Chunk(49153, 8192, 4))
STAGES = 3  # rows on their way into shared memory
LEAST_FILL = 0.85
_SHARE_ROWS, _SHARE_COLUMNS = 256, 16  # a tile of `add_up_shares`, the same for any number of rows


def _budget(width: int, centred: bool) -> Budget:
    if width % 8 == 0 and width in ONE_ROW_WIDTHS:
        return BACKWARD._replace(parts=2)
    if width % 8 == 0 and width in LEAN_WIDTHS and not centred:
        return BACKWARD._replace(widest=LEAN_WIDTHS[-1])
    return BACKWARD


def _stages(device: torch.device, tile_bytes: int) -> int:
    """So that two programs share a multiprocessor, with room for their sums: 96 KiB of tiles each on an H100."""
    room = gpu.info(device).max_shared * 3 // 7 // 4096 * 4096
    return min(STAGES, 1 + room // tile_bytes)


def _groups(at_once: int, period: int) -> int:
    """A multiple of `period` that keeps the GPU nearly full, in as few waves as that takes."""
    counts = itertools.count(max(period, at_once // period * period), period)
    return next(count for count in counts if count >= LEAST_FILL * round_up(count, at_once))


def _plan_sweep(
    cover: rows.Cover, share_types: list[torch.dtype | None], x: Tensor, grad: Tensor, extra: Tensor | None,
    weight: Tensor | None, eps: float, centred: bool, offset: float,
) -> tuple[Launch, int]:  # fmt: skip
    """A launch that takes `norm_backward`'s tensors up to the weight, and how many shares it writes."""
    device, height, edges, shape = x.device, cover.tile.rows.value, cover.tile.edges.value, cover.shape
    period = max(1, 8 // height) if edges else 1  # rows that many apart are aligned alike
    groups = 0

    def programs(at_once: int) -> int:
        nonlocal groups
        groups = min(cover.tiles, _groups(max(1, at_once // cover.chunks), period))
        return groups * cover.chunks

    lean = cover.chunks == 1 and shape.width in LEAN_WIDTHS and weight is not None
    stages = 1 if lean else _stages(device, cover.chunk_bytes * height)
    options: dict[str, Any] = {"warps": cover.warps, "CENTRED": centred, "OFFSET": offset, **cover.fixed}
    options["cluster"] = cover.cluster

    def pipelined(kernel: Any, examples: list[Any], **own: Any) -> Launch:
        return with_most_stages(
            stages, lambda depth: prepare(kernel, device, programs, examples, STAGES=depth, **options, **own)
        )

    wide = accumulator(x.dtype, grad.dtype) if cover.chunks > cover.cluster else None
    sweep = pipelined(norm_backward, [x.dtype, *share_types, x, grad, extra, weight, wide, eps], LEAN=lean)
    count = min(shape.rows, groups * height) if edges else groups
    if wide is None:
        return lambda *tensors: sweep(*tensors, None, eps), count

    summarise = pipelined(chunk_moments, [wide, x, grad, weight])
    merging: dict[str, Any] = {name: options[name] for name in ("shape", "chunks", "CENTRED", "TILE")}
    merge = prepare(row_factors, device, shape.rows, [wide, wide, eps], warps=1, **merging)
    new_moments, new_factors = (allocator(device, [shape.rows, 4, each], wide) for each in (cover.chunks, 1))

    def launch(
        out: Tensor, weight_shares: Any, bias_shares: Any, x: Tensor, grad: Tensor, extra: Any, weight: Any
    ) -> None:
        moments, factors = new_moments(), new_factors()
        summarise(moments, x, grad, weight)
        merge(factors, moments, eps)
        sweep(out, weight_shares, bias_shares, x, grad, extra, weight, factors, eps)

    return launch, count


def plan_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, extra: Tensor | None, dims: int, eps: float, centred: bool,
    wanted: tuple[torch.dtype | None, torch.dtype | None], offset: float = 0,
) -> Callable[..., Any]:  # fmt: skip
    """A function of (x, grad, extra, weight). It returns dx, then the `wanted` gradients of the weight and the bias."""
    device, shape, eps, wide = x.device, row_shape(x, dims), float(eps), accumulator(x.dtype)
    new_dx = allocator(device, x.shape, x.dtype)
    new_dw, new_db = (allocator(device, x.shape[x.dim() - dims :], each) if each else type(None) for each in wanted)

    present = operator.itemgetter(0, *(at for at, dtype in enumerate(wanted, 1) if dtype))

    def plan(x: Tensor, grad: Tensor, extra: Tensor | None, weight: Tensor | None) -> Callable[..., Any]:
        inputs = {"x": x, "grad": grad, "extra": extra}
        operands = {name: None if each is None else as_rows(each, dims) for name, each in inputs.items()}
        operands["out"], share_types = Operand.new(x.dtype, shape), [each and wide for each in wanted]

        def plan_sweep(cover: rows.Cover) -> tuple[Launch, int]:
            return _plan_sweep(cover, share_types, x, grad, extra, weight, eps, centred, offset)

        cover = rows.cover(shape, len(shape) - 1, operands, _budget(shape[-1], centred))
        # With edges too, layer_norm's rows outgrow a cluster's registers, and reading them twice is faster.
        chunks = CLUSTER_CHUNKS if cover.chunks > 1 and not (centred and cover.tile.edges.value) else ()
        in_clusters = clusters.plan(device, shape, len(shape) - 1, operands, chunks, plan_sweep, narrow_edges=True)
        sweep, count = in_clusters or plan_sweep(cover)
        new_weight_shares, new_bias_shares = (
            allocator(device, [count, shape[-1]], wide) if each else type(None) for each in wanted
        )
        height, columns = (_SHARE_ROWS, _SHARE_COLUMNS) if device.type == "cuda" else (4, 1024)  # for the interpreter
        programs = ceil_div(shape[-1], columns) if any(wanted) else 0
        options: dict[str, Any] = {"count": count, "width": shape[-1], "ROWS": height, "COLUMNS": columns}
        add_up = prepare(add_up_shares, device, programs, [*wanted, *share_types], warps=8, **options)

        def run(x: Tensor, grad: Tensor, extra: Tensor | None, weight: Tensor | None) -> Any:
            dx, dw, db, weight_shares, bias_shares = (
                new_dx(),
                new_dw(),
                new_db(),
                new_weight_shares(),
                new_bias_shares(),
            )
            sweep(dx, weight_shares, bias_shares, x, grad, extra, weight)
            add_up(dw, db, weight_shares, bias_shares)
            return present((dx, dw, db))

        return run

    if not x.numel():
        return lambda *tensors: present(
            [None if new is None else new.zero_() for new in (new_dx(), new_dw(), new_db())]
        )
    return with_copies(plan, [x, grad, extra], [weight], dims)
