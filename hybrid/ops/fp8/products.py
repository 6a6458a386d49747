"""A linear layer's three products, on torch's scaled product. A CPU multiplies the same operands in float32."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.core import recording
from hybrid.ops.fp8.steps import MULTIPLE, fp8_columns, fp8_rows
from hybrid.runtime import private

OP = "fp8_product"  # in `hybrid.record`
# Tensor cores truncate their running sum, which loses 7% of 4,096 terms of one sign. So it serves only short sums over
# weights, which have both signs. Other sums go through float32.
LONGEST_FAST_SUM = 1 << 12


class Rows(NamedTuple):
    values: Tensor
    scales: Tensor  # [rows, 1]


def rows_of(x: Tensor) -> Rows:
    return Rows(*fp8_rows(x if x.stride(1) == 1 else x.contiguous()))


def size_obstacle(outputs: int, inputs: int) -> str | None:
    fits = outputs > 0 and inputs > 0 and outputs % MULTIPLE == 0 and inputs % MULTIPLE == 0
    return None if fits else f"FP8 needs sizes that are multiples of {MULTIPLE}, not {inputs} and {outputs}"


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not torch.compiler.is_compiling() and (found := _capability(device)) < (8, 9):
        raise RuntimeError(
            f"FP8 needs a GPU of sm_89 or later, such as an RTX 4090, an L4 or an H100, and {device} is "
            f"sm_{found[0]}{found[1]}"
        )


def _product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """a @ b.T. Both have a scale for each row, or both have one for all."""
    native = a.is_cuda and a.numel() > 0
    if not torch.compiler.is_compiling() and recording.open_records:
        recording.note(OP, "scaled_mm" if native else "float32")
    if not native:
        with torch.autocast(a.device.type, enabled=False):
            return (a.float() @ b.float().t() * a_scales * b_scales.t()).to(dtype)
    return private.scaled_product(a, b.t(), a_scales, b_scales.t(), dtype, fast)


def forward(x: Rows, weight: Rows, dtype: torch.dtype) -> Tensor:
    fast = x.values.shape[1] <= LONGEST_FAST_SUM
    out = _product(*x, *weight, torch.bfloat16, fast)  # with scales by row, some GPUs give no other
    return out if dtype is torch.bfloat16 else out.to(dtype)


def transposed(weight: Rows) -> Rows:
    """For the gradient by the input, which is `forward` of the incoming gradient and this."""
    return Rows(*fp8_columns(*weight, None, None))


def by_weight(grad: Rows, x: Rows, dtype: torch.dtype) -> Tensor:
    if not x.values.shape[0]:
        return x.scales.new_zeros(grad.values.shape[1], x.values.shape[1], dtype=dtype)
    left, scale, right = fp8_columns(*grad, *x)
    return _product(left, scale, right, scale, dtype, False)
