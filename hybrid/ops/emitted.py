"""The PTX backend of fill_, copy_, axpy and the GLUs: their torch formulas, fused.

Their launches take what those of hybrid/kernels/pointwise.py do: (out, second out, a, b, c, scalar).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.emit import pointwise
from hybrid.emit.values import Value
from hybrid.fusion.formulas import Formula
from hybrid.fusion.tracing import trace
from hybrid.runtime.strides import Operand

Launch = Callable[..., None]


def _first(inputs: list[Value], scalars: list[Value]) -> list[Value]:
    return inputs or scalars


def _axpy(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return torch.add(y, x, alpha=alpha)


def _glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation)) * up


@functools.cache
def _formula(function: Callable[..., Tensor], dtype: torch.dtype, option: Any, wanted: tuple[int, ...] = ()) -> Formula:
    """Of two tensors, which are converted to `dtype`, and one more argument."""
    stand_in = torch.empty(1, dtype=dtype, device="cpu")
    traced = trace(function, {"a": stand_in, "b": stand_in, "alpha": option}, autocast=False)
    return Formula.of(traced.nodes, traced.outputs, wanted)


def fill(like: Tensor, out: Operand, number: float) -> Launch:
    scalar = "value", torch.float64 if isinstance(number, float) else torch.int64
    return pointwise.arrange("fill", _first, like.shape, {"out": out}, {}, [scalar]).prepare(like, "tnnnns")


def copy(like: Tensor, out: Operand, source: Operand) -> Launch:
    job = pointwise.arrange("copy", _first, like.shape, {"out": out}, {"source": source}, in_place=True)
    return job.prepare(like, "tntnnn")


def axpy(like: Tensor, out: Operand, inputs: Sequence[Operand], dtype: torch.dtype) -> Launch:
    formula, named = _formula(_axpy, dtype, 0.0), dict(zip("xy", inputs, strict=True))
    in_place = isinstance(out.example, Tensor)
    job = pointwise.arrange("axpy", formula, like.shape, {"out": out}, named, formula.scalar_parameters, in_place)
    return job.prepare(like, "tnttns")


def glu(like: Tensor, outputs: list[Operand], inputs: list[Operand], activation: str) -> Launch:
    """Forward from (gate, up), or backward from (gate, up, grad)."""
    backward = len(inputs) == 3
    formula = _formula(_glu, outputs[0].dtype, activation, (0, 1) if backward else ())
    written = dict(zip(["gate_grad", "up_grad"] if backward else ["out"], outputs, strict=True))
    read = dict(zip(("gate", "up", "grad"), inputs, strict=False))
    return pointwise.arrange("glu", formula, like.shape, written, read).prepare(
        like, "tttttn" if backward else "tnttnn"
    )
