"""The steps that write FP8 operands: e4m3, with a power of two for each row's scale.

A power of two makes a change of scale exact, so the transposed operands come from the rows without a second rounding.
A row that holds an infinity or a NaN gets NaN for its scale and its values.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import are_contiguous
from hybrid.ops.glus.declarations import geglu, glu_backward, swiglu

Optional = Tensor | None
FP8, LARGEST = torch.float8_e4m3fn, 448
MULTIPLE = 16  # of the sizes that the products take
DTYPES = FLOATS[:3]
WIDEST_NORM = 1 << 15  # for its kernel


def _power(exponent: Tensor) -> Tensor:
    return ((exponent + 127).int() << 23).view(torch.float32)


def _fp8_rows(x: Tensor, grad: Optional = None, activation: str | None = None) -> tuple[Tensor, Tensor]:
    """The values and scales of x; with an activation, of the GLU of its halves; with `grad` too, of that's gradient."""
    x = x.float()
    if activation and grad is not None:
        x = glu_backward.reference(x, None, grad.float(), activation)
    elif activation:
        x = swiglu.reference(x) if activation == "silu" else geglu.reference(x, None, activation)
    largest = x.abs().amax(1, keepdim=True)
    mantissa, exponent = largest.clamp(min=2.0**-118).frexp()
    scales = _power(exponent - 9 + (mantissa > LARGEST / 512)).where(largest.isfinite(), torch.nan)
    return (x / scales).to(FP8), scales


def _fp8_rows_(values: Tensor, scales: Tensor, x: Tensor) -> None:
    """fp8_rows(x), into memory that exists."""
    for out, found in zip((values, scales), _fp8_rows(x), strict=True):
        out.copy_(found)


def _fp8_norm(stream: Tensor, branch: Optional, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    """fp8_rows of the RMS norm of stream + branch, and then that sum, if there is a branch."""
    total = stream if branch is None else stream + branch
    rows = _fp8_rows(F.rms_norm(total.float(), total.shape[1:], weight.float(), eps))
    return rows if branch is None else (*rows, total)


def _fp8_columns(a: Tensor, a_scales: Tensor, b: Optional, b_scales: Optional) -> tuple[Tensor, ...]:
    """The transpose of a, then one scale for all of it, and then the transpose of b, which has that scale too.

    Alone, a gets its largest scale, once for each of its columns. In a pair, only a.T @ b keeps its value: the
    two rows of a token share the shift from the product of their scales down to the largest such product.
    Zeros fill the transposes up to a width that the products take.
    """
    both = torch.stack([a_scales, a_scales if b_scales is None else b_scales])
    exponents = (both.nan_to_num(1).frexp().exponent - 1).sum(0)
    common = (F.pad(exponents, (0, 0, 0, 1), value=-252).amax() + 1) // 2
    scale = _power(common).where(both.isfinite().all(), torch.nan).repeat(a.shape[1] if b is None else 1, 1)

    def turned(x: Tensor, odd: int) -> Tensor:
        shifted = x.float() * _power(-((2 * common - exponents + odd) // 2).clamp(max=24))
        return F.pad(shifted.t(), (0, -x.shape[0] % MULTIPLE)).contiguous().to(FP8)

    return (turned(a, 0), scale) if b is None else (turned(a, 0), scale, turned(b, 1))


def _of_many_sizes(make: Make, rows: int, width: int) -> Tensor:
    return make(rows, width) * torch.logspace(-2, 2, rows, device=make.device, dtype=make.dtype)[:, None]


def _row_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield (_of_many_sizes(make, 5, 1040),)
    yield (make(3, 64)[:, 3:51],)
    yield (make(2, 70000),)
    for width, activation in ((256, "silu"), (1104, "tanh"), (48, "none")):
        yield make(4, 2 * width), None, activation
        yield make(4, 2 * width), make(4, width), activation


def _in_place_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(5, 80).to(FP8), make(5, 1, dtype=torch.float32), make(5, 80)


def _norm_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(5, 256), make(5, 256), make(256), 1e-5
    yield make(3, 1104), None, make(1104, dtype=torch.float32), 0.1


def _column_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield *_fp8_rows(_of_many_sizes(make, 141, 48)), *_fp8_rows(make(141, 144))
    yield *_fp8_rows(_of_many_sizes(make, 32, 160)), None, None


def _supports_rows(x: Tensor, *others: Any) -> bool | str:
    return are_contiguous(*others) if x.stride(1) == 1 else "its rows are not contiguous"


def _supports_norm(stream: Tensor, *others: Any) -> bool | str:
    return are_contiguous(stream, *others) if stream.shape[1] <= WIDEST_NORM else f"a row is wider than {WIDEST_NORM:,}"


def _planner(name: str) -> Callable[..., Any]:
    def plan(*args: Any) -> Callable[..., Any]:
        from hybrid.ops.fp8 import kernels

        return getattr(kernels, name)(*args)

    return plan


fp8_rows = define_op("fp8_rows", _fp8_rows, module="steps", samples=_row_samples)
fp8_rows_ = define_op("fp8_rows_", _fp8_rows_, module="steps", mutates=["values", "scales"], samples=_in_place_samples)
fp8_norm = define_op("fp8_norm", _fp8_norm, module="steps", samples=_norm_samples)
fp8_columns = define_op("fp8_columns", _fp8_columns, module="steps", samples=_column_samples)

_SHARED: dict[str, Any] = {"backend": "triton", "min_arch": 89, "planned": True}
fp8_rows.register(supports=_supports_rows, dtypes=DTYPES, entry="fp8_rows", **_SHARED)(_planner("plan_rows"))
fp8_rows_.register(supports=are_contiguous, entry="fp8_rows", **_SHARED)(_planner("plan_rows_in_place"))
fp8_norm.register(supports=_supports_norm, dtypes=DTYPES, entry="fp8_norm", **_SHARED)(_planner("plan_norm"))
fp8_columns.register(supports=are_contiguous, entry="fp8_columns", **_SHARED)(_planner("plan_columns"))
