"""Flash attention whose samples and windows are data, so that one launch serves any batch of that many tokens.

A program keeps a tile of queries, or of keys, and walks over the other kind: first over the tiles that it sees whole,
with no mask, then over those at the edges. The gradient takes two kernels, and so needs no atomics.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import gpu
from hybrid.kernels.launch import Constants, Launch, prepare
from hybrid.kernels.numeric import INF, INTERPRETING, convert, dot, store, tanh
from hybrid.ops.attention import spans as layout
from hybrid.ptx.driver import CannotLaunch
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2

STOP, FIRST, CLEAR = tl.constexpr(layout.STOP), tl.constexpr(layout.FIRST), tl.constexpr(layout.CLEAR)
QUERY_ORDER, KEY_ORDER = tl.constexpr(layout.QUERY_ORDER), tl.constexpr(layout.KEY_ORDER)
BLOCK = tl.constexpr(layout.BLOCK)
LOG2_E = tl.constexpr(1.4426950408889634)


class Tiles(NamedTuple):
    kept: int  # tokens that a program owns
    step: int  # tokens of the other kind at a time
    warps: int
    stages: int
    registers: int | None = None  # a limit that lets one more program share a multiprocessor
    apart: bool = False  # the gradients of k and of v have programs of their own, where both would not fit registers


class Walk(NamedTuple):
    """In tiles: [start, stop), of which [whole_start, whole_stop) need no mask."""

    start: tl.tensor
    whole_start: tl.tensor
    whole_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def _place(
    x: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, S.columns)[None, :]
    pointers = x + (tl.cast(start, tl.int64) * HEADS + head) * S.dim + (row * (HEADS * S.dim) + column)
    return pointers, (start + row < tokens) & (column < S.dim)


@triton.jit
def _tile(
    x: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    pointers, exists = _place(x, start, head, tokens, HEADS, ROWS, S)
    if S.even:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, exists, 0)
    return tile


@triton.jit
def _row(table: tl.tensor, row: tl.tensor, index: tl.tensor, tokens: int, S: tl.constexpr) -> tl.tensor:
    """Some entries of a table with a column for each token."""
    pointers = table + tl.cast(row, tl.int64) * tokens + index
    if S.even:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, index < tokens, 0)
    return values


@triton.jit
def _own_tile(spans: tl.tensor, number: tl.tensor, tokens: int, ORDER: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    block = tl.load(spans + ORDER * tokens + number // (BLOCK // S.kept))
    block = tl.minimum(tl.maximum(block, 0), (tokens - 1) // BLOCK)
    return tl.multiple_of(block * BLOCK + number % (BLOCK // S.kept) * S.kept, S.kept)


@triton.jit
def _walk(start: tl.tensor, whole_start: tl.tensor, whole_stop: tl.tensor, stop: tl.tensor, S: tl.constexpr) -> Walk:
    """From tokens to tiles. Whatever the spans hold, the walk stays within [start, stop)."""
    first, last = start // S.step, tl.cdiv(stop, S.step)
    lower = tl.minimum(tl.maximum(tl.cdiv(whole_start, S.step), first), last)
    return Walk(first, lower, tl.minimum(tl.maximum(whole_stop // S.step, lower), last), last)


@triton.jit
def _keys_of(spans: tl.tensor, start: tl.tensor, tokens: int, S: tl.constexpr) -> Walk:
    queries = start + tl.arange(0, S.kept)
    first = tl.min(tl.where(queries < tokens, _row(spans, FIRST, queries, tokens, S), tokens), 0)
    clear, stop = tl.max(_row(spans, CLEAR, queries, tokens, S), 0), tl.minimum(start + S.kept, tokens)
    return _walk(tl.minimum(tl.maximum(first, 0), stop), clear, start, stop, S)


@triton.jit
def _count(walk: Walk, MASKED: tl.constexpr) -> tl.tensor:
    count = walk.whole_stop - walk.whole_start
    if MASKED:
        count = walk.stop - walk.start - count
    return count


@triton.jit
def _start_of(walk: Walk, step: tl.tensor, MASKED: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if MASKED:
        tile = walk.start + step
        tile += tl.where(tile < walk.whole_start, 0, walk.whole_stop - walk.whole_start)
    else:
        tile = walk.whole_start + step
    return tile * S.step


@triton.jit
def _rate(scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From `_products` to the exponents of 2."""
    if S.softcap == 0:
        rate = tl.cast(scale * LOG2_E, tl.float32)
    else:
        rate = tl.full((), S.softcap * LOG2_E, tl.float32)
    return rate


