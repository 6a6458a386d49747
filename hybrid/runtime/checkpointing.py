"""Carries state into the recomputation of torch.utils.checkpoint, which restores only its own (RNG, autocast)."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from hybrid.runtime import private, probes
from hybrid.runtime.open_checkpoints import OpenCheckpoint, is_called_by_checkpoint, is_checkpoints_hook

T = TypeVar("T")


class _Replaying(threading.local):
    results: Iterator[Any] | None = None
    outer_hooks = 0  # how many were in force when it began


_replaying = _Replaying()


def wrap_open_recomputations(wrapper: Callable[..., Any], needed_by: str | None) -> None:
    """Open checkpoints will recompute as `wrapper(function, *args)`. The first wrapper stays."""
    for owner, attribute in _open_checkpoints(needed_by):
        if not hasattr(owner, "wrapped_by_hybrid"):
            owner.wrapped_by_hybrid = True
            setattr(owner, attribute, functools.partial(wrapper, getattr(owner, attribute)))


def unseen() -> contextlib.AbstractContextManager[Any]:
    """Open checkpoints do not count the tensors that autograd saves inside this block."""
    if torch.is_grad_enabled() and private.may_be_in_checkpoint() and not private.under_transform():
        return torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    return contextlib.nullcontext()


def once(function: Callable[[], T], name: str) -> T:
    """`function()`, for one with side effects: a checkpoint's recomputation gets the first result again."""
    result: Any
    if _replaying.results is not None:
        if (result := next(_replaying.results, None)) is None:
            raise RuntimeError(f"a checkpoint's recomputation called {name} more often than its forward pass did")
    elif private.current_backward() != -1:
        raise RuntimeError(
            f"{name} cannot run in a backward pass, except under torch's own checkpoints: recomputed from its new"
            " state, it would give wrong gradients. Call it outside the code that is recomputed"
        )
    else:
        result = function()
    for results in _recorded_results(name):
        results.append(result)
    return result


def forbid_recomputation(name: str, remedy: str) -> None:
    """Raises when a checkpoint comes to recompute the call that is now being made."""
    if _replaying.results is not None:
        raise RuntimeError(f"a checkpoint would run {name} again from its new state, for wrong gradients: {remedy}")
    _recorded_results(name)


def _recorded_results(name: str) -> list[list[Any]]:
    """A list for each open checkpoint, which its recomputation will replay."""
    found = []
    for owner, attribute in _open_checkpoints(name) if private.may_be_in_checkpoint() else ():
        if not hasattr(owner, "results_for_hybrid"):
            owner.results_for_hybrid = []
            setattr(owner, attribute, functools.partial(_replay, owner.results_for_hybrid, getattr(owner, attribute)))
        found.append(owner.results_for_hybrid)
    return found


def _replay(results: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _replaying.results, _replaying.outer_hooks
    _replaying.results, _replaying.outer_hooks = iter(results), len(private.packing_hooks())
    try:
        return function(*args, **kwargs)
    finally:
        _replaying.results, _replaying.outer_hooks = outer


def _open_checkpoints(needed_by: str | None) -> Iterable[OpenCheckpoint]:
    """Those outside a replay are left out: they have recorded this call already."""
    if not (private.is_in_use("checkpoint_finder") or _is_in_checkpoint()):
        return ()
    if find := private.checkpoint_finder:
        return find(_replaying.outer_hooks, until=_replay.__code__)
    if needed_by:
        raise RuntimeError(
            f"{needed_by} cannot reach a checkpoint's recomputation in torch {torch.__version__}, so it cannot be used "
            f"with one ({probes.failures['checkpoint_finder']})"
        )
    return ()


def _is_in_checkpoint() -> bool:
    """Slow, but not misled by other hooks and autograd Functions. Wrappers of modules leave a hook and no frame."""
    return is_called_by_checkpoint() or any(map(is_checkpoints_hook, private.packing_hooks()))
