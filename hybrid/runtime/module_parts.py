"""The private names by which torch calls into modules and optimizers."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from hybrid.runtime.probes import expect, part

EXTRA_STATE = "_extra_state"  # the key of `get_extra_state` in a state dict


class StateHolder(torch.nn.Module):
    """A module whose `state` moves and is saved as a buffer is, but is not one, and keeps its dtype and content."""

    state: Tensor

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `type` would convert the bytes and `to_empty` would lose them, so only the place is taken from `convert`.
        example = convert(self.state.new_zeros(1))
        with torch.inference_mode(False):
            self.state = self.state.to(example.device)
        if example.is_shared():
            self.state.share_memory_()
        return self

    def get_extra_state(self) -> Tensor:
        """Beside parameters and buffers, this is the one entry that torch.distributed.checkpoint knows."""
        return self.state.detach()

    @property
    def _extra_state(self) -> Tensor:
        """torch.func.functional_call takes the entries of a state dict for attributes."""
        return self.state

    @_extra_state.setter
    def _extra_state(self, state: Tensor) -> None:
        self.state = state


@part(plain=False, only_for_speed=False)
def _state_holders_work() -> bool:
    """Torch has no public way to move a tensor that is neither a parameter nor a buffer."""
    holder = StateHolder()
    holder.state = torch.zeros(1, device="cpu")
    outer = torch.nn.Sequential(holder)
    expect(list(outer.state_dict()) == [f"0.{EXTRA_STATE}"], "saves a module's extra state under that name")
    outer.to("meta")
    expect(holder.state.is_meta, "lets a module move its own tensors")
    return True


@part(plain=lambda optimizer: None, only_for_speed=False)
def _take_over_unscaling() -> Callable[[object], None]:
    """Has GradScaler set an optimizer's `grad_scale` and `found_inf`. Otherwise it unscales, and waits for the GPU."""

    def take_over(optimizer: object) -> None:
        vars(optimizer)["_step_supports_amp_scaling"] = True

    class Optimizer:
        def __init__(self) -> None:
            param = torch.ones(1, dtype=torch.float32, device="cpu")
            param.grad = param.clone()
            self.param_groups = [{"params": [param]}]

        def step(self) -> list[float]:
            return [float(getattr(self, name, -1)) for name in ("grad_scale", "found_inf")]

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.ones((), dtype=torch.float32, device="cpu"))
    take_over(optimizer := Optimizer())
    found: object = scaler.step(optimizer)  # type: ignore[arg-type]
    expect(found == [4, 0], "hands GradScaler's findings to an optimizer")
    return take_over
