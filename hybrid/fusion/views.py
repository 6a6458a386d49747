"""Views and concatenation, in terms of a stand-in's `moved` and `joined`. Each has torch's parameter names."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.emit.values import EmitError


def dimension(dim: Any, count: int) -> int:
    """Counted from 0. A tensor of no dimensions takes 0 and -1."""
    dim, count = operator.index(dim), max(count, 1)
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def _whole_numbers(given: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given))


def _reshaping(method: str) -> Callable[..., Any]:
    """Torch works out the new shape."""

    def reshape(input: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(each, torch.dtype) for each in (*args, *options.values())):
            raise EmitError("view as another dtype cannot be fused")
        args = tuple(_whole_numbers([each]) if isinstance(each, Sequence) else operator.index(each) for each in args)
        shape = getattr(torch.empty(input.sizes, device="meta"), method)(*args, **options).shape
        return input.moved(method, "view", tuple(shape))

    return reshape


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    return input.moved("a slice", "narrow", *map(operator.index, (dim, start, length)))


def _select(input: Any, dim: int, index: int) -> Any:
    dim, index = dimension(dim, len(input.sizes)), operator.index(index)
    if not -input.sizes[dim] <= index < input.sizes[dim]:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {input.sizes[dim]}")
    return _narrow(input, dim, index, 1).squeeze(dim)


def _splitting(method: str) -> Callable[..., Any]:
    def split(input: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
        how = [each for name, each in options.items() if name != "dim"] or args[:1]
        dim = operator.index(options.get("dim", args[1] if len(args) > 1 else 0))
        sections = _whole_numbers(how) if isinstance(how[0], Sequence) else operator.index(how[0])
        sizes = [each.shape[dim] for each in getattr(torch.empty(input.sizes, device="meta"), method)(sections, dim)]
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(_narrow(input, dim, start, size) for start, size in zip(starts, sizes, strict=False))

    return split


def _getitem(input: Any, index: Any) -> Any:
    items = list(index) if type(index) is tuple else [index]
    if any(type(each) is bool or not (each is None or each is ... or isinstance(each, int | slice)) for each in items):
        raise EmitError("indexing can be fused only with numbers, slices, None and ...")
    spare = len(input.sizes) - sum(each is not None and each is not ... for each in items)
    if spare < 0 or sum(each is ... for each in items) > 1:
        raise IndexError(f"too many indices for tensor of dimension {len(input.sizes)}")
    dim, result = 0, input
    for item in items:
        if item is ...:
            dim += spare
        elif item is None:
            result, dim = result.unsqueeze(dim), dim + 1
        elif isinstance(item, slice):
            part = slice(*item.indices(result.sizes[dim]))
            if item != slice(None):
                result = result.moved("a slice", "__getitem__", (*[slice(None)] * dim, part))
            dim += 1
        else:
            result = _select(result, dim, item)
    return _reshaping("view")(input, input.sizes) if result is input else result


def _permute(input: Any, *order: Any, dims: Any = None) -> Any:
    return input.moved(
        "permute", "permute", tuple(dimension(d, len(input.sizes)) for d in _whole_numbers(order or [dims]))
    )


def _transpose(input: Any, dim0: int, dim1: int) -> Any:
    order = list(range(len(input.sizes)))
    first, second = (dimension(dim, len(order)) for dim in (dim0, dim1))
    swap = {first: second, second: first}
    return _permute(input, [swap.get(dim, dim) for dim in order])


def _cat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    count = len(tensors[0].sizes)
    dim = dimension(dim if axis is None else axis, count)
    others = {(*each.sizes[:dim], None, *each.sizes[dim + 1 :], len(each.sizes)) for each in tensors}
    if len(others) > 1 or not count:
        raise RuntimeError(f"cat: the shapes {[each.sizes for each in tensors]} must match except in dimension {dim}")
    dtype = tensors[0].dtype
    for each in tensors:
        dtype = torch.promote_types(dtype, each.dtype)
    return tensors[0].joined([each.to(dtype) for each in tensors], dim - count)


VIEWS: dict[str, Callable[..., Any]] = {
    **{name: _reshaping(name) for name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")},
    **{name: _splitting(name) for name in ("chunk", "split", "split_with_sizes")},
    "view_as": lambda input, other: input.view(other.sizes),
    "reshape_as": lambda input, other: input.view(other.sizes),
    "expand": lambda input, *size: input.moved("expand", "expand", _whole_numbers(size)),
    "expand_as": lambda input, other: input.expand(other.sizes),
    "narrow": _narrow,
    "select": _select,
    "unbind": lambda input, dim=0: tuple(_select(input, dim, at) for at in range(input.sizes[dim])),
    "getitem": _getitem,
    "permute": _permute,
    "transpose": _transpose,
    "mT": lambda input: _transpose(input, -1, -2),
    "cat": _cat,
    "concat": _cat,
    "concatenate": _cat,
    "stack": lambda tensors, dim=0: _cat([each.unsqueeze(dim) for each in tensors], dim),
}
