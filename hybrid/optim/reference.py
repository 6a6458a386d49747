"""The two ops of an AdamW step in plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.optim.rounding import MEAN, NARROW, SQUARE, WEIGHT, Rounder, step_key
from hybrid.runtime.strides import accumulator


class Scratch:
    """Room for the arithmetic of one parameter at a time, shared by all the groups of a step."""

    def __init__(self) -> None:
        self._rooms: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def reserve(self, like: Tensor, dtype: torch.dtype) -> None:
        room = self._rooms.get((like.device, dtype))
        if room is None or room.shape[1] < like.numel():
            self._rooms[like.device, dtype] = torch.empty(4, like.numel(), dtype=dtype, device=like.device)

    def four(self, like: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        room = self._rooms[like.device, dtype]
        return [room[row, : like.numel()].view(like.shape) for row in range(4)]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _exact(number: Any) -> Any:
    """1 - beta ** step cancels, so it wants float64. A 0-d tensor does not widen those that it multiplies."""
    if not isinstance(number, Tensor):
        return number
    return number.reshape(()).to(torch.float32 if number.is_mps else torch.float64)


def norm(grads: list[Tensor], grad_scale: Tensor | None) -> Tensor:
    wide = (grad.to(accumulator(grad.dtype)) for grad in map(_real, grads))
    unscaled = (grad if grad_scale is None else grad / grad_scale.reshape(()) for grad in wide)
    return torch.stack([grad.square().sum() for grad in unscaled]).sum().sqrt()


def stage_update(
    scratch: Scratch,
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor] | None,
    steps: list[Tensor],
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    maximize: bool,
    grad_norm: Tensor | None,
    max_grad_norm: float | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    masters: list[Tensor] | None,
    seeds: list[int] | None,
) -> Callable[[], None]:
    """Takes all the memory that `adamw_` needs, and returns the function that then writes."""
    lr, beta1, beta2, eps, weight_decay = map(_exact, (lr, beta1, beta2, eps, weight_decay))
    take1, take2, decay, factor = 1 - beta1, 1 - beta2, 1 - lr * weight_decay, -1.0 if maximize else 1.0
    if grad_norm is not None:
        factor = factor * (max_grad_norm / (_exact(grad_norm) + 1e-6)).clamp(max=1.0)
    if grad_scale is not None:
        factor = factor / _exact(grad_scale)
    skipped = None if found_inf is None else found_inf.reshape(()) != 0
    counts = [_exact(step) + 1 for step in steps]
    step_sizes, biases = [lr / (1 - beta1**count) for count in counts], [(1 - beta2**count).sqrt() for count in counts]
    if skipped is not None:
        counts = [torch.where(skipped, _exact(step), count) for step, count in zip(steps, counts, strict=True)]
    params, grads, means, squares, maxima = (
        [_real(tensor) for tensor in tensors]
        for tensors in (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs or [])
    )
    wide = [accumulator(*(tensor.dtype for tensor in each)) for each in zip(params, grads, means, squares, strict=True)]
    for param, dtype in zip(params, wide, strict=True):
        scratch.reserve(param, dtype)
        for extra in (param.dtype, torch.bool) if masters else (torch.int32,) if seeds else ():
            scratch.reserve(param, extra)
    keys = list(map(step_key, seeds or (), counts))

    def read_weight(at: int, out: Tensor, spare: Tensor) -> Tensor:
        out.copy_(param := params[at])
        if not masters:
            return out
        rounded, current = scratch.four(param, param.dtype)[0], scratch.four(param, torch.bool)[0]
        torch.eq(rounded.copy_(masters[at]), param, out=current)
        return torch.where(current, spare.copy_(masters[at]), out, out=out)

    def write(target: Tensor, value: Tensor, spare: Tensor, rounder: Rounder | None, draw: int) -> None:
        if rounder and target.dtype in NARROW:
            value = rounder(value, target.dtype, draw)
        target.copy_(value if skipped is None else torch.where(skipped, spare.copy_(target), value, out=spare))

    def update() -> None:
        for at, param in enumerate(params):
            grad, mean, square, spare = scratch.four(param, wide[at])
            grad.copy_(grads[at]).mul_(factor)
            mean.copy_(means[at]).mul_(beta1).add_(spare.copy_(grad).mul_(take1))
            square.copy_(squares[at]).mul_(beta2).add_(spare.copy_(grad).mul_(take2).mul_(grad))
            rounder = Rounder(param, keys[at], scratch.four(param, torch.int32)) if keys else None
            steps[at].copy_(counts[at])
            write(means[at], mean, spare, rounder, MEAN)
            write(squares[at], square, spare, rounder, SQUARE)
            if maxima:
                write(maxima[at], torch.maximum(spare.copy_(maxima[at]), square, out=square), spare, rounder, SQUARE)
            change = mean.div_(square.sqrt_().div_(biases[at]).add_(eps)).mul_(step_sizes[at])
            weight = read_weight(at, grad, spare).mul_(decay).sub_(change)
            if masters:
                write(masters[at], weight, spare, None, WEIGHT)
            write(param, weight, spare, rounder, WEIGHT)

    return update
