"""From an op's torch formula to one that the PTX emitter takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid.fusion.formulas import Formula
from hybrid.fusion.tracing import trace


@functools.cache
def formula_of(
    function: Callable[..., Tensor], dtype: torch.dtype, option: Any, gradients_by: tuple[int, ...] = ()
) -> Formula:
    """`function` takes two tensors, which are converted to `dtype`, and `option`."""
    stand_in = torch.empty(1, dtype=dtype, device="cpu")
    traced = trace(function, {"a": stand_in, "b": stand_in, "alpha": option}, autocast=False)
    return Formula.of(traced.nodes, traced.outputs, gradients_by)
