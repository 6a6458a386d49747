"""Losses, dropout and other ops that are made of fusible ones. Each has torch's parameter names."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from hybrid.emit.values import EmitError
from hybrid.fusion.reductions import at_columns, autocast_dtype, in_floats


def _unreduced(name: str, formula: Callable[..., Any]) -> Callable[..., Any]:
    """`formula` takes the input in float32 at least, the target, and the loss's own options."""

    def loss(
        input: Any, target: Any, *, reduction: str = "mean", size_average: Any = None, reduce: Any = None, **own: Any
    ) -> Any:
        if reduction != "none" or size_average is not None or reduce is not None:
            raise EmitError(f'{name} can be fused only with reduction="none": reduce its result outside the function')
        dtype = torch.result_type(input, target)
        return formula(in_floats(name, input.to(dtype)), target, **own).to(autocast_dtype(dtype))

    return loss


def _weighted(loss: Any, weight: Any) -> Any:
    return loss if weight is None else loss * weight


def _mse(x: Any, target: Any, weight: Any = None) -> Any:
    return _weighted((x - target).square(), weight)


def _l1(x: Any, target: Any, weight: Any = None) -> Any:
    return _weighted((x - target).abs(), weight)


def _smooth_l1(x: Any, target: Any, beta: float = 1.0) -> Any:
    size = (x - target).abs()
    return size if beta == 0 else torch.where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)


def _huber(x: Any, target: Any, delta: float = 1.0, weight: Any = None) -> Any:
    size = (x - target).abs()
    return _weighted(torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), weight)


def _same_shape(name: str, x: Any, target: Any) -> None:
    if x.sizes != target.sizes:
        raise ValueError(f"{name}: the target's size {target.sizes} must be the input's, {x.sizes}")


def _binary_cross_entropy(x: Any, target: Any, weight: Any = None) -> Any:
    _same_shape("binary_cross_entropy", x, target)
    return _weighted(x.apply_rule("binary_cross_entropy", target=target), weight)


def _with_logits(x: Any, target: Any, weight: Any = None, pos_weight: Any = None) -> Any:
    _same_shape("binary_cross_entropy_with_logits", x, target)
    y = target.to(x.dtype)
    return _weighted(
        (1 - y) * x - _weighted(F.logsigmoid(x), None if pos_weight is None else (pos_weight - 1) * y + 1), weight
    )


def _kl_div(x: Any, target: Any, log_target: bool = False) -> Any:
    y = target.to(x.dtype)
    return y.exp() * (y - x) if log_target else torch.xlogy(y, y) - y * x


def _poisson(x: Any, target: Any, log_input: bool = True, full: bool = False, eps: float = 1e-8) -> Any:
    y = target.to(x.dtype)
    loss = x.exp() - y * x if log_input else x - y * (x + eps).log()
    return loss + (y * y.log() - y + 0.5 * (2 * math.pi * y).log()).masked_fill(y <= 1, 0) if full else loss


def _of_classes(name: str, x: Any, weight: Any) -> None:
    if len(x.sizes) not in (1, 2) or weight is not None:
        raise EmitError(f"{name} can be fused only on [classes] or [rows, classes], and without weight")


def _nll(x: Any, target: Any, weight: Any = None, ignore_index: int = -100, smoothing: float = 0.0) -> Any:
    _of_classes("nll_loss", x, weight)
    if target.sizes != x.sizes[:-1] or target.dtype not in (torch.int64, torch.uint8):
        raise ValueError(f"the target must be int64 of size {x.sizes[:-1]}, not {target.dtype} of size {target.sizes}")
    labels = target.unsqueeze(-1).long()
    loss = -at_columns(x, labels)
    if smoothing > 0:
        loss = (1 - smoothing) * loss - smoothing * x.mean(-1, keepdim=True)
    return torch.where(labels == ignore_index, 0, loss).squeeze(-1)


def _cross_entropy(
    x: Any, target: Any, weight: Any = None, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Any:
    _of_classes("cross_entropy", x, weight)
    if not target.dtype.is_floating_point:
        return _nll(x.log_softmax(-1), target, None, ignore_index, label_smoothing)
    _same_shape("cross_entropy", x, target)
    return -(x.log_softmax(-1) * (target.to(x.dtype) * (1 - label_smoothing) + label_smoothing / x.width())).sum(-1)


_LOSSES: dict[str, Callable[..., Any]] = {
    "mse_loss": _mse,
    "l1_loss": _l1,
    "smooth_l1_loss": _smooth_l1,
    "huber_loss": _huber,
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _with_logits,
    "kl_div": _kl_div,
    "soft_margin_loss": lambda x, target: -F.logsigmoid(x * target),
    "poisson_nll_loss": _poisson,
    "nll_loss": _nll,
    "cross_entropy": _cross_entropy,
}


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: Any = None) -> Any:
    if not 0 <= (p := float(p)) <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not (training if train is None else train):
        return input
    result = input.apply_rule("dropout", mask=input.uniform() >= p, scale=1 / (1 - p) if p < 1 else 0.0)
    return input.become(result) if inplace else result


def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not input.dtype.is_floating_point:
        return input.clone()
    x, limits = input.to(input.dtype, copy=True), torch.finfo(input.dtype)
    result = torch.where(x == math.inf, limits.max if posinf is None else posinf, x)
    result = torch.where(x == -math.inf, limits.min if neginf is None else neginf, result)
    return torch.where(x.isnan(), 0 if nan is None else nan, result)


def _glu(input: Any, dim: int = -1) -> Any:
    if input.sizes[dim] % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim} is size {input.sizes[dim]}")
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _prelu(input: Any, weight: Any) -> Any:
    if len(weight.sizes) > 1 or weight.sizes not in ((), (1,), input.sizes[1:2]):
        raise RuntimeError(f"prelu takes one weight, or one for each channel of {input.sizes}, not {weight.sizes}")
    slope = weight.view([-1, *[1] * (len(input.sizes) - 2)] if input.sizes else [])
    return torch.where(input > 0, input, slope.to(input.dtype) * input)


COMPOSITES: dict[str, Callable[..., Any]] = {
    **{name: _unreduced(name, formula) for name, formula in _LOSSES.items()},
    "dropout": _dropout,
    "nan_to_num": _nan_to_num,
    "glu": _glu,
    "prelu": _prelu,
}
