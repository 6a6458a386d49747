"""For an attention module that is not like ours: which of the functions that it calls are rotations."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hybrid import ops
from hybrid.models.recognition.findings import own_class, read_by
from hybrid.models.recognition.stand_ins import alike, random
from hybrid.models.rotations import Rotation

_LIKELY = re.compile(r"apply_\w*(rotary|rope)")


def _forms() -> Iterator[Rotation]:
    angles, pairs = ("whole", "first half", "halved", "complex"), ("halves", "neighbours", "neighbours to halves")
    return itertools.starmap(Rotation, itertools.product((2, 1), angles, pairs, (1, 2)))


def _arguments(form: Rotation, heads: int, width: int, batch: int) -> tuple[Tensor, ...]:
    tensors = [random(2, count, 5, 12) if heads == 1 else random(2, 5, count, 12) for count in (4, 3)]
    shape = batch, 5, width // 2 if form.angles in ("halved", "complex") else width
    angles = [random(*shape), random(*shape)]
    return *tensors[: form.tensors], *([torch.complex(*angles)] if form.angles == "complex" else angles)


def _each(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _agrees(function: Callable[..., Any], form: Rotation, width: int = 12, batch: int = 2, **options: int) -> bool:
    heads = options.get("unsqueeze_dim", form.heads)
    args = _arguments(form, heads, width, batch)
    try:
        theirs = function(*args, **options)
    except (TypeError, RuntimeError, AttributeError, IndexError):  # it takes other arguments, or other shapes
        return False
    ours, inputs = form.apply(ops.rope.reference, args, heads), [each for each in args if not each.is_complex()]
    return type(theirs) is type(ours) and all(
        alike(*pair, inputs) for pair in zip(_each(theirs), _each(ours), strict=True)
    )


@functools.lru_cache(256)
def _rotation_of(function: Callable[..., Any], code: Any) -> Rotation | None:
    """Once for all layers, whose other settings differ. `code` has the helpers that it may call."""
    form = next((form for form in _forms() if _agrees(function, form) and _agrees(function, form, batch=1)), None)
    if form is None:
        return None
    moves = [_agrees(function, form, unsqueeze_dim=heads) for heads in (1, 2)]
    args = _arguments(form, form.heads, 12, 2)
    narrow = [x.bfloat16() for x in args[: form.tensors]]
    widens = _each(function(*narrow, *args[form.tensors :]))[0].dtype != torch.bfloat16
    partial = _agrees(function, form, width=8)

    def without_batch(*args: Tensor) -> tuple[Tensor, ...]:
        samples = [function(*sample) for sample in zip(*args, strict=True)]
        return tuple(map(torch.stack, zip(*samples, strict=True)))

    unbatched = form.tensors == 2 and _agrees(without_batch, form, width=8 if partial else 12)
    return form._replace(partial=partial, widens=widens, moves_heads=all(moves), unbatched=unbatched)


def compare_rope(attention: nn.Module) -> tuple[tuple[str, Rotation], ...] | str:
    forward, code = inspect.unwrap(own_class(attention).forward), read_by(own_class(attention))[1]
    names = [name for name in forward.__code__.co_names if _LIKELY.match(name) and name in forward.__globals__]
    found = tuple((name, form) for name in names if (form := _rotation_of(forward.__globals__[name], code)))
    return found or f"{own_class(attention).__name__} calls no rope that is like ours"
