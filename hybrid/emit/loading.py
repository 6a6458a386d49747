"""Emitted kernels on the device, and the walk over strides that they share."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from hybrid.core import registry
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.rendering import to_ptx
from hybrid.emit.values import Value
from hybrid.ptx import Kernel, driver, load
from hybrid.runtime.strides import Operand

THREADS = 256


Describe = Callable[[Any], Descriptor]


def prepare(
    describe: Describe,
    form: Hashable,
    like: torch.Tensor,
    blocks: int,
    kinds: str,
    sizes: list[int],
    threads: int = THREADS,
) -> Callable[..., None]:
    """A launch on the device of `like`. Sizes are parameters, so a kernel is assembled once for each `form`."""
    if not blocks:
        return lambda *args: None
    device = driver.active.device_of(like)
    return _kernel(driver.active, describe, form).prepare(device, blocks, threads, 0, kinds, sizes)


def resident_blocks(describe: Describe, form: Hashable, like: torch.Tensor, threads: int) -> int:
    return _kernel(driver.active, describe, form).occupancy(threads, 0, driver.active.device_of(like)).blocks


@functools.cache
def _kernel(active: driver.Driver, describe: Describe, form: Hashable) -> Kernel:
    descriptor = describe(form)
    return load(to_ptx(descriptor))[descriptor.name]


registry.kernel_cache_clearers.append(_kernel.cache_clear)


def is_aligned(operand: Operand, lanes: int = 1) -> bool:
    """Whether its tensor starts on 16 bytes, and its first element on a multiple of `lanes`."""
    return not operand.offset % lanes and (
        isinstance(operand.example, torch.dtype) or not operand.example.data_ptr() % 16
    )


def coordinates(number: Value, divisors: Sequence[Value]) -> list[Value]:
    """Of the `number`-th element of a walk, fastest first. The slowest dimension needs no divisor."""
    found = []
    for size in divisors:
        rest = number // size
        found.append(number - rest * size)
        number = rest
    return [*found, number]


def offset(place: Sequence[Value], strides: Sequence[Value]) -> Value:
    total = place[0] * strides[0]
    for coordinate, stride in zip(place[1:], strides[1:], strict=True):
        total = coordinate.fma(stride, total)
    return total
