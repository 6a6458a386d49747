"""From shapes and strides to the fewest dimensions that a kernel must walk."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hybrid.runtime import private

# 32-bit offsets are faster. The margin is for indices that run past the end by a tile or a chunk.
INT32_LIMIT = 2**31 - 2**26

Strides = tuple[int, ...]


class Walk(NamedTuple):
    """Dimensions, fastest first, with each operand's strides along them. There is always at least one."""

    sizes: tuple[int, ...]
    strides: tuple[Strides, ...]

    @property
    def length(self) -> int:
        return math.prod(self.sizes)

    @property
    def divisors(self) -> tuple[int, ...]:
        """`sizes` for a kernel, which needs none for the slowest dimension, and so need not be compiled for it."""
        return (*self.sizes[:-1], 1) if self.length else (1,)  # Triton 3.6 fails to compile a divisor of 0

    def pick(self, dims: Sequence[int]) -> "Walk":
        return walk(self.sizes, self.strides, dims)


def walk(shape: Sequence[int], strides: Sequence[Strides], dims: Sequence[int]) -> Walk:
    """Walks `dims`, fastest first, merging neighbours wherever every operand allows it."""
    sizes: list[int] = []
    steps: list[Strides] = []
    for dim in dims:
        step = tuple(operand[dim] for operand in strides)
        if shape[dim] == 1:
            continue
        if sizes and step == tuple(stride * sizes[-1] for stride in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    return Walk(tuple(sizes or [1]), tuple(zip(*(steps or [(0,) * len(strides)]), strict=True)))


def fastest_first(strides: Strides, dims: Sequence[int]) -> list[int]:
    """Broadcast dimensions go last, since they touch no new memory."""
    return sorted(reversed(dims), key=lambda dim: strides[dim] or math.inf)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Operand(NamedTuple):
    """A tensor as a planner sees it. `example` is the tensor, or the dtype of one that is yet to be allocated."""

    example: torch.Tensor | torch.dtype
    strides: Strides
    offset: int = 0  # of its first element, from the example's. Only emitted kernels take one.
    is_index: bool = False  # an emitted kernel then takes each element's offset for its value, and reads nothing

    @classmethod
    def of(cls, tensor: torch.Tensor, shape: Sequence[int] | None = None) -> "Operand":
        return cls(tensor, (tensor if shape is None else tensor.expand(tuple(shape))).stride())

    @classmethod
    def new(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Operand":
        return cls(dtype, contiguous_strides(shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.example if isinstance(self.example, torch.dtype) else self.example.dtype


def extent(shape: Sequence[int], strides: Strides) -> int:
    """Elements from the first to just past the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def fits_32_bits(shape: Sequence[int], strides: Sequence[Strides]) -> bool:
    return max(math.prod(shape), *(extent(shape, operand) for operand in strides)) < INT32_LIMIT


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def accumulator(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def allocator(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, strides: Strides | None = None
) -> Callable[[], torch.Tensor]:
    """The quickest way to a new tensor, contiguous by default."""
    layout = tuple(shape), strides or contiguous_strides(shape)
    if device.type == "cuda" and torch.cuda.device_count() == 1 and private.empty_on_current_gpu:
        return functools.partial(private.empty_on_current_gpu, *layout, dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=dtype, device=device)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def ceil_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
