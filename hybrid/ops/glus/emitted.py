"""activation(gate) * up and its gradients in PTX: the torch formula, fused."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from hybrid.emit import pointwise
from hybrid.ops.formulas import formula_of
from hybrid.runtime.strides import Operand


def _glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation)) * up


def plan(like: Tensor, outputs: list[Operand], inputs: list[Operand], activation: str) -> Callable[..., None]:
    """Forward from (gate, up), or backward from (gate, up, grad). The launch takes the outputs, then the inputs."""
    backward = len(inputs) == 3
    formula = formula_of(_glu, outputs[0].dtype, activation, (0, 1) if backward else ())
    written = dict(zip(["gate_grad", "up_grad"] if backward else ["out"], outputs, strict=True))
    read = dict(zip(("gate", "up", "grad"), inputs, strict=False))
    return pointwise.arrange("glu", formula, like.shape, written, read).prepare(like)
