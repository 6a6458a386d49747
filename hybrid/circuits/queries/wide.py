"""Numbers that neither underflow nor overflow, in torch. kernels_ptx/circuits/wide.ptx has the same.

A tensor's first dimension holds the value, the exponent and, for dual numbers, the tangent. They stand for
value * 4^exponent, in float64. The exponent moves in halves, and is -inf for 0.
"""

import math

import torch
from torch import Tensor

VALUE, EXPONENT, TANGENT = 0, 1, 2
_LN4_HIGH, _LN4_LOW = float.fromhex("0x1.62e43p0"), float.fromhex("-0x1.05c610ca86c39p-28")
_ALL_HALVES = 2.0**50  # beyond it, a log has no digits left for the value


def power_of_four(exponent: Tensor) -> Tensor:
    """Exactly, up to 2^1023. It is 0 below 2^-1022, and for NaN, which is the gap between two zeros."""
    biased = exponent.nan_to_num(-math.inf).clamp_(-511.5, 511.5).mul_(2).add_(1023)
    return biased.long().bitwise_left_shift_(52).view(torch.float64)


def normalised(value: Tensor, exponent: Tensor | float, *tangent: Tensor) -> Tensor:
    """With a value between sqrt(1/2) and sqrt(2) in size. It is NaN if the value or the exponent has overflowed."""
    shift = torch.frexp(value * math.sqrt(0.5)).exponent.clamp_(-1022, 1022).double() / 2
    exponent = (exponent + shift).masked_fill_(value == 0, -math.inf)
    scale = power_of_four(-shift).masked_fill_(value.isinf() | ~(exponent < math.inf), math.nan)
    return torch.stack([value * scale, exponent, *(each * scale for each in tangent)])


def exp(log: Tensor) -> Tensor:
    exponent = log / math.log(4)
    ordinary = exponent.abs() < _ALL_HALVES
    exponent = torch.where(ordinary, (2 * exponent).round() / 2, exponent)
    value = torch.where(ordinary, (log - exponent * _LN4_HIGH - exponent * _LN4_LOW).exp(), 1)
    return torch.stack([value.masked_fill(log.isneginf(), 0).masked_fill(~(log < math.inf), math.nan), exponent])


def log(number: Tensor) -> Tensor:
    exponent = number[EXPONENT].masked_fill(number[VALUE] == 0, 0)
    small = number[VALUE].log() + exponent * _LN4_LOW + exponent * _LN4_HIGH
    return torch.where(exponent.abs() < _ALL_HALVES, small, number[VALUE].log() + exponent * math.log(4))


def real(value: Tensor, exponent: Tensor) -> Tensor:
    """The nearest float64. Two steps reach its whole range."""
    exponent = exponent.nan_to_num(-math.inf).clamp(-1000, 1000)
    first = (exponent / 2).round()
    return value * power_of_four(first) * power_of_four(exponent - first)


def product(a: Tensor, b: Tensor) -> Tensor:
    """It is written over `a`."""
    if len(a) > TANGENT:
        a[TANGENT].mul_(b[VALUE]).addcmul_(a[VALUE], b[TANGENT])
    a[VALUE] *= b[VALUE]
    a[EXPONENT] += b[EXPONENT]
    return a


def shares(pair: Tensor) -> Tensor:
    """Each of two numbers, [parts, 2, ...], over their sum."""
    scaled = real(pair[VALUE], pair[EXPONENT] - pair[EXPONENT].amax(0))
    return scaled / scaled.sum(0)
