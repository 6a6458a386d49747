"""Carries state into the recomputation of torch.utils.checkpoint, which restores only its own (RNG, autocast)."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_gradients_enabled = torch._C._is_fwd_grad_enabled
current_backward = torch._C._current_graph_task_id  # -1 outside a backward pass

_TORCH_CHECKPOINT = "torch.utils.checkpoint"

T = TypeVar("T")


class _Replaying(threading.local):
    results: Iterator[Any] | None = None
    outer_hooks = 0  # how many were in force when it began


_replaying = _Replaying()


def may_be_recording() -> bool:
    """A cheap test. One kind of checkpoint records through hooks, the other inside an autograd Function."""
    if _saved_tensor_hooks(False) is not None:
        return True
    return not (_forward_gradients_enabled() or torch.is_inference_mode_enabled())


def wrap_open_recomputations(wrapper: Callable[..., Any]) -> None:
    """Open checkpoints will recompute as `wrapper(function, *args)`. The first wrapper stays."""
    for owner, attribute in _open_checkpoints():
        if not hasattr(owner, "wrapped_by_hybrid"):
            owner.wrapped_by_hybrid = True
            setattr(owner, attribute, functools.partial(wrapper, getattr(owner, attribute)))


def once(function: Callable[[], T], name: str) -> T:
    """`function()`, for one with side effects: a checkpoint's recomputation gets the first result again."""
    result: Any
    if _replaying.results is not None:
        if (result := next(_replaying.results, None)) is None:
            raise RuntimeError(f"a checkpoint's recomputation called {name} more often than its forward pass did")
    elif current_backward() != -1:
        raise RuntimeError(
            f"{name} cannot run in a backward pass, except under torch's own checkpoints: recomputed from its new"
            " state, it would give wrong gradients. Call it outside the code that is recomputed"
        )
    else:
        result = function()
    for results in _recorded_results():
        results.append(result)
    return result


def forbid_recomputation(name: str, remedy: str) -> None:
    """Raises when a checkpoint comes to recompute the call that is now being made."""
    if _replaying.results is not None:
        raise RuntimeError(f"a checkpoint would run {name} again from its new state, for wrong gradients: {remedy}")
    _recorded_results()


def _recorded_results() -> list[list[Any]]:
    """A list for each open checkpoint, which its recomputation will replay."""
    found = []
    for owner, attribute in _open_checkpoints() if may_be_recording() else ():
        if not hasattr(owner, "results_for_hybrid"):
            owner.results_for_hybrid = []
            setattr(owner, attribute, functools.partial(_replay, owner.results_for_hybrid, getattr(owner, attribute)))
        found.append(owner.results_for_hybrid)
    return found


def _replay(results: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _replaying.results, _replaying.outer_hooks
    _replaying.results, _replaying.outer_hooks = iter(results), len(_packing_hooks())
    try:
        return function(*args, **kwargs)
    finally:
        _replaying.results, _replaying.outer_hooks = outer


def _open_checkpoints() -> Iterator[tuple[Any, str]]:
    """Each checkpoint that is being recorded, as an object and the name of the function that it will recompute with.

    Those outside a replay are left out: they have recorded this call already.
    """
    for hook in _packing_hooks()[_replaying.outer_hooks :]:
        if getattr(hook, "__module__", None) == _TORCH_CHECKPOINT:
            held = (cell.cell_contents for cell in hook.__closure__ or ())
            yield from ((record, "recompute_fn") for record in held if hasattr(record, "recompute_fn"))
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _replay.__code__:
        reentrant = frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == _TORCH_CHECKPOINT
        if reentrant and hasattr(context := frame.f_locals.get("ctx"), "run_function"):
            yield context, "run_function"
        frame = frame.f_back


def _packing_hooks() -> list[Any]:
    """Outermost first. torch shows only the top of their stack, so this takes it apart and puts it back."""
    pairs: list[Any] = []
    try:
        while (pair := _saved_tensor_hooks(False)) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            pairs.insert(0, pair)
    finally:
        for pair in pairs:
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]
