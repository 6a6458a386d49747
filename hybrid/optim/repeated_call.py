"""Calls an op on long lists of tensors, step after step.

The op's own look-up describes each tensor in Python, which for a model's worth takes longer than the kernels. Here a
`Roster` has vouched for the lists. It ignores alignment, so the op's kernels must too.
"""

import functools
import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from hybrid.core import choice as choices
from hybrid.core import plain_call, planning, recording, registry
from hybrid.core.op import Op
from hybrid.core.plans import PlanCache, layout_of
from hybrid.optim import ops, reference
from hybrid.optim.ops import Lists, adamw_, global_norm
from hybrid.optim.roster import Selection
from hybrid.runtime import private, probes

_KERNEL, _REFERENCE, _OTHER = "triton", "torch", ""


class _RepeatedCall:
    """For one kind of tensors. The dispatcher is asked once, whichever of them take part. For use without autograd."""

    def __init__(self, op: Op, entry: str) -> None:
        self._op, self._entry = op, entry
        self._backends, self._latest = PlanCache((op.module, op.name), most=16), PlanCache((op.module, op.name), most=1)

    def _backend(self, args: Sequence[Any], rest: Sequence[Any]) -> tuple[str, Any]:
        """What serves the call, and the key that says so. `_OTHER` stands for whatever only the op itself can run."""
        op, choice = self._op, choices.current()
        if private.under_dispatch_mode() and (args[0][0].is_cuda or choices.request(choice, op.name)):
            return _OTHER, None
        layout = layout_of(rest, range(len(rest)))
        if (backend := self._backends.get(key := (choice, os.environ.get(choices.VARIABLE), layout))) is None:
            plain_call.check_memory(op, args)
            label = planning.make_plan(op, args, choice).label
            probes.warn_once()
            own = {(_KERNEL, self._entry), (_REFERENCE, "reference")}
            served_by = {
                (each.label, each.entry_point) for each in registry.list(op.module, op.name) if each.label == label
            }
            backend = label if served_by <= own else _OTHER
            if layout is not None:
                self._backends.keep(key, backend)
        return backend, key

    def _note(self, backend: str) -> None:
        if recording.open_records:
            recording.note(self._op.name, backend)


class Norm(_RepeatedCall):
    def __init__(self) -> None:
        super().__init__(global_norm, ops.NORM_ENTRY)

    def __call__(self, batches: list[tuple[Selection, Lists]], grad_scale: Tensor | None) -> Tensor:
        grads: list[Tensor] = []
        irregular: list[int] = []
        for selection, lists in batches:
            irregular += [len(grads) + at for at in selection.irregular]
            grads += lists.grads
        backend, key = self._backend([grads, grad_scale], [grad_scale])
        if backend != _KERNEL:
            plain_call.check_memory(global_norm, (grads, grad_scale))
            return global_norm(grads, grad_scale)
        key = key, *(selection for selection, _ in batches)
        run = self._latest.get(key) or self._latest.keep(key, ops.plan_norm(grads, grad_scale, irregular))
        norm = run(grads, grad_scale)
        self._note(backend)
        return norm


class Update(_RepeatedCall):
    def __init__(self) -> None:
        super().__init__(adamw_, ops.UPDATE_ENTRY)

    def stage(
        self, selection: Selection, lists: Lists, rest: Sequence[Any], scratch: reference.Scratch
    ) -> Callable[[], object]:
        """Checks and allocates, and returns the function that then writes. `rest` are the op's other arguments."""
        backend, key = self._backend(args := lists.around(rest), rest)
        if backend != _KERNEL:
            plain_call.check_memory(adamw_, args)
            ops.check_update(*args)
            if backend == _OTHER:
                return functools.partial(adamw_, *args)
            write = reference.stage_update(scratch, *args)
        else:
            key = key, selection
            stage = self._latest.get(key) or self._latest.keep(key, ops.plan_stages(args, selection.irregular))
            write = stage(*args)
        params, _, *state = lists.rows()
        written = list(chain(params, *state))

        def update() -> None:
            write()
            if backend == _KERNEL:
                private.increment_versions(written)
            self._note(backend)

        return update
