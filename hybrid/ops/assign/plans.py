"""What fill_, copy_ and axpy do around a kernel of either backend: overlaps, overflows and the result's layout."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.ptx.launcher import is_dense
from hybrid.runtime.strides import Operand, accumulator, allocator, extent

KERNELS = {"triton": "hybrid.ops.assign.kernels", "ptx": "hybrid.ops.assign.emitted"}


def _kernels(backend: str) -> Any:
    return importlib.import_module(KERNELS[backend])


def _plan_unaliasing(out: Tensor, source: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that returns `source`, or a copy of it where writing `out` could change it under the kernel."""
    source_span = extent(source.shape, source.stride())
    out_bytes, source_bytes = extent(out.shape, out.stride()) * out.itemsize, source_span * source.itemsize
    in_step = source.itemsize == out.itemsize and Operand.of(source, out.shape).strides == out.stride()
    torch_refuses = is_dense(out) and is_dense(source)

    def unaliased(out: Tensor, source: Tensor) -> Tensor:
        distance = source.data_ptr() - out.data_ptr()
        if not -source_bytes < distance < out_bytes or (in_step and not distance):
            return source
        if torch_refuses and (distance or source_bytes != out_bytes or source.shape == out.shape):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                "single memory location. Please clone() the tensor before performing the operation."
            )
        return source.as_strided((source_span,), (1,)).clone().as_strided(source.shape, source.stride())

    return unaliased


def plan_copy(backend: str, dst: Tensor, src: Tensor, non_blocking: bool = False) -> Callable[..., Any]:
    launch = _kernels(backend).copy(dst, Operand.of(dst), Operand.of(src, dst.shape))
    unaliased = _plan_unaliasing(dst, src)
    return lambda dst, src, non_blocking=False: launch(dst, unaliased(dst, src))


def _without_repeats(x: Tensor) -> Tensor:
    return x.as_strided(
        [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)], x.stride()
    )


def plan_fill(backend: str, x: Tensor, value: Any) -> Callable[..., Any]:
    if isinstance(value, Tensor):
        copy = plan_copy(backend, _without_repeats(x), value)
        return lambda x, value: copy(x, value.clone())  # it may be one of the elements that are being filled
    dtype, once = x.dtype, _without_repeats(x)
    number = float if dtype.is_floating_point else int
    limits = None if dtype == torch.bool else torch.finfo(dtype) if number is float else torch.iinfo(dtype)
    low, high = (limits.min, limits.max) if limits else (0, 0)
    launch = _kernels(backend).fill(once, Operand.of(once), number())

    def run(x: Tensor, value: Any) -> None:
        if not low <= value <= high:  # torch knows which of these are errors, and what the others become
            # Two elements, since for one the CPU skips the overflow check of the 16-bit floats.
            value = torch.empty(2, dtype=dtype, device="cpu").fill_(value)[0].item()
        launch(x, number(value))

    return run


def _refuse_unless_infinite(alpha: float) -> None:
    if abs(alpha) != math.inf:
        raise RuntimeError(f"alpha={alpha}: value cannot be converted to type float without overflow")


def plan_axpy(backend: str, alpha: float, x: Tensor, y: Tensor, out: Tensor | None) -> Callable[..., Any]:
    shape, dtype = torch.broadcast_tensors(x, y)[0].shape, torch.result_type(x, y)
    if out is not None:
        target = Operand.of(out)
    elif y.shape == shape and y.dtype == dtype and is_dense(y):  # like torch, keep a permuted layout
        target = Operand(dtype, y.stride())
    else:
        target = Operand.new(dtype, shape)
    inputs = [Operand.of(x, shape), Operand.of(y, shape)]
    launch = _kernels(backend).axpy(x.expand(shape), target, inputs, dtype)
    largest = torch.finfo(accumulator(dtype)).max
    if out is not None:
        clean_x, clean_y = _plan_unaliasing(out, x), _plan_unaliasing(out, y)

        def run_into(alpha: float, x: Tensor, y: Tensor, out: Tensor) -> None:
            if abs(alpha) > largest:
                _refuse_unless_infinite(alpha)
            launch(out, clean_x(out, x), clean_y(out, y), alpha)

        return run_into
    allocate = allocator(x.device, shape, dtype, target.strides)

    def run(alpha: float, x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        if abs(alpha) > largest:
            _refuse_unless_infinite(alpha)
        out = allocate()
        launch(out, x, y, alpha)
        return out

    return run
