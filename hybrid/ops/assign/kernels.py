"""fill_, copy_ and axpy, on the pointwise kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import pointwise
from hybrid.kernels.launch import Launch
from hybrid.kernels.numeric import compute_type
from hybrid.runtime.strides import Operand


@triton.jit
def _first(a: tl.tensor, b: tl.tensor, c: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    return a


@triton.jit
def _axpy(x: tl.tensor, y: tl.tensor, c: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.fma(alpha, x, y)


def fill(like: Tensor, out: Operand, number: float) -> Launch:
    return pointwise.plan(_first, like.device, like.shape, [out], [], None, number)


def copy(like: Tensor, out: Operand, source: Operand) -> Launch:
    return pointwise.plan(_first, like.device, like.shape, [out], [source], None)


def axpy(like: Tensor, out: Operand, inputs: Sequence[Operand], dtype: torch.dtype) -> Launch:
    return pointwise.plan(_axpy, like.device, like.shape, [out], inputs, compute_type(dtype), 0.0)
