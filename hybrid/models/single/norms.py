"""Norms without a weight, and norms that subtract the mean."""

from typing import Any

from torch import Tensor

from hybrid import ops
from hybrid.models.recognition.norms import OtherNorm
from hybrid.models.single.decoder import normalize, only_input, scale_of


def other_norm_forward(found: OtherNorm, norm: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, vectors = only_input(args, kwargs), [getattr(norm, name) for name in found.vectors]
    # Classes differ in what they return for mixed dtypes, and for another width.
    if found.width not in (None, x.shape[-1]) or any(each.dtype != x.dtype for each in vectors):
        return type(norm).forward(norm, x)
    weight, bias = (*vectors, None, None)[:2]
    if not found.centred:
        return normalize(ops.rms_norm, x, x.shape[-1:], weight, found.eps, found.offset)
    scale = None if weight is None else scale_of(weight, found.offset)
    return normalize(ops.layer_norm, x, x.shape[-1:], scale, bias, found.eps)
