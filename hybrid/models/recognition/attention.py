"""What an attention module does around the attention function that its config names."""

import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybrid.models.recognition.findings import examine, own_class
from hybrid.models.recognition.stand_ins import (
    Stub,
    alike,
    config_with,
    differs,
    has_own_tensors,
    in_both_modes,
    linear,
    of_many_sizes,
    random,
    stand_in,
)
from hybrid.ops.heads.declarations import rotated

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
FUSED = ("qkv_proj",)
NORMS = ("q_norm", "k_norm")
_SPY = "hybrid_comparison"
_TOKENS = 5  # as of_many_sizes has

NormInput = Literal["projection", "heads", "heads first"]


class Rope(NamedTuple):
    interleaved: bool
    repeats: bool  # each angle of the first half serves a pair of neighbours

    def for_each_column(self, angles: Tensor) -> Tensor:
        return angles[..., : angles.shape[-1] // 2].repeat_interleave(2, -1) if self.repeats else angles


HALVES = Rope(False, False)
_ROPES = (HALVES, Rope(True, True), Rope(True, False), None)


class Attention(NamedTuple):
    parameters: tuple[str, ...]  # of its forward: the input, the angles, the mask and the cache
    fused: tuple[int, int] | None  # the heads of q and of k, if one projection gives q, k and v
    norms: NormInput | None  # what the norms of q and k get, before the rope
    rope: Rope | None
    partial: bool  # narrower angles turn the first columns of each head
    widens: bool  # wider angles widen q and k
    cache_takes_kwargs: bool
    dropout: float  # in training
    options: tuple[tuple[str, Any], ...]  # what else the attention function gets
    functions: Any  # transformers' table of attention functions
    eager: Any  # the one for a name that is not in it


class _Cache:
    def update(self, k: Tensor, v: Tensor, layer: int, **options: Any) -> tuple[Tensor, Tensor]:
        self.layer, self.options = layer, options
        return k + 1, v * 2


def _bent(x: Tensor, amount: float) -> Tensor:
    """In place of a norm: of any width, and each value depends on the whole last dimension."""
    return x + amount * x.roll(1, -1) + (x.flip(-1) + x.mean(-1, keepdim=True)).asinh()


class _Trial:
    """The module around small projections, and around an attention function that notes what it gets."""

    def __init__(self, attention: Any, projections: tuple[str, ...], normed: bool) -> None:
        config, self.dim = config_with(attention.config, _attn_implementation=_SPY), attention.head_dim
        self.heads = config.num_attention_heads
        self.groups = getattr(config, "num_key_value_heads", None) or self.heads
        self.widths = [heads * self.dim for heads in (self.heads, self.groups, self.groups)]
        widths = [sum(self.widths)] if projections == FUSED else self.widths
        self.linears = {name: linear(6, width) for name, width in zip(projections, widths, strict=True)}
        norms = {"q_norm": Stub(self._q_norm), "k_norm": Stub(lambda x: _bent(x, 0.3))} if normed else {}
        self.twin = stand_in(attention, config=config, o_proj=linear(self.widths[0], 6), **self.linears, **norms)
        self.norms: NormInput | None = None
        self.options, self.cache = dict[bool, Any](), _Cache()
        # Far positions, since some models scale their queries only there.
        self.passed = {"marker": 1, "position_ids": 1 << 4 * torch.arange(2, 2 + _TOKENS)[None]}

    def _q_norm(self, x: Tensor) -> Tensor:
        first = x.shape[1] == self.heads and (self.heads != _TOKENS or x.stride(1) < x.stride(2))
        self.norms = "projection" if x.dim() == 3 else "heads first" if first else "heads"
        return _bent(x, 0.7)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q + (k.asinh() + v.flip(2)).repeat_interleave(self.heads // self.groups, 1)).transpose(1, 2)

    def spy(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
        self.options[module.training], self.dtype = options, q.dtype
        return self._mix(q, k, v).to(v.dtype), mask

    def _ours(self, x: Tensor, angles: list[Tensor], rope: Rope | None, cached: bool) -> Tensor:
        *turning, v = torch.cat([each(x) for each in self.linears.values()], -1).split(self.widths, -1)
        parts = []
        for part, amount in zip(turning, (0.7, 0.3), strict=True):
            part = (_bent(part, amount) if self.norms == "projection" else part).unflatten(-1, (-1, self.dim))
            part = _bent(part, amount) if self.norms in ("heads", "heads first") else part
            if rope:
                part = rotated(part, rope.for_each_column(angles[0]), rope.for_each_column(angles[1]), rope.interleaved)
            parts.append(part)
        q, k, v = (each.transpose(1, 2) for each in (*parts, v.unflatten(-1, (-1, self.dim))))
        return self.twin.o_proj(self._mix(q, *((k + 1, v * 2) if cached else (k, v))).flatten(2))

    def agrees(self, x: Tensor, rope: Rope | None, width: int, cached: bool = False) -> bool:
        angles, mask = [random(2, _TOKENS, width) for _ in range(2)], torch.ones(1)
        theirs, passed_on = self.twin.forward(x, tuple(angles), mask, self.cache if cached else None, **self.passed)
        return passed_on is mask and alike(theirs, self._ours(x, angles, rope, cached), [x, *self.twin.parameters()])

    def is_partial(self, rope: Rope | None) -> bool:
        try:
            return self.dim > 2 and self.agrees(of_many_sizes(6), rope, self.dim - 2)
        except RuntimeError:  # the shapes do not broadcast
            return False

    def widens(self) -> bool:
        self.twin.float().forward(
            torch.ones(2, _TOKENS, 6, dtype=torch.float32), (random(2, _TOKENS, self.dim),) * 2, None
        )
        return self.dtype == torch.float64

    def found(self, parameters: tuple[str, ...], *functions: Any) -> Attention | str:
        twin, small, x = self.twin.eval(), (random(2, _TOKENS, 6).detach() / 64).requires_grad_(), of_many_sizes(6)
        for rope in _ROPES:
            if self.agrees(small, rope, self.dim):
                break
        else:
            return differs(twin)
        if not self.agrees(x, rope, self.dim):
            return f"{own_class(twin).__name__} clips large values"
        partial = self.is_partial(rope)
        if not in_both_modes(twin, lambda: all(self.agrees(x, rope, self.dim, cached) for cached in (False, True))):
            return differs(twin)
        training, evaluation, cache = self.options[True], self.options[False], self.cache
        options = {name: value for name, value in training.items() if name not in ("dropout", *self.passed)}
        plain = not any(map(torch.is_tensor, options.values())) and cache.layer == twin.layer_idx
        handed_on = evaluation == {**options, "dropout": 0, **self.passed}
        if not plain or not handed_on or cache.options not in ({}, {"kwargs": self.passed}):
            return differs(twin)
        fused = (self.heads, self.groups) if len(self.linears) == 1 else None
        calls = bool(cache.options), training["dropout"], tuple(options.items())
        return Attention(parameters, fused, self.norms, rope, partial, self.widens(), *calls, *functions)  # type: ignore[call-arg]


def describe_attention(attention: Any) -> Attention | str:
    """Any form that the flat stack has."""
    forward, parts = inspect.unwrap(own_class(attention).forward), {name for name, _ in attention.named_children()}
    parameters = tuple(inspect.signature(forward).parameters)[1:-1]
    projections, normed = FUSED if parts.issuperset(FUSED) else PROJECTIONS, parts.issuperset(NORMS)
    expected = {*projections, "o_proj", *(NORMS if normed else ())}
    if parts != expected or parameters[:-1] != ("hidden_states", "position_embeddings", "attention_mask"):
        return differs(attention)
    if has_own_tensors(attention) or "eager_attention_forward" not in forward.__code__.co_names:
        return differs(attention)
    if "arange" in forward.__code__.co_names:  # a trial is too short to show what it does with them
        return f"{own_class(attention).__name__} counts positions by itself"

    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    trial = _Trial(attention, projections, normed)
    functions[_SPY] = trial.spy
    try:
        return trial.found(parameters, functions, forward.__globals__["eager_attention_forward"])
    finally:
        del functions[_SPY]


def compare_attention(attention: Any) -> Attention | str:
    """The form that has a forward of ours as a single module."""
    found = examine(attention, describe_attention).value
    if isinstance(found, str):
        return found
    usual = not found.fused and found.norms != "projection" and found.rope == HALVES and not found.partial
    return found if usual and found.widens else differs(attention)
