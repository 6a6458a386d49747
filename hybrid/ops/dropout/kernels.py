"""The hash of declarations.py, in 32-bit arithmetic."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, prepare
from hybrid.kernels.numeric import compute_type, convert, store
from hybrid.runtime.strides import allocator, ceil_div

BLOCK = 2048


@triton.jit
def _mixed(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    x = (x ^ x >> 16) * S.first
    x = (x ^ x >> 16) * S.second
    return x ^ x >> 15


@triton.jit
def drop(
    out: tl.tensor, x: tl.tensor, seed: tl.tensor, salt: tl.tensor, threshold: tl.tensor, factor: tl.tensor,
    count: int, S: tl.constexpr,
) -> None:  # fmt: skip
    start, drawn = tl.program_id(0).to(tl.int64) * S.block, tl.load(seed)
    place = start + tl.arange(0, S.block)
    key = _mixed(_mixed((drawn + salt).to(tl.uint32), S) ^ (start >> 32).to(tl.uint32), S)
    kept = _mixed(_mixed(place.to(tl.uint32) ^ key, S) ^ (drawn >> 32).to(tl.uint32), S) >= tl.cast(
        threshold, tl.uint32
    )
    values = convert(tl.load(x + place, place < count), S.compute)
    store(out + place, values * tl.where(kept, tl.cast(factor, S.compute), 0), place < count)


def plan(x: Tensor, seed: Tensor, salt: int, p: float, multipliers: tuple[int, int]) -> Callable[..., Tensor]:
    threshold, factor, allocate = int(p * 2**32), 1 / (1 - p), allocator(x.device, x.shape, x.dtype)
    options = Constants(block=BLOCK, compute=compute_type(x.dtype), first=multipliers[0], second=multipliers[1])
    examples = [x.dtype, x, seed, salt, threshold, factor]
    launch = prepare(drop, x.device, ceil_div(x.numel(), BLOCK), examples, count=x.numel(), S=options)  # type: ignore[arg-type]

    def run(x: Tensor, seed: Tensor, salt: int, p: float) -> Tensor:
        launch(out := allocate(), x, seed, salt, threshold, factor)
        return out

    return run
