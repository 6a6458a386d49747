"""Which calls of a backbone the flat stack does not serve."""

from typing import Any

import torch
from torch import Tensor, nn

from hybrid.models.recognition.origins import is_stock
from hybrid.runtime import private
from hybrid.runtime.tensors import PLAIN_TENSORS

_STOCK_ATTENTION = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"}
_INPUTS |= {"output_router_logits"}
_LENGTHS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
# Attention ignores these, which trainers and collators pass along.
_IGNORED = {"num_items_in_batch", "shift_labels", "ignore_index", "seq_idx", "cache_position", "token_type_ids"}
_NO_MODULE = nn.Identity()  # its hooks are the global ones


def is_traced_or_captured() -> bool:
    """Whether values must not be read on the host."""
    if torch.compiler.is_compiling() or private.under_transform() or private.jit_is_tracing():
        return True
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return capturing or private.forward_mode is None or private.forward_mode._current_level >= 0


def is_ordinary(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TENSORS and (tensor.is_cuda or tensor.is_cpu) and not tensor.is_nested


def in_config(config: Any) -> str | None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = config._attn_implementation or "eager"
    functions = [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]
    if name not in _STOCK_ATTENTION or not all(map(is_stock, functions)):
        return f"its attention function, {name}, is not one of transformers' own"
    if name == "sdpa" and not is_stock(nn.functional.scaled_dot_product_attention):
        return "torch's scaled_dot_product_attention was replaced"
    return "every module is hooked" if private.hooks_of(_NO_MODULE) else None


def in_call(config: Any, inputs: dict[str, Any]) -> str | None:
    """Those that show before any tensor is read. transformers' own forward raises for what is malformed."""
    if inputs.get("use_cache"):
        return "the call asks for a cache"
    for name, value in inputs.items():
        unset = value is None or value is (name == "is_causal")
        if not unset and name not in _INPUTS and name not in _LENGTHS and name not in _IGNORED:
            return f"the call passes {name}"
    for name in ("output_hidden_states", "output_attentions"):
        if name not in inputs and getattr(config, name, False):
            return f"the config has {name}"
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    x = embeddings if ids is None else ids
    if (ids is None) == (embeddings is None) or not is_ordinary(x) or x.dim() != 2 + (ids is None) or not x.numel():  # type: ignore[union-attr]
        return "its input is not an ordinary batch"
    assert isinstance(x, Tensor)
    for name, batches in (("attention_mask", (len(x),)), ("position_ids", (1, len(x)))):
        value = inputs.get(name)
        if value is not None and not (is_ordinary(value) and value.shape in [(size, x.shape[1]) for size in batches]):
            return f"its {name} is not [batch, length]"
    return in_config(config)
