"""Finds the checkpoints of torch.utils.checkpoint that are being recorded, for which torch has no public way."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as torch_checkpoint

from hybrid.runtime.probes import expect, part


class OpenCheckpoint(NamedTuple):
    owner: Any
    attribute: str  # of `owner`: the function that it will recompute with


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _torchs_frames(until: CodeType | None = None) -> list[FrameType]:
    """One loop without calls, since a forced op inside any autograd Function comes here."""
    found, torchs = [], torch_checkpoint.__name__
    frame: FrameType | None = sys._getframe(1)
    while frame and (until is None or frame.f_code is not until):
        if frame.f_globals.get("__name__") == torchs:
            found.append(frame)
        frame = frame.f_back
    return found


def _plain_current_backward() -> int:
    return 0 if any(frame.f_code.co_name in ("backward", "unpack_hook") for frame in _frames()) else -1


@part(plain=_plain_current_backward, only_for_speed=False)
def _current_backward() -> Callable[[], int]:
    """The number of the backward pass that this thread is in, or -1."""
    expect(torch._C._current_graph_task_id() == -1, "gives -1 outside a backward pass")
    return torch._C._current_graph_task_id


def is_called_by_checkpoint() -> bool:
    return bool(_torchs_frames())


def is_checkpoints_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == torch_checkpoint.__name__


@part(plain=is_called_by_checkpoint, only_for_speed=False)
def _may_be_in_checkpoint() -> Callable[[], bool]:
    """A cheap test. One kind of checkpoint records through hooks, the other inside an autograd Function."""
    top_hooks, forward_gradients = torch._C._autograd._top_saved_tensors_default_hooks, torch._C._is_fwd_grad_enabled

    def test() -> bool:
        return top_hooks(False) is not None or not (forward_gradients() or torch.is_inference_mode_enabled())

    # These two stand in for torch's checkpoint, which imports torch._dynamo.
    class Testing(torch.autograd.Function):
        forward = staticmethod(lambda ctx: test())  # type: ignore[assignment]

    with saved_tensors_hooks(_unchanged, _unchanged):
        under_hooks = test()
    expect(under_hooks and Testing.apply() and not test(), "sees both kinds of checkpoint")
    return test


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _hooks_in_force() -> list[Any]:
    """torch shows only the top of their stack, so this takes it apart and puts it back."""
    autograd = torch._C._autograd
    pop, push = autograd._pop_saved_tensors_default_hooks, autograd._push_saved_tensors_default_hooks
    pairs: list[Any] = []
    try:
        while (pair := autograd._top_saved_tensors_default_hooks(False)) is not None:
            pop()
            pairs.insert(0, pair)
    finally:
        for pair in pairs:
            push(*pair)
    return [pack for pack, _ in pairs]


@part(plain=list, only_for_speed=False)
def _packing_hooks() -> Callable[[], list[Any]]:
    """The hooks that pack saved tensors, outermost first."""
    with saved_tensors_hooks(_unchanged, _unchanged), saved_tensors_hooks(torch.detach, _unchanged):
        expect(_hooks_in_force() == _hooks_in_force() == [_unchanged, torch.detach], "lists the hooks in force")
    return _hooks_in_force


def _checkpoint(inside: Callable[[], object], reentrant: bool) -> torch.Tensor:
    def function(x: torch.Tensor) -> torch.Tensor:
        inside()
        return x * x

    x = torch.ones((), device="cpu", requires_grad=True)
    return torch_checkpoint.checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False)


def _find(outer_hooks: int = 0, until: CodeType | None = None) -> Iterator[OpenCheckpoint]:
    """Leaves out the first `outer_hooks`, and the frames from the one that runs `until` outwards."""
    for hook in filter(is_checkpoints_hook, _hooks_in_force()[outer_hooks:]):
        held = (cell.cell_contents for cell in hook.__closure__ or ())
        yield from (OpenCheckpoint(each, "recompute_fn") for each in held if hasattr(each, "recompute_fn"))
    for frame in _torchs_frames(until):
        if frame.f_code.co_name == "forward":
            yield OpenCheckpoint(frame.f_locals[frame.f_code.co_varnames[0]], "run_function")


@part(plain=None, only_for_speed=False)
def _checkpoint_finder() -> Callable[..., Iterator[OpenCheckpoint]]:
    """This probe runs torch's checkpoint, so ask for it only where one is open."""
    recomputed = []

    def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recomputed.append(True)
        return function(*args, **kwargs)

    def intercept() -> None:
        for owner, attribute in _find():
            setattr(owner, attribute, functools.partial(recompute, getattr(owner, attribute)))

    for reentrant in (False, True):
        recomputed.clear()
        _checkpoint(intercept, reentrant).backward()
        expect(recomputed, "recomputes with the function that hybrid finds")
    return _find
