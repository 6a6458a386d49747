"""A module's tables, what torch runs around its forward, and the private tensor helpers that patched models use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from hybrid.runtime.probes import expect, part

REPLICATE = "_replicate_for_data_parallel"  # DataParallel copies a module by this method
TENSOR_TABLES, CHILDREN, UNSAVED_BUFFERS = ("_parameters", "_buffers"), "_modules", "_non_persistent_buffers_set"
Hooks = list[Callable[..., Any]]


@part(plain=False, only_for_speed=False)
def _module_tables_work() -> bool:
    """Whether a module reads its tensors and children from the tables with those names."""
    module, x, child = nn.Identity(), torch.ones(1, device="cpu"), nn.Identity()
    for table, value in (*((table, x) for table in TENSOR_TABLES), (CHILDREN, child)):
        vars(module)[table] = {f"in{table}": value}
        expect(getattr(module, f"in{table}", None) is value, f"reads {table}")
    expect(UNSAVED_BUFFERS in vars(module), "lists the buffers that it does not save")
    return True


@part(plain=lambda module: [object], only_for_speed=False)
def _hooks_of() -> Callable[[nn.Module], Hooks]:
    """The module's hooks and the global ones. Without it, every module counts as hooked, so none is skipped."""

    def hooks_of(module: nn.Module) -> Hooks:
        return [
            *module._forward_hooks.values(),
            *module._forward_pre_hooks.values(),
            *module._backward_hooks.values(),
            *module._backward_pre_hooks.values(),
            *torch_module._global_forward_hooks.values(),
            *torch_module._global_forward_pre_hooks.values(),
            *torch_module._global_backward_hooks.values(),
            *torch_module._global_backward_pre_hooks.values(),
        ]

    module = nn.Identity()
    before = len(hooks_of(module))
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(module, f"register_{kind}_hook")(print)
    expect(len(hooks_of(module)) == before + 4, "lists a module's hooks")
    return hooks_of


def is_gathered_by_fsdp(module: nn.Module) -> bool:
    """Also where only a module around it was sharded. Without this mark, graphs notice that the weights move."""
    return getattr(module, "_is_fsdp_managed_module", False)


def _plain_flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


@part(plain=_plain_flatten)
def _flatten() -> Callable[[Any], Tensor]:
    flatten, x = torch._C._nn.flatten_dense_tensors, torch.arange(6, device="cpu").view(2, 3)
    expect(flatten([x, x.t()]).equal(_plain_flatten([x, x.t()])), "joins tensors")
    return flatten


def _plain_unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [each.view(tensor.shape) for each, tensor in zip(parts, like, strict=True)]


@part(plain=_plain_unflatten)
def _unflatten() -> Callable[[Tensor, Any], Sequence[Tensor]]:
    unflatten, x = torch._C._nn.unflatten_dense_tensors, torch.arange(6, device="cpu").view(2, 3)
    expect(unflatten(_plain_flatten([x, x + 1]), [x, x])[1].equal(x + 1), "splits a tensor into views")
    return unflatten


@part(plain=lambda tensor, shape: tensor.view(shape).clone())
def _untracked_view() -> Callable[[Tensor, Sequence[int]], Tensor]:
    """Reshapes a temporary, as torch's linear does, so that autograd does not count the result as a view."""
    view = torch.ops.aten._unsafe_view.default
    expect(view(torch.ones(2, device="cpu"), (1, 2))._base is None, "leaves no base")
    return view
