"""The stochastic rounding of rounding.py, as device functions."""

import triton
import triton.language as tl

from hybrid.kernels.numeric import store
from hybrid.optim import rounding

_GOLDEN = tl.constexpr(rounding.GOLDEN)
_FIRST, _SECOND = map(tl.constexpr, rounding.MULTIPLIERS)
_SMALLEST_NORMAL_HALF = tl.constexpr(rounding.SMALLEST_NORMAL_HALF)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _FIRST
    x = (x ^ x >> 13) * _SECOND
    return x ^ x >> 16


@triton.jit
def step_key(seed: tl.tensor, count: tl.tensor) -> tl.tensor:
    return _mix(count.to(tl.uint32) * _GOLDEN + seed.to(tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def draws(key: tl.tensor, places: tl.tensor) -> tuple:
    """16 bits each for the weight, the mean and the square. Philox would take longer than the step's loads do."""
    noise = _mix(places.to(tl.uint32) ^ key.to(tl.uint32, bitcast=True))
    return noise >> 16, noise & 0xFFFF, noise * _GOLDEN >> 16


@triton.jit
def _carry_and_cut(x: tl.tensor, draw: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """The chance of a carry is the share of a unit that the dropped bits held. It could turn NaN into a number."""
    bits = x.to(tl.uint32, bitcast=True) + (draw >> 16 - DROPPED)
    return tl.where(x == x, (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True), x)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, draw: tl.tensor) -> None:
    """To nearest without a `draw`, and into more than 16 bits."""
    if draw is not None:
        if pointers.dtype.element_ty == tl.bfloat16:
            values = _carry_and_cut(values.to(tl.float32), draw, 16)
        elif pointers.dtype.element_ty == tl.float16:
            values = values.to(tl.float32)
            lift = tl.where(tl.abs(values) < _SMALLEST_NORMAL_HALF, _SMALLEST_NORMAL_HALF, 0.0)
            lift = tl.where(values < 0, -lift, lift)
            values = _carry_and_cut(values + lift, draw, 13) - lift
    store(pointers, values, mask)
