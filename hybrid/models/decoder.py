"""Forwards for the norm, MLP and decoder layer of the Llama family. Imported only for a model of transformers.

Hooks and adapters can come after patching, so each call checks the modules that its fusion would skip.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.modeling_layers import GradientCheckpointingLayer

from hybrid import ops
from hybrid.models import projections
from hybrid.models.forwards import Forward, is_unaltered, runs_only

# Newer releases checkpoint in a wrapper around the class's forward, which ours would skip.
_FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def _normalize(op: Forward, norm: Any, *inputs: Tensor) -> Any:
    """Autocast leaves transformers' norm alone, whatever it does to torch's."""
    weight = norm.weight
    if inputs[0].is_cuda and torch.is_autocast_enabled("cuda"):
        with torch.autocast("cuda", enabled=False):
            return op(*inputs, (weight.shape[0],), weight, norm.variance_epsilon)
    return op(*inputs, (weight.shape[0],), weight, norm.variance_epsilon)


def _promoted(normed: Tensor, norm: Any) -> Tensor:
    """transformers multiplies by the weight last, so a wider weight widens the result."""
    dtype = norm.weight.dtype
    return normed if normed.dtype == dtype else normed.to(torch.promote_types(normed.dtype, dtype))


def norm_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    return _promoted(_normalize(ops.rms_norm, norm, hidden_states), norm)


def _tanh_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return ops.geglu(gate, up, approximate="tanh")


def glu_for(activation: Any) -> projections.Glu | None:
    kind = type(activation)
    if kind is nn.SiLU or kind is activations.SiLUActivation:
        return ops.swiglu
    if kind is activations.GELUActivation or (kind is nn.GELU and activation.approximate == "none"):
        return ops.geglu
    if kind is activations.GELUTanh or kind is nn.GELU:
        return _tanh_geglu
    return None


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    glu = glu_for(mlp.act_fn)
    if glu is None or not is_unaltered(mlp.act_fn):
        return type(mlp).forward(mlp, x)
    linears = [mlp.gate_proj, mlp.up_proj]
    gate, up = projections.project(x, linears) if projections.can_fuse(x, linears) else [each(x) for each in linears]
    if gate.dtype != up.dtype:  # an adapter on one of the two may widen it
        return mlp.down_proj(mlp.act_fn(gate) * up)
    return projections.project_glu(glu, gate, up, mlp.down_proj)


def layer_forward(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    norm = layer.post_attention_layernorm
    if args or not runs_only(norm, norm_forward) or (_FORWARD_CHECKPOINTS and layer.gradient_checkpointing):
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    options = {"attention_mask": None, "position_ids": None, "use_cache": False, **kwargs}
    attended = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **options)[0]
    normed, residual = _normalize(ops.add_rms_norm, norm, attended, hidden_states)
    del attended
    return residual + layer.mlp(_promoted(normed, norm))
