"""Whether a language model needs its head's logits only for transformers' cross entropy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hybrid.models.lazy_logits import LazyLogits, with_lazy_head
from hybrid.models.recognition.decoder import positional_parameters
from hybrid.models.recognition.findings import own_class
from hybrid.models.recognition.origins import is_stock, stores_on_self
from hybrid.models.recognition.stand_ins import alike, linear, random, stand_in

_READS_LOGITS = "its loss is not transformers' cross entropy of its head's scaled or capped logits"


class Head(NamedTuple):
    parameters: tuple[str, ...]  # of the model's forward
    path: tuple[str, ...]  # from the model to its head
    inner_forwards: tuple[Any, ...]  # of the modules on the way
    backbone: str | None  # a child whose output is read only where the call has a label
    loss_function: Any


class _Output(dict[Any, Any]):
    """Of a backbone: hidden states, and None for whatever else is asked."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class _Part(nn.Module):
    """Any child but the head: a backbone, a part of one, or a layer between the backbone and the head."""

    def __init__(self, module: nn.Module, hidden: Tensor) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(module).items() if isinstance(value, int | float)})
        self.hidden, self.calls = hidden, 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.asinh()
        return _Output({0: self.hidden, "last_hidden_state": self.hidden})


def _path_to_head(model: Any) -> tuple[str, ...]:
    head = model.get_output_embeddings()
    names = [name for name, each in model.named_modules(remove_duplicate=False) if each is head]
    return min((tuple(name.split(".")) for name in names), key=len)


def _twin(module: nn.Module, path: tuple[str, ...], head: nn.Linear, hidden: Tensor) -> Any:
    if not path:
        return head
    parts = {name: _Part(child, hidden) for name, child in module.named_children()}
    return stand_in(module, **{**parts, path[0]: _twin(getattr(module, path[0]), path[1:], head, hidden)}).train()


def compare_head(model: Any) -> Head | str:
    from transformers.loss.loss_utils import ForCausalLMLoss

    path, parameters, values = _path_to_head(model), positional_parameters(model), random(30)
    owners = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    forwards = tuple(own_class(each).forward for each in owners)
    if "labels" not in parameters or not all(map(is_stock, forwards)) or any(map(stores_on_self, forwards)):
        return _READS_LOGITS
    classes = getattr(model.get_output_embeddings(), "out_features", None) or model.config.get_text_config().vocab_size
    head, hidden = linear(3, classes), 4 * values.view(2, 5, 3)
    twin, given = _twin(model, path, head, hidden), torch.tensor([[1, 2, -100, 0, 1], [0, 1, 2, 2, 0]])
    twin.loss_function, fused, direct = ForCausalLMLoss, list[LazyLogits](), list[bool]()

    def same(**options: Any) -> bool:
        def our_loss(logits: Any, labels: Tensor, vocab_size: int, **passed: Any) -> Tensor:
            if not isinstance(logits, LazyLogits) or vocab_size != classes:
                return ForCausalLMLoss(logits, labels, vocab_size, **passed)
            fused.append(logits)
            target, scaling = passed.get("shift_labels"), logits.scaling.options()
            direct.append(labels is given and target is options.get("shift_labels") and logits.hidden.equal(hidden))
            target = functional.pad(labels[:, 1:], (0, 1), value=-100) if target is None else target
            z, cap = head(logits.hidden).flatten(0, 1) * scaling.get("logit_scale", 1), scaling.get("softcap")
            total = functional.cross_entropy(cap * (z / cap).tanh() if cap else z, target.flatten(), reduction="sum")
            return total / (passed.get("num_items_in_batch") or (target >= 0).sum())

        inputs = {"input_ids": given.abs() % 3, "labels": given, "return_dict": True, **options}
        if "output_router_logits" in parameters:  # the stand-in has no router
            inputs["output_router_logits"] = False
        theirs, ours = twin.forward(**inputs), with_lazy_head(twin, path, {"loss_function": our_loss})(**inputs)
        lazy = bool(fused) and ours.logits is fused.pop() and ours.logits.value is None
        return lazy and alike(theirs.loss, ours.loss, [values])

    if not (same() and same(shift_labels=given, num_items_in_batch=3)):
        return _READS_LOGITS
    called = [name for name, each in twin.named_children() if isinstance(each, _Part) and each.calls]
    backbone = called[0] if all(direct) and len(called) == 1 else None
    return Head(parameters, path, forwards[1:], backbone, ForCausalLMLoss)
