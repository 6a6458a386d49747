"""Norms, activations, MLPs, linear layers and LoRA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hybrid.models.recognition.findings import own_class, takes_one_input
from hybrid.models.recognition.stand_ins import (
    alike,
    alike_in_any_shape,
    bend,
    close,
    differs,
    has_own_tensors,
    in_both_modes,
    linear,
    of_many_sizes,
    random,
    stand_in,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "none": functional.gelu,
    "tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight)."""

    eps: float
    offset: int
    widens: bool  # a wider weight widens the result


def compare_torch_norm(norm: Any) -> bool | str:
    shape = tuple(norm.normalized_shape)
    present = [name for name in ("weight", "bias") if getattr(norm, name, None) is not None]
    vectors = {name: nn.Parameter(random(*shape)) if name in present else None for name in ("weight", "bias")}
    twin, x = stand_in(norm, **vectors), of_many_sizes(*shape)
    if isinstance(norm, nn.LayerNorm):
        ours = functional.layer_norm(x, shape, twin.weight, twin.bias, norm.eps)
    else:
        ours = functional.rms_norm(x, shape, twin.weight, norm.eps)
    same = takes_one_input(norm) and in_both_modes(twin, lambda: alike(twin.forward(x), ours, [x, *twin.parameters()]))
    return same or differs(norm)


def epsilon_of(norm: nn.Module) -> Any:
    names = ("variance_epsilon", "eps", "epsilon", "norm_eps")
    return next((getattr(norm, name) for name in names if hasattr(norm, name)), None)


def compare_norm(norm: Any) -> Norm | str:
    eps = epsilon_of(norm)
    names = [name for name, _ in (*norm.named_parameters(), *norm.named_buffers(), *norm.named_children())]
    if names != ["weight"] or norm.weight.dim() != 1 or not isinstance(eps, float) or not takes_one_input(norm):
        return differs(norm)
    width = len(norm.weight)
    twin, x = stand_in(norm, weight=nn.Parameter(random(width))), of_many_sizes(width)
    for offset in (0, 1):
        ours = functional.rms_norm(x, (width,), twin.weight + offset, eps)
        if in_both_modes(twin, lambda: alike_in_any_shape(twin.forward, x, ours, [twin.weight])):  # noqa: B023
            narrow = twin.bfloat16().forward(x.bfloat16()).dtype, twin.forward(x.float()).dtype
            if narrow == (torch.bfloat16, torch.float32):
                return Norm(eps, offset, twin.float().forward(x.bfloat16()).dtype == torch.float32)
    return differs(norm)


class Activation(NamedTuple):
    name: str


def compare_activation(activation: nn.Module) -> Activation | str:
    if not [*activation.parameters(), *activation.buffers(), *activation.children()]:
        twin, x = stand_in(activation), torch.linspace(-1, 1, 41, dtype=torch.float64) * torch.tensor([[3], [1e4]])
        for name, function in ACTIVATIONS.items():
            if in_both_modes(twin, lambda: close(twin.forward(x.clone()), function(x))):  # noqa: B023
                return Activation(name)
    return f"no kernel has its activation, {own_class(activation).__name__}"


MLP_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")


def compare_mlp(mlp: nn.Module) -> bool | str:
    if {name for name, _ in mlp.named_children()} != set(MLP_PARTS) or not takes_one_input(mlp):
        return differs(mlp)
    if has_own_tensors(mlp):
        return differs(mlp)
    gate, up, down, activation = parts = linear(6, 8), linear(6, 8), linear(8, 6), bend(8)
    twin, x = stand_in(mlp, **dict(zip(MLP_PARTS, parts, strict=True))), of_many_sizes(6)
    ours = down(activation(gate(x)) * up(x))
    return in_both_modes(twin, lambda: alike(twin.forward(x), ours, [x, *twin.parameters()])) or differs(mlp)


def compare_linear(layer: nn.Module) -> bool | str:
    twin, x = stand_in(layer, weight=nn.Parameter(random(8, 6)), bias=nn.Parameter(random(8))), of_many_sizes(6)
    return alike(twin.forward(x), x @ twin.weight.T + twin.bias, [x, *twin.parameters()]) or differs(layer)


def compare_lora(layer: nn.Module) -> bool | str:
    """With two active adapters and an idle one, in training and out of it, and then disabled and merged."""
    names, base, x = ("first", "second", "idle"), linear(6, 8), of_many_sizes(6)
    makers = {"lora_A": lambda: linear(6, 2), "lora_B": lambda: linear(2, 8), "lora_dropout": lambda: bend(6)}
    tables = {key: nn.ModuleDict({name: make() for name in names}) for key, make in makers.items()}
    scaling = dict(zip(names, (0.5, 3.0, 7.0), strict=True))
    state = {"_active_adapter": list(names[:2]), "_disable_adapters": False, "merged_adapters": [], "lora_variant": {}}
    twin = stand_in(layer, base_layer=base, scaling=scaling, **tables, **state)
    ours = base(x)
    for name in names[:2]:
        ours = ours + twin.lora_B[name](twin.lora_A[name](twin.lora_dropout[name](x))) * scaling[name]
    same = in_both_modes(twin, lambda: alike(twin.forward(x), ours, [x, *twin.parameters()]))
    for idle in ({"_disable_adapters": True}, {"merged_adapters": ["first"]}):
        vars(twin).update(state | idle)
        same = same and close(twin.forward(x), base(x))
    return same or differs(layer)
