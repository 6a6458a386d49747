"""How a decoder layer joins its parts, and how the backbone runs its layers."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.models.recognition.findings import examine, own_class
from hybrid.models.recognition.stand_ins import (
    Stub,
    alike,
    bend,
    config_with,
    differs,
    has_own_tensors,
    in_both_modes,
    of_many_sizes,
    random,
    stand_in,
)


class Branch(NamedTuple):
    """The names of the layer's children that run before and after its attention, or its MLP."""

    before: str | None
    after: tuple[str, ...]  # such as a norm and a dropout


class Wiring(NamedTuple):
    attention: Branch
    mlp: Branch
    multiplier: float  # of both branches, before they are added


_CACHES = ("cache", "past_key_values")
# What a backbone may hand to its layers, and they to their attention.
_HANDED_ON = ("attention_mask", "position_ids", "position_embeddings", "marker", *_CACHES)
_WITHOUT_EFFECT = ("use_cache", "cache_position")


def _adds_nothing(options: dict[str, Any]) -> bool:
    return all(
        name in _HANDED_ON + _WITHOUT_EFFECT or value is None or value is False for name, value in options.items()
    )


def _multiplier(result: Tensor, *terms: Tensor) -> float:
    """The one that best gives `result` from the sum of the terms, without the noise of the arithmetic."""
    total = torch.stack(terms).sum(0).detach()
    found = float((result.detach() * total).sum() / total.square().sum())
    return 1.0 if abs(found - 1) < 1e-6 else float(f"{found:.12g}")


def _branch(order: list[str], part: str) -> Branch | None:
    """From the names of the children, in the order in which they ran."""
    at = order.index(part)
    return None if at > 1 else Branch(order[0] if at else None, tuple(order[at + 1 :]))


def describe_layer(layer: nn.Module) -> Wiring | str:
    """Any form that the flat stack has. The order of their calls tells what its norms are for."""
    names, parameters = [name for name, _ in layer.named_children()], positional_parameters(layer)[1:]
    asks_for_types = "isinstance" in inspect.unwrap(own_class(layer).forward).__code__.co_names  # stand-ins have others
    known = {"self_attn", "mlp"}.issubset(names) and set(parameters).issubset(_HANDED_ON + _WITHOUT_EFFECT)
    if not known or asks_for_types or has_own_tensors(layer):
        return differs(layer)
    parts, ran = {name: bend(6) for name in names}, dict[str, Tensor]()
    given = {name: torch.ones(1) for name in _HANDED_ON if name in parameters or name not in _CACHES}

    def watched(name: str, hidden_states: Tensor, **options: Any) -> Any:
        handed_on = all(options.get(key) is value for key, value in given.items()) and _adds_nothing(options)
        usual = handed_on if name == "self_attn" else not options
        ran[name] = parts[name](hidden_states) * (1 if usual else torch.nan)
        return (ran[name], None) if name == "self_attn" else ran[name]

    twin, x = stand_in(layer, **{name: Stub(functools.partial(watched, name)) for name in names}), of_many_sizes(6)
    added, order = twin.forward(x, **given) - x, list(ran)
    if len(order) != len(names):
        return differs(layer)
    for split in range(order.index("self_attn") + 1, order.index("mlp") + 1):
        first, second = _branch(order[:split], "self_attn"), _branch(order[split:], "mlp")
        if first and second:
            ours, multiplier = x, _multiplier(added, ran[order[split - 1]], ran[order[-1]])
            for branch in (order[:split], order[split:]):
                ours = ours + multiplier * functools.reduce(lambda y, name: parts[name](y), branch, ours)
            if in_both_modes(twin, lambda: alike(twin.forward(x, **given), ours, [x])):  # noqa: B023
                return Wiring(first, second, multiplier)
    return differs(layer)


def compare_layer(layer: nn.Module) -> Wiring | str:
    """The forms in which a norm can join the add before it."""
    found = examine(layer, describe_layer).value
    if isinstance(found, str) or found.mlp.before:
        return found
    return "no norm follows its residual add, so only the flat stack speeds it up"


class Backbone(NamedTuple):
    parameters: tuple[str, ...]  # of its forward
    cache: str  # what they, and the output, call it
    output: type
    windows: tuple[int | None, ...]  # of each layer's mask
    ropes: tuple[tuple[Any, ...], ...]  # what rotary_emb gets after the positions, for each layer
    multiplier: float  # of the embeddings


