"""What an attention module does around the attention function that its config names."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import ops
from hybrid.models.recognition.findings import own_class
from hybrid.models.recognition.stand_ins import (
    Stub,
    alike,
    bend,
    config_with,
    differs,
    in_both_modes,
    linear,
    of_many_sizes,
    random,
    stand_in,
)

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
NORMS = ("q_norm", "k_norm")
_SPY = "hybrid_comparison"


class Attention(NamedTuple):
    parameters: tuple[str, ...]  # of its forward: the input, the angles, the mask and the cache
    normed: bool  # q and k go through norms before the rope
    norms_see_heads_first: bool
    cache_takes_kwargs: bool
    dropout: float  # in training
    options: tuple[tuple[str, Any], ...]  # what else the attention function gets
    functions: Any  # transformers' table of attention functions
    eager: Any  # the one for a name that is not in it


class _Cache:
    def update(self, k: Tensor, v: Tensor, layer: int, **options: Any) -> tuple[Tensor, Tensor]:
        self.layer, self.options = layer, options
        return k + 1, v * 2


def compare_attention(attention: Any) -> Attention | str:
    forward, parts = inspect.unwrap(own_class(attention).forward), {name for name, _ in attention.named_children()}
    parameters = tuple(inspect.signature(forward).parameters)[1:-1]
    normed = parts.issuperset(NORMS)
    expected = {*PROJECTIONS, "o_proj", *(NORMS if normed else ())}
    if parts != expected or parameters[:-1] != ("hidden_states", "position_embeddings", "attention_mask"):
        return differs(attention)

    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    dim, seen = attention.head_dim, dict[Any, Any]()
    q_norm, k_norm = bend(dim), bend(dim)

    def watched_norm(x: Tensor) -> Tensor:
        seen["heads first"] = x.shape[1] == 4
        return q_norm(x)

    def mix(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q + (k.asinh() + v.flip(2)).repeat_interleave(2, 1)).transpose(1, 2)

    def spy(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
        seen[module.training] = options
        return mix(q, k, v), mask

    linears = {name: linear(6, heads * dim) for name, heads in zip(PROJECTIONS, (4, 2, 2), strict=True)}
    norms = {"q_norm": Stub(watched_norm), "k_norm": k_norm} if normed else {}
    config = config_with(attention.config, _attn_implementation=_SPY)
    twin = stand_in(attention, config=config, o_proj=linear(4 * dim, 6), **linears, **norms)
    x, angles, mask, cache = of_many_sizes(6), (random(2, 5, dim), random(2, 5, dim)), torch.ones(1), _Cache()

    q, k, v = (each(x).unflatten(-1, (-1, dim)).transpose(1, 2) for each in linears.values())
    q, k = ops.rope.reference(q_norm(q) if normed else q, k_norm(k) if normed else k, *angles)

    def same(cache: _Cache | None) -> bool:
        theirs, passed_on = twin.forward(x, angles, mask, cache, marker=1)
        ours = twin.o_proj(mix(q, *((k + 1, v * 2) if cache else (k, v))).flatten(2))
        return passed_on is mask and alike(theirs, ours, [x, *twin.parameters()])

    functions[_SPY] = spy
    try:
        agrees = in_both_modes(twin, lambda: same(None) and same(cache))
    finally:
        del functions[_SPY]
    if not agrees or cache.layer != attention.layer_idx or cache.options not in ({}, {"kwargs": {"marker": 1}}):
        return differs(attention)
    options = {name: value for name, value in seen[True].items() if name not in ("dropout", "marker")}
    if seen[False] != {**options, "dropout": 0, "marker": 1} or any(map(torch.is_tensor, options.values())):
        return differs(attention)
    facts = normed, seen.get("heads first", False), bool(cache.options), seen[True]["dropout"], tuple(options.items())
    return Attention(parameters, *facts, functions, forward.__globals__["eager_attention_forward"])
