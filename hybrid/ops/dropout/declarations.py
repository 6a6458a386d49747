"""Dropout whose mask is a hash of a seed, a salt and each element's place, so that nothing keeps the mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op

LOW = 0xFFFFFFFF
MULTIPLIERS = (0x7FEB352D, 0x046CA68B)  # odd, and under 2^31, so that int64 holds their products


def _mixed(x: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        x = (x ^ x >> 16) * multiplier & LOW
    return x ^ x >> 15


def _seeded_dropout(x: Tensor, seed: Tensor, salt: int, p: float) -> Tensor:
    """`seed` is one int64 on x's device, and `salt` tells apart the masks that share it. `p` is below 1."""
    place = torch.arange(x.numel(), device=x.device).view(x.shape)
    key = _mixed(_mixed(seed + salt & LOW) ^ place >> 32)
    kept = _mixed(_mixed(place & LOW ^ key) ^ seed >> 32 & LOW) >= int(p * 2**32)
    return (x.to(torch.promote_types(x.dtype, torch.float32)) * kept * (1 / (1 - p))).to(x.dtype)


seeded_dropout = define_op(
    "seeded_dropout",
    _seeded_dropout,
    module="steps",
    varying=["salt"],
    samples=lambda make: [(make(50, 77), make.integers(2**62), 3, 0.25)],
)


@seeded_dropout.register("triton", supports=lambda x, *_: x.is_contiguous(), dtypes=FLOATS, entry="drop", planned=True)
def _plan(x: Tensor, seed: Tensor, salt: int, p: float) -> Callable[..., Tensor]:
    from hybrid.ops.dropout.kernels import plan

    return plan(x, seed, salt, p, MULTIPLIERS)
