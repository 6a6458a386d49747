"""Which classes of transformers get which forward, and whether the installed release still computes what ours do."""

import inspect
from typing import Any

from torch import nn
from transformers.loss import loss_utils

from hybrid.models import attention, causal_lm, decoder
from hybrid.models.forwards import Replacement

# The globals and attributes that each function of transformers reads. A release that adds a step, such as a cap on
# the logits, reads another, and its class is then left alone.
_NAMES_READ = {
    "RMSNorm": "dtype to torch float32 pow mean rsqrt variance_epsilon weight",
    "MLP": "down_proj act_fn gate_proj up_proj",
    "DecoderLayer": "input_layernorm self_attn post_attention_layernorm mlp",
    "ForCausalLM": "model last_hidden_state lm_head loss_function config vocab_size CausalLMOutputWithPast "
    "hidden_states attentions",
    "ForCausalLMLoss": "float nn functional pad contiguous view to device fixed_cross_entropy",
    "fixed_cross_entropy": "nn functional cross_entropy torch is_tensor to device",
    attention.ROPE: "unsqueeze rotate_half",
}
# Releases differ in what they call the cache, and in how they apply logits_to_keep.
_SPELLINGS = {"ForCausalLM": "past_key_values cache isinstance int slice slice_logits_to_keep"}
_CHANGED = "this release of transformers, or another library, changed its code"


def _is_known(function: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    spellings = set(_SPELLINGS.get(name, "").split())
    return code is not None and set(code.co_names) - spellings == set(_NAMES_READ[name].split())


def _has_known_rope(forward: Any) -> bool:
    rope = forward.__globals__.get(attention.ROPE)
    # Where the `kernels` package is installed, it wraps the function in a module.
    wrapped = isinstance(rope, nn.Module) and type(rope).__module__.startswith(("kernels.", "transformers."))
    return attention.ROPE in forward.__code__.co_names and (wrapped or _is_known(rope, attention.ROPE))


def replacement_for(module: Any, owner: type[nn.Module], role: str) -> Replacement | str:
    """The forward for an instance of `owner`, or the reason that there is none."""
    if role == "Attention":
        if not _has_known_rope(inspect.unwrap(owner.forward)) or not all(
            hasattr(module, name) for name in attention.PROJECTIONS
        ):
            return _CHANGED
        return Replacement("rope", attention.attention_forward, (attention.Rebound(owner),))
    if not _is_known(owner.forward, role):
        return _CHANGED
    if role == "RMSNorm":
        return Replacement("rms_norm", decoder.norm_forward)
    if role == "DecoderLayer":
        return Replacement("add_rms_norm", decoder.layer_forward)
    if role == "MLP":
        if decoder.glu_for(module.act_fn) is None:
            return f"no kernel has its activation, {type(module.act_fn).__name__}"
        return Replacement("fused GLU", decoder.mlp_forward)
    if not all(_is_known(getattr(loss_utils, name, None), name) for name in ("ForCausalLMLoss", "fixed_cross_entropy")):
        return _CHANGED
    parameters = list(inspect.signature(owner.forward).parameters.values())[1:]
    positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    idle = causal_lm.obstacle(module, between_calls=True)
    return Replacement("linear_cross_entropy", causal_lm.causal_lm_forward, (positional,), idle)
