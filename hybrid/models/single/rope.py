"""An attention module's own forward, in which only the names of its rotations mean something else.

Setting those names in transformers' module would change every other model too.
"""

import functools
import inspect
import types
from typing import Any

import torch

from hybrid import ops
from hybrid.models.rotations import Rotation


class _Globals(dict[str, Any]):
    """Looks all other names up where they live, so that later changes to them count."""

    def __init__(self, home: dict[str, Any], own: dict[str, Any]) -> None:
        super().__init__({name: home[name] for name in ("__name__", "__builtins__")}, **own)
        self.home = home

    def __missing__(self, name: str) -> Any:
        return self.home[name]


def _rotate(form: Rotation, home: dict[str, Any], name: str, /, *args: Any, **options: Any) -> Any:
    heads = options.get("unsqueeze_dim", form.heads)
    if options.keys() <= ({"unsqueeze_dim"} if form.moves_heads else set()) and form.fits(args, heads):
        return form.apply(ops.rope, args, heads)
    if form.unbatched and not options and all(type(each) is torch.Tensor for each in args):
        batched = tuple(each.unsqueeze(0) for each in args)
        if form.fits(batched, heads):
            return tuple(each.squeeze(0) for each in form.apply(ops.rope, batched, heads))
    return home[name](*args, **options)


def _with_globals(function: Any, scope: _Globals) -> Any:
    """Each decorator around it is copied too, around the copy of what it wraps."""
    inner, cells = vars(function).get("__wrapped__"), function.__closure__
    if inner is not None:
        copied = types.CellType(_with_globals(inner, scope))
        cells = tuple(copied if cell == types.CellType(inner) else cell for cell in cells or ())
    names = scope if inner is None else function.__globals__
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.lru_cache(256)
def _rotating(forward: Any, found: tuple[tuple[str, Rotation], ...]) -> Any:
    home = inspect.unwrap(forward).__globals__
    ours = {name: functools.partial(_rotate, form, home, name) for name, form in found}
    return _with_globals(forward, _Globals(home, ours))


def rope_forward(found: tuple[tuple[str, Rotation], ...], attention: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # the compiler fuses the model's own
        return type(attention).forward(attention, *args, **kwargs)
    return _rotating(type(attention).forward, found)(attention, *args, **kwargs)
