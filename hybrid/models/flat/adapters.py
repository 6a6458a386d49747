"""All of a layer's LoRA matrices, gathered and cast at once into one A and one B for each group of linears.

A group's A is its adapters' A matrices on top of each other. Its B has each adapter's scaled B where that adapter's
ranks meet its linear's outputs, and zeros elsewhere. So any subset of linears, ranks and adapters takes two products.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid.runtime import private

RANK_MULTIPLE = 8  # keeps the products on tensor cores


class Adapter(NamedTuple):
    linear: int  # in its group
    rank: int
    scale: float
    dropout: float


class Adapted(NamedTuple):
    """A group of linears. The list of tensors has each adapter's A and then its B, in this order."""

    inputs: int
    widths: tuple[int, ...]
    adapters: tuple[Adapter, ...]


class Pair(NamedTuple):
    a: Tensor
    b: Tensor
    dropouts: tuple[tuple[slice, float], ...]  # each adapter's ranks and probability; empty if none drops


class Packing:
    def __init__(self, groups: tuple[Adapted, ...], device: torch.device) -> None:
        self.groups, self.shapes, self.dropouts = groups, list[tuple[int, int]](), []
        places: list[np.ndarray] = []  # of each matrix's elements, in the packed buffer
        factors: list[float] = []
        size = 0
        for inputs, widths, adapters in groups:
            ranks, outputs = np.cumsum([0, *(each.rank for each in adapters)]).tolist(), np.cumsum([0, *widths])
            rank = -(-ranks[-1] // RANK_MULTIPLE) * RANK_MULTIPLE
            a = size + np.arange(rank * inputs).reshape(rank, inputs)
            b = size + a.size + np.arange(outputs[-1] * rank).reshape(outputs[-1], rank)
            own = list(map(slice, ranks, ranks[1:]))
            for each, columns in zip(adapters, own, strict=True):
                places += [a[columns].ravel(), b[outputs[each.linear] : outputs[each.linear + 1], columns].ravel()]
                factors += [1, each.scale]
            dropouts = [each.dropout for each in adapters]
            self.dropouts.append(tuple(zip(own, dropouts, strict=True)) if any(dropouts) else ())
            self.shapes += [a.shape, b.shape]
            size += a.size + b.size
        place, factor = np.concatenate(places), np.repeat(factors, [len(each) for each in places])
        source, packed_factor = np.zeros(size), np.zeros(size)
        source[place], packed_factor[place] = np.arange(len(place)), factor
        with torch.inference_mode(False):
            self.place, self.source = (torch.from_numpy(x.astype(np.int32)).to(device) for x in (place, source))
            self.factor, self.packed_factor = (torch.from_numpy(x).float().to(device) for x in (factor, packed_factor))
        self.like = [torch.empty(shape, device="meta") for shape in self.shapes if all(shape)]

    def pack(self, matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        gathered = private.flatten(matrices).index_select(0, self.source)
        if torch.is_grad_enabled():
            return (gathered * self.packed_factor).to(dtype)
        return torch.mul(gathered, self.packed_factor, out=gathered.new_empty(gathered.shape, dtype=dtype))

    def pairs(self, packed: Tensor) -> list[Pair | None]:
        """For each group, views of the packed matrices or of their gradients."""
        views = iter(private.unflatten(packed, self.like))
        every = zip(self.groups, self.dropouts, strict=True)
        return [Pair(next(views), next(views), dropouts) if group.adapters else None for group, dropouts in every]

    def unpack(self, gradient: Tensor, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each matrix's gradient, as views of one buffer."""
        flat = gradient.index_select(0, self.place) * self.factor
        dtype = functools.reduce(torch.promote_types, {each.dtype for each in matrices})
        return private.unflatten(flat.to(dtype), matrices)


packing_of = functools.lru_cache(maxsize=256)(Packing)  # the layers of a model mostly share one
