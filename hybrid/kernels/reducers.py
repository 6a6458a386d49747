"""What each reduction keeps, and how. The kernels in reduce.py do the walking.

A State is three tensors (a, b, c), of which most reductions leave some unused, and the compiler drops those:

    sum, mean   a: the sum
    amax, amin  a: the largest (amin negates its input and its result)
    argmax      a: the largest, c: its index
    logsumexp   a: the largest, b: the sum of exp(x - a)
    var         a: the mean, b: the sum of squared deviations, c: the count
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hybrid.kernels.numeric import INF, add_up, divide, exp, flushed_exp, largest, maximum


class State(NamedTuple):
    a: tl.tensor
    b: tl.tensor
    c: tl.tensor


class Loaded(NamedTuple):
    """One element for each lane."""

    x: tl.tensor
    exists: tl.tensor
    column: tl.tensor


@triton.jit
def nothing(index: tl.tensor, KIND: tl.constexpr, COMPUTE: tl.constexpr) -> State:
    """The state of no elements. Lanes that stay so lose ties by `index`."""
    zero = tl.zeros(index.shape, COMPUTE)
    if KIND == "sum" or KIND == "mean" or KIND == "var":
        a, c = zero, tl.zeros_like(index)
    else:
        a, c = zero - INF, index
    return State(a, zero, c)


@triton.jit
def absorb(state: State, parts: tl.tuple, KIND: tl.constexpr, PRECISE: tl.constexpr) -> State:
    """Each lane takes in one element of each part, which is a Loaded."""
    a, b, c = state
    if KIND == "sum" or KIND == "mean":
        a += add_up([tl.where(part.exists, part.x, 0) for part in parts])
    elif KIND == "var":  # two passes over the parts, then Chan's merge
        count = add_up([part.exists.to(c.dtype) for part in parts])
        mean = add_up([tl.where(part.exists, part.x, 0) for part in parts]) * (1 / tl.maximum(count, 1).to(a.dtype))
        spread = add_up([tl.where(part.exists, (part.x - mean) * (part.x - mean), 0) for part in parts])
        share, distance = count.to(a.dtype) / tl.maximum(c + count, 1).to(a.dtype), mean - a
        a, b, c = a + distance * share, b + (spread + distance * share * c.to(a.dtype) * distance), c + count
    else:
        xs, before = [tl.where(part.exists, part.x, -INF) for part in parts], a
        for part in tl.static_range(len(parts)):
            if KIND == "argmax":
                c = tl.where(~(xs[part] <= a) & (a == a), parts[part].column, c)  # the first NaN wins
            a = maximum(a, xs[part])
        if KIND == "logsumexp":
            shift = _finite(a)
            b = b * flushed_exp(before - shift, PRECISE) + add_up([flushed_exp(x - shift, PRECISE) for x in xs])
    return State(a, b, c)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(peak) == INF, 0, peak)


@triton.jit
def _careful_sum(terms: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Equal terms round the same way at every level of a tree, so long sums of them get float64."""
    if PRECISE and terms.shape[1] > 32:
        total = tl.sum(terms.to(tl.float64), 1).to(terms.dtype)
    else:
        total = tl.sum(terms, 1)
    return total


@triton.jit
def collapse(state: State, KIND: tl.constexpr, PRECISE: tl.constexpr) -> State:
    """One state for each row of lanes."""
    a, b, c = state
    if KIND == "sum" or KIND == "mean":
        whole = tl.sum(a, 1)
        rest, counter = whole, tl.zeros(whole.shape, c.dtype)
    elif KIND == "var":
        counter, weight = tl.sum(c, 1), c.to(a.dtype)
        whole = tl.sum(a * weight, 1) / counter.to(a.dtype)
        distance = tl.where(c > 0, a - whole[:, None], 0)
        rest = _careful_sum(b + weight * distance * distance, PRECISE)
    else:
        whole = largest(a, 1)
        rest, counter = whole, tl.zeros(whole.shape, c.dtype)
        if KIND == "argmax":
            beyond: tl.constexpr = (1 << c.dtype.primitive_bitwidth - 1) - 1
            counter = tl.min(tl.where((a == whole[:, None]) | (a != a), c, beyond), 1)
        if KIND == "logsumexp":
            rest = _careful_sum(b * exp(a - _finite(whole)[:, None], PRECISE), PRECISE)
    return State(whole, rest, counter)


@triton.jit
def finish(state: State, divisor: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    a, b, c = state
    if KIND == "mean":
        result = divide(a, tl.full(a.shape, divisor, a.dtype))
    elif KIND == "var":
        result = divide(b, tl.full(a.shape, divisor, a.dtype))
    elif KIND == "logsumexp":
        result = a + tl.log(b)
    elif KIND == "argmax":
        result = c
    elif KIND == "amin":
        result = a * -1
    else:
        result = a
    return result
