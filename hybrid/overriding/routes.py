"""From a call of torch's to a kernel of ours, or back to torch's.

All of this runs where torch's own kernel would: below autograd, autocast, torch.func and dispatch modes. So a route
runs a bare plan, and not the op, which would do their work a second time.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from hybrid.core import choice as choices
from hybrid.core import planning, recording
from hybrid.core.dispatch import BackendNotSupported
from hybrid.core.op import Op
from hybrid.core.plans import Plan, PlanCache, layout_of
from hybrid.overriding.thresholds import THRESHOLDS
from hybrid.runtime import private
from hybrid.runtime.tensors import PLAIN_TENSORS, tensor_obstacle, tensors_in

Kernel = Callable[..., Any]
Attempt = Callable[..., Any]  # takes the arguments of torch's operator, and returns None to decline
Wrapper = Callable[[Kernel], Kernel]  # from torch's kernel to the one that is registered over it

_HAS_NAMED_TENSORS = hasattr(Tensor, "has_names")  # only torch's kernels pass the names on


class _Inside(threading.local):
    """Checks, planners and users' kernels call torch's ops, and those stay torch's."""

    route = False


_inside = _Inside()


def _in_forward_mode(x: Tensor) -> bool:
    """The dispatcher asks each tensor for its tangent, which torch may refuse to answer below autograd."""
    if private.forward_mode:
        return bool(private.forward_mode._current_level >= 0)
    try:
        return forward_ad.unpack_dual(x).primal is not x
    except RuntimeError:
        return True


def if_large(threshold: str, attempt: Attempt, position: int = 0) -> Wrapper:
    """Tries `attempt` where the argument at `position` is large. Every small call pays for what `kernel` does.

    Subclasses are left alone, since they would see even a look at their size, and may refuse it.
    """

    def wrap(by_torch: Kernel) -> Kernel:
        least = THRESHOLDS[threshold].least

        def kernel(*args: Any, **options: Any) -> Any:
            x = args[position]
            if type(x) not in PLAIN_TENSORS or x.nbytes < least or has_torch_function(args):
                return by_torch(*args, **options)
            out = attempt(*args, **options)
            return by_torch(*args, **options) if out is None else out

        return kernel

    return wrap


class Route:
    """Runs `op` on a kernel where the arguments, all by position, `fit` and the dispatcher picks one. Else gives None.

    `gradient_of` names the op whose backward pass this is.
    """

    def __init__(self, op: Op, fits: Callable[..., bool], gradient_of: str | None = None) -> None:
        self.op, self._fits, self._gradient_of = op, fits, gradient_of
        self._plans = PlanCache((op.module, op.name))

    def __call__(self, *args: Any) -> Any:
        if _inside.route or torch.are_deterministic_algorithms_enabled():
            return None
        layout = layout_of(args, self.op.varying_positions)
        if layout is None or (_HAS_NAMED_TENSORS and any(each.has_names() for each in tensors_in(args))):  # type: ignore[attr-defined]
            return None
        if _in_forward_mode(args[0]):
            return None
        choice = choices.state.choice and choices.current()
        key = choice, os.environ.get(choices.VARIABLE), layout
        _inside.route = True
        try:
            if (plan := self._plans.get(key, False)) is False:
                plan = self._plans.keep(key, self._plan_if_worthwhile(args, choice))
            out = plan and plan.run(*args)
        except torch.OutOfMemoryError:  # torch's kernel may need less
            return None
        finally:
            _inside.route = False
        if plan and recording.open_records:
            recording.note(self.op.name, plan.label)
            if self._gradient_of:
                recording.note_backward(self._gradient_of)
        return out

    def _plan_if_worthwhile(self, args: Sequence[Any], choice: str) -> Plan | None:
        request = choices.request(choice, self._gradient_of or self.op.name)
        if request and request.backend == "torch":
            return None
        if any(map(tensor_obstacle, tensors_in(args))) or not self._is_valid(args) or not self._fits(*args):
            return None
        try:
            # What one of our own ops prefers for its steps says nothing about the torch ops between them.
            return self.plan(args, "" if request and not request.forced else choice)
        except BackendNotSupported:
            return None

    def _is_valid(self, args: Sequence[Any]) -> bool:
        """If not, the error is torch's to raise."""
        try:
            if self.op.check:
                self.op.check(*args)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return False
        return True

    def plan(self, args: Sequence[Any], choice: str) -> Plan | None:
        plan = planning.best_plan(self.op, args, choice, gradient=False)
        return None if plan.transparent or plan.label.startswith("torch") else plan


def is_last(dim: int, x: Tensor) -> bool:
    return x.dim() > 0 and dim in (-1, x.dim() - 1)