@triton.jit
def _products(rows: tl.tensor, columns: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Under a soft cap, their tanh: the scores as shares of the cap."""
    products = dot(rows, tl.trans(columns), None)
    if S.softcap > 0:
        # The fast form is off by 1e-7 of the cap, which 16 bits cannot show.
        products = tanh(products * tl.cast(scale / S.softcap, tl.float32), rows.dtype == tl.float32)
    return products


@triton.jit
def _masked(
    scores: tl.tensor, spans: tl.tensor, start: tl.tensor, at: tl.tensor, tokens: int, MASKED: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[queries from `start`, keys from `at`]."""
    if MASKED:
        queries, keys = (start + tl.arange(0, S.kept))[:, None], at + tl.arange(0, S.step)
        stops = _row(spans, STOP, keys, tokens, S)
        scores = tl.where((keys[None, :] <= queries) & (queries < stops[None, :]), scores, -INF)
    return scores


@triton.jit
def attend(
    out: tl.tensor, totals: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, spans: tl.tensor, scale: tl.tensor,
    tokens: int, S: tl.constexpr,
) -> None:  # fmt: skip
    head, rate = tl.program_id(0) % S.heads, _rate(scale, S)
    start, group = _own_tile(spans, tl.program_id(0) // S.heads, tokens, QUERY_ORDER, S), head // (S.heads // S.groups)
    walk, qs = _keys_of(spans, start, tokens, S), _tile(q, start, head, tokens, S.heads, S.kept, S)
    peak = tl.full((S.kept,), -3e38, tl.float32)  # finite, so that a tile with no visible key makes no NaN
    total, result = tl.zeros((S.kept,), tl.float32), tl.zeros((S.kept, S.columns), tl.float32)
    for masked in tl.static_range(2):
        for step in tl.range(_count(walk, masked), num_stages=S.stages):
            at = _start_of(walk, step, masked, S)
            products = _products(qs, _tile(k, at, group, tokens, S.groups, S.step, S), scale, S)
            scores = _masked(products, spans, start, at, tokens, masked, S)
            higher = tl.maximum(peak, tl.max(scores, 1) * rate)
            weights, shrink = tl.exp2(scores * rate - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * shrink + tl.sum(weights, 1)
            vs = _tile(v, at, group, tokens, S.groups, S.step, S)
            result = dot(convert(weights, vs.dtype), vs, result * shrink[:, None])
    blind, queries = total == 0, start + tl.arange(0, S.kept)
    pointers, exists = _place(out, start, head, tokens, S.heads, S.kept, S)
    store(pointers, result * tl.where(blind, 0, 1 / total)[:, None], exists)
    logsumexp = tl.where(blind, 0, (peak + tl.log2(total)) / LOG2_E)
    tl.store(totals + tl.cast(head, tl.int64) * tokens + queries, logsumexp, queries < tokens)


@triton.jit
def query_gradients(
    for_q: tl.tensor, shifts: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, spans: tl.tensor, out: tl.tensor,
    totals: tl.tensor, grad: tl.tensor, scale: tl.tensor, tokens: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `shifts`, each query's sum of out * grad, for `key_gradients`."""
    head, rate = tl.program_id(0) % S.heads, _rate(scale, S)
    start, group = _own_tile(spans, tl.program_id(0) // S.heads, tokens, QUERY_ORDER, S), head // (S.heads // S.groups)
    walk, queries = _keys_of(spans, start, tokens, S), start + tl.arange(0, S.kept)
    qs = _tile(q, start, head, tokens, S.heads, S.kept, S)
    grads = _tile(grad, start, head, tokens, S.heads, S.kept, S)
    outs = _tile(out, start, head, tokens, S.heads, S.kept, S)
    shift = tl.sum(convert(outs, tl.float32) * convert(grads, tl.float32), 1)
    tl.store(shifts + tl.cast(head, tl.int64) * tokens + queries, shift, queries < tokens)
    total, result = _row(totals, head, queries, tokens, S) * LOG2_E, tl.zeros((S.kept, S.columns), tl.float32)
    for masked in tl.static_range(2):
        for step in tl.range(_count(walk, masked), num_stages=S.stages):
            at = _start_of(walk, step, masked, S)
            ks, vs = _tile(k, at, group, tokens, S.groups, S.step, S), _tile(v, at, group, tokens, S.groups, S.step, S)
            products = _products(qs, ks, scale, S)
            weights = tl.exp2(_masked(products, spans, start, at, tokens, masked, S) * rate - total[:, None])
            slopes = weights * (dot(grads, tl.trans(vs), None) - shift[:, None])
            if S.softcap > 0:
                slopes *= 1 - products * products
            result = dot(convert(slopes, ks.dtype), ks, result)
    pointers, exists = _place(for_q, start, head, tokens, S.heads, S.kept, S)
    store(pointers, result * tl.cast(scale, tl.float32), exists)


@triton.jit
def _key_tile(
    for_k: tl.tensor,
    for_v: tl.tensor,
    inputs: tl.tuple,
    number: tl.tensor,
    scale: tl.tensor,
    tokens: int,
    S: tl.constexpr,
) -> None:
    q, k, v, spans, totals, shifts, grad = inputs
    group, rate = number % S.groups, _rate(scale, S)
    start = _own_tile(spans, number // S.groups, tokens, KEY_ORDER, S)
    keys = start + tl.arange(0, S.kept)
    stops = tl.minimum(_row(spans, STOP, keys, tokens, S), tokens)
    walk = _walk(start, start + S.kept, tl.min(stops, 0), tl.maximum(tl.max(stops, 0), start), S)
    ks = _tile(k, start, group, tokens, S.groups, S.kept, S)
    vs = _tile(v, start, group, tokens, S.groups, S.kept, S)
    by_k, by_v = tl.zeros((S.kept, S.columns), tl.float32), tl.zeros((S.kept, S.columns), tl.float32)
    sharing: tl.constexpr = S.heads // S.groups
    for masked in tl.static_range(2):
        for step in tl.range(_count(walk, masked) * sharing, num_stages=S.stages):
            at = _start_of(walk, step // sharing, masked, S)
            head = group * sharing + tl.cast(step, tl.int32) % sharing
            queries, qs = at + tl.arange(0, S.step), _tile(q, at, head, tokens, S.heads, S.step, S)
            grads = _tile(grad, at, head, tokens, S.heads, S.step, S)
            total = _row(totals, head, queries, tokens, S) * LOG2_E
            products = _products(ks, qs, scale, S)
            weights = tl.exp2(products * rate - total[None, :])
            if masked:
                weights = tl.where(
                    (keys[:, None] <= queries[None, :]) & (queries[None, :] < stops[:, None]), weights, 0
                )
            if for_v is not None:
                by_v = dot(convert(weights, grads.dtype), grads, by_v)
            if for_k is not None:
                slopes = weights * (dot(vs, tl.trans(grads), None) - _row(shifts, head, queries, tokens, S)[None, :])
                if S.softcap > 0:
                    slopes *= 1 - products * products
                by_k = dot(convert(slopes, qs.dtype), qs, by_k)
    if for_k is not None:
        pointers, exists = _place(for_k, start, group, tokens, S.groups, S.kept, S)
        store(pointers, by_k * tl.cast(scale, tl.float32), exists)
    if for_v is not None:
        pointers, exists = _place(for_v, start, group, tokens, S.groups, S.kept, S)
        store(pointers, by_v, exists)


@triton.jit
def key_gradients(
    for_k: tl.tensor, for_v: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, spans: tl.tensor, totals: tl.tensor,
    shifts: tl.tensor, grad: tl.tensor, scale: tl.tensor, tokens: int, S: tl.constexpr,
) -> None:  # fmt: skip
    inputs, program = (q, k, v, spans, totals, shifts, grad), tl.program_id(0)
    if not S.apart:
        _key_tile(for_k, for_v, inputs, program, scale, tokens, S)
    elif program % 2 == 0:
        _key_tile(for_k, None, inputs, program // 2, scale, tokens, S)
    else:
        _key_tile(None, for_v, inputs, program // 2, scale, tokens, S)


# For 16-bit heads up to each width, measured on an H100.
FASTEST = {
    "attend": {64: Tiles(64, 64, 4, 2, 128), 128: Tiles(64, 64, 4, 3), 256: Tiles(128, 64, 8, 2)},
    "query_gradients": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 2), 256: Tiles(128, 32, 8, 3)},
    "key_gradients": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 2), 256: Tiles(64, 64, 4, 2, apart=True)},
}
# For float32, and for GPUs with less shared memory.
SMALLER = (Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 2), Tiles(16, 16, 4, 1))


def _candidates(kernel: Any, q: Tensor, columns: int) -> list[Tiles]:
    if q.dtype == torch.float32:
        return list(SMALLER if INTERPRETING else SMALLER[1 + (columns > 128) :])  # larger ones compile for minutes
    fastest = FASTEST[kernel.__name__][max(64, columns)]
    fits = columns <= 128 or gpu.info(q.device).max_shared >= 160 << 10
    return [*[fastest] * fits, *SMALLER[columns > 128 :]]


def _prepare(
    kernel: Any, examples: list[Any], q: Tensor, k: Tensor, softcap: float | None, tiles: Tiles | None = None
) -> Launch:
    (tokens, heads, dim), groups = q.shape, k.shape[1]
    columns = max(16, ceil_power_of_2(dim))
    if tiles is None:
        *larger, tiles = _candidates(kernel, q, columns)
        for each in larger:
            with contextlib.suppress(CannotLaunch):
                return _prepare(kernel, examples, q, k, softcap, each)
    even = tokens % layout.BLOCK == 0 and dim == columns
    sizes = {"heads": heads, "groups": groups, "dim": dim, "columns": columns}
    shape = Constants(**sizes, even=even, softcap=float(softcap or 0), **tiles._asdict())
    across = groups * (1 + tiles.apart) if kernel is key_gradients else heads
    programs = ceil_div(tokens, layout.BLOCK) * (layout.BLOCK // tiles.kept) * across
    options: dict[str, Any] = {"warps": tiles.warps, "max_registers": tiles.registers}
    return prepare(kernel, q.device, programs, examples, tokens=tokens, S=shape, **options)


def plan_forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None
) -> Callable[..., Any]:
    new_out, new_totals = allocator(q.device, q.shape, q.dtype), allocator(q.device, q.shape[1::-1], torch.float32)
    launch = _prepare(attend, [q.dtype, torch.float32, q, k, v, spans, float(scale)], q, k, softcap)

    def run(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: Any) -> tuple[Tensor, Tensor]:
        launch(out := new_out(), totals := new_totals(), q, k, v, spans, float(scale))
        return out, totals

    return run


def plan_backward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, totals: Tensor, grad: Tensor, scale: float,
    softcap: float | None,
) -> Callable[..., Any]:  # fmt: skip
    new_q, new_k, new_shifts = (allocator(q.device, each.shape, each.dtype) for each in (q, k, totals))
    wide, amount = torch.float32, float(scale)
    by_query = _prepare(query_gradients, [q.dtype, wide, q, k, v, spans, out, totals, grad, amount], q, k, softcap)
    by_key = _prepare(key_gradients, [q.dtype, q.dtype, q, k, v, spans, totals, wide, grad, amount], q, k, softcap)

    def run(
        q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, totals: Tensor, grad: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        for_q, for_k, for_v, shifts = new_q(), new_k(), new_k(), new_shifts()
        by_query(for_q, shifts, q, k, v, spans, out, totals, grad, amount)
        by_key(for_k, for_v, q, k, v, spans, totals, shifts, grad, amount)
        return for_q, for_k, for_v

    return run
