"""What the declarations of several ops share."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS
from hybrid.core.samples import Make
from hybrid.runtime import private

Dims = int | Sequence[int] | None


def rehearse(reference: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> None:
    """Raises torch's own errors about dims and dtypes, by running the reference on a tiny stand-in.

    The arguments must be such that it does not warn: Python has no way to silence one thread's warnings.
    """
    stand_in = torch.ones([min(size, 1) for size in input.shape], dtype=input.dtype, device="cpu")
    reference(stand_in, *args, **kwargs)


def dims_of(rank: int, dim: Dims) -> tuple[int, ...]:
    """The sorted dims of a valid call. None or no dims at all mean every dim."""
    dims = () if dim is None else tuple(dim) if isinstance(dim, Sequence) else (dim,)
    return tuple(sorted(int(each) % rank for each in dims)) if dims and rank else tuple(range(rank))


def widens(source: torch.dtype, dtype: torch.dtype | None) -> bool | str:
    """A kernel can skip the cast that `dtype=` asks for only where that cast is exact."""
    exact = dtype is None or (dtype in FLOATS and torch.promote_types(source, dtype) == dtype)
    return exact or f"dtype={dtype} would first round the {source} input"


def autocast_widens(input: Any) -> bool:
    """Whether autocast is on for this tensor, for an op that CUDA autocast runs in float32."""
    narrow = isinstance(input, Tensor) and input.is_cuda and input.dtype in (torch.float16, torch.bfloat16)
    return narrow and torch.is_autocast_enabled("cuda")


def is_traced() -> bool:
    return bool(torch.compiler.is_compiling() or private.under_dispatch_mode() or private.jit_is_tracing())


def check_number(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    if not (above < value < math.inf and value >= least):
        bound = f" above {above}" if above > -math.inf else f" of at least {least}" if least > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{bound}, not {value}")


def needs_reference(grad: Tensor) -> bool:
    """Whether this backward pass is for second derivatives, or for a vectorized Jacobian."""
    return torch.is_grad_enabled() or (not torch.compiler.is_compiling() and not private.has_memory(grad))


def are_contiguous(*args: Any) -> bool | str:
    return all(each.is_contiguous() for each in args if isinstance(each, Tensor)) or "a tensor is not contiguous"


def layouts(make: Make, rows: int, columns: int) -> Iterator[Tensor]:
    """One matrix in each layout that kernels get wrong: transposed, misaligned, strided, broadcast."""
    yield make(columns, rows).t()
    yield make(rows, columns + 3)[:, 1:-2]
    yield make(rows, 2 * columns)[:, ::2]
    yield make(1, columns).expand(rows, columns)
