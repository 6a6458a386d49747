"""mm and addmm, in each of their forms."""

from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid.overriding.routes import Route, if_large
from hybrid.overriding.thresholds import THRESHOLDS
from hybrid.runtime.tensors import PLAIN_TENSORS

_LARGEST = torch.finfo(torch.float32).max
_gemm = Route(ops.gemm, lambda *args: True)


def _pays(threshold: str, a: Tensor, b: Tensor) -> bool:
    """Asked before the route, since large products that we decline are common, and this is quicker."""
    if a.dtype is not torch.float32 or a.ndim != 2 or b.ndim != 2:
        return False
    (m, k), wanted = a.shape, THRESHOLDS[threshold]
    return k in wanted.widths and m * k * b.shape[1] >= wanted.terms


def _is_ordinary(factor: Any) -> bool:
    return type(factor) in (int, float) and abs(factor) <= _LARGEST


def _addmm(c: Tensor | None, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    # TF32 is read at each call, since a plan outlives the setting.
    if not _pays("product", a, b) or torch.backends.cuda.matmul.fp32_precision not in ("ieee", "none"):
        return None
    return _gemm(a, b, c, alpha, beta) if alpha and _is_ordinary(alpha) and _is_ordinary(beta) else None


def _mm(a: Tensor, b: Tensor) -> Tensor | None:
    return _addmm(None, a, b, beta=0)


def _addmm_out(c: Tensor | None, a: Tensor, b: Tensor, *, out: Tensor, **factors: Any) -> Tensor | None:
    """torch keeps any `out` that it would resize, warn of or refuse."""
    if not (_pays("product and a pass", a, b) and type(out) in PLAIN_TENSORS and out.is_contiguous()):
        return None
    if (out.shape, out.dtype, out.device) != ((a.shape[0], b.shape[1]), a.dtype, a.device):
        return None
    product = _addmm(c, a, b, **factors)
    return None if product is None else out.copy_(product)


def _mm_out(a: Tensor, b: Tensor, *, out: Tensor) -> Tensor | None:
    return _addmm_out(None, a, b, out=out, beta=0)


def _addmm_in_place(c: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor | None:
    return _addmm_out(c, a, b, out=c, **factors)


def _addmm_activation(c: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **factors: Any) -> Tensor | None:
    """The first linear of a transformer layer's MLP, on its fast path for inference."""
    if not _pays("product and a pass", a, b) or (out := _addmm(c, a, b, **factors)) is None:
        return None
    if use_gelu:  # torch approximates it on a GPU, as cuBLAS does
        return torch.ops.aten.gelu_(out, approximate="tanh" if out.is_cuda else "none")
    return out.relu_()


GEMM = {
    "mm": if_large("product", _mm),
    "addmm": if_large("product", _addmm, position=1),
    "mm.out": if_large("product and a pass", _mm_out),
    "addmm.out": if_large("product and a pass", _addmm_out, position=1),
    "addmm_": if_large("product and a pass", _addmm_in_place, position=1),
    "_addmm_activation": if_large("product and a pass", _addmm_activation, position=1),
}
