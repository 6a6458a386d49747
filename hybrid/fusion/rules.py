"""The torch ops that can be fused: how to compute each, and its gradient, which follows torch's at the edges.

A rule has torch's parameter names. It gets values of one type, and returns the result and a function from the
result's gradient to one for each leading parameter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.emit import functions, trigonometry
from hybrid.emit.functions import like
from hybrid.emit.values import EmitError, Value

Slopes = Callable[[Value], Sequence[Value | None]]
Outcome = tuple[Value, Slopes | None]
Rule = Callable[..., Outcome]


def _add(input: Value, other: Value, *, alpha: Value | None = None) -> Outcome:
    if alpha is None:
        return input + other, lambda g: (g, g)
    return alpha.fma(other, input), lambda g: (g, g * alpha)


def _sub(input: Value, other: Value, *, alpha: Value | None = None) -> Outcome:
    if alpha is None:
        return input - other, lambda g: (g, -g)
    return (-alpha).fma(other, input), lambda g: (g, -g * alpha)


def _div(input: Value, other: Value, *, rounding_mode: None = None) -> Outcome:
    result = input / other
    return result, lambda g: (g / other, -g * (result / other))


def _truncated_rest(x: Value, divisor: Value) -> tuple[Value, Value]:
    """The remainder with the sign of x, and whether rounding the quotient down instead changes it."""
    rest = trigonometry.fmod(x, divisor) if x.dtype.is_floating_point else x % divisor
    return rest, (rest != 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide(input: Value, other: Value) -> Outcome:
    rest, is_above = _truncated_rest(input, other)
    if not input.dtype.is_floating_point:
        return input // other - is_above.to(input.dtype), None
    quotient = (input - rest) / other - is_above.to(input.dtype)
    whole = quotient.floor() + (quotient - quotient.floor() > 0.5).to(input.dtype)
    return (other == 0).select(input / other, (quotient == 0).select(input / other * 0, whole)), None


def _truncating_divide(input: Value, other: Value) -> Outcome:
    return ((input / other).trunc() if input.dtype.is_floating_point else input // other), None


def _remainder(input: Value, other: Value) -> Outcome:
    rest, is_above = _truncated_rest(input, other)
    return is_above.select(rest + other, rest), lambda g: (g, -g * _floor_divide(input, other)[0])


def _fmod(input: Value, other: Value) -> Outcome:
    return _truncated_rest(input, other)[0], lambda g: (g, -g * (input / other).trunc())


def _places(other: Value) -> Value:
    """A shift by a negative number, or by too many, leaves only the sign, as in torch."""
    return ((other < 0) | (other > 64)).select(64, other).to(torch.uint32)


def _wave(is_sine: bool) -> Rule:
    def wave(input: Value) -> Outcome:
        sine, cosine = trigonometry.sin_and_cos(input)
        return (sine, lambda g: (g * cosine,)) if is_sine else (cosine, lambda g: (g * -sine,))

    return wave


def _logaddexp(input: Value, other: Value) -> Outcome:
    gap = input - other
    result = input.maximum(other) + functions.log1p(functions.exp(-abs(gap)))
    same_infinity = (input == other) & (abs(input) == math.inf)
    return same_infinity.select(input, result), lambda g: (g * functions.sigmoid(gap), g * functions.sigmoid(-gap))


def _xlogy(input: Value, other: Value) -> Outcome:
    logarithm, vanishes = functions.log(other), input == 0
    result = (vanishes & (other == other)).select(0, input * logarithm)
    return result, lambda g: ((vanishes & (other <= 0)).select(0, g * logarithm), g * input / other)


def _binary_cross_entropy(input: Value, target: Value) -> Outcome:
    """With torch's bounds on the logs and on the slope."""
    if_true, if_false = functions.log(input), functions.log1p(-input)
    result = (target - 1) * if_false.maximum(-100) - target * if_true.maximum(-100)
    return result, lambda g: (g * (input - target) / ((1 - input) * input).maximum(1e-12), g * (if_false - if_true))


def _uniform(index: Value, seed: Value, stream: str) -> Outcome:
    """SplitMix64's output at the element's place in this op's own stretch of the sequence."""
    bits = (index.view(torch.uint64) + (int(stream) << 48)).fma(0x9E3779B97F4A7C15, seed.view(torch.uint64))
    for places, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> places) * factor
    return (bits >> 40).to(torch.uint32).to(torch.float32) * 2.0**-24, None


def _dropout(input: Value, mask: Value, scale: Value) -> Outcome:
    factor = mask.select(scale, 0)
    return input * factor, lambda g: (g * factor,)


