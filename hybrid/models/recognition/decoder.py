"""How a decoder layer joins its parts, and how the backbone runs its layers."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.models.recognition.findings import own_class
from hybrid.models.recognition.stand_ins import (
    Stub,
    alike,
    bend,
    config_with,
    differs,
    in_both_modes,
    of_many_sizes,
    random,
    stand_in,
)


class Wiring(NamedTuple):
    """The names of a layer's norms."""

    before_attention: str
    after_attention: str | None
    before_mlp: str
    after_mlp: str | None


WIRINGS = (
    Wiring("input_layernorm", None, "post_attention_layernorm", None),
    Wiring("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def compare_layer(layer: nn.Module) -> Wiring | str:
    names = {name for name, _ in layer.named_children()}
    wiring = next((each for each in WIRINGS if names == {"self_attn", "mlp", *filter(None, each)}), None)
    if wiring is None:
        return differs(layer)
    parts: dict[Any, Any] = {name: bend(6) for name in sorted(names)}
    given = {name: torch.ones(1) for name in ("attention_mask", "position_ids", "position_embeddings", "marker")}

    def attention(hidden_states: Tensor, **options: Any) -> tuple[Tensor, None]:
        handed_on = all(options.get(name) is value for name, value in given.items())
        return parts["self_attn"](hidden_states) * handed_on, None

    def branch(x: Tensor, *order: str | None) -> Tensor:
        for name in filter(None, order):
            x = parts[name](x)
        return x

    twin, x = stand_in(layer, **{**parts, "self_attn": Stub(attention)}), of_many_sizes(6)
    ours = x + branch(x, wiring.before_attention, "self_attn", wiring.after_attention)
    ours = ours + branch(ours, wiring.before_mlp, "mlp", wiring.after_mlp)
    return wiring if in_both_modes(twin, lambda: alike(twin.forward(x, **given), ours, [x])) else differs(layer)


class Backbone(NamedTuple):
    parameters: tuple[str, ...]  # of its forward
    cache: str  # what they, and the output, call it
    output: type
    windows: tuple[int | None, ...]  # of each layer's mask
    ropes: tuple[tuple[Any, ...], ...]  # what rotary_emb gets after the positions, for each layer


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
    if {name for name, _ in backbone.named_children()} != set(BACKBONE_PARTS):
        return differs(backbone)
    window, count = getattr(backbone.config, "sliding_window", None), backbone.config.num_hidden_layers
    changes = {"_attn_implementation": "eager", **({"sliding_window": _WINDOW} if window else {})}
    steps, norm, received = [bend(6) for _ in range(count)], bend(6), list[Any]()

    def layer(index: int) -> Stub:
        def forward(x: Tensor, attention_mask: Tensor, position_embeddings: Any, **options: Any) -> Tensor:
            received.append(((attention_mask == 0)[:, 0].numpy(), *position_embeddings))
            return x + steps[index](x) / count

        return Stub(forward)

    def rotary(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        return position_ids.numpy(), () if layer_type is None else (layer_type,)

    table, ids = random(5, 6), torch.randint(5, (2, 7))
    parts = Stub(lambda ids: table[ids]), nn.ModuleList(map(layer, range(count))), norm, Stub(rotary)
    named = dict(zip(BACKBONE_PARTS, parts, strict=True))
    twin = stand_in(backbone, config=config_with(backbone.config, **changes), **named)
    ours = table[ids]
    for step in steps:
        ours = ours + step(ours) / count
    ours, found = norm(ours), set()

    def same(visible: Any, positions: Any, **inputs: Any) -> bool:
        received.clear()
        out = twin.forward(use_cache=False, return_dict=True, output_hidden_states=False, **inputs)
        windows: list[int | None] = []
        for allowed, placed, _ in received:
            windows.append(window if (allowed != _allowed(visible, positions, None)).any() else None)
            if (allowed != _allowed(visible, positions, windows[-1] and _WINDOW)).any() or (placed != positions).any():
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
    return Backbone(positional_parameters(backbone), cache_name(output), output, windows, ropes)
