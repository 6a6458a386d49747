"""A program takes some heads of q, of k or of v. It holds each head as the two halves that rope pairs.

Rope turns the first `S.turned` pairs. The columns after those are paired among themselves, and pass through.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, Launch, prepare
from hybrid.kernels.numeric import compute_type, convert, inverse_root, store
from hybrid.runtime.strides import accumulator, allocator, ceil_div, ceil_power_of_2

PAIRS = 1024  # a tile
SUMMING_TILES = 8  # a program that sums a weight's gradient, since a sum across its warps is slow
Optional = Tensor | None


class Places(NamedTuple):
    """Where a tile's first halves lie, or with interleaved pairs, both halves."""

    joined: tl.tensor
    own: tl.tensor  # in q, k or v
    angle: tl.tensor
    exists: tl.tensor


@triton.jit
def _columns(S: tl.constexpr) -> tl.tuple:
    """The columns of a head that `Places` point at, which of them exist, and which turn."""
    if S.interleaved:
        column = tl.arange(0, 2 * S.columns)[None, :]
        exists, turns = column < 2 * S.half, column < 2 * S.turned
    else:
        column = tl.arange(0, S.columns)[None, :]
        exists, turns = column < S.half, column < S.turned
        if S.turned < S.half:
            column = tl.where(turns, column, column + S.turned)
    return column, exists, turns