BACKBONE_PARTS = ("embed_tokens", "layers", "norm", "rotary_emb")
_WINDOW = 3
_MASK = [[0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]]
_PACKED = [[0, 1, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 0, 1]]


def cache_name(output: type) -> str:
    return "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"  # type: ignore[attr-defined]


def positional_parameters(module: nn.Module) -> tuple[str, ...]:
    parameters = list(inspect.signature(own_class(module).forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _allowed(visible: Any, positions: Any, window: int | None) -> np.ndarray:
    """[batch, query, key], by the rule of the flat stack."""
    sample, behind = np.cumsum(np.diff(positions, prepend=0) != 1, 1), np.subtract.outer(range(7), range(7))
    return (sample[:, :, None] == sample[:, None]) & visible[:, None] & (behind >= 0) & (behind < (window or 7))


def compare_backbone(backbone: Any) -> Backbone | str:
    if {name for name, _ in backbone.named_children()} != set(BACKBONE_PARTS) or has_own_tensors(backbone):
        return differs(backbone)
    if "token_type_ids" in positional_parameters(backbone):  # the stack ignores them
        return differs(backbone)
    window, count = getattr(backbone.config, "sliding_window", None), backbone.config.num_hidden_layers
    reaches = [name for name in ("sliding_window", "attention_chunk_size") if getattr(backbone.config, name, None)]
    changes = {"_attn_implementation": "eager", **dict.fromkeys(reaches, _WINDOW)}
    changes |= {"output_router_logits": False} if hasattr(backbone.config, "output_router_logits") else {}
    steps, norm, received = [bend(6) for _ in range(count)], bend(6), list[Any]()
    entering: list[Tensor] = []

    def layer(index: int) -> Stub:
        def forward(x: Tensor, attention_mask: Tensor, position_embeddings: Any, **options: Any) -> Tensor:
            received.append(((attention_mask == 0)[:, 0].numpy(), *position_embeddings))
            entering.append(x)
            return (x + steps[index](x.double()).to(x.dtype) / count) * _adds_nothing(options)

        return Stub(forward)

    def rotary(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        return position_ids.numpy(), () if layer_type is None else (layer_type,)

    def last(x: Tensor) -> Tensor:
        return norm(x.double())

    table, ids = random(5, 6), torch.randint(5, (2, 7))
    parts = Stub(lambda ids: table[ids]), nn.ModuleList(map(layer, range(count))), Stub(last), Stub(rotary)
    named = dict(zip(BACKBONE_PARTS, parts, strict=True))
    twin = stand_in(backbone, config=config_with(backbone.config, **changes), **named)
    twin.forward(input_ids=ids, use_cache=False, output_hidden_states=False)
    multiplier = _multiplier(entering[0], table[ids])
    entering.clear()
    twin.forward(inputs_embeds=(narrow := table[ids].bfloat16()), use_cache=False, output_hidden_states=False)
    if not torch.equal(entering[0], narrow * multiplier):  # it may round the multiplier, or widen the stream
        return differs(backbone)
    ours = table[ids] * multiplier
    for step in steps:
        ours = ours + step(ours) / count
    ours, found = norm(ours), set()

    def same(visible: Any, positions: Any, **inputs: Any) -> bool:
        received.clear()
        out = twin.forward(use_cache=False, return_dict=True, output_hidden_states=False, **inputs)
        windows: list[int | None] = []
        for allowed, placed, _ in received:
            windows.append(window if (allowed != _allowed(visible, positions, None)).any() else None)
            moved = placed.ndim != 2 or (placed != positions).any()
            if moved or (allowed != _allowed(visible, positions, windows[-1] and _WINDOW)).any():
                return False
        found.add((type(out), tuple(windows), tuple(rope for *_, rope in received)))
        return list(out) == ["last_hidden_state"] and alike(out.last_hidden_state, ours, [table])

    def same_in_all_calls() -> bool:
        mask, packed = np.array(_MASK, bool), np.array(_PACKED)
        padded = same(mask, np.arange(7)[None], input_ids=ids, attention_mask=torch.tensor(_MASK))
        return padded and same(mask | True, packed, inputs_embeds=table[ids], position_ids=torch.tensor(_PACKED))

    if not in_both_modes(twin, same_in_all_calls) or len(found) > 1:
        return differs(backbone)
    output, windows, ropes = found.pop()
    return Backbone(positional_parameters(backbone), cache_name(output), output, windows, ropes, multiplier)
