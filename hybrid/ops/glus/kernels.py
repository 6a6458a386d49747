"""activation(gate) * up and its gradients, on the pointwise kernel."""

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import pointwise
from hybrid.kernels.launch import Constants, Launch
from hybrid.kernels.numeric import compute_type, divide, exp
from hybrid.runtime.strides import Operand


@triton.jit
def _sigmoid(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """The sigmoid s, and its slope s (1 - s)."""
    if PRECISE:  # 1 - s would cancel
        small = exp(-tl.abs(x), True)
        large = divide(tl.full(x.shape, 1, x.dtype), 1 + small)
        value, slope = tl.where(x < 0, small * large, large), small * large * large
    else:
        value = 1 / (1 + tl.exp(-x))
        slope = value * (1 - value)
    return value, slope


@triton.jit
def _activate(x: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    """The activation and its slope. Each is x times a gate."""
    if OPTIONS.activation == "silu":
        gate, rise = _sigmoid(x, OPTIONS.precise)
        slope = gate + x * rise
    elif OPTIONS.activation == "tanh":  # (1 + tanh(z)) / 2 = sigmoid(2 z)
        gate, rise = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * (x * x)), OPTIONS.precise)
        slope = gate + x * rise * (1.5957691216057308 + 0.21406444881780073 * (x * x))
    else:
        bell = exp(-0.5 * x * x, OPTIONS.precise)
        if OPTIONS.precise:
            gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        else:  # Abramowitz and Stegun 26.2.17, within 1e-7, at half the cost of erf
            t = 1 / (1 + 0.2316419 * tl.abs(x))
            series = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
            tail = 0.3989422804014327 * t * series * bell
            gate = tl.where(x < 0, tail, 1 - tail)
        slope = gate + x * 0.3989422804014327 * bell
    return x * gate, slope


@triton.jit
def _forward(gate: tl.tensor, up: tl.tensor, c: tl.tensor, scalar: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    return _activate(gate, OPTIONS)[0] * up


@triton.jit
def _backward(gate: tl.tensor, up: tl.tensor, grad: tl.tensor, scalar: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    value, slope = _activate(gate, OPTIONS)
    return grad * up * slope, grad * value


def plan(like: Tensor, outputs: list[Operand], inputs: list[Operand], activation: str) -> Launch:
    """Forward from (gate, up), or backward from (gate, up, grad)."""
    formula, dtype = _backward if len(inputs) == 3 else _forward, outputs[0].dtype
    options = Constants(activation=activation, precise=dtype.itemsize > 2)
    return pointwise.plan(formula, like.device, like.shape, outputs, inputs, compute_type(dtype), options=options)
