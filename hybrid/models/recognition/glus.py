"""Gated MLPs whose parts have any names, and those whose gate and up are one projection."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from hybrid.models.recognition.findings import takes_one_input
from hybrid.models.recognition.parts import ACTIVATIONS
from hybrid.models.recognition.stand_ins import (
    alike_in_any_shape,
    bend,
    differs,
    has_own_tensors,
    in_both_modes,
    linear,
    of_many_sizes,
    stand_in,
)


class Glu(NamedTuple):
    """The names of its children."""

    inputs: tuple[str, ...]  # the gate and up, or one projection that gives both
    down: str
    gate_first: bool  # of those two halves
    activation: str | None  # None if the forward calls `function` itself
    function: str | None


def _forms(projections: list[str], activation: str | None) -> Iterator[Glu]:
    for *inputs, down in itertools.permutations(projections):
        for gate_first in (True, False)[: 3 - len(inputs)]:
            for function in [None] if activation else ACTIVATIONS:
                yield Glu(tuple(inputs), down, gate_first, activation, function)


def compare_glu(mlp: nn.Module) -> Glu | str:
    projections = [name for name, each in mlp.named_children() if list(each.parameters())]
    others = [name for name, _ in mlp.named_children() if name not in projections]
    if len(projections) not in (2, 3) or len(others) > 1 or not takes_one_input(mlp):
        return differs(mlp)
    if has_own_tensors(mlp):
        return differs(mlp)
    x = of_many_sizes(6)

    def same(form: Glu) -> bool:
        parts: dict[Any, Any] = {name: linear(6, 16 // len(form.inputs)) for name in form.inputs}
        parts |= {form.down: linear(8, 6), **{name: bend(8) for name in others}}
        outputs = [parts[name](x) for name in form.inputs]
        gate, up = (outputs if len(outputs) == 2 else outputs[0].chunk(2, -1))[:: 1 if form.gate_first else -1]
        activation = ACTIVATIONS[form.function] if form.function else parts[form.activation]
        twin, ours = stand_in(mlp, **parts), parts[form.down](activation(gate) * up)
        try:
            return in_both_modes(twin, lambda: alike_in_any_shape(twin.forward, x, ours, list(twin.parameters())))
        except RuntimeError:  # the sizes do not fit in this order
            return False

    found = next(filter(same, _forms(projections, others[0] if others else None)), None)
    return found or differs(mlp)