@triton.jit
def _second(pointers: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From the first halves to the second, unless they are interleaved."""
    if S.turned < S.half:
        pointers += tl.where(_columns(S)[2], S.turned, S.half - S.turned)
    else:
        pointers += S.half
    return pointers


@triton.jit
def _places(tile: tl.tensor, tokens: int, BEFORE: tl.constexpr, HEADS: tl.constexpr, S: tl.constexpr) -> Places:
    """For a part with `HEADS` heads, of which `BEFORE` others come first in the joined row."""
    row = (tile * S.rows + tl.arange(0, S.rows))[:, None]
    column, exists, _ = _columns(S)
    token, head = (row // HEADS).to(tl.int64), row % HEADS
    joined = (token * (S.heads + 2 * S.groups) + BEFORE + head) * (2 * S.half) + column
    own, angle = row.to(tl.int64) * (2 * S.half) + column, token * (2 * S.turned) + column
    return Places(joined, own, angle, (token < tokens) & exists)


@triton.jit
def _load(pointers: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tuple:
    first = convert(tl.load(pointers, exists, 0), S.compute)
    if S.interleaved:
        first, second = tl.split(tl.reshape(first, (first.shape[0], S.columns, 2)))
    else:
        second = convert(tl.load(_second(pointers, S), exists, 0), S.compute)
    return first, second


@triton.jit
def _store(pointers: tl.tensor, halves: tl.tuple, exists: tl.tensor, S: tl.constexpr) -> None:
    if S.interleaved:
        store(pointers, tl.interleave(halves[0], halves[1]), exists)
    else:
        store(pointers, halves[0], exists)
        store(_second(pointers, S), halves[1], exists)


@triton.jit
def _weights(weight: tl.tensor, S: tl.constexpr) -> tl.tuple:
    column, exists, _ = _columns(S)
    return _load(weight + column, exists, S)


@triton.jit
def _angles(cos: tl.tensor, sin: tl.tensor, at: Places, S: tl.constexpr) -> tl.tuple:
    turns = at.exists
    if S.turned < S.half:
        turns &= _columns(S)[2]
    return _load(cos + at.angle, turns, S), _load(sin + at.angle, turns, S)


@triton.jit
def _where_turned(turned: tl.tuple, still: tl.tuple, S: tl.constexpr) -> tl.tuple:
    if S.turned < S.half:
        turns = tl.arange(0, S.columns)[None, :] < S.turned
        turned = tl.where(turns, turned[0], still[0]), tl.where(turns, turned[1], still[1])
    return turned


@triton.jit
def _normed(x1: tl.tensor, x2: tl.tensor, eps: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.interleaved:
        exists = tl.max(exists.to(tl.int32), 1, keep_dims=True) > 0
    mean = tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * S.half)
    scale = tl.where(exists, inverse_root(mean + tl.cast(eps, S.compute)), 0)
    return x1 * scale, x2 * scale, scale


@triton.jit
def _rotate(out: tl.tensor, weight: tl.tensor, inputs: tl.tuple, at: Places, S: tl.constexpr) -> None:
    joined, cos, sin, eps = inputs
    x1, x2 = _load(joined + at.joined, at.exists, S)
    if cos is not None:
        cosines, sines = _angles(cos, sin, at, S)
    if weight is not None:
        w1, w2 = _weights(weight, S)
        x1, x2, _ = _normed(x1, x2, eps, at.exists, S)
        x1, x2 = x1 * w1, x2 * w2
    pointers = out + at.own
    if cos is not None:
        x1, x2 = _where_turned((x1 * cosines[0] - x2 * sines[0], x2 * cosines[1] + x1 * sines[1]), (x1, x2), S)
    _store(pointers, (x1, x2), at.exists, S)


@triton.jit(do_not_specialize=["tokens"])
def split_heads(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, joined: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor,
    k_weight: tl.tensor, eps: tl.tensor, tokens: int, S: tl.constexpr,
) -> None:  # fmt: skip
    tile, q_tiles, k_tiles = tl.program_id(0), tl.cdiv(tokens * S.heads, S.rows), tl.cdiv(tokens * S.groups, S.rows)
    if tile < q_tiles:
        _rotate(q, q_weight, (joined, cos, sin, eps), _places(tile, tokens, 0, S.heads, S), S)
    elif tile < q_tiles + k_tiles:
        _rotate(k, k_weight, (joined, cos, sin, eps), _places(tile - q_tiles, tokens, S.heads, S.groups, S), S)
    else:
        at = _places(tile - q_tiles - k_tiles, tokens, S.heads + S.groups, S.groups, S)
        _store(v + at.own, _load(joined + at.joined, at.exists, S), at.exists, S)


@triton.jit
def _rotate_back(
    out: tl.tensor, shares: tl.tensor, grad: tl.tensor, weight: tl.tensor, inputs: tl.tuple, first: tl.tensor,
    BEFORE: tl.constexpr, HEADS: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    joined, cos, sin, eps, tokens = inputs
    share1, share2 = tl.zeros((S.rows, S.columns), S.compute), tl.zeros((S.rows, S.columns), S.compute)
    for tile in range(S.tiles):
        at = _places(first + tile, tokens, BEFORE, HEADS, S)
        g1, g2 = _load(grad + at.own, at.exists, S)
        if cos is not None:
            cosines, sines = _angles(cos, sin, at, S)
            g1, g2 = _where_turned((g1 * cosines[0] + g2 * sines[1], g2 * cosines[1] - g1 * sines[0]), (g1, g2), S)
        if joined is not None:
            x1, x2 = _load(joined + at.joined, at.exists, S)
            x1, x2, scale = _normed(x1, x2, eps, at.exists, S)
            share1, share2 = share1 + g1 * x1, share2 + g2 * x2
            w1, w2 = _weights(weight, S)
            g1, g2 = g1 * w1, g2 * w2
            slope = tl.sum(g1 * x1 + g2 * x2, 1, keep_dims=True) / (2 * S.half)
            g1, g2 = (g1 - x1 * slope) * scale, (g2 - x2 * slope) * scale
        _store(out + at.joined, (g1, g2), at.exists, S)
    if shares is not None:
        column, own = tl.arange(0, S.columns), shares + tl.program_id(0).to(tl.int64) * (2 * S.half)
        if S.interleaved or S.turned < S.half:
            paired, exists, _ = _columns(S)
            _store(own + paired, (tl.sum(share1, 0)[None, :], tl.sum(share2, 0)[None, :]), exists, S)
        else:
            _store(own + column, (tl.sum(share1, 0), tl.sum(share2, 0)), column < S.half, S)


@triton.jit(do_not_specialize=["tokens"])
def join_heads(
    out: tl.tensor, shares: tl.tensor, for_q: tl.tensor, for_k: tl.tensor, for_v: tl.tensor, joined: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor, tokens: int,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` gets each program's part of a weight's gradient."""
    first, inputs = tl.program_id(0) * S.tiles, (joined, cos, sin, eps, tokens)
    q_tiles = tl.cdiv(tokens * S.heads, S.rows * S.tiles) * S.tiles
    k_tiles = tl.cdiv(tokens * S.groups, S.rows * S.tiles) * S.tiles
    if first < q_tiles:
        _rotate_back(out, shares, for_q, q_weight, inputs, first, 0, S.heads, S)
    elif first < q_tiles + k_tiles:
        _rotate_back(out, shares, for_k, k_weight, inputs, first - q_tiles, S.heads, S.groups, S)
    else:
        for tile in tl.static_range(S.tiles):
            at = _places(first + tile - q_tiles - k_tiles, tokens, S.heads + S.groups, S.groups, S)
            _store(out + at.joined, _load(for_v + at.own, at.exists, S), at.exists, S)


def _prepare(
    kernel: Any, examples: list[Any], like: Tensor, sizes: Sequence[int], cos: Optional, interleaved: bool, tiles: int
) -> tuple[Launch, int, int]:
    """The launch, and how many programs q and k each have. `like` has a row for each token."""
    tokens, (heads, groups, dim) = len(like), sizes
    columns, turned = ceil_power_of_2(dim // 2), (dim if cos is None else cos.shape[1]) // 2
    rows = PAIRS // columns
    of_q, of_k = ceil_div(tokens * heads, rows * tiles), ceil_div(tokens * groups, rows * tiles)
    head = {"half": dim // 2, "turned": turned, "interleaved": interleaved, "compute": compute_type(like.dtype)}
    shape = Constants(heads=heads, groups=groups, rows=rows, columns=columns, tiles=tiles, **head)
    return prepare(kernel, like.device, of_q + 2 * of_k, examples, tokens=tokens, S=shape), of_q, of_k


def plan_forward(
    joined: Tensor, cos: Optional, sin: Optional, q_weight: Optional, k_weight: Optional, groups: int, eps: float,
    dim: int, interleaved: bool,
) -> Callable[..., Any]:  # fmt: skip
    tokens, heads, eps = len(joined), joined.shape[1] // dim - 2 * groups, float(eps)
    examples = [*[joined.dtype] * 3, joined, cos, sin, q_weight, k_weight, eps]
    launch, _, _ = _prepare(split_heads, examples, joined, (heads, groups, dim), cos, interleaved, 1)
    new_q, new_k = (allocator(joined.device, [tokens, count, dim], joined.dtype) for count in (heads, groups))

    def run(joined: Tensor, cos: Optional, sin: Optional, q_weight: Optional, k_weight: Optional, *options: Any) -> Any:
        launch(q := new_q(), k := new_k(), v := new_k(), joined, cos, sin, q_weight, k_weight, eps)
        return q, k, v

    return run


def plan_backward(
    for_q: Tensor, for_k: Tensor, for_v: Tensor, joined: Optional, cos: Optional, sin: Optional, q_weight: Optional,
    k_weight: Optional, eps: float, by_weights: bool, interleaved: bool,
) -> Callable[..., Any]:  # fmt: skip
    (tokens, heads, dim), groups, eps, wide = for_q.shape, for_k.shape[1], float(eps), accumulator(for_q.dtype)
    examples = [for_q.dtype, wide if by_weights else None, for_q, for_k, for_v, joined, cos, sin, q_weight, k_weight]
    tiles = SUMMING_TILES if by_weights else 1
    launch, of_q, of_k = _prepare(join_heads, [*examples, eps], for_q, (heads, groups, dim), cos, interleaved, tiles)
    new_out = allocator(for_q.device, [tokens, (heads + 2 * groups) * dim], for_q.dtype)
    new_shares = allocator(for_q.device, [of_q + of_k, dim], wide)

    def run(*args: Any) -> Any:
        out, shares = new_out(), new_shares() if by_weights else None
        launch(out, shares, *args[:-3], eps)
        return out if shares is None else (out, shares[:of_q].sum(0), shares[of_q:].sum(0))

    return run
