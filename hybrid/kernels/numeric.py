"""Types and device functions that every kernel shares. All that differs in Triton's interpreter is here."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from hybrid.core.dispatch import interpreting
from hybrid.runtime.strides import Strides, fits_32_bits

INTERPRETING = tl.constexpr(interpreting())
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))


class Steps(NamedTuple):
    """The strides of an operand that a kernel sees as a matrix. Its rows are a Walk."""

    column: int
    rows: Strides


def index_type(shape: Sequence[int], strides: Sequence[Strides]) -> Any:
    return tl.int32 if fits_32_bits(shape, strides) else tl.int64


def compute_type(*dtypes: torch.dtype) -> Any:
    return tl.float64 if torch.float64 in dtypes else tl.float32


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the `index`-th elements of a Walk lie."""
    total = 0
    for dim in tl.static_range(len(sizes) - 1):
        total += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return total + index * strides[len(sizes) - 1]


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A cast by torch's rules: the 16-bit floats go through float32, and unsigned bytes wrap."""
    if x.dtype == DTYPE:
        result = x
    elif x.dtype == tl.bfloat16 or x.dtype == tl.float16:
        result = _from_wide(x.to(tl.float32), DTYPE)
    else:
        result = _from_wide(x, DTYPE)
    return result


@triton.jit
def _from_wide(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.int1 == DTYPE:
        result = x != 0
    elif tl.bfloat16 == DTYPE and INTERPRETING:  # its own cast does not round to nearest even
        wide = x.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide == wide, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif tl.bfloat16 == DTYPE or tl.float16 == DTYPE:
        result = x.to(tl.float32).to(DTYPE)
    elif tl.uint8 == DTYPE:
        result = x.to(tl.int64).to(DTYPE)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, convert(values, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # it has no products of bfloat16
        result = tl.dot(convert(a, tl.float32), convert(b, tl.float32), total)
    elif a.dtype == tl.float32:  # three products of split values: as accurate as float32's, in a quarter of the time
        result = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The fast form loses |x| ulps of float32, which a 16-bit result cannot show."""
    if PRECISE and not INTERPRETING:
        result = libdevice.exp(x)
    else:
        result = tl.exp(x)
    return result


@triton.jit
def flushed_exp(x: tl.tensor, PRECISE: tl.constexpr, DOUBLINGS: tl.constexpr = 0) -> tl.tensor:
    """exp(x) * 2^DOUBLINGS, where a subnormal result may be 0. That saves the fast form three instructions of five."""
    if PRECISE or INTERPRETING or x.dtype == tl.float64:
        result = exp(x, PRECISE) * 2.0**DOUBLINGS
    else:
        power = x * LOG2_E + DOUBLINGS if DOUBLINGS else x * LOG2_E
        result = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [power], tl.float32, True, 1)
    return result


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The fast form is off by an ulp of 1, which is many ulps of a small result."""
    if not PRECISE:
        result = 1 - 2 / (tl.exp(2 * x) + 1)
    elif INTERPRETING:  # it has no libdevice; this is Kahan's expm1
        twice = 2 * tl.where(tl.abs(x) > 20, tl.where(x < 0, -20, 20), x).to(tl.float64)
        power = tl.exp(twice)
        rise = tl.where(power == 1, twice, (power - 1) * (twice / tl.log(power)))
        result = (rise / (rise + 2)).to(x.dtype)
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x * y, which the compiler may not fuse with a sum that follows."""
    if INTERPRETING:
        result = x * y
    else:
        result = libdevice.mul_rn(x, y)
    return result


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, which float32's `/` is not."""
    if y.dtype == tl.float32:
        result = tl.div_rn(tl.cast(x, tl.float32), y)
    else:
        result = x / y
    return result


@triton.jit
def inverse_root(x: tl.tensor) -> tl.tensor:
    """Once for each row, so it may as well be exact."""
    if x.dtype == tl.float32:
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return divide(tl.full(x.shape, 1, x.dtype), root)


@triton.jit
def add_up(terms: tl.tuple) -> tl.tensor:
    total = terms[0]
    for term in tl.static_range(1, len(terms)):
        total += terms[term]
    return total


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN wins, as in torch."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`maximum` along an axis."""
    if INTERPRETING:  # it runs other reductions than its own an element at a time
        result = tl.max(tl.where(x == x, x, 0), AXIS) + tl.sum(tl.where(x == x, 0, x), AXIS)
    else:
        result = tl.reduce(x, AXIS, maximum)
    return result
