"""A short way through autograd, for repeated calls of an op whose backward pass is one call of another op.

On small tensors, what gradients.py works out for each call takes longer than the kernels. Here it is worked out once,
for one layout of the arguments and of the gradient. Anything else still goes to gradients.py.
"""

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hybrid.core import gradients, planning, recording
from hybrid.core.declaration import Declaration
from hybrid.core.plans import Plan, PlanCache
from hybrid.runtime import private
from hybrid.runtime.generated import execute
from hybrid.runtime.tensors import LOW_ADDRESS, tensor_obstacle

PATIENCE = 64  # backward passes before the replay is written: a layout that seldom comes up would not repay that


class OneCall(NamedTuple):
    """`op(*args)` gives the gradients of the arguments at `positions`. Its tensors are the gradient and saved ones."""

    op: Declaration
    args: tuple[Any, ...]
    positions: Sequence[int]


# By op, a function with the parameters of its `backward`. The op has one result, and saves all of its tensors.
BACKWARD_CALLS: dict[Declaration, Callable[..., OneCall]] = {}

_REPLAY = """
def replay({tensors}):
    if (
        _guard({tensors}){in_memory} and not ({addresses}) & 15
        and not _gradients_enabled() and not _records and _forward_mode._current_level < 0
    ):
        {results} = _run({args})
        return None, {gradients}
"""


def _replay_of(call: OneCall, plan: Plan, tensors: Sequence[Tensor], needed: Sequence[bool]) -> Callable[..., Any]:
    """A function of tensors like these, which returns what the node does. For others it returns None."""
    names = {id(tensor): f"t{at}" for at, tensor in enumerate(tensors)}
    code = _REPLAY.format(
        tensors=", ".join(names.values()),
        in_memory="".join(f" and (p{at} := t{at}.data_ptr()) > {LOW_ADDRESS}" for at in range(len(tensors))),
        addresses=" | ".join(f"p{at}" for at in range(len(tensors))),
        results=", ".join(f"g{position}" for position in call.positions),
        args=", ".join(names.get(id(value), f"c{at}") for at, value in enumerate(call.args)),
        gradients=", ".join(f"g{at}" if wanted else "None" for at, wanted in enumerate(needed)),
    )
    scope = {f"c{at}": value for at, value in enumerate(call.args) if id(value) not in names}
    scope |= {"_guard": private.tensor_guard(tensors), "_run": plan.run, "_records": recording.open_records}
    scope |= {"_gradients_enabled": torch.is_grad_enabled, "_forward_mode": private.forward_mode}
    return execute(code, "replay", scope)["replay"]


def _is_ordinary(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() or private.under_dispatch_mode() or private.under_transform():
        return False
    is_plain = not any(tensor_obstacle(each) or each.data_ptr() % 16 for each in tensors)
    return is_plain and len({*map(id, tensors)}) == len(tensors)


class Repeats:
    """The calls that run `plan` on tensors laid out like those of `example`, and on equal constants."""

    def __init__(self, op: Declaration, plan: Plan, example: Sequence[Any]) -> None:
        self.run, self._choice = plan.run, plan.backward_choice
        self._context = SimpleNamespace(save_for_backward=lambda *tensors: None)
        gradients.save(self._context, op, example, None)
        first, *others = self._context.positions
        self.tensors_of = operator.itemgetter(first, *others) if others else lambda args: (args[first],)
        self._start_over()

    def _start_over(self) -> None:
        self.replay: Callable[..., Any] = lambda *tensors: None
        self._passes = 0

    def backward(self, grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> list[Any]:
        found = gradients.backward(self._context, (*saved, None), [grad], needed, self._choice)
        if not is_dynamo_compiling():
            self._passes += 1
            if not self._passes % PATIENCE and _is_ordinary([grad, *saved]):
                self._write_replay(grad, saved, needed)
        return found

    def _write_replay(self, grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> None:
        args = self._context.args[:]
        for position, tensor in zip(self._context.positions, saved, strict=True):
            args[position] = tensor
        call = BACKWARD_CALLS[self._context.op](grad, None, *args, needed=needed)
        plan = planning.best_plan(call.op, call.args, self._choice, gradient=False)
        if not plan.transparent:
            self.replay = _replay_of(call, plan, [grad, *saved], needed)
            self._watch = PlanCache((call.op.module, call.op.name))  # is cleared when that op's kernels change
            self._watch.on_clear = self._start_over


class RepeatedHybridOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, repeats: Repeats, *args: Any) -> Any:
        ctx.repeats = repeats
        ctx.save_for_backward(*repeats.tensors_of(args))
        return repeats.run(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        repeats, saved = ctx.repeats, ctx.saved_tensors
        replayed = None if is_dynamo_compiling() else repeats.replay(grad, *saved)  # compiled autograd traces this
        return replayed or (None, *repeats.backward(grad, saved, ctx.needs_input_grad[1:]))
