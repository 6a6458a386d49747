"""Stochastic rounding to 16 bits in plain torch. rounding_kernels.py draws the same bits.

An element's bits are a hash of its parameter's seed, the step count and its place in memory. Nothing else is kept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybrid.optim.layouts import dense_strides

NARROW = frozenset({torch.bfloat16, torch.float16})
GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio
MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # with the shifts below, MurmurHash3's finalizer
SMALLEST_NORMAL_HALF = 2.0**-14
WEIGHT, MEAN, SQUARE = range(3)  # an element's draws


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _shifted(x: Tensor, count: int, out: Tensor) -> Tensor:
    """torch has no shifts of uint32, and that of int32 repeats the sign."""
    return torch.bitwise_right_shift(x, count, out=out).bitwise_and_((1 << 32 - count) - 1)


def _mix_(x: Tensor, spare: Tensor) -> Tensor:
    for count, multiplier in zip((16, 13), MULTIPLIERS, strict=True):
        x.bitwise_xor_(_shifted(x, count, spare)).mul_(_int32(multiplier))
    return x.bitwise_xor_(_shifted(x, 16, spare))


def step_key(seed: int, count: Tensor) -> Tensor:
    key = count.to(torch.int32) * _int32(GOLDEN) + _int32(seed)
    return _mix_(key, torch.empty_like(key))


class Rounder:
    """For one parameter in one step. It allocates nothing: `room` is four int32 tensors of the parameter's shape."""

    def __init__(self, param: Tensor, key: Tensor, room: Sequence[Tensor]) -> None:
        noise, self._draw, self._bits, self._spare = room
        places = torch.arange(param.numel(), out=noise.flatten())
        _mix_(places.bitwise_xor_(key), self._spare.flatten())
        self._noise = places.as_strided(param.shape, dense_strides(param))

    def _sixteen_bits(self, draw: int) -> Tensor:
        if draw == MEAN:
            return torch.bitwise_and(self._noise, 0xFFFF, out=self._draw)
        word = self._noise if draw == WEIGHT else torch.mul(self._noise, _int32(GOLDEN), out=self._draw)
        return _shifted(word, 16, self._draw)

    def __call__(self, value: Tensor, dtype: torch.dtype, draw: int) -> Tensor:
        """In float32, one of the two numbers of `dtype` around `value`. The next call overwrites it."""
        result, spare = self._bits.view(torch.float32).copy_(value), self._spare.view(torch.float32)
        if dtype == torch.bfloat16:
            self._bits.add_(self._sixteen_bits(draw)).bitwise_and_(-1 << 16)
        else:  # subnormals are lifted among the smallest normal numbers, which are spaced alike
            lift = torch.abs(result, out=spare).lt_(SMALLEST_NORMAL_HALF).mul_(SMALLEST_NORMAL_HALF).copysign_(result)
            result.add_(lift)
            self._bits.add_(self._sixteen_bits(draw).bitwise_right_shift_(3)).bitwise_and_(-1 << 13)
            result.sub_(lift)
        nans = spare.copy_(value).clamp_(max=-torch.inf)  # a carry can turn NaN into a number
        return torch.maximum(result, nans, out=result)
