"""Norms beside the usual RMSNorm: those without a weight, and those that subtract the mean."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from hybrid.models.recognition.findings import takes_one_input
from hybrid.models.recognition.parts import epsilon_of
from hybrid.models.recognition.stand_ins import (
    alike_in_any_shape,
    differs,
    in_both_modes,
    of_many_sizes,
    random,
    stand_in,
)

_WRITTEN_IN_CODE = (1e-5, 1e-6)


class OtherNorm(NamedTuple):
    """The normalized input * (offset + weight) + bias, in the input's dtype."""

    eps: float
    centred: bool
    offset: int
    vectors: tuple[str, ...]  # which of weight and bias it has
    width: int | None  # None if it takes any


def compare_other_norm(norm: Any) -> OtherNorm | str:
    vectors = tuple(name for name, _ in (*norm.named_parameters(), *norm.named_buffers(), *norm.named_children()))
    if vectors not in ((), ("weight",), ("weight", "bias")) or not takes_one_input(norm):
        return differs(norm)
    shape = norm.weight.shape if vectors else getattr(norm, "normalized_shape", (None,))
    if len(shape) != 1:
        return differs(norm)
    width, eps = shape[0] or 12, epsilon_of(norm)
    parameters = {name: nn.Parameter(random(width)) for name in vectors}
    twin, x = stand_in(norm, **{"weight": None, "bias": None, **parameters}), of_many_sizes(width)

    def same(found: OtherNorm) -> bool:
        ours = (functional.layer_norm if found.centred else functional.rms_norm)(x, (width,), eps=found.eps)
        ours = ours * (found.offset + parameters.get("weight", 1)) + parameters.get("bias", 0)
        return in_both_modes(twin, lambda: alike_in_any_shape(twin.forward, x, ours, list(parameters.values())))

    epsilons, centrings = (eps,) if isinstance(eps, float) else _WRITTEN_IN_CODE, (True, False)[: 3 - len(vectors)]
    forms = itertools.product(epsilons, centrings, (0, 1) if vectors else (0,))
    found = next(filter(same, (OtherNorm(*form, vectors, shape[0]) for form in forms)), None)
    if found is None or twin.bfloat16().forward(x.bfloat16()).dtype != torch.bfloat16:
        return differs(norm)
    return found
