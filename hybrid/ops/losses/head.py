"""A linear head's arguments, and what it does to its logits before a softmax."""

from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import FLOATS
from hybrid.core.samples import Make
from hybrid.ops.common import check_number

# A scale, then a soft cap, then a temperature. A plain tuple, so that it passes through torch.library.
Bend = tuple[float, float | None, float]
Wanted = tuple[bool, bool, bool]  # gradients: by the input, the layer's weight and its bias

STRAIGHT: Bend = 1.0, None, 1.0
NO_GRADIENTS: Wanted = False, False, False


def bend_of(scale: float, softcap: float | None, temperature: float = 1.0) -> Bend | None:
    """None where the logits stay as they are."""
    return None if scale == 1 and softcap is None and temperature == 1 else (scale, softcap, temperature)


def bent(logits: Tensor, bend: Bend | None) -> Tensor:
    if bend is None:
        return logits
    scale, softcap, temperature = bend
    logits = logits if scale == 1 else logits * scale
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    return logits if temperature == 1 else logits / temperature


def slope(logits: Tensor, bend: Bend | None) -> Tensor | float:
    """The derivative of `bent`."""
    scale, softcap, temperature = bend or STRAIGHT
    return scale / temperature * (1 if softcap is None else 1 - torch.tanh(logits * scale / softcap).square())


def check_bend(scale: Any, softcap: Any, whose: str = "") -> None:
    check_number(whose + "logit_scale", scale)
    if softcap is not None:
        check_number(whose + "softcap", softcap, above=0)


def check_head(input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str]) -> None:
    if input.dim() == 0 or not input.is_floating_point():
        raise RuntimeError(f"{names[0]} must be floats of shape [..., hidden], not {input.dtype} {list(input.shape)}")
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1] or weight.shape[0] == 0:
        raise RuntimeError(f"{names[1]} must be [classes, {input.shape[-1]}], not {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{names[2]} must be [{weight.shape[0]}], not {list(bias.shape)}")
    for name, tensor in zip(names[1:], (weight, bias), strict=True):
        if tensor is not None and tensor.dtype != input.dtype and not torch.is_autocast_enabled(input.device.type):
            raise RuntimeError(f"{name} must have the dtype of {names[0]}, {input.dtype}, not {tensor.dtype}")


def supports_head(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> bool | str:
    if linear_weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype):
        return "the layer has another dtype than the input"
    return input.dtype in FLOATS or "the input is not of a common float dtype"


def autocast_head(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The three as autocast would hand them to a linear layer."""
    if input.dtype not in FLOATS[:3] or not torch.is_autocast_enabled(input.device.type):
        return input, linear_weight, bias
    narrow = torch.get_autocast_dtype(input.device.type)
    return input.to(narrow), linear_weight.to(narrow), bias if bias is None else bias.to(narrow)


def wanted_gradients(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Wanted:
    on = torch.is_grad_enabled()
    return (
        on and input.requires_grad,
        on and linear_weight.requires_grad,
        on and bias is not None and bias.requires_grad,
    )


def as_rows(input: Tensor, linear_weight: Tensor) -> Tensor:
    """[tokens, hidden], to go into an autograd Function beside the weight."""
    if input.dim() != 2:
        return input[None].flatten(0, -2)
    # torch.compile 2.11 keeps only one gradient of a tensor that a Function gets twice.
    return input.view_as(input) if input is linear_weight else input


def bench_head(make: Make, size: int) -> tuple[Tensor, Tensor]:
    """An input and a weight whose logits take about `size` bytes."""
    return make(max(1, size // (32000 * make.dtype.itemsize)), 1024), make(32000, 1024) / 32


def bench_with_labels(make: Make, size: int) -> tuple[Tensor, ...]:
    input, linear_weight = bench_head(make, size)
    return input, linear_weight, make.integers(len(linear_weight), len(input))