def _addcmul(input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Outcome:
    return (tensor1 * value).fma(tensor2, input), lambda g: (g, g * (tensor2 * value), g * (tensor1 * value))


def _addcdiv(input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Outcome:
    ratio = tensor1 / tensor2
    return ratio.fma(value, input), lambda g: (g, g * (value / tensor2), -g * (value * ratio / tensor2))


def _lerp(input: Value, end: Value, weight: Value) -> Outcome:
    span = end - input
    result = (abs(weight) < 0.5).select(weight.fma(span, input), (weight - 1).fma(span, end))
    return result, lambda g: (g * (1 - weight), g * weight, g * span)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, like(x, 0)))


def _power(base: Value, exponent: Value | float) -> Value:
    """Small constant exponents are products and roots, as in torch."""
    known = exponent.constant if isinstance(exponent, Value) else exponent
    is_float = base.dtype.is_floating_point
    if known in (0, 1):
        return base if known else like(base, 1)
    if known in (2, 3) or (not is_float and known is not None and known > 0):
        half = _power(base, known // 2)
        return half * half * base if known % 2 else half * half
    if not is_float:
        raise EmitError("pow of integers can be fused only with a constant exponent that is not negative")
    if known in (0.5, -0.5, -1, -2):
        return base.sqrt() if known > 0 else 1 / _power(base, -known)
    return functions.power(base, exponent if isinstance(exponent, Value) else like(base, exponent))


def _pow(input: Value, exponent: Value) -> Outcome:
    result = _power(input, exponent)

    def slopes(g: Value) -> Sequence[Value]:
        lower = _power(input, exponent - 1 if exponent.constant is None else exponent.constant - 1)
        by_exponent = ((input == 0) & (exponent >= 0)).select(0, result * functions.log(input))
        return (exponent == 0).select(0, g * (exponent.to(input.dtype) * lower)), g * by_exponent

    return result, slopes


def _extreme(result: Value, input_loses: Value, other_loses: Value, tie: Value) -> Outcome:
    return result, lambda g: [loses.select(0, tie.select(g * 0.5, g)) for loses in (input_loses, other_loses)]


def _clamp(input: Value, min: Value | None = None, max: Value | None = None, *, bounds: str = "numbers") -> Outcome:
    result = input if min is None else input.maximum(min)

    def slopes(g: Value) -> Sequence[Value | None]:
        changed_at_ties = torch.__version__ >= (2, 14)  # type: ignore[operator]
        if changed_at_ties and bounds == "tensors":
            return _clamp_slopes_sharing_ties(g, input, min, max)
        inside = input == input
        for low, high in ((min, input), (input, max)):
            if low is not None and high is not None:
                inside &= low < high if changed_at_ties else low <= high
        below, above = input < (input if min is None else min), input > (input if max is None else max)
        if min is not None and max is not None:
            below, above = below & (min < max), above | (max < min)
        return [case.select(g, 0) for case in (inside, below, above)]

    return result if max is None else result.minimum(max), slopes


def _clamp_slopes_sharing_ties(g: Value, x: Value, low: Value | None, high: Value | None) -> Sequence[Value | None]:
    if low is None or high is None:
        bound = high if low is None else low
        assert bound is not None
        shared, (x_loses, bound_loses) = (
            (x == bound).select(g * 0.5, g),
            (x < bound, x > bound)[:: -1 if low is None else 1],
        )
        return x_loses.select(0, shared), bound_loses.select(0, shared), bound_loses.select(0, shared)
    at_low, at_high, half = (x == low) & (low < high), (x == high) & (low < high), g * 0.5
    return (
        ((x < low) | (x > high)).select(0, (at_low | at_high).select(half, g)),
        ((x < low) & (low <= high)).select(g, at_low.select(half, 0)),
        ((high < low) | (x > high) & (low <= high)).select(g, at_high.select(half, 0)),
    )


def _clamp_max(input: Value, max: Value, *, bounds: str = "numbers") -> Outcome:
    result, slopes = _clamp(input, None, max, bounds=bounds)
    assert slopes
    return result, lambda g: slopes(g)[::2]


def _where(condition: Value, input: Value, other: Value) -> Outcome:
    return condition.select(input, other), lambda g: (None, condition.select(g, 0), condition.select(0, g))


def _masked_fill(input: Value, mask: Value, value: Value) -> Outcome:
    return mask.select(value, input), lambda g: (mask.select(0, g), None, mask.select(g, 0))


def _unary(function: Callable[[Value], Value], slope: Callable[[Value, Value, Value], Value]) -> Rule:
    """`slope` takes the gradient, the input and the result."""

    def rule(input: Value) -> Outcome:
        result = function(input)
        return result, lambda g: (slope(g, input, result),)

    return rule


def _rounding(function: Callable[[Value], Value]) -> Rule:
    return lambda input: (function(input) if input.dtype.is_floating_point else input, None)


def _log_in_base(base: float) -> Rule:
    def logarithm(x: Value) -> Value:  # in float64, so that a power of the base gives a whole number
        return (functions.log(x.to(torch.float64)) / math.log(base)).to(x.dtype)

    return _unary(logarithm, lambda g, x, y: g / (x * math.log(base)))


def _silu(input: Value) -> Outcome:
    gate = functions.sigmoid(input)
    return input * gate, lambda g: (g * gate * input.fma(1 - gate, 1),)


def _gelu(input: Value, approximate: str = "none") -> Outcome:
    square = input * input
    if approximate == "none":
        gate = functions.erf(input * math.sqrt(0.5)).fma(0.5, 0.5)
        return input * gate, lambda g: (g * input.fma(functions.exp(square * -0.5) * (2 * math.pi) ** -0.5, gate),)
    scale = math.sqrt(8 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z), which does not cancel
    z = input * square.fma(0.044715 * scale, scale)
    small = functions.exp(-abs(z))
    large = functions.reciprocal(1 + small)
    gate = (z < 0).select(small * large, large)
    return input * gate, lambda g: (g * (input * small * large * large).fma(square.fma(0.134145 * scale, scale), gate),)


def _softplus(input: Value, beta: Any = 1, threshold: Any = 20) -> Outcome:
    scaled = input * beta
    is_linear, grown = scaled > threshold, functions.exp(scaled)
    result = is_linear.select(input, functions.log1p(grown) / beta)
    return result, lambda g: (is_linear.select(g, g * grown / (grown + 1)),)


def _logsigmoid(input: Value) -> Outcome:
    small = functions.exp(-abs(input))
    return input.minimum(0) - functions.log1p(small), lambda g: (g * ((input < 0).select(1, small) / (1 + small)),)


def _mish(input: Value) -> Outcome:
    gate = functions.tanh(functions.log1p(functions.exp(input)))
    return input * gate, lambda g: (g * (input * functions.sigmoid(input)).fma((-gate).fma(gate, 1), gate),)


def _exponential_unit(x: Value, alpha: Any, scale: float, inner: Value) -> Outcome:
    """scale * x above 0, else scale * alpha * expm1(inner), where inner is x or x / alpha."""
    result = (x > 0).select(x, functions.expm1(inner) * alpha) * scale
    rate = alpha if inner is x else 1
    return result, lambda g: ((x <= 0).select(g * functions.exp(inner) * rate, g) * scale,)


def _hardtanh(input: Value, min_val: Any = -1, max_val: Any = 1) -> Outcome:
    return input.maximum(min_val).minimum(max_val), lambda g: (((input <= min_val) | (input >= max_val)).select(0, g),)


def _leaky_relu(input: Value, negative_slope: Any = 0.01) -> Outcome:
    return (input > 0).select(input, input * negative_slope), lambda g: ((input > 0).select(g, g * negative_slope),)


def _threshold(input: Value, threshold: Value, value: Value) -> Outcome:
    return (input <= threshold).select(value, input), lambda g: ((input <= threshold).select(0, g),)


def _relu6_of_shifted(x: Value) -> Value:
    return (x + 3).maximum(0).minimum(6)


def _is_finite(input: Value) -> Outcome:
    return (abs(input) < math.inf if input.dtype.is_floating_point else input == input), None


def _copy(input: Value) -> Outcome:
    return input, lambda g: (g,)


# Operands are converted to the result's type, widened.
ARITHMETIC: dict[str, Rule] = {
    "add": _add,
    "sub": _sub,
    "mul": lambda input, other: (input * other, lambda g: (g * other, g * input)),
    "div": _div,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    "pow": _pow,
    "logaddexp": _logaddexp,
    "xlogy": _xlogy,
    "sin": _wave(is_sine=True),
    "cos": _wave(is_sine=False),
    "tan": _unary(lambda x: Value.__truediv__(*trigonometry.sin_and_cos(x)), lambda g, x, y: g * y.fma(y, 1)),
    "neg": _unary(Value.__neg__, lambda g, x, y: -g),
    "abs": _unary(Value.__abs__, lambda g, x, y: g * _sign(x)),
    "sign": lambda input: (_sign(input), None),
    "square": _unary(lambda x: x * x, lambda g, x, y: g * (2 * x)),
    "reciprocal": _unary(lambda x: 1 / x, lambda g, x, y: -g * (y * y)),
    "sqrt": _unary(Value.sqrt, lambda g, x, y: g / (2 * y)),
    "rsqrt": _unary(lambda x: 1 / x.sqrt(), lambda g, x, y: -0.5 * g * (y * y * y)),
    "exp": _unary(functions.exp, lambda g, x, y: g * y),
    "exp2": _unary(lambda x: functions.power(like(x, 2), x), lambda g, x, y: g * y * math.log(2)),
    "expm1": _unary(functions.expm1, lambda g, x, y: g * (y + 1)),
    "log": _unary(functions.log, lambda g, x, y: g / x),
    "log2": _log_in_base(2),
    "log10": _log_in_base(10),
    "log1p": _unary(functions.log1p, lambda g, x, y: g / (x + 1)),
    "erf": _unary(functions.erf, lambda g, x, y: functions.exp(-(x * x)) * (2 / math.sqrt(math.pi)) * g),
    "tanh": _unary(functions.tanh, lambda g, x, y: g * (-y).fma(y, 1)),
    "sigmoid": _unary(functions.sigmoid, lambda g, x, y: g * (1 - y) * y),
    "floor": _rounding(Value.floor),
    "ceil": _rounding(Value.ceil),
    "trunc": _rounding(Value.trunc),
    "round": _rounding(Value.round),
    "relu": _unary(lambda x: x.maximum(0), lambda g, x, y: (x <= 0).select(0, g)),
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": _leaky_relu,
    "silu": _silu,
    "gelu": _gelu,
    "mish": _mish,
    "softplus": _softplus,
    "softsign": _unary(lambda x: x / (abs(x) + 1), lambda g, x, y: g * (1 - abs(y)) / (abs(x) + 1)),
    "logsigmoid": _logsigmoid,
    "elu": lambda input, alpha=1: _exponential_unit(input, alpha, 1, input),
    "celu": lambda input, alpha=1: _exponential_unit(input, alpha, 1, input / alpha),
    "selu": lambda input: _exponential_unit(input, 1.6732632423543772, 1.0507009873554805, input),
    "hardsigmoid": _unary(lambda x: _relu6_of_shifted(x) / 6, lambda g, x, y: (abs(x) < 3).select(g / 6, 0)),
    "hardswish": _unary(
        lambda x: x * _relu6_of_shifted(x) / 6,
        lambda g, x, y: (x <= -3).select(0, (x < 3).select(g * (x / 3 + 0.5), g)),
    ),
    "bitwise_and": lambda input, other: (input & other, None),
    "bitwise_or": lambda input, other: (input | other, None),
    "bitwise_xor": lambda input, other: (input ^ other, None),
    "bitwise_not": lambda input: (~input, None),
    "bitwise_left_shift": lambda input, other: (input << _places(other), None),
    "bitwise_right_shift": lambda input, other: (input >> _places(other), None),
    "clone": _copy,
    "detach": lambda input: (input, None),
}

# Operands are first rounded to their common type, since which side of a bound they fall on matters.
COMPARING: dict[str, Rule] = {
    "lt": lambda input, other: (input < other, None),
    "le": lambda input, other: (input <= other, None),
    "gt": lambda input, other: (input > other, None),
    "ge": lambda input, other: (input >= other, None),
    "eq": lambda input, other: (input == other, None),
    "ne": lambda input, other: (input != other, None),
    "isnan": lambda input: (input != input, None),
    "isinf": lambda input: (~_is_finite(input)[0] & (input == input), None),
    "isfinite": _is_finite,
    "maximum": lambda input, other: _extreme(input.maximum(other), input < other, input > other, input == other),
    "minimum": lambda input, other: _extreme(input.minimum(other), input > other, input < other, input == other),
    "clamp": _clamp,
    "clamp_min": lambda input, min, *, bounds="numbers": _clamp(input, min, bounds=bounds),
    "clamp_max": _clamp_max,
    "hardtanh": _hardtanh,
    "remainder": _remainder,
    "fmod": _fmod,
    "floor_divide": _floor_divide,
    "truncating_divide": _truncating_divide,
    "threshold": _threshold,
    "where": _where,
    "masked_fill": _masked_fill,
    "to": _copy,
    "full_like": lambda input, fill_value: (fill_value, None),
}

# Operands are bools.
LOGICAL: dict[str, Rule] = {
    "logical_and": ARITHMETIC["bitwise_and"],
    "logical_or": ARITHMETIC["bitwise_or"],
    "logical_xor": ARITHMETIC["bitwise_xor"],
    "logical_not": ARITHMETIC["bitwise_not"],
}

RULES = ARITHMETIC | COMPARING | LOGICAL

# Those that only composites.py and reductions.py use.
INNER_RULES: dict[str, Rule] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "uniform": _uniform,
    "dropout": _dropout,
    "unrounded": _copy,  # a cast that keeps its extra digits for the next op, as any op's result does
}
