"""Means under a softmax, such as entropy, in one pass over the logits.

Each lane of a row keeps its largest logit so far, the total of exp(logit - largest), and moments: sums of those terms
times values. The values are measured from the largest logits too, so that large logits cost them no digits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hybrid.kernels.numeric import INF, add_up, exp, largest, maximum


class Move(NamedTuple):
    """From the lanes' old peaks to new ones."""

    peak: tl.tensor
    origin: tl.tensor  # the peak, or 0 for an infinite one
    carry: tl.tensor  # the factor of the old terms
    drift: tl.tensor  # what the old logits gain, measured from the new origin


@triton.jit
def weighted(probability: tl.tensor, value: tl.tensor) -> tl.tensor:
    """An impossible class counts for nothing, though its log is infinite."""
    return tl.where(probability == 0, 0, probability * value)


@triton.jit
def _move(old: tl.tensor, new: tl.tensor, PRECISE: tl.constexpr) -> Move:
    origin = tl.where(tl.abs(new) == INF, 0, new)
    return Move(new, origin, exp(old - origin, PRECISE), tl.where(tl.abs(old) == INF, 0, old) - origin)


@triton.jit
def meet(peak: tl.tensor, xs: tl.tuple, PRECISE: tl.constexpr) -> Move:
    """Each lane meets one logit of each part."""
    new = peak
    for part in tl.static_range(len(xs)):
        new = maximum(new, xs[part])
    return _move(peak, new, PRECISE)


@triton.jit
def gather(peak: tl.tensor, PRECISE: tl.constexpr) -> Move:
    """All lanes move to their row's peak."""
    return _move(peak, largest(peak, 1)[:, None], PRECISE)


@triton.jit
def add_moment(
    moment: tl.tensor, total: tl.tensor, carry: tl.tensor, drift: tl.tensor, terms: tl.tuple, values: tl.tuple
) -> tl.tensor:
    """`total` is that of the old terms, whose values gain `drift`."""
    moment = weighted(carry, moment + weighted(total, drift))
    for part in tl.static_range(len(terms)):
        moment += weighted(terms[part], values[part])
    return moment


@triton.jit
def add_total(total: tl.tensor, carry: tl.tensor, terms: tl.tuple) -> tl.tensor:
    return total * carry + add_up(terms)


@triton.jit
def across_lanes(values: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The rows' sums. What follows once for each row subtracts near numbers, so it may as well have float64."""
    if PRECISE:
        result = tl.sum(values.to(tl.float64), 1)
    else:
        result = tl.sum(values, 1)
    return result


@triton.jit
def row_total(total: tl.tensor, move: Move, PRECISE: tl.constexpr) -> tl.tuple:
    """After `gather`: each row's peak and total. An infinite peak gives NaN, as in torch's log_softmax."""
    peak = tl.sum(move.peak, 1)
    return peak, tl.where(tl.abs(peak) == INF, float("nan"), across_lanes(total * move.carry, PRECISE))


@triton.jit
def row_moment(
    moment: tl.tensor, total: tl.tensor, carry: tl.tensor, drift: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    return across_lanes(weighted(carry, moment + weighted(total, drift)), PRECISE)


@triton.jit
def store_statistics(out: tl.tensor, row: tl.tensor, rows: int, results: tl.tuple) -> None:
    for which in tl.static_range(len(results)):
        tl.store(out + tl.cast(rows, tl.int64) * which + row, results[which].to(out.dtype.element_ty), row < rows)


@triton.jit
def statistic(statistics: tl.tensor, WHICH: tl.constexpr, row: tl.tensor, rows: int, pitch: int) -> tl.tensor:
    """As a column."""
    return tl.load(statistics + tl.cast(pitch, tl.int64) * WHICH + row, row < rows, 0)[:, None]
