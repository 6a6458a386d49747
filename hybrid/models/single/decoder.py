"""The norm, the MLP, the attention and the layer of a decoder.

Hooks and adapters can come after patching, so each call checks the modules that its fusion would skip.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hybrid import ops
from hybrid.models.installing import found_as
from hybrid.models.recognition.attention import PROJECTIONS, Attention
from hybrid.models.recognition.decoder import Branch, Wiring
from hybrid.models.recognition.parts import Norm
from hybrid.models.single import projections
from hybrid.ops.glus.joined import glu


def only_input(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    if len(args) + len(kwargs) != 1:
        raise TypeError(f"forward() takes one input, not {len(args) + len(kwargs)}")
    return args[0] if args else next(iter(kwargs.values()))


def scale_of(weight: Tensor, offset: int) -> Tensor:
    """A 16-bit sum would lose the weight's last digits."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset if offset else weight


def normalize(op: Any, x: Tensor, *arguments: Any) -> Any:
    """Autocast leaves transformers' norm alone, whatever it does to torch's."""
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        with torch.autocast("cuda", enabled=False):
            return op(x, *arguments)
    return op(x, *arguments)


def _widened(normed: Tensor, found: Norm, weight: Tensor) -> Tensor:
    same = normed.dtype == weight.dtype or not found.widens
    return normed if same else normed.to(torch.promote_types(normed.dtype, weight.dtype))


def norm_forward(found: Norm, norm: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, weight = only_input(args, kwargs), norm.weight
    if x.shape[-1] != weight.shape[0]:  # the class's forward broadcasts, or raises
        return type(norm).forward(norm, x)
    return _widened(normalize(ops.rms_norm, x, (weight.shape[0],), weight, found.eps, found.offset), found, weight)


def add_and_normalize(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """(norm(x + residual), x + residual), in one kernel unless the norm must be called."""
    found = found_as("norm", norm)
    if found is None:
        total = residual + x
        return norm(total), total
    scale = scale_of(norm.weight, found.offset)
    normed, total = normalize(ops.add_rms_norm, x, residual, (scale.shape[0],), scale, found.eps)
    return _widened(normed, found, norm.weight), total


def mlp_forward(found: bool, mlp: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, activation = only_input(args, kwargs), found_as("activation", mlp.act_fn)
    if activation is None:
        return type(mlp).forward(mlp, x)
    gate, up = projections.project(x, [mlp.gate_proj, mlp.up_proj])
    if gate.dtype != up.dtype:  # an adapter on one of the two may widen it
        return mlp.down_proj(mlp.act_fn(gate) * up)
    return projections.project_glu(functools.partial(glu, activation=activation.name), gate, up, mlp.down_proj)


def _heads(found: Attention, x: Tensor, dim: int, norm: nn.Module | None) -> Tensor:
    x = x.unflatten(-1, (-1, dim))
    if norm is None:
        return x.transpose(1, 2)
    return norm(x.transpose(1, 2)) if found.norms == "heads first" else norm(x).transpose(1, 2)


def attention_forward(found: Attention, attention: Any, *args: Any, **kwargs: Any) -> Any:
    options = {**dict(zip(found.parameters, args, strict=False)), **kwargs}
    well_formed = len(options) == len(args) + len(kwargs)
    x, angles, mask, cache = [options.pop(name, None) for name in found.parameters]
    if not well_formed or x is None or angles is None or options.get("past_key_values") is not None:
        return type(attention).forward(attention, *args, **kwargs)
    q, k, v = projections.project(x, [getattr(attention, name) for name in PROJECTIONS])
    q = _heads(found, q, attention.head_dim, attention.q_norm if found.norms else None)
    k = _heads(found, k, attention.head_dim, attention.k_norm if found.norms else None)
    (q, k), v = ops.rope(q, k, *angles), _heads(found, v, attention.head_dim, None)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, **({"kwargs": options} if found.cache_takes_kwargs else {}))
    attend = found.functions.get_interface(attention.config._attn_implementation, found.eager)
    dropout = found.dropout if attention.training else 0.0
    out, weights = attend(attention, q, k, v, mask, dropout=dropout, **dict(found.options), **options)
    return attention.o_proj(out.reshape(*x.shape[:-1], -1).contiguous()), weights


def _ending(branch: Branch, multiplier: float, layer: Any, x: Tensor) -> Tensor:
    for name in branch.after:
        x = getattr(layer, name)(x)
    return x if multiplier == 1 else x * multiplier


def _layer(wiring: Wiring, layer: Any, options: dict[str, Any], x: Tensor) -> Tensor:
    attention, mlp, multiplier = wiring
    branch = getattr(layer, attention.before)(x) if attention.before else x
    branch = _ending(attention, multiplier, layer, layer.self_attn(hidden_states=branch, **options)[0])
    branch, x = add_and_normalize(getattr(layer, mlp.before or ""), branch, x)
    return x + _ending(mlp, multiplier, layer, layer.mlp(branch))


def is_checkpointed(layer: Any) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()


def layer_forward(wiring: Wiring, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    # Newer transformers checkpoint inside the class's forward, and older ones around the call.
    checkpoints = is_checkpointed(layer) and type(layer).__call__ is nn.Module.__call__
    if len(args) != 1 or (checkpoints and kwargs.get("cache", kwargs.get("past_key_values")) is not None):
        return type(layer).forward(layer, *args, **kwargs)
    run = functools.partial(_layer, wiring, layer, {"attention_mask": None, "position_ids": None, **kwargs})
    return layer._gradient_checkpointing_func(run, *args) if checkpoints else run(*args)
