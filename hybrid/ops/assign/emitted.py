"""fill_, copy_ and axpy in PTX: their torch formulas, fused. The launches take what those of kernels.py do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hybrid.emit import pointwise
from hybrid.emit.values import Value
from hybrid.ops.formulas import formula_of
from hybrid.runtime.strides import Operand

Launch = Callable[..., None]


def _first(inputs: list[Value], scalars: list[Value]) -> list[Value]:
    return inputs or scalars


def _axpy(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return torch.add(y, x, alpha=alpha)


def fill(like: Tensor, out: Operand, number: float) -> Launch:
    scalar = "value", torch.float64 if isinstance(number, float) else torch.int64
    return pointwise.arrange("fill", _first, like.shape, {"out": out}, {}, [scalar]).prepare(like)


def copy(like: Tensor, out: Operand, source: Operand) -> Launch:
    return pointwise.arrange("copy", _first, like.shape, {"out": out}, {"source": source}, in_place=True).prepare(like)


def axpy(like: Tensor, out: Operand, inputs: Sequence[Operand], dtype: torch.dtype) -> Launch:
    formula, named = formula_of(_axpy, dtype, 0.0), dict(zip("xy", inputs, strict=True))
    in_place = isinstance(out.example, Tensor)
    job = pointwise.arrange("axpy", formula, like.shape, {"out": out}, named, formula.scalar_parameters, in_place)
    return job.prepare(like)
