"""Whether a causal language model's loss is the cross entropy of its head on the backbone's output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hybrid.models.recognition.decoder import cache_name, positional_parameters
from hybrid.models.recognition.stand_ins import Stub, alike, linear, random, stand_in


class Head(NamedTuple):
    parameters: tuple[str, ...]  # of the model's forward
    cache: str
    output: type
    loss_function: Any


def compare_head(model: Any) -> Head | str:
    from transformers.loss.loss_utils import ForCausalLMLoss
    from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

    values, head = random(30), linear(3, model.config.vocab_size)
    hidden = 4 * values.view(2, 5, 3)
    labels = torch.tensor([[1, 2, -100, 0, 1], [0, 1, 2, 2, 0]])
    given = {name: torch.ones(2, 5) for name in ("input_ids", "attention_mask", "position_ids", "marker")}

    def backbone(**inputs: Any) -> Any:
        handed_on = all(inputs.get(name) is value for name, value in given.items())
        return BaseModelOutputWithPast(last_hidden_state=hidden * handed_on)

    twin = stand_in(model, model=Stub(backbone), lm_head=head, loss_function=ForCausalLMLoss)

    def same(target: Tensor, divisor: int | None, **options: Any) -> bool:
        out = twin.forward(**given, labels=labels, return_dict=True, **options)
        total = functional.cross_entropy(head(hidden).flatten(0, 1), target.flatten(), reduction="sum")
        ours = total / (divisor or (target >= 0).sum())
        return type(out) is CausalLMOutputWithPast and alike(out.loss, ours, [values])

    shifted = functional.pad(labels[:, 1:], (0, 1), value=-100)
    if not (same(shifted, None) and same(labels, 3, shift_labels=labels, num_items_in_batch=3)):
        return "its loss is not the plain cross entropy of lm_head's output: it may scale or cap the logits"
    output = CausalLMOutputWithPast
    return Head(positional_parameters(model), cache_name(output), output, ForCausalLMLoss)
