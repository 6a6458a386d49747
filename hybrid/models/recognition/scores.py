"""What an attention function does with its scores. Each model has an eager one of its own, and not all apply a cap."""

from typing import Any, NamedTuple

import torch

from hybrid.models.recognition.attention import describe_attention
from hybrid.models.recognition.findings import examine
from hybrid.models.recognition.stand_ins import close, in_both_modes, random, stand_in
from hybrid.ops.attention.declarations import capped

_CAP, _TOKENS, _DIM = 1.5, 6, 4


class Scores(NamedTuple):
    capped: bool  # by the option `softcap`


def _compare(attention: Any, name: str) -> Scores | str:
    found = examine(attention, describe_attention).value
    function, options = found.functions.get_interface(name, found.eager), dict(found.options)
    cap, sharing = options.get("softcap") and _CAP, getattr(attention, "num_key_value_groups", 1)
    scale = options.get("scaling") or _DIM**-0.5
    q, k, v = random(2, 2 * sharing, _TOKENS, _DIM) / scale, random(2, 2, _TOKENS, _DIM), random(2, 2, _TOKENS, _DIM)
    mask = torch.full((2, 1, _TOKENS, _TOKENS), -1e30, dtype=torch.float64).triu(1)
    twin, given = stand_in(attention, head_dim=_DIM), {**options, **({"softcap": cap} if cap else {})}
    scores = q @ k.repeat_interleave(sharing, 1).mT * scale
    for applied in dict.fromkeys([None, cap]):
        ours = ((capped(scores, applied) + mask).softmax(-1) @ v.repeat_interleave(sharing, 1)).transpose(1, 2)
        if in_both_modes(twin, lambda: close(function(twin, q, k, v, mask, dropout=0.0, **given)[0], ours)):  # noqa: B023
            return Scores(applied is not None)
    return f"its {name} attention is not a softmax of the scaled scores"


def compare_eager(attention: Any) -> Scores | str:
    return _compare(attention, "eager")


def compare_sdpa(attention: Any) -> Scores | str:
    return _compare(attention, "sdpa")
