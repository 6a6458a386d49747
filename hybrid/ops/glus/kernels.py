"""activation(gate) * up and its gradients."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import pointwise
from hybrid.kernels.launch import Constants, Launch, prepare
from hybrid.kernels.numeric import compute_type, convert, divide, exp, store
from hybrid.runtime.strides import Operand, allocator, ceil_div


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
def activate(x: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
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
    return activate(gate, OPTIONS)[0] * up


@triton.jit
def _backward(gate: tl.tensor, up: tl.tensor, grad: tl.tensor, scalar: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    value, slope = activate(gate, OPTIONS)
    return grad * up * slope, grad * value


def plan(like: Tensor, outputs: list[Operand], inputs: list[Operand], activation: str) -> Launch:
    """Forward from (gate, up), or backward from (gate, up, grad)."""
    formula, dtype = _backward if len(inputs) == 3 else _forward, outputs[0].dtype
    options = Constants(activation=activation, precise=dtype.itemsize > 2)
    return pointwise.plan(formula, like.device, like.shape, outputs, inputs, compute_type(dtype), options=options)


@triton.jit(do_not_specialize=["rows"])
def joined_backward(
    out: tl.tensor, product: tl.tensor, joined: tl.tensor, grad: tl.tensor, rows: int, OPTIONS: tl.constexpr
) -> None:
    """A row of `joined` and of `out` is the gate's half and then up's."""
    across: tl.constexpr = (OPTIONS.width + OPTIONS.columns - 1) // OPTIONS.columns
    row = (tl.program_id(0) // across * OPTIONS.rows + tl.arange(0, OPTIONS.rows)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * OPTIONS.columns + tl.arange(0, OPTIONS.columns))[None, :]
    exists, half, whole = (row < rows) & (column < OPTIONS.width), row * OPTIONS.width, row * (2 * OPTIONS.width)
    gate = convert(tl.load(joined + whole + column, exists), OPTIONS.compute)
    up = convert(tl.load(joined + whole + OPTIONS.width + column, exists), OPTIONS.compute)
    incoming = convert(tl.load(grad + half + column, exists), OPTIONS.compute)
    value, slope = activate(gate, OPTIONS)
    store(out + whole + column, incoming * up * slope, exists)
    store(out + whole + OPTIONS.width + column, incoming * value, exists)
    store(product + half + column, value * up, exists)


def plan_joined_backward(joined: Tensor, grad: Tensor, activation: str) -> Callable[..., Any]:
    (rows, width), dtype = grad.shape, grad.dtype
    columns = next(count for count in (1024, 512, 256, 128) if width % count == 0 or count == 128)
    tile = {"width": width, "rows": 1024 // columns, "columns": columns, "compute": compute_type(dtype)}
    options = Constants(activation=activation, precise=dtype.itemsize > 2, **tile)
    programs = ceil_div(rows, tile["rows"]) * ceil_div(width, columns)
    launch = prepare(joined_backward, grad.device, programs, [dtype, dtype, joined, grad], rows=rows, OPTIONS=options)
    new_out, new_product = (allocator(grad.device, each.shape, dtype) for each in (joined, grad))

    def run(joined: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
        launch(out := new_out(), product := new_product(), joined, grad)
        return out, product

    return run
