"""The two ops of an AdamW step. Each takes lists of tensors; its kernel wants one dtype in each list."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core.dispatch import interpreting
from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.optim import reference

NORM_ENTRY, UPDATE_ENTRY = "sum_squares", "adamw"


class Lists(NamedTuple):
    """The arguments of `adamw_` that have an item for each parameter."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor] | None
    steps: list[Tensor]
    masters: list[Tensor] | None = None
    seeds: list[int] | None = None

    def rows(self) -> list[list[Tensor]]:
        """The lists of tensors: parameters, gradients, the state that is shaped like them, and step counts."""
        return [tensors for tensors in (*self[:5], self.masters, self.steps) if tensors is not None]

    def around(self, settings: Sequence[Any]) -> list[Any]:
        """All arguments of `adamw_`, given its others."""
        return [*self[:6], *settings, self.masters, self.seeds]

    def only(self, mask: list[bool]) -> "Lists":
        kept: list[Any] = [None if tensors is None else list(compress(tensors, mask)) for tensors in self]
        return Lists(*kept)


def _split(args: Sequence[Any]) -> tuple[Lists, dict[str, Any]]:
    named = dict(zip(adamw_.parameters, args, strict=True))
    return Lists(*map(named.pop, Lists._fields)), named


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
    return reference.norm(grads, grad_scale)


global_norm = define_op("global_norm", _global_norm, module="optim", check=_check_norm)


def plan_norm(grads: list[Tensor], grad_scale: Tensor | None, irregular: Iterable[int]) -> Callable[..., Tensor]:
    from hybrid.optim import norm_kernels

    return norm_kernels.plan_norm(grads, grad_scale, irregular)


@global_norm.register("triton", supports=lambda grads, _: _can_list(grads=grads), entry=NORM_ENTRY, planned=True)
def _plan_norm(grads: list[Tensor], grad_scale: Tensor | None) -> Callable[..., Tensor]:
    return plan_norm(grads, grad_scale, range(len(grads)))


def check_lists(lists: Lists) -> None:
    params = lists.params
    for name, tensors in lists._asdict().items():
        if tensors is None or tensors is params:
            continue
        if len(tensors) != len(params):
            raise ValueError(f"there are {len(tensors)} {name} for {len(params)} params")
        if name == "seeds":
            continue
        for param, tensor in zip(params, tensors, strict=True):
            if tensor.numel() != 1 if name == "steps" else tensor.shape != param.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)} for a parameter of shape {list(param.shape)}")
    if lists.masters is not None and lists.seeds is not None:
        raise ValueError("masters and seeds exclude each other")
    if any(master.dtype != torch.float32 for master in lists.masters or ()):
        raise ValueError("masters must be float32")
    for param in params:
        if param.numel() and any(size > 1 and not step for size, step in zip(param.shape, param.stride(), strict=True)):
            raise ValueError("a parameter is expanded, so its elements share memory; clone it")


def check_update(*args: Any) -> None:
    lists, named = _split(args)
    check_lists(lists)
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
    masters: list[Tensor] | None = None,
    seeds: list[int] | None = None,
) -> list[Tensor]:
    """One AdamW step in place, on gradients that it unscales and clips as it reads them. `found_inf` skips it.

    `masters` are the weights in float32; an element that does not round to its parameter's is taken from there.
    With `seeds`, of which the low 32 bits count, all that is stored in 16 bits is rounded stochastically.
    """
    lists, numbers = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps), (lr, beta1, beta2, eps)
    args = *lists, *numbers, weight_decay, maximize, grad_norm, max_grad_norm, grad_scale, found_inf, masters, seeds
    check_update(*args)
    reference.stage_update(reference.Scratch(), *args)()
    return params


adamw_ = define_op(
    "adamw_",
    _adamw,
    module="optim",
    mutates=["params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps", "masters"],
    varying=["lr", "beta1", "beta2", "eps", "weight_decay", "max_grad_norm"],
    check=check_update,
    growth=Growth(added=("masters", "seeds")),
)


def _can_update(*args: Any) -> bool | str:
    lists = _split(args)[0]._asdict()
    del lists["seeds"]
    if any(step.dtype != torch.float32 for step in lists.pop("steps")):
        return "steps are not float32"
    return _can_list(**lists)


def plan_stages(args: Sequence[Any], irregular: Iterable[int]) -> Callable[..., Callable[[], None]]:
    from hybrid.optim.update_kernels import plan_update

    return plan_update(*args, irregular=irregular)  # type: ignore[misc]


@adamw_.register("triton", supports=_can_update, entry=UPDATE_ENTRY, planned=True)
def _plan_update(*example: Any) -> Callable[..., None]:
    stage = plan_stages(example, range(len(_split(example)[0].params)))
    return lambda *args: stage(*args)()
