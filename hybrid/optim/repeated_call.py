"""Calls an op on long lists of tensors, step after step."""

import os
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import plain_call, recording
from hybrid.core.op import Op
from hybrid.core.plans import PlanCache
from hybrid.runtime import private


class RepeatedCall:
    """Keeps one plan, and with it one table of addresses. For use without autograd.

    The op's own look-up describes each tensor in Python, which for a model's worth takes longer than the kernels.
    Here torch.compile's guard compares them all at once. It ignores alignment, so the op's plans must too.
    """

    def __init__(self, op: Op) -> None:
        self._op, self._plans = op, PlanCache((op.module, op.name), most=1)

    def __call__(self, *args: Any) -> Any:
        if private.under_dispatch_mode() or not private.tensor_guard:
            return self._op(*args)
        choice = choices.current()
        form: list[Any] = [choice, os.environ.get(choices.VARIABLE)]
        tensors: list[torch.Tensor] = []
        for value in args:
            if type(value) is list:
                tensors += value
                form.append(len(value))
            else:
                tensors += [value] if isinstance(value, torch.Tensor) else []
                form.append(value if type(value) is bool else type(value))
        plan, guard = self._plans.get(key := tuple(form), (None, None))
        if plan and guard(*tensors):
            if recording.open_records:
                recording.note(self._op.name, plan.label)
            return plan.run(*args)
        out, plan = plain_call.first_call(self._op, args, choice)
        if plan.label != "torch":
            self._plans.keep(key, (plan, private.tensor_guard(tensors)))
        return out
