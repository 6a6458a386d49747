"""sin and cos over the whole range of float32 and float64, and the exact remainder of floats."""

import math
from fractions import Fraction
from typing import Any

import torch

from hybrid.emit.functions import like, polynomial
from hybrid.emit.values import Value

# The first 1,216 binary digits of 2 / pi: enough for the largest float64.
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921c"
    "fe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980f"
    "ef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d08"
    "56033046fc7b6bab",
    16,
)
_WORDS = [0, *(_TWO_OVER_PI >> shift & 2**64 - 1 for shift in range(1152, -1, -64))]  # its whole part comes first
_LARGE = {torch.float32: 2.0**16, torch.float64: 2.0**30}  # from here, three parts of pi / 2 are too few
_DEGREES = {torch.float32: 9, torch.float64: 17}


def _half_pi_parts(dtype: torch.dtype) -> list[float]:
    rest, parts = Fraction(2**1216, _TWO_OVER_PI), []
    for _ in range(3):
        parts.append(torch.tensor(float(rest), dtype=dtype, device="cpu").item())
        rest -= Fraction(parts[-1])
    return parts


_HALF_PI = {dtype: _half_pi_parts(dtype) for dtype in _LARGE}


def _reduce_large(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: only 192 digits of 2 / pi matter to x 2 / pi mod 4, and the exponent says which."""
    kernel, bits = x.descriptor, abs(x).to(torch.float64).view(torch.uint64)
    mantissa = bits & 2**52 - 1 | 2**52
    start = (bits >> 52).to(torch.uint32) - (1075 + 2 - 64)  # of those digits, in _WORDS
    word, shift = start >> 6, start & 63
    window = [kernel.constant(each, torch.uint64) for each in _WORDS[:4]]
    for first in range(1, 3 if x.dtype == torch.float32 else 17):
        here = word == first
        window = [here.select(new, old) for new, old in zip(_WORDS[first : first + 4], window, strict=True)]
    top, middle, bottom = (window[at] << shift | window[at + 1] >> 64 - shift for at in range(3))
    carried = kernel.compute("high", torch.uint64, mantissa, bottom)
    low = mantissa.fma(middle, carried)
    high = mantissa.fma(top, kernel.compute("high", torch.uint64, mantissa, middle)) + (low < carried).to(torch.uint64)
    high += low >> 63  # so that the low word can count as signed
    turns = high + 2**61 >> 62
    whole, part = ((each.view(torch.int64)).to(torch.float64) for each in (high - (turns << 62), low))
    fraction = part.fma(2.0**-64, whole) * 2.0**-62
    rest = fraction.fma(math.pi / 2, fraction * _HALF_PI[torch.float64][1]).to(x.dtype)
    quarter = turns.to(torch.uint32).view(torch.int32)
    return (x < 0).select(-quarter, quarter), (x < 0).select(-rest, rest) + (x - x)  # NaN at an infinity


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    kernel: Any = x.descriptor
    steps = (x * (2 / math.pi)).round()
    near = x
    for part in _HALF_PI[x.dtype]:
        near = steps.fma(-part, near)
    quarter, rest = kernel.variable(steps.to(torch.int32)), kernel.variable(near)
    with kernel.when(abs(x) >= _LARGE[x.dtype]):
        for variable, value in zip((quarter, rest), _reduce_large(x), strict=True):
            variable.set(value)

    def series(highest: int) -> Value:
        return polynomial(square, [(-1) ** (n // 2) / math.factorial(n) for n in range(highest, 1, -2)])

    square = rest * rest
    sine = (x == 0).select(x, (series(_DEGREES[x.dtype]) * square).fma(rest, rest))
    cosine = series(_DEGREES[x.dtype] + 1).fma(square, 1)
    odd = quarter & 1 != 0
    sine, cosine = odd.select(cosine, sine), odd.select(sine, cosine)
    return (quarter & 2 != 0).select(-sine, sine), (quarter + 1 & 2 != 0).select(-cosine, cosine)


def fmod(x: Value, divisor: Value) -> Value:
    """Exactly, with the sign of x. A quotient of up to 20 bits takes one step, and a larger one a step for each 20."""
    kernel: Any = x.descriptor
    size, step, steps = abs(divisor), 2.0**20, 15 if x.dtype == torch.float32 else 106

    def reduced(value: Value, by: Value) -> Value:
        left = (-(value / by).trunc()).fma(by, value)
        return (value < by).select(value, (left < 0).select(left + by, left))

    rest = kernel.variable(abs(x))
    with kernel.when(size * step < rest):
        scaled = kernel.variable(size)
        with kernel.loop(0, steps):
            scaled.set((scaled * step < rest).select(scaled * step, scaled))
        with kernel.loop(0, steps):
            rest.set(reduced(rest, scaled))
            scaled.set((scaled > size).select(scaled * (1 / step), size))
    left = reduced(rest, size)
    return ((x < 0) | (x == 0) & (like(x, 1) / x < 0)).select(-left, left)
