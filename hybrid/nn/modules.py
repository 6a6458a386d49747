"""torch's modules on our ops. Each is a subclass, so constructors, state dicts and isinstance stay torch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid import ops
from hybrid.ops.fp8 import products
from hybrid.ops.fp8.linear import fp8_linear


# torch.fx keeps each of these three as one node, so a traced module still runs our op. TorchScript, which runs
# without Python, compiles only the line with torch's.
@torch.fx.wrap
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    if torch.jit.is_scripting():
        return F.rms_norm(x, shape, weight, eps)
    return ops.rms_norm(x, shape, weight, eps)


@torch.fx.wrap
def layer_norm(input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if torch.jit.is_scripting():
        return F.layer_norm(input, shape, weight, bias, eps)
    return ops.layer_norm(input, shape, weight, bias, eps)


@torch.fx.wrap
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    if torch.jit.is_scripting():
        return F.cross_entropy(
            input, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
        )
    return ops.cross_entropy(
        input, target, weight=weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )


def rms_norm_forward(norm: torch.nn.RMSNorm, x: Tensor) -> Tensor:
    return rms_norm(x, norm.normalized_shape, norm.weight, norm.eps)  # type: ignore[arg-type]


def layer_norm_forward(norm: torch.nn.LayerNorm, input: Tensor) -> Tensor:
    return layer_norm(input, norm.normalized_shape, norm.weight, norm.bias, norm.eps)  # type: ignore[arg-type]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `ops.rms_norm`."""

    forward = rms_norm_forward


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `ops.layer_norm`."""

    forward = layer_norm_forward


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `ops.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, self.weight, self.ignore_index, self.reduction, self.label_smoothing)


class FP8Linear(torch.nn.Linear):
    """`torch.nn.Linear` whose three products run in FP8. Its sizes must be multiples of 16."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        if obstacle := products.size_obstacle(out_features, in_features):
            raise ValueError(obstacle)
        super().__init__(in_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias, self)
