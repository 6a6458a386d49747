"""A router and its experts in place of a layer's MLP, in both passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid.models.flat.layer import Mixture
from hybrid.models.flat.linears import cast
from hybrid.ops.experts import passes
from hybrid.ops.experts.declarations import PUBLIC_ACTIVATIONS
from hybrid.ops.experts.passes import Operands, dispatched
from hybrid.ops.experts.types import Routing

Optional = Tensor | None


def _probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1, dtype=torch.float32)


def _operands(mixture: Mixture, tensors: Sequence[Tensor], x: Tensor, weights: Tensor) -> Operands:
    return Operands(
        x, cast(tensors[mixture.gate_up], x.dtype), cast(tensors[mixture.down], x.dtype), weights, None, None
    )


def forward(
    mixture: Mixture, tensors: Sequence[Tensor], x: Tensor, with_output: bool
) -> tuple[Optional, Tensor, tuple[Tensor, ...]]:
    """The output, the router's logits, and what the backward pass reads. torch's topk breaks ties as in the model."""
    logits = x @ cast(tensors[mixture.router], x.dtype).t()
    weights, indices = _probabilities(logits).topk(mixture.choices)
    weights = weights / weights.sum(1, keepdim=True) if mixture.normalized else weights
    given, gating = _operands(mixture, tensors, x, weights if mixture.wide else cast(weights, x.dtype)), mixture.gating
    if torch.is_grad_enabled():
        activation = PUBLIC_ACTIVATIONS[gating.activation]
        return ops.experts(*given[:3], indices, given.weights, activation, None, None, *gating[1:]), logits, ()
    joined, routing = passes.first_half(dispatched, given, indices, None)
    output = passes.second_half(dispatched, given, joined, routing, tuple(gating)) if with_output else None
    return output, logits, (logits, indices, given.weights, joined, *routing)


def backward(
    mixture: Mixture, tensors: Sequence[Tensor], x: Tensor, kept: Sequence[Tensor], grad: Tensor, by_logits: Optional,
    needed: Sequence[bool], found: list[Any],
) -> Tensor:  # fmt: skip
    """The gradient by x. Those by the weights go into `found`."""
    logits, indices, weights, joined, *routing = kept
    given, wanted = _operands(mixture, tensors, x, weights), (needed[mixture.gate_up], needed[mixture.down])
    by_x, found[mixture.gate_up], found[mixture.down], by_weights, _, _ = passes.backward(
        dispatched, given, indices, joined, Routing(*routing), tuple(mixture.gating), grad,
        (True, *wanted, True, False, False),
    )  # fmt: skip
    assert by_x is not None and by_weights is not None
    total = _through_softmax(mixture, logits, indices, by_weights)
    total = cast(total if by_logits is None else total + by_logits, x.dtype)
    if needed[mixture.router]:
        found[mixture.router] = total.t() @ x
    return by_x.addmm_(total, cast(tensors[mixture.router], x.dtype))


def _through_softmax(mixture: Mixture, logits: Tensor, indices: Tensor, grad: Tensor) -> Tensor:
    """Normalized weights are a softmax of the chosen logits alone."""
    every = _probabilities(logits.gather(1, indices) if mixture.normalized else logits)
    terms = grad * (every if mixture.normalized else every.gather(1, indices))
    shared = every * terms.sum(1, keepdim=True)
    if mixture.normalized:
        return terms.new_zeros(logits.shape).scatter_(1, indices, terms - shared)
    return terms.new_zeros(logits.shape).scatter_(1, indices, terms).sub_(shared)
