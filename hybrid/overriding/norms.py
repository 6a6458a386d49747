"""layer_norm and rms_norm, and their gradients.

torch's forward operators also return each row's statistics, and its backward ones take those in place of eps. Our
backward kernel computes them again, and so needs eps: it travels on the storage of the statistics. Where that was
replaced, as by offloading, or the forward pass was torch's, the backward pass is torch's too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid.core import dispatch
from hybrid.core.plans import Plan
from hybrid.ops.norms.declarations import norm_backward
from hybrid.overriding.routes import Route, if_large
from hybrid.overriding.thresholds import DTYPES, THRESHOLDS
from hybrid.ptx.driver import CannotLaunch

Shape = Sequence[int]
Vector = Tensor | None

_EPS = "eps_for_hybrid"


def _fits(x: Tensor, shape: Shape, *rest: Any) -> bool:
    tensors = [x, *(each for each in rest if isinstance(each, Tensor))]
    alike = all(each.dtype == x.dtype and each.is_contiguous() for each in tensors)
    return alike and x.dtype in DTYPES and math.prod(shape) in THRESHOLDS["norm"].widths


class _WithStatistics(Route):
    """Where the op would run its Triton kernel, runs the one that also writes the statistics."""

    def plan(self, args: Sequence[Any], choice: str) -> Plan | None:
        if dispatch.select(self.op, args, choice).kernel.label != "triton":
            return None
        from hybrid.overriding.norm_kernels import plan_forward

        centred = self.op is ops.layer_norm
        x, shape, weight, *_ = args
        bias, eps = args[3:] if centred else (None, args[3])
        try:
            forward = plan_forward(x, weight, bias, len(shape), eps, centred)
        except CannotLaunch:
            return None

        def run(x: Tensor, shape: Shape, weight: Vector, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
            results = forward(x, weight, bias if centred else None)
            setattr(results[-1].untyped_storage(), _EPS, eps)
            return results

        return Plan(run, "triton", transparent=False)


def _gradient_fits(grad: Tensor, x: Tensor, weight: Vector, extra: None, dims: int, *rest: Any) -> bool:
    shape = x.shape[-dims:]
    alike = (grad.shape, grad.dtype) == (x.shape, x.dtype) and (weight is None or weight.shape == shape)
    return alike and _fits(x, shape, weight)


_layer_norm, _rms_norm_route = (_WithStatistics(op, _fits) for op in (ops.layer_norm, ops.rms_norm))
_backward = {
    centred: Route(norm_backward, _gradient_fits, gradient_of="layer_norm" if centred else "rms_norm")
    for centred in (False, True)
}


def _rms_norm(x: Tensor, shape: Shape, weight: Vector, eps: float | None) -> Any:
    return _rms_norm_route(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps, 0)


def _gradients(
    grad: Tensor, x: Tensor, shape: Shape, scales: Tensor, vectors: Sequence[Vector], wanted: Sequence[bool]
) -> tuple[Tensor | None, ...] | None:
    """`vectors` has the weight, and for layer_norm the bias. `wanted` has a flag for x, and one for each of those."""
    eps, centred = getattr(scales.untyped_storage(), _EPS, None), len(vectors) == 2
    if eps is None or not wanted[0] or not shape or list(x.shape[-len(shape) :]) != shape:
        return None
    dtypes: list[torch.dtype | None] = [None, None]
    for position, (vector, needed) in enumerate(zip(vectors, wanted[1:], strict=True)):
        if needed and (vector is None or list(vector.shape) != shape):
            return None
        dtypes[position] = vector.dtype if needed and vector is not None else None
    found = _backward[centred](grad, x, vectors[0], None, len(shape), eps, centred, *dtypes, 0)
    if found is None:
        return None
    results = iter(found if any(dtypes) else [found])
    return tuple(next(results) if needed else None for needed in wanted)


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Shape, means: Tensor, scales: Tensor, weight: Vector, bias: Vector, wanted: Any
) -> Any:
    return _gradients(grad, x, shape, scales, [weight, bias], wanted)


def _rms_norm_backward(grad: Tensor, x: Tensor, shape: Shape, scales: Tensor, weight: Vector, wanted: Any) -> Any:
    return _gradients(grad, x, shape, scales, [weight], wanted)


LAYER_NORM = {
    "native_layer_norm": if_large("norm", _layer_norm),
    "native_layer_norm_backward": if_large("norm", _layer_norm_backward),
}
RMS_NORM = {
    "_fused_rms_norm": if_large("norm", _rms_norm),
    "_fused_rms_norm_backward": if_large("norm", _rms_norm_backward),
}
