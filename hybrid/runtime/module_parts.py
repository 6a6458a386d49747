"""The private names by which torch calls into modules and optimizers."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hybrid.runtime.probes import expect, part

_EXTRA_STATE = "_extra_state"  # the key of `get_extra_state` in a state dict


def writable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it if it was made in inference mode: outside that, torch refuses to write to it."""
    with torch.inference_mode(False):
        return tensor.clone() if tensor.is_inference() else tensor


class StateHolder(torch.nn.Module):
    """A module whose `state` moves and is saved as a buffer is, but is not one, and keeps its dtype and content."""

    kind: ClassVar[str] = "module"  # for messages
    state: Tensor

    def _check_loaded(self, state: Any) -> None:
        """A subclass raises ValueError here if an entry of a state dict must not become `state`."""

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `type` would convert the bytes and `to_empty` would lose them, so only the place is taken from `convert`.
        example = convert(self.state.new_zeros(1))
        with torch.inference_mode(False):
            self.state = self.state.to(example.device)
        if example.is_shared():
            self.state.share_memory_()
        return self

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self.state = writable(self.state)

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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        key, (_, missing, _, errors) = prefix + ("state" if prefix + "state" in state_dict else _EXTRA_STATE), args
        super()._load_from_state_dict({k: v for k, v in state_dict.items() if k != key}, prefix, metadata, *args)
        if key not in state_dict:
            missing.append(key)
            return
        given = state_dict[key]
        try:
            self._check_loaded(given)
        except ValueError as error:
            errors.append(f"{key} does not suit this {self.kind}: {error}")
            return
        self.state = given if metadata.get("assign_to_params_buffers") else self.state.copy_(given)


@part(plain=False, only_for_speed=False)
def _state_holders_work() -> bool:
    """Torch has no public way to move a tensor that is neither a parameter nor a buffer."""
    holder = StateHolder()
    holder.state = torch.zeros(1, device="cpu")
    outer = torch.nn.Sequential(holder)
    expect(list(outer.state_dict()) == [f"0.{_EXTRA_STATE}"], "saves a module's extra state under that name")
    outer.load_state_dict({f"0.{_EXTRA_STATE}": holder.state + 1})
    expect(holder.state.item() == 1, "lets a module load its own entries")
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
