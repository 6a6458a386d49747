"""A causal language model's forward that goes from hidden states to the loss without holding the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from hybrid import ops
from hybrid.models import sharded
from hybrid.models.forwards import is_plain_linear, is_unaltered_linear

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def obstacle(model: Any, between_calls: bool = False) -> str | None:
    """Why the model needs its logits for the loss, as it stands now."""
    head = model.lm_head
    # Where FSDP2 shards it with a module around it, the weight is whole during each call.
    gathered_later = between_calls and is_unaltered_linear(head) and sharded.has_plain_shards(head.weight)
    if not (gathered_later or is_plain_linear(head) or sharded.is_sharded_linear(head)):
        return "lm_head is hooked, adapted, quantized or tensor-parallel"
    if model.loss_function is not ForCausalLMLoss:
        return "the model has its own loss_function"
    return None


def causal_lm_forward(parameters: tuple[str, ...], model: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = {**dict(zip(parameters, args, strict=False)), **kwargs}
    well_formed = len(inputs) == len(args) + len(kwargs)  # otherwise transformers' forward raises
    labels, kept, as_dict = inputs.pop("labels", None), inputs.pop("logits_to_keep", 0), inputs.pop("return_dict", None)
    # A tuple has no place for missing logits: what follows them would move up.
    as_dict = model.config.return_dict if as_dict is None else as_dict
    only_loss = model.training and labels is not None and as_dict and isinstance(kept, int) and kept == 0
    if not well_formed or not only_loss or obstacle(model):
        return type(model).forward(model, *args, **kwargs)
    outputs = model.model(**inputs, return_dict=True)
    hidden, head = outputs.last_hidden_state, model.lm_head
    if type(head) is torch.nn.Linear:
        loss = _loss(hidden, head, labels, inputs)
    else:
        loss = sharded.call_as_forward(head, lambda hidden: _loss(hidden, head, labels, inputs), hidden)
    return CausalLMOutputWithPast(
        loss=loss,
        hidden_states=outputs.hidden_states,
        attentions=outputs.attentions,
        **{_CACHE: getattr(outputs, _CACHE)},
    )


def _loss(hidden: Tensor, head: Any, labels: Tensor, options: dict[str, Any]) -> Any:
    ignored, items = options.get("ignore_index", -100), options.get("num_items_in_batch")
    target = options.get("shift_labels")
    if target is None:
        target = functional.pad(labels[..., 1:], (0, 1), value=ignored)
    if target.numel() != hidden.shape[0] * hidden.shape[1]:
        raise ValueError(f"labels of shape {tuple(target.shape)} do not match {tuple(hidden.shape[:2])} tokens")
    loss = ops.linear_cross_entropy(
        hidden.flatten(0, 1),
        head.weight,
        target.flatten().to(hidden.device),
        linear_bias=head.bias,
        reduction="mean" if items is None else "sum",
        ignore_index=ignored,
        dtype=torch.float32,
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)
