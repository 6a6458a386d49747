"""Copies that transpose. `contiguous` and `reshape` make theirs with `clone`.

torch's `copy_` is left alone: it is among its cheapest ops, and runs inside casts, transfers and many others.
"""

import torch
from torch import Tensor

from hybrid import ops
from hybrid.overriding.routes import Route, if_large
from hybrid.overriding.thresholds import DTYPES, THRESHOLDS
from hybrid.runtime.strides import fastest_first, walk
from hybrid.runtime.tensors import PLAIN_TENSORS

_FORMATS_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def _transposes(out: Tensor, x: Tensor, non_blocking: bool) -> bool:
    merged = walk(x.shape, [out.stride(), x.stride()], fastest_first(out.stride(), range(x.dim())))
    _, steps = merged.strides
    if 1 not in steps[1:] or steps[0] <= 1:
        return False
    return all(merged.sizes[dim] in THRESHOLDS["copy"].widths for dim in (0, steps.index(1)))


_copy = Route(ops.copy_, _transposes)


def _clone(x: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor | None:
    if memory_format is None or memory_format not in (torch.contiguous_format, _FORMATS_BY_RANK.get(x.dim())):
        return None  # it keeps the order of the dimensions, or is an error
    if type(x) not in PLAIN_TENSORS or x.dtype not in DTYPES or x.is_contiguous(memory_format=memory_format):
        return None
    out = torch.empty_like(x, memory_format=memory_format)
    return None if _copy(out.detach(), x, False) is None else out  # here a detached tensor counts its writes apart


COPY = {"clone": if_large("copy", _clone)}
