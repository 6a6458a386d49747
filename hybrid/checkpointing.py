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
_backward_pass_id = torch._C._current_graph_task_id

_TORCH_CHECKPOINT = "torch.utils.checkpoint"

T = TypeVar("T")


class _Replaying(threading.local):
    results: Iterator[Any] | None = None


_replaying = _Replaying()


def may_be_recording() -> bool:
    """A cheap test. One kind of checkpoint records through hooks, the other inside an autograd Function."""
    if _saved_tensor_hooks(False) is not None:
        return True
    return not (_forward_gradients_enabled() or torch.is_inference_mode_enabled())


def wrap_open_recomputations(wrapper: Callable[..., Any]) -> None:
    """Checkpoints on the call stack will recompute as `wrapper(function, *args)`. The first wrapper stays."""
    for owner, attribute in _open_checkpoints():
        if not hasattr(owner, "wrapped_by_hybrid"):
            owner.wrapped_by_hybrid = True
            setattr(owner, attribute, functools.partial(wrapper, getattr(owner, attribute)))


def refuse_recomputation(name: str, remedy: str) -> None:
    """For a stateful module. Only a recomputation runs a forward pass within a backward one."""
    if not torch.compiler.is_dynamo_compiling() and _backward_pass_id() != -1:
        raise RuntimeError(
            f"{name} is being recomputed in a backward pass, from a state that its first run has changed, so the"
            f" gradients would be wrong: {remedy}"
        )


def once(function: Callable[[], T], name: str) -> T:
    """`function()`, for one with side effects: a checkpoint's recomputation gets the first result again."""
    result: Any
    if _replaying.results is None:
        refuse_recomputation(name, "use torch.utils.checkpoint, or call it outside the code that is recomputed")
        result = function()
    elif (result := next(_replaying.results, None)) is None:
        raise RuntimeError(f"a checkpoint's recomputation called {name} more often than its forward pass did")
    for owner, attribute in _open_checkpoints() if may_be_recording() else ():
        if not hasattr(owner, "results_for_hybrid"):
            owner.results_for_hybrid = []
            setattr(owner, attribute, functools.partial(_replay, owner.results_for_hybrid, getattr(owner, attribute)))
        owner.results_for_hybrid.append(result)
    return result


def _replay(results: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, _replaying.results = _replaying.results, iter(results)
    try:
        return function(*args, **kwargs)
    finally:
        _replaying.results = outer


def _open_checkpoints() -> Iterator[tuple[Any, str]]:
    """Each checkpoint that is being recorded, as an object and the name of the function that it will recompute with."""
    if innermost := _saving_checkpoint():  # torch.distributed's composable one is not on the stack
        yield innermost, "recompute_fn"
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _replay.__code__:  # those further out have recorded this call already
        found = frame.f_globals.get("__name__") == _TORCH_CHECKPOINT and _recomputation(frame)
        if found and found[0] is not innermost:
            yield found
        frame = frame.f_back


def _saving_checkpoint() -> Any:
    """The record of the checkpoint whose hook now takes the saved tensors, if one does."""
    hooks = _saved_tensor_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != _TORCH_CHECKPOINT:
        return None
    held = (cell.cell_contents for cell in hooks[0].__closure__ or ())
    return next((each for each in held if hasattr(each, "recompute_fn")), None)


def _recomputation(frame: FrameType) -> tuple[Any, str] | None:
    if frame.f_code.co_name == "forward":
        context = frame.f_locals.get("ctx")
        return (context, "run_function") if hasattr(context, "run_function") else None
    generator = getattr(frame.f_locals.get("gen"), "gi_frame", None)
    record = generator and generator.f_locals.get("new_frame")
    return (record, "recompute_fn") if hasattr(record, "recompute_fn") else None
