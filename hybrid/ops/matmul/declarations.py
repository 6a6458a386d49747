"""The general matrix product."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import layouts


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    rank, batch = max(a.dim(), b.dim()), []
    for one, other in zip(_padded(a.shape, rank)[:-2], _padded(b.shape, rank)[:-2], strict=True):
        if one != other and one != 1 and other != 1:
            raise RuntimeError(f"gemm: the batches of a {list(a.shape)} and b {list(b.shape)} do not broadcast")
        batch.append(other if one == 1 else one)
    return (*batch, a.shape[-2], b.shape[-1])


def _check_beta(c: Tensor | None, beta: float) -> None:
    if c is None and beta != 0:
        raise ValueError(f"gemm: beta is {beta}, but there is no c")


def _checked_shape(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> tuple[int, ...]:
    for name, x in (("a", a), ("b", b), ("c", a if c is None else c)):
        if not isinstance(x, Tensor):
            raise TypeError(f"gemm: {name} must be a Tensor, not {type(x).__name__}")
        if x.dtype != a.dtype:
            raise RuntimeError(f"gemm: {name} is {x.dtype}, but a is {a.dtype}")
        if x.device != a.device:
            raise RuntimeError(f"gemm: {name} is on {x.device}, but a is on {a.device}")
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, (int, float, torch.SymInt, torch.SymFloat, numbers.Complex)):
            raise TypeError(f"gemm: {name} must be a number, not {type(factor).__name__}")
    _check_beta(c, beta)
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"gemm: a and b must be [..., m, k] and [..., k, n], not {list(a.shape)} and {list(b.shape)}"
        )
    shape = _result_shape(a, b)
    if c is not None:
        pairs = zip(c.shape[::-1], shape[::-1], strict=False)
        if c.dim() > len(shape) or any([size != 1 and size != wanted for size, wanted in pairs]):
            raise RuntimeError(f"gemm: c {list(c.shape)} does not broadcast to the result's {list(shape)}")
    return shape


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """alpha * a @ b + beta * c as a new tensor, for `a` [..., m, k] and `b` [..., k, n]. Batches and `c` broadcast.

    As in BLAS, a factor of 0 drops its term, with any NaN or infinity in it.
    """
    shape = _checked_shape(a, b, c, alpha, beta)
    # Empty slices drop a term and leave its tensors a gradient, of zero.
    if alpha == 0:
        a, b = a[..., :0], b[..., :0, :]
    if c is None:
        if alpha == 1:
            return a @ b
        c = a.new_zeros(())
    elif beta == 0:
        c = c[None][:0].sum(dtype=c.dtype)
    # These scale before they round, so a float16 product may overflow where the result does not.
    if len(shape) == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    if b.dim() == 2:
        c = c.expand(shape).flatten(0, -2)
        return torch.addmm(c, a.flatten(0, -2), b, alpha=alpha, beta=beta).view(shape)
    c, a, b = [x.expand(*shape[:-2], *x.shape[-2:]).flatten(0, -3) for x in (c.expand(shape), a, b)]
    return torch.baddbmm(c, a, b, alpha=alpha, beta=beta).view(shape)


def _summed_product(left: Tensor, right: Tensor, alpha: float, shape: Sequence[int]) -> Tensor:
    """alpha * left @ right, summed to `shape`. The summed batches join the inner dimension, so none is stored."""
    rank = max(left.dim(), right.dim())
    left, right = left.view(_padded(left.shape, rank)), right.view(_padded(right.shape, rank))
    wanted = _padded(shape, rank)
    summed = [dim for dim in range(rank - 2) if wanted[dim] == 1]
    kept = [dim for dim in range(rank - 2) if dim not in summed]
    left = left.permute(*kept, -2, *summed, -1).flatten(len(kept) + 1)
    right = right.permute(*kept, *summed, -2, -1).flatten(len(kept), -2)
    return gemm(left, right, alpha=alpha).view(shape)


def _backward(
    grad: Tensor, result: None, a: Any, b: Any, c: Any, *, alpha: float, beta: float, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    for_a = _summed_product(grad, b.mT, alpha, a.shape) if needed[0] else None
    for_b = _summed_product(a.mT, grad, alpha, b.shape) if needed[1] else None
    if not needed[2]:
        return for_a, for_b
    return for_a, for_b, grad.new_zeros(c.shape) if beta == 0 else (grad * beta).sum_to_size(c.shape)


def _saves(a: Tensor, b: Tensor, *rest: Any) -> Sequence[str]:
    return [name for name, other in (("a", b), ("b", a)) if other.requires_grad]


def _autocast(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> tuple[Any, ...]:
    def cast(x: Any) -> Any:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
        if eligible and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x

    return cast(a), cast(b), cast(c), alpha, beta


def _fake(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    return a.new_empty(_checked_shape(a, b, c, alpha, beta))


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(3, 8, 16), make(16, 24)
    yield make(64, 128), make(128, 64)  # in float32, large enough to be split
    yield make(2, 1, 5, 19), make(2, 7, 19).mT, make(7)
    yield from ((a, b) for a, b in zip(layouts(make, 9, 21), [*layouts(make, 21, 11)][::-1], strict=True))
    yield make(1, 1), make(1, 1)
    yield make(4, 0), make(0, 3)
    yield make(0, 4, 5), make(5, 3)


def _bench(make: Make, size: int) -> tuple[Tensor, ...]:
    side = min(4096, max(16, math.isqrt(size // make.dtype.itemsize) // 16 * 16))  # time grows faster than the bytes
    return make(side, side), make(side, side)


gemm = define_op(
    "gemm",
    _gemm,
    module="ops",
    backward=_backward,
    saves=_saves,
    varying=["alpha", "beta"],
    check=_checked_shape,
    autocast=_autocast,
    fake=_fake,
    fusible=True,
    samples=_samples,
    bench=_bench,
)


def _supports(a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any) -> bool | str:
    return (isinstance(alpha, numbers.Real) and isinstance(beta, numbers.Real)) or "alpha or beta is not real"


def _suits(a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any) -> bool | str:
    if a.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "cuBLAS is faster where it uses tensor cores"
    from hybrid.ops.matmul.kernels import beats_cublas  # only now, since it imports Triton

    return beats_cublas(a, b, _result_shape(a, b)) or "cuBLAS is faster for this size or GPU"


@gemm.register("triton", supports=_supports, suits=_suits, dtypes=FLOATS, entry="gemm", tensor_cores=True, planned=True)
def _plan(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Callable[..., Tensor]:
    from hybrid.ops.matmul.kernels import plan

    multiply = plan(a, b, c, _result_shape(a, b))

    def run(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
        _check_beta(c, beta)  # a plan serves every beta
        return multiply(a, b, c, float(alpha), float(beta))

    return run
