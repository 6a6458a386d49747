"""exp, log and their relatives, in float32 and float64.

An op on 16-bit floats takes the hardware's approximations, which it needs to keep up with memory.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch

from hybrid.emit.values import Value


class _Format(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    ln2_high: float  # it ends in zero bits, so its product with any exponent is exact
    ln2_low: float
    sqrt_half_bits: int
    exp_lowest: float  # below it, exp is 0
    exp_highest: float  # above it, exp is inf
    exp_degree: int  # of Taylor's series for |r| <= ln 2 / 2
    atanh_terms: int  # for s^2 < 0.0295
    # Chebyshev fits, highest power first: erf(x) / x - 1 in x^2 up to 1; from there to erf_end, where erf rounds
    # to 1, erfc(x) exp(x^2) in 4 / (2 + x) - 1.
    erf_near: tuple[float, ...]
    erf_far: tuple[float, ...]
    erf_end: float


_FORMATS = {
    torch.float32: _Format(
        torch.int32, 23, 127, 0.693145751953125, 1.4286068203094173e-06, 0x3F3504F3, -104.0, 89.0, 7, 4,
        (7.87587506e-05, -0.000801686429, 0.00518908742, -0.026854212, 0.112835947, -0.376126267, 0.128379166),
        (-0.000837975439, -0.00681114013, 0.00373237176, 0.0789683061, 0.241658202, 0.42718599, 0.255395676),
        4.0,
    ),
    torch.float64: _Format(
        torch.int64, 52, 1023, 0.6931471803691238, 1.9082149292705877e-10, 0x3FE6A09E667F3BCD, -746.0, 710.0, 13, 10,
        (
            5.957176147748911e-11, -1.1372848856791674e-09, 1.4659775274047436e-08, -1.6350312701054695e-07,
            1.6461000484121368e-06, -1.4925595266831182e-05, 0.0001205533111164271, -0.000854832698083379,
            0.0052239776248180145, -0.026866170645076792, 0.11283791670954879, -0.3761263890318375, 0.1283791670955126,
        ),
        (
            -1.1352571477273627e-06, -1.272567661840228e-06, 4.011749647325067e-06, -1.3058577122278017e-06,
            -1.3998283772784976e-05, 2.7562209161129353e-05, 2.7527175557227246e-05, -0.00017435947400205157,
            4.355558686575482e-05, 0.0009819769411038642, -0.00084714325299195, -0.006997461736971578,
            0.0037328924043978336, 0.07897858101570611, 0.24165819424246585, 0.4271858474139585, 0.25539567631050575,
        ),
        6.0,
    ),
}  # fmt: skip
# Minimax fits for float32: (tanh(x) - x) / x^3 in x^2 up to 1, and log2(erfc(x)) / x up to 4, for 19 bits of erf.
_TANH_NEAR = (-0.000358444098, 0.00230133924, -0.0079460748, 0.0214866383, -0.0538797968, 0.133323445, -0.333332954)
_LOG2_ERFC = (0.000231858866, -0.00403365315, 0.0313372187, -0.149845919, -0.918177444, -1.62791977)

_approximating = ContextVar("approximating", default=False)


@contextlib.contextmanager
def precision_for(dtype: torch.dtype) -> Iterator[None]:
    """Around the rule of an op with this dtype. For 16 bits, exp, tanh, erf and reciprocal are good to about 17."""
    token = _approximating.set(dtype in (torch.float16, torch.bfloat16))
    try:
        yield
    finally:
        _approximating.reset(token)


def _is_approximate(x: Value) -> bool:
    return x.dtype == torch.float32 and _approximating.get()


def quotient(x: Value, divisor: Value) -> Value:
    """For a finite `x` and a divisor from 1 to 2^126. The rare cases of `/` would double the time to assemble."""
    if x.dtype != torch.float32:
        return x / divisor
    inverse = _flushed("reciprocal", divisor)
    estimate = inverse if x.constant == 1 else x * inverse
    return estimate if _is_approximate(x) else (-divisor).fma(estimate, x).fma(inverse, estimate)


def reciprocal(x: Value) -> Value:
    return quotient(like(x, 1), x)


def _flushed(function: str, x: Value) -> Value:
    """One instruction, which takes subnormal numbers for 0. Keeping them costs three more."""
    return x.descriptor.compute(f"flushed_{function}", x.dtype, x)


def like(x: Value, number: float) -> Value:
    return x.descriptor.constant(number, x.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def _is_negative(x: Value) -> Value:
    """-0 is, too."""
    return x.view(_FORMATS[x.dtype].integer) < 0


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    integer = _FORMATS[x.dtype].integer
    return (x.view(integer) & torch.iinfo(integer).min | magnitude.view(integer)).view(x.dtype)


def _power_of_two(k: Value, dtype: torch.dtype) -> Value:
    return (k + _FORMATS[dtype].bias << _FORMATS[dtype].fraction_bits).view(dtype)


def _exp_parts(
    x: Value, lowest: float, low_part: Value | None = None, may_overflow: bool = True
) -> tuple[Value, Value]:
    """k and p, with exp(x + low_part) = 2^k (1 + p)."""
    form = _FORMATS[x.dtype]
    x = x.maximum(lowest).minimum(form.exp_highest) if may_overflow else x.maximum(lowest)
    rounder = 1.5 * 2**form.fraction_bits  # a sum with it keeps no fraction, and has the integer in its low bits
    shifted = x.fma(math.log2(math.e), rounder)
    k = shifted.view(form.integer) - (
        form.bias + form.fraction_bits << form.fraction_bits | 1 << form.fraction_bits - 1
    )
    steps = shifted - rounder
    r = steps.fma(-form.ln2_high, x)
    r = steps.fma(-form.ln2_low, r) if low_part is None else r + steps.fma(-form.ln2_low, low_part)
    rest = polynomial(r, [1 / math.factorial(n) for n in range(form.exp_degree, 1, -1)])
    return k, (r * r).fma(rest, r)


def exp(x: Value, low_part: Value | None = None) -> Value:
    if low_part is None and _is_approximate(x):
        return x.descriptor.compute("rough_exp2", x.dtype, x * math.log2(math.e))
    k, p = _exp_parts(x, _FORMATS[x.dtype].exp_lowest, low_part)
    half = k >> 1  # each half of 2^k is a normal number
    scale = _power_of_two(half, x.dtype)
    return p.fma(scale, scale) * _power_of_two(k - half, x.dtype)


def expm1(x: Value) -> Value:
    k, p = _exp_parts(x, -40.0)
    half_scale = _power_of_two(k - 1, x.dtype)
    return (k == 0).select((x == 0).select(x, p), half_scale.fma(p, half_scale - 0.5) * 2)


def _log_parts(x: Value) -> tuple[Value, Value, Value, Value]:
    """k, f, s and tail, with x = 2^k (1 + f), s = f / (2 + f), and log(1 + f) = 2 atanh(s) = 2 s + s tail."""
    form = _FORMATS[x.dtype]
    subnormal = x < torch.finfo(x.dtype).tiny
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).view(form.integer)
    exponent = bits - form.sqrt_half_bits >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).view(x.dtype) - 1
    s = quotient(f, 2 + f)
    square = s * s
    tail = square * polynomial(square, [2 / (2 * n + 1) for n in range(form.atanh_terms, 0, -1)])
    return subnormal.select(exponent - form.fraction_bits, exponent).to(torch.int32).to(x.dtype), f, s, tail


def _unless_special(x: Value, log_of_x: Value) -> Value:
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(log_of_x, special)


def log(x: Value) -> Value:
    form, (k, f, s, tail) = _FORMATS[x.dtype], _log_parts(x)
    # 2 s = f - s f: the exact f leads, and the rounded s only scales a correction.
    return _unless_special(x, k.fma(form.ln2_high, s.fma(tail - f, k * form.ln2_low) + f))


def log1p(x: Value) -> Value:
    total = 1 + x
    lost = ((total > 0) & (total < math.inf)).select((x - (total - 1)) / total, 0)
    return (total == 1).select(x, log(total) + lost)


def _log_in_two_parts(x: Value) -> tuple[Value, Value]:
    form, (k, f, s, tail) = _FORMATS[x.dtype], _log_parts(x)
    s_error = quotient((-s).fma(f, s.fma(-2, f)), 2 + f)
    whole, doubled = k * form.ln2_high, s * 2
    high = whole + doubled
    low = s.fma(tail, s_error.fma(2, k.fma(form.ln2_low, doubled - (high - whole))))
    total = high + low
    return _unless_special(x, total), low - (total - high)


def power(x: Value, y: Value) -> Value:
    """`y` may be wider than `x`."""
    wide, y = y, y.to(x.dtype) if y.dtype != x.dtype else y
    high, low = _log_in_two_parts(abs(x))  # y magnifies the log's error
    exponent = y * high
    in_range = abs(exponent) < -_FORMATS[x.dtype].exp_lowest
    rest = y.fma(low, y.fma(high, -exponent))
    if y.constant is not None and abs(y.constant) < 2**24:  # a Python float has digits that float32 drops
        rest = high.fma(y.constant - torch.tensor(y.constant, dtype=x.dtype, device="cpu").item(), rest)
    elif wide is not y:
        rest = high.fma((wide - y.to(wide.dtype)).to(x.dtype), rest)
    magnitude = exp(exponent, in_range.select(rest, 0))
    magnitude = ((y == 0) | (x == 1) | (x == -1) & (abs(y) == math.inf)).select(1, magnitude)
    is_whole = y.trunc() == y
    is_odd = is_whole & ((y * 0.5).trunc() * 2 != y)
    signed = (is_odd & _is_negative(x)).select(-magnitude, magnitude)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, signed)


def sigmoid(x: Value) -> Value:
    if _is_approximate(x):  # scaled, so that the last product makes the subnormal results
        return _flushed("reciprocal", _flushed("exp2", x.fma(-math.log2(math.e), -24)) + 2.0**-24) * 2.0**-24
    k, p = _exp_parts(-abs(x), _FORMATS[x.dtype].exp_lowest, may_overflow=False)
    scale = _power_of_two(k + 64, x.dtype)
    small = p.fma(scale, scale) * 2.0**-64
    return quotient((x < 0).select(small, 1), 1 + small)


def tanh(x: Value) -> Value:
    if x.dtype == torch.float64:
        grown = expm1((abs(x) * 2).minimum(40))
        is_large = grown > 2
        ratio = is_large.select(2, grown) / (grown + 2)
        return _with_sign_of(x, is_large.select(1 - ratio, ratio))
    # Near 0 a polynomial, since the difference would cancel.
    size, square = abs(x), x * x
    end, coefficients = (0.0625, (-1 / 3,)) if _is_approximate(x) else (1, _TANH_NEAR)
    near = size.fma(square * polynomial(square, coefficients), size)
    far = _flushed("reciprocal", _flushed("exp2", size * (2 * math.log2(math.e))) + 1).fma(-2, 1)
    return _with_sign_of(x, (size < end).select(near, far))


def erf(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    size = abs(x).minimum(form.erf_end)
    square = size * size
    if _is_approximate(x):
        end, near = 0.0625, size * square.fma(-2 / 3 / math.sqrt(math.pi), 2 / math.sqrt(math.pi))
        far = 1 - _flushed("exp2", size * polynomial(size, _LOG2_ERFC))
    else:
        end, near = 1, size.fma(polynomial(square, form.erf_near), size)
        far = (-exp(-square)).fma(polynomial(reciprocal(2 + size).fma(4, -1), form.erf_far), 1)
    return _with_sign_of(x, (size < end).select(near, far))
