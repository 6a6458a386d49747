"""A causal language model's forward that goes from hidden states to the loss without holding the logits."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hybrid import ops
from hybrid.models.flat import obstacles, tokens
from hybrid.models.flat.backbone import READ
from hybrid.models.installing import Method, is_fp8, is_plain_linear, is_unaltered, is_unaltered_linear, patch_of
from hybrid.models.lazy_logits import LazyLogits, Scaling, View, with_lazy_head
from hybrid.models.recognition.head import Head
from hybrid.models.single import sharded


def _down_to_head(found: Head, model: Any) -> list[Any]:
    modules = [model]
    for name in found.path:
        modules.append(getattr(modules[-1], name))
    return modules[1:]


def obstacle(found: Head, model: Any, between_calls: bool = False) -> str | None:
    """Why the model needs its logits for the loss, as it stands now."""
    *between, head = _down_to_head(found, model)
    # Where FSDP2 shards it with a module around it, the weight is whole during each call.
    gathered_later = between_calls and is_unaltered_linear(head) and sharded.has_plain_shards(head.weight)
    if not (gathered_later or is_plain_linear(head) or sharded.is_sharded_linear(head)):
        return f"{found.path[-1]} is hooked, adapted, quantized or tensor-parallel"
    for module, forward in zip(between, found.inner_forwards, strict=True):
        if not is_unaltered(module) or type(module).forward is not forward:
            return f"a module around {found.path[-1]} is hooked or changed"
    if model.loss_function is not found.loss_function:
        return "the model has its own loss_function"
    return None


class Targets:
    """Each position's label, and where the host may know it, which positions have one."""

    def __init__(self, labels: Tensor, options: dict[str, Any], shape: tuple[int, ...]) -> None:
        self.ignored, self.shape, target = options.get("ignore_index", -100), shape, options.get("shift_labels")
        self.given = labels, target
        self.labels = functional.pad(labels[..., 1:], (0, 1), value=self.ignored) if target is None else target
        if self.labels.numel() != math.prod(shape):
            raise ValueError(f"labels of shape {tuple(self.labels.shape)} do not match {shape} tokens")
        readable = not torch.compiler.is_compiling() and not obstacles.is_traced_or_captured()
        self.on_host = tokens.OnHost(self.labels) if readable and obstacles.is_ordinary(self.labels) else None

    def are_for(self, labels: Tensor, options: dict[str, Any], shape: tuple[int, ...]) -> bool:
        same = labels is self.given[0] and options.get("shift_labels") is self.given[1]
        return same and options.get("ignore_index", -100) == self.ignored and shape == self.shape

    def labelled(self) -> np.ndarray:
        known = self.on_host
        return np.ones(self.shape, bool) if known is None else known.read().reshape(self.shape) != self.ignored

    def select(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The labelled rows and their labels, filled up with ignored ones to a size that compiles nothing new."""
        hidden = hidden.flatten(0, 1)
        if self.on_host is None:
            return hidden, self.labels.flatten().to(hidden.device)
        rows = np.flatnonzero(self.labelled())
        count = tokens.rounded(len(rows), hidden.device)
        if count == len(hidden):
            return hidden, self.labels.flatten().to(hidden.device)
        table = np.stack([np.zeros(count, np.int64), np.full(count, self.ignored)])
        table[:, : len(rows)] = rows, self.on_host.read().ravel()[rows]
        index, labels = tokens.to_device(table, hidden.device)
        return functional.pad(hidden.index_select(0, index[: len(rows)]), (0, 0, 0, count - len(rows))), labels


def only_we_read(backbone: Any) -> bool:
    patch = patch_of(backbone)
    ours = patch is not None and patch.role == "backbone" and isinstance(vars(backbone).get("forward"), Method)
    return ours and sharded.has_only_fsdp_hooks(backbone) and not isinstance(patch.found(backbone), str)  # type: ignore[union-attr]


def causal_lm_forward(found: Head, model: Any, *args: Any, **kwargs: Any) -> Any:
    inputs: Any = {**dict(zip(found.parameters, args, strict=False)), **kwargs}
    labels, kept, as_dict = inputs.get("labels"), inputs.get("logits_to_keep", 0), inputs.get("return_dict")
    # A tuple has no place for missing logits: what follows them would move up.
    as_dict = model.config.return_dict if as_dict is None else as_dict
    only_loss = model.training and as_dict and isinstance(kept, int) and kept == 0
    given = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    batched = given is not None and given.dim() >= 2 and labels is not None and labels.dim() == 2
    if not only_loss or not batched or obstacle(found, model):
        return type(model).forward(model, *args, **kwargs)
    backbone: Any = getattr(model, found.backbone) if found.backbone else None
    unpads = backbone is not None and only_we_read(backbone)
    # Before the backbone, so that the labels reach the host while the GPU still has nothing queued.
    shifted = labels if inputs.get("shift_labels") is None else inputs["shift_labels"]
    targets = Targets(labels, inputs, tuple((given if unpads else shifted).shape[:2]))
    replaced: dict[Any, Any] = {"loss_function": functools.partial(_loss_function, found, model, targets)}
    if unpads:
        replaced[found.backbone] = View(backbone, {}, functools.partial(backbone, **{READ: targets.labelled}))
    out = with_lazy_head(model, found.path, replaced)(*args, **kwargs)
    if not isinstance(out.logits, LazyLogits):
        return out
    return type(out)(**{name: value for name, value in out.items() if name != "logits"})


def _loss_function(
    found: Head, model: Any, targets: Targets, logits: Any, labels: Any, vocab_size: int, **options: Any
) -> Tensor:
    """In place of transformers' own."""
    if not isinstance(logits, LazyLogits):
        return found.loss_function(logits, labels, vocab_size, **options)
    if logits.value is not None or logits.shape[2:] != (vocab_size,):
        return found.loss_function(logits.computed(), labels, vocab_size, **options)
    if not targets.are_for(labels, options, tuple(logits.shape[:2])):
        targets = Targets(labels, options, tuple(logits.shape[:2]))
    head = _down_to_head(found, model)[-1]

    def loss_of(hidden: Tensor) -> Tensor:
        return _loss(hidden, head, targets, options.get("num_items_in_batch"), logits.scaling)

    if type(head) is torch.nn.Linear:
        return loss_of(logits.hidden)
    # An output_dtype that was meant for logits must not round a loss. FSDP2 hooks it before it casts it.
    cast, loss = sharded.call_as_forward(head, loss_of, logits.hidden)
    return cast if cast.dtype == loss.dtype else loss


def _loss(hidden: Tensor, head: Any, targets: Targets, items: Any, scaling: Scaling) -> Tensor:
    hidden, labels = targets.select(hidden)
    loss = ops.linear_cross_entropy(
        hidden,
        head.weight,
        labels,
        linear_bias=head.bias,
        reduction="mean" if items is None else "sum",
        ignore_index=targets.ignored,
        dtype=torch.float32,
        fp8=is_fp8(head),
        **scaling.options(),
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)
