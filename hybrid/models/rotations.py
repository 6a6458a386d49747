"""The functions that transformers' models rotate their heads with, each as a call of `ops.rope`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Angles = Literal["whole", "first half", "halved", "complex"]


class Rotation(NamedTuple):
    tensors: int  # q and k, or one of them
    angles: Angles  # an angle for each value; for each pair, in the first half or in all of cos; or one complex tensor
    pairs: Literal["halves", "neighbours", "neighbours to halves"]
    heads: int  # their dimension, by default
    partial: bool = False  # the angles may be narrower than a head
    widens: bool = False  # wider angles widen the result
    moves_heads: bool = False  # it takes `unsqueeze_dim`
    unbatched: bool = False  # it also takes [tokens, heads, dim], as in vision towers

    def fits(self, args: tuple[Any, ...], heads: int) -> bool:
        """Whether a call has the shapes that were compared. The model's function may broadcast others."""
        count = self.tensors + (1 if self.angles == "complex" else 2)
        if len(args) != count or heads not in (1, 2) or any(type(each) is not Tensor for each in args):
            return False
        first, angles = args[0], args[-1]
        if angles.dim() != 3 or args[self.tensors].shape != angles.shape or first.dim() != 4:
            return False
        width, dim = angles.shape[2] * (2 if self.angles in ("halved", "complex") else 1), first.shape[3]
        if width % 2 or dim % 2 or not (0 < width <= dim if self.partial else width == dim):
            return False
        sizes = len(first), angles.shape[1], dim
        alike = all(x.dim() == 4 and (len(x), x.shape[3 - heads], x.shape[3]) == sizes for x in args[: self.tensors])
        return alike and len(angles) in (1, len(first))

    def _for_each_value(self, angle: Tensor) -> Tensor:
        if self.angles == "whole":
            return angle
        if self.angles == "first half":
            angle = angle[..., : angle.shape[-1] // 2]
        return torch.stack([angle, angle], -1).flatten(-2) if self.pairs == "neighbours" else torch.cat([angle] * 2, -1)

    def apply(self, rope: Callable[..., Any], args: tuple[Any, ...], heads: int) -> Any:
        given, angles = args[: self.tensors], args[self.tensors :]
        cos, sin = map(self._for_each_value, (angles[0].real, angles[0].imag) if self.angles == "complex" else angles)
        inputs = [x.transpose(1, 2) if heads == 2 else x for x in given]
        if self.pairs == "neighbours to halves":
            inputs = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in inputs]
        if self.tensors == 1:
            inputs.append(inputs[0].new_empty(len(inputs[0]), 0, *inputs[0].shape[2:]))
        results = []
        for x, out in zip(given, rope(*inputs, cos, sin, self.pairs == "neighbours"), strict=False):
            out = out if self.widens else out.to(x.dtype)
            results.append(out.transpose(1, 2) if heads == 2 else out)
        return results[0] if self.tensors == 1 else tuple(results)
