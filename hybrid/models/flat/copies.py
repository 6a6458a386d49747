"""The FP8 copies of a stack's weights."""

import weakref

import torch

from hybrid.models.flat.describing import Stack, Step, Unfit
from hybrid.models.flat.layer import Group
from hybrid.ops.fp8 import products, weights
from hybrid.ops.fp8.steps import DTYPES
from hybrid.runtime.module_calls import is_gathered_by_fsdp


class Copies:
    """A backbone's stacks share them. A stack that trains nothing keeps none, and neither do layers under FSDP2."""

    def __init__(self) -> None:
        self.known = weakref.WeakValueDictionary[tuple[int, tuple[int, ...]], weights.Copy]()

    def attach(self, stack: Stack) -> None:
        for index, step in enumerate(stack.steps):
            if stack.trained and stack.uses_fp8 and not (step.sharded or is_gathered_by_fsdp(step.module)):
                groups = tuple(self._with_copy(step, group) if group.fp8 else group for group in step.layer.groups)
                stack.steps[index] = step._replace(layer=step.layer._replace(groups=groups))

    def _with_copy(self, step: Step, group: Group) -> Group:
        key, own = (step.layer.salt, group.weights), [step.tensors[at] for at in group.weights]
        if (copy := self.known.get(key)) is None or not copy.fits(own):
            copy = self.known[key] = weights.Copy(own)
        return group._replace(copy=copy)

    def refresh(self, stack: Stack, device: torch.device, dtype: torch.dtype) -> None:
        """Before the layers run, and so outside their graphs."""
        if not stack.uses_fp8:
            return
        if dtype not in DTYPES:
            raise Unfit(f"FP8 does not take {dtype}")
        products.check_device(device)
        if stack.trained:
            number, accumulating = weights.current_step(stack.trained[-1]), stack.trained[-1].grad is not None
            for step in stack.steps:
                for group in step.layer.groups:
                    if group.copy:
                        group.copy.refresh([step.tensors[at] for at in group.weights], number, accumulating)
