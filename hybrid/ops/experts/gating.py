"""The GLU between an expert's two products."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import are_contiguous
from hybrid.ops.experts import routing
from hybrid.ops.experts.types import Gating
from hybrid.ops.glus.declarations import glu_backward
from hybrid.runtime.strides import accumulator


def _halves(joined: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    half = joined.shape[-1] // 2
    return (joined[..., ::2], joined[..., 1::2]) if interleaved else (joined[..., :half], joined[..., half:])


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _expert_glu(joined: Tensor, gating: tuple[Any, ...]) -> Tensor:
    activation, interleaved, limit, alpha, up_offset = gating
    gate, up = _halves(joined, interleaved)
    gate, up = _clamped(gate, up, limit)
    gate = gate if alpha == 1 else gate * alpha
    value = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation)
    return (value if alpha == 1 else value / alpha) * (up + up_offset if up_offset else up)


def _expert_glu_backward(
    joined: Tensor, grad: Tensor, weights: Tensor, slots: Tensor, places: Tensor, gating: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradient by the weighted GLU: that by `joined`, the weighted GLU once more, and that by `weights`."""
    (activation, interleaved, limit, alpha, up_offset), wide = gating, accumulator(joined.dtype)
    (gate, up), grad, weight = _halves(joined.to(wide), interleaved), grad.to(wide), weights.flatten()[slots, None]
    x, y = _clamped(gate, up, limit)
    by_gate, by_up = glu_backward.reference(x * alpha, y + up_offset, grad * weight.to(wide), activation)
    if limit is not None:
        by_gate, by_up = by_gate.where(gate <= limit, 0), by_up.where(up.abs() <= limit, 0)
    by_joined = torch.stack([by_gate, by_up / alpha], 2 if interleaved else 1).flatten(1)
    value = _expert_glu(joined.to(wide), gating)
    by_weights = routing.sum_rows.reference((grad * value).sum(1, keepdim=True), places.view(-1, 1), None)
    return by_joined.to(joined.dtype), (value * weight).to(joined.dtype), by_weights.view_as(weights).to(weights.dtype)


_SAMPLES = (256, Gating()), (130, Gating("silu", True, 1.0, 1.702, 1.0)), (7, Gating("tanh")), (8, Gating("none"))


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    _, slots, _, places = routing.sort_slots.reference(make.integers(5, 6, 2), 4, 4)
    for width, gating in _SAMPLES:
        yield make(12, 2 * width), make(12, width), make(6, 2), slots, places, tuple(gating)


expert_glu = define_op(
    "expert_glu",
    _expert_glu,
    module="steps",
    samples=lambda make: ((make(9, 2 * width), tuple(gating)) for width, gating in _SAMPLES),
)
expert_glu_backward = define_op("expert_glu_backward", _expert_glu_backward, module="steps", samples=_backward_samples)


@expert_glu.register("triton", supports=are_contiguous, dtypes=FLOATS, entry="expert_glu", planned=True)
def _plan(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.kernels import plan_glu

    return plan_glu(*args)


@expert_glu_backward.register(
    "triton", supports=are_contiguous, dtypes=FLOATS, entry="expert_glu_backward", planned=True
)
def _plan_backward(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.experts.kernels import plan_glu_backward

    return plan_glu_backward(*args)
