"""Which calls are worth taking from torch. The pages named are those in bench/results."""

import sys
from typing import NamedTuple

import torch


class Threshold(NamedTuple):
    least: int  # bytes of the input; for a product, of its left matrix
    widths: range  # of the dimension that is reduced or normalised; for a copy, of both that change places
    terms: int = 0  # of a product: m * k * n


def _from(least: int) -> range:
    return range(least, sys.maxsize)


DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # no page has a gain in float64
# A call that we take costs the host more than torch's does. Copying this much takes an H100 22 us, which hides that.
_HIDES_THE_HOST = 32 << 20
_LEAST_MATRIX = 250 * 128 * 4  # none smaller suits gemm, so one look dismisses a small product

THRESHOLDS = {
    # gemm.md. At 1024 cubed the host's time eats the gain. gemm's own `suits` adds the GPU, and sides that fill it.
    "product": Threshold(_LEAST_MATRIX, _from(128), terms=2**31),
    # A copy to out=, or an activation, moves 8 more bytes for each result. At k = 512 that is a quarter of the gain.
    "product and a pass": Threshold(_LEAST_MATRIX, _from(512), terms=2**31),
    # kernels.md has a gain with backward at all these widths. torch's forward pass is quick, so it takes more bytes.
    "softmax": Threshold(2 * _HIDES_THE_HOST, range(256, 262144 + 1)),
    # kernels.md. A wider row leaves the registers, and gains less. With its statistics, a call costs the host 55 us.
    "norm": Threshold(4 * _HIDES_THE_HOST, range(256, 32768 + 1)),
    # ops.md: over any dims. torch launches several kernels, so the host gains too; the floor spares a
    # program of small tensors the time to compile and plan.
    "logsumexp": Threshold(4 << 20, _from(2)),
    # ops.md: much at 8 wide, and nothing at 4,096. Up to a warp's width, torch gives each thread one element.
    "sum": Threshold(_HIDES_THE_HOST, range(2, 32 + 1)),
    # ops.md: only where the copy transposes. Shorter sides leave our tiles partly empty.
    "copy": Threshold(_HIDES_THE_HOST, _from(32)),
}
