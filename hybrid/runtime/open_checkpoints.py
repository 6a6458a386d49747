"""Finds the checkpoints of torch.utils.checkpoint that are being recorded, for which torch has no public way."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint as torch_checkpoint

from hybrid.runtime.probes import expect, part


class OpenCheckpoint(NamedTuple):
    owner: Any
    attribute: str  # of `owner`: the function that it will recompute with


def _frames(until: CodeType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not until:
        yield frame
        frame = frame.f_back


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == torch_checkpoint.__name__


def _plain_current_backward() -> int:
    return 0 if any(frame.f_code.co_name in ("backward", "unpack_hook") for frame in _frames()) else -1


@part(plain=_plain_current_backward, only_for_speed=False)
def _current_backward() -> Callable[[], int]:
    """The number of the backward pass that this thread is in, or -1."""
    expect(torch._C._current_graph_task_id() == -1, "gives -1 outside a backward pass")
    return torch._C._current_graph_task_id


def is_called_by_checkpoint() -> bool:
    return any(map(_is_torchs, _frames()))


@part(plain=is_called_by_checkpoint, only_for_speed=False)
def _may_be_in_checkpoint() -> Callable[[], bool]:
    """A cheap test. One kind of checkpoint records through hooks, the other inside an autograd Function."""
    top_hooks, forward_gradients = torch._C._autograd._top_saved_tensors_default_hooks, torch._C._is_fwd_grad_enabled

    def test() -> bool:
        return top_hooks(False) is not None or not (forward_gradients() or torch.is_inference_mode_enabled())

    seen: list[bool] = []
    for reentrant in (False, True):
        _checkpoint(lambda: seen.append(test()), reentrant)
    expect(all(seen) and not test(), "sees both kinds of checkpoint")
    return test


def _checkpoint(inside: Callable[[], object], reentrant: bool) -> torch.Tensor:
    def function(x: torch.Tensor) -> torch.Tensor:
        inside()
        return x * x

    x = torch.ones((), device="cpu", requires_grad=True)
    run = inspect.unwrap(torch_checkpoint.checkpoint)  # its decorator would import torch._dynamo
    return run(function, x, use_reentrant=reentrant, preserve_rng_state=False)


class Finder:
    def packing_hooks(self) -> list[Any]:
        """Outermost first. torch shows only the top of their stack, so this takes it apart and puts it back."""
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

    def find(self, outer_hooks: int = 0, until: CodeType | None = None) -> Iterator[OpenCheckpoint]:
        """Leaves out the first `outer_hooks`, and the frames from the one that runs `until` outwards."""
        for hook in self.packing_hooks()[outer_hooks:]:
            if getattr(hook, "__module__", None) == torch_checkpoint.__name__:
                held = (cell.cell_contents for cell in hook.__closure__ or ())
                yield from (OpenCheckpoint(each, "recompute_fn") for each in held if hasattr(each, "recompute_fn"))
        for frame in _frames(until):
            if frame.f_code.co_name == "forward" and _is_torchs(frame):
                yield OpenCheckpoint(frame.f_locals[frame.f_code.co_varnames[0]], "run_function")


@part(plain=None, only_for_speed=False)
def _checkpoint_finder() -> Finder:
    finder, recomputed = Finder(), []

    def recompute(function: Callable[..., Any], *args: Any) -> Any:
        recomputed.append(True)
        return function(*args)

    def intercept() -> None:
        for owner, attribute in finder.find():
            setattr(owner, attribute, functools.partial(recompute, getattr(owner, attribute)))

    for reentrant in (False, True):
        recomputed.clear()
        _checkpoint(intercept, reentrant).backward()
        expect(recomputed, "recomputes with the function that hybrid finds")
    return finder
