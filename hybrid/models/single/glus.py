"""The forward of a gated MLP whose parts have any names."""

import functools
from typing import Any

from torch import Tensor

from hybrid.models.installing import found_as
from hybrid.models.recognition.glus import Glu
from hybrid.models.single import projections
from hybrid.models.single.decoder import only_input
from hybrid.ops.glus.joined import glu


def glu_forward(found: Glu, mlp: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, name = only_input(args, kwargs), found.function
    if found.activation:
        name = getattr(found_as("activation", getattr(mlp, found.activation)), "name", None)
    if name is None:
        return type(mlp).forward(mlp, x)
    up: Tensor | None
    if len(found.inputs) == 2:
        gate, up = projections.project(x, [getattr(mlp, each) for each in found.inputs])
    else:
        joined = getattr(mlp, found.inputs[0])(x)
        gate, up = (joined, None) if found.gate_first else joined.chunk(2, -1)[::-1]
    return projections.project_glu(functools.partial(glu, activation=name), gate, up, getattr(mlp, found.down))
