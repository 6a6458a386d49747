"""What an optimizer does for 16-bit parameters, and how their float32 state gets through `load_state_dict`."""

import warnings
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hybrid.optim.rounding import NARROW

MASTER = "master_weight"
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@dataclass(frozen=True)
class Precision:
    rounding: str = "nearest"
    master_weights: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rounding not in ("nearest", "stochastic"):
            raise ValueError(f"rounding must be 'nearest' or 'stochastic', not {self.rounding!r}")
        if not isinstance(self.master_weights, bool):
            raise ValueError(f"master_weights must be True or False, not {self.master_weights!r}")
        if isinstance(self.seed, bool) or not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be an integer, not {self.seed!r}")

    def seeds(self, positions: Iterable[int], shard: tuple[int, ...]) -> list[int]:
        """Of the parameters at `positions` in the optimizer. Ranks that hold copies of a shard must agree on them."""
        first = zlib.crc32(" ".join(map(str, (self.seed, *shard))).encode())
        return list(map(first.__add__, positions))


@dataclass
class _Uncast:
    """torch casts each tensor that it finds in a state dict to its parameter's dtype. It passes over this."""

    tensor: Tensor


def protected(state_dict: dict[str, Any], master_weights: bool) -> dict[str, Any]:
    """The state dict to give to torch. `restore` must then see the state that torch makes of it."""
    states = dict(state_dict["state"])
    keys = [key for key in chain(*(group["params"] for group in state_dict["param_groups"])) if key in states]
    if not master_weights and any(MASTER in states[key] for key in keys):
        warnings.warn(
            "AdamW drops the state dict's master weights; pass master_weights=True to keep them", stacklevel=2
        )
    for key in keys:
        state = states[key] = dict(states[key])
        if master_weights:
            state.update({name: _Uncast(state[name]) for name in (*MOMENTS, MASTER) if name in state})
        else:
            state.pop(MASTER, None)
    return {**state_dict, "state": states}


def restore(states: dict[Any, Any]) -> None:
    for param, state in states.items():
        if not isinstance(param, Tensor):
            continue
        narrow = param.dtype in NARROW
        for name in [name for name, value in state.items() if isinstance(value, _Uncast)]:
            if narrow or name != MASTER:
                state[name] = state[name].tensor.to(param.device, torch.float32 if narrow else param.dtype)
            else:
                del state[name]
