"""The two ops of an AdamW step. Each takes lists of tensors; its kernel wants one dtype in each list."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.core.dispatch import interpreting
from hybrid.core.op import FLOATS, define_op


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _widened(tensor: Tensor) -> Tensor:
    tensor = _real(tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _can_list(**lists: list[Tensor] | None) -> bool | str:
    for name, tensors in lists.items():
        if tensors and (len({tensor.dtype for tensor in tensors}) > 1 or tensors[0].dtype not in FLOATS):
            return f"{name} are not all of one common float dtype"
        if tensors and tensors[0].is_cuda and interpreting():
            return "Triton's interpreter cannot follow addresses on the GPU"
    return True


def _check_single(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"{name} must have one element, not {value.numel()}")


def _check_norm(grads: list[Tensor], grad_scale: Tensor | None) -> None:
    if not grads:
        raise ValueError("grads is empty")
    _check_single(grad_scale=grad_scale)


def _global_norm(grads: list[Tensor], grad_scale: Tensor | None = None) -> Tensor:
    """The 2-norm of all of `grads` over `grad_scale`: float32, or float64 if they are."""
    _check_norm(grads, grad_scale)
    unscaled = (grad if grad_scale is None else grad / grad_scale.reshape(()) for grad in map(_widened, grads))
    return torch.stack([grad.square().sum() for grad in unscaled]).sum().sqrt()


global_norm = define_op("global_norm", _global_norm, module="optim", check=_check_norm)


@global_norm.register("triton", supports=lambda grads, _: _can_list(grads=grads), entry="sum_squares", planned=True)
def _plan_norm(grads: list[Tensor], grad_scale: Tensor | None) -> Callable[..., Tensor]:
    from hybrid.optim.norm_kernels import plan_norm

    return plan_norm(grads, grad_scale)


def _check_update(*args: Any) -> None:
    named = dict(zip(adamw_.parameters, args, strict=True))
    params = named.pop("params")
    for name in ("grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps"):
        if (tensors := named.pop(name)) is None:
            continue
        if len(tensors) != len(params):
            raise ValueError(f"there are {len(tensors)} {name} for {len(params)} params")
        for param, tensor in zip(params, tensors, strict=True):
            if tensor.numel() != 1 if name == "steps" else tensor.shape != param.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)} for a parameter of shape {list(param.shape)}")
    for param in params:
        if param.numel() and any(size > 1 and not step for size, step in zip(param.shape, param.stride(), strict=True)):
            raise ValueError("a parameter is expanded, so its elements share memory; clone it")
    if (named["grad_norm"] is None) != (named["max_grad_norm"] is None):
        raise ValueError("grad_norm and max_grad_norm go together")
    _check_single(**named)


def _adamw(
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
    maximize: bool = False,
    grad_norm: Tensor | None = None,
    max_grad_norm: float | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> list[Tensor]:
    """One AdamW step in place, on gradients that it unscales and clips as it reads them. `found_inf` skips it."""
    lists, numbers = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps), (lr, beta1, beta2, eps)
    _check_update(*lists, *numbers, weight_decay, maximize, grad_norm, max_grad_norm, grad_scale, found_inf)
    lr, beta1, beta2, eps, weight_decay = map(_exact, (*numbers, weight_decay))
    factor = -1.0 if maximize else 1.0
    if grad_norm is not None:
        factor = factor * (max_grad_norm / (_exact(grad_norm) + 1e-6)).clamp(max=1.0)
    if grad_scale is not None:
        factor = factor / _exact(grad_scale)

    def write(target: Tensor, value: Tensor) -> None:
        if found_inf is not None:
            value = torch.where(found_inf.reshape(()) != 0, _widened(target), value)
        _real(target).copy_(value)

    for at, param in enumerate(params):
        grad, count = _widened(grads[at]) * factor, _exact(steps[at]) + 1
        mean = _widened(exp_avgs[at]) * beta1 + grad * (1 - beta1)
        square = _widened(exp_avg_sqs[at]) * beta2 + grad * (1 - beta2) * grad
        write(steps[at], count)
        write(exp_avgs[at], mean)
        write(exp_avg_sqs[at], square)
        if max_exp_avg_sqs is not None:
            square = torch.maximum(_widened(max_exp_avg_sqs[at]), square)
            write(max_exp_avg_sqs[at], square)
        change = mean / (square.sqrt() / (1 - beta2**count).sqrt() + eps) * (lr / (1 - beta1**count))
        write(param, _widened(param) * (1 - lr * weight_decay) - change)
    return params


def _exact(number: Any) -> Any:
    """1 - beta ** step cancels, so it wants float64. A 0-d tensor does not widen those that it multiplies."""
    if not isinstance(number, Tensor):
        return number
    return number.reshape(()).to(torch.float32 if number.is_mps else torch.float64)


adamw_ = define_op(
    "adamw_",
    _adamw,
    module="optim",
    mutates=["params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps"],
    varying=["lr", "beta1", "beta2", "eps", "weight_decay", "max_grad_norm"],
    check=_check_update,
)


def _can_update(*args: Any) -> bool | str:
    if any(step.dtype != torch.float32 for step in args[5]):
        return "steps are not float32"
    return _can_list(**dict(zip(adamw_.parameters[:5], args, strict=False)))


@adamw_.register("triton", supports=_can_update, entry="adamw", planned=True)
def _plan_update(*args: Any) -> Callable[..., None]:
    from hybrid.optim.update_kernels import plan_update

    return plan_update(*args)
