"""fill_, copy_ and axpy."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import COMMON_REALS, FLOATS, define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.ops.assign.plans import KERNELS, plan_axpy, plan_copy, plan_fill
from hybrid.ops.common import layouts


def _check_writable(name: str, target: Tensor) -> None:
    if target.numel() and any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(
            f"unsupported operation: more than one element of the written-to tensor ({name}) refers to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


def _fill(x: Tensor, value: Any) -> Tensor:
    """Sets every element of `x` to `value`, a number or a 0-d tensor."""
    return x.fill_(value)


def _check_fill(x: Tensor, value: Any) -> None:
    torch.empty(1, dtype=x.dtype, device="cpu").fill_(
        torch.zeros((1,) * value.dim(), device="cpu") if isinstance(value, Tensor) else value
    )


def _fill_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield from ((x, 0.1) for x in (make(5003), make(4, 8, 16), make(), make(0, 3), *layouts(make, 19, 37)))
    yield make(7, 5), make()
    yield make(9), float("-inf")


fill_ = define_op(
    "fill_",
    _fill,
    module="ops",
    mutates=["x"],
    varying=["value"],
    check=_check_fill,
    fusible=True,
    samples=_fill_samples,
    bench=lambda make, size: (make.rows(size), 1.5),
    bytes_moved=lambda x, value: total_bytes(x),
)


def _can_fill(x: Tensor, value: Any) -> bool | str:
    real = value.dtype in COMMON_REALS if isinstance(value, Tensor) else not isinstance(value, complex)
    return real or "the value is not a real number"


def _copy(dst: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """Copies `src` into `dst`, with broadcasting and casts."""
    return dst.copy_(src, non_blocking)


def _check_copy(dst: Tensor, src: Tensor, non_blocking: bool) -> None:
    _check_writable("dst", dst)
    if isinstance(src, Tensor) and (shape := torch.broadcast_tensors(dst, src)[0].shape) != dst.shape:
        raise RuntimeError(f"output with shape {list(dst.shape)} doesn't match the broadcast shape {list(shape)}")


def _copy_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield from ((make(*shape), make(*shape)) for shape in ((5003,), (4, 8, 16), (), (0, 3)))
    yield from ((make(70, 131), src) for src in layouts(make, 70, 131))
    yield make(37, 19).t(), make(37, dtype=torch.float32)
    yield make(3, 5, 7, 9), make(9, 5, 3, 7, dtype=torch.bfloat16).permute(2, 1, 3, 0)
    yield make(6, 11)[:, 1::2], make.integers(99, 6, 1)


copy_ = define_op(
    "copy_",
    _copy,
    module="ops",
    mutates=["dst"],
    check=_check_copy,
    fusible=True,
    samples=_copy_samples,
    bench=lambda make, size: (make.rows(size), make.rows(size)),
    bytes_moved=lambda dst, src, non_blocking: total_bytes(dst, src),
)


def _can_copy(dst: Tensor, src: Tensor, non_blocking: bool) -> bool | str:
    return (isinstance(src, Tensor) and src.dtype in COMMON_REALS) or "src is not a tensor of a common real dtype"


def _axpy(alpha: float | Tensor, x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """alpha * x + y. With `out=y` it works in place."""
    if out is not None and (x.requires_grad or y.requires_grad) and torch.is_grad_enabled():
        return out.copy_(_axpy(alpha, x, y))  # torch's out= has no gradient
    if isinstance(alpha, Tensor):
        return torch.addcmul(y, x, alpha, out=out)
    return torch.add(y, x, alpha=alpha, out=out)


def _axpy_backward(
    grad: Any, result: None, alpha: float, x: Any, y: Any, out: Any, *, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    grad = grad[0] if isinstance(grad, tuple) else grad
    grad_x = (grad * alpha).sum_to_size(x.shape).to(x.dtype) if needed[1] else None
    return None, grad_x, grad.sum_to_size(y.shape).to(y.dtype) if needed[2] else None, None


def _check_axpy(alpha: Any, x: Tensor, y: Tensor, out: Tensor | None) -> None:
    for name, value in (("x", x), ("y", y), ("out", x if out is None else out)):
        if not isinstance(value, Tensor):
            raise TypeError(f"axpy(): argument '{name}' must be Tensor, not {type(value).__name__}")
    torch.broadcast_tensors(x, y)
    if out is not None:
        _check_writable("out", out)


def _axpy_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield from ((0.3, make(*shape), make(*shape)) for shape in ((5003,), (4, 8, 16), (), (0, 3)))
    yield from ((2, x, make(19, 37)) for x in layouts(make, 19, 37))
    yield -1.7, make(5, 1), make(4, 1, 6)
    yield 0.5, make(9, 4), make(4, 9).t()


axpy = define_op(
    "axpy",
    _axpy,
    module="ops",
    backward=_axpy_backward,
    saves=[],
    mutates=["out"],
    varying=["alpha"],
    check=_check_axpy,
    fusible=True,
    samples=_axpy_samples,
    bench=lambda make, size: (0.5, make.rows(size), make.rows(size)),
)


def _can_axpy(alpha: Any, x: Tensor, y: Tensor, out: Tensor | None) -> bool | str:
    if not isinstance(alpha, int | float) or isinstance(alpha, bool):
        return "alpha is not a Python int or float"
    if y.dtype not in FLOATS or (out is not None and out.dtype not in FLOATS):
        return "y or out is not of a common float dtype"
    return out is None or out.shape == torch.broadcast_tensors(x, y)[0].shape or "out would have to be resized"


for _backend in KERNELS:
    for _op, _supports, _dtypes, _plan in (
        (fill_, _can_fill, COMMON_REALS, plan_fill),
        (copy_, _can_copy, COMMON_REALS, plan_copy),
        (axpy, _can_axpy, FLOATS, plan_axpy),
    ):
        _register = _op.register(_backend, supports=_supports, dtypes=_dtypes, entry="pointwise", planned=True)
        _register(functools.partial(_plan, _backend))
