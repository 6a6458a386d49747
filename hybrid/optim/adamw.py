"""torch's AdamW, with gradient clipping folded into the step."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from itertools import compress, count, repeat
from numbers import Real
from operator import and_, attrgetter, contains, gt, is_not, itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hybrid.optim import shards
from hybrid.optim.ops import Lists
from hybrid.optim.precision import MASTER, MOMENTS, Precision, protected, restore
from hybrid.optim.reference import Scratch
from hybrid.optim.repeated_call import Norm, Update
from hybrid.optim.roster import Roster, Selection
from hybrid.optim.rounding import NARROW
from hybrid.optim.shards import Sharding
from hybrid.runtime import private
from hybrid.runtime.devices import is_capturing
from hybrid.runtime.tensors import PLAIN_TENSORS

_PICKLE_VERSION = 2  # the first has no number, and no options for 16-bit parameters
States = dict[Tensor, dict[str, Tensor]]


class _Batch(NamedTuple):
    """The parameters of one launch."""

    group: int
    sharding: Sharding | None  # of DTensors
    selection: Selection
    lists: Lists  # of DTensors, this rank's shards


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, which with `max_grad_norm` also clips the gradients of all groups by their joint norm.

    `grad_norm` is then the last step's norm, unscaled and before clipping, on the device. The gradients themselves
    are only read. `foreach`, `fused` and `capturable` change nothing here; they travel in the state dict.

    By default, a 16-bit weight loses any update under half its spacing. `rounding="stochastic"` rounds it and its
    moments up or down at random, without bias; `seed` must be the same on all ranks. `master_weights=True` keeps all
    three in float32 instead, and leaves `rounding` nothing to do. Neither changes a wider parameter's step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        master_weights: bool = False,
        seed: int = 0,
    ) -> None:
        self._precision = Precision(rounding, master_weights, seed)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._start_afresh()
        if fused is None and not foreach and not differentiable:
            fused = True  # torch takes its mode from a state dict, and this one keeps step counts where we do
        modes: dict[str, Any] = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, fused=fused, **modes)

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real) or not limit > 0):
            raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}")
        self._max_grad_norm = None if limit is None else float(limit)

    @property
    def rounding(self) -> str:
        return self._precision.rounding

    @property
    def master_weights(self) -> bool:
        return self._precision.master_weights

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if group["differentiable"]:
            raise ValueError("differentiable=True is not supported; use torch.optim.AdamW")
        if "max_grad_norm" in group:
            raise ValueError("max_grad_norm covers all groups; pass it to AdamW, not in a parameter group")
        for name in ("rounding", "master_weights"):  # ZeroRedundancyOptimizer repeats all arguments in each group
            if name in group and group[name] != getattr(self, name):
                raise ValueError(f"{name} covers all groups; pass it to AdamW, not in a parameter group")
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        _check_decay(group)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but with `master_weights` the state of 16-bit parameters stays in float32."""
        # As the last hook, so that the user's own see the state dict as it was given.
        with self.register_load_state_dict_pre_hook(lambda _, given: protected(given, self.master_weights)):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}
        return {**super().__getstate__(), **own, "version": _PICKLE_VERSION, "precision": asdict(self._precision)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. torch's unfused AdamW keeps its step counts on the host."""
        state = dict(state)
        if (version := state.pop("version", 1)) > _PICKLE_VERSION:
            raise ValueError(f"this AdamW was pickled in format {version}, by a newer hybrid; upgrade to load it")
        if "precision" in state or not hasattr(self, "_precision"):
            self._precision = Precision(**state.pop("precision", {}))
        restore(state["state"])
        super().__setstate__(state)
        self._start_afresh()
        for param, values in self.state.items():
            if isinstance(param, Tensor) and "step" in values:
                values["step"] = values["step"].to(param.device, torch.float32)

    def _start_afresh(self) -> None:
        """Sets all that is not pickled."""
        self._rosters: dict[Any, Roster] = defaultdict(Roster)
        self._updates: dict[Any, Update] = defaultdict(Update)
        self._norms: dict[Any, Norm] = defaultdict(Norm)
        private.take_over_unscaling(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._update()
        except BaseException:
            # GradScaler removes these only after a step that returns, and would multiply its next scale by this one.
            if vars(self).pop("found_inf", None) is not None:
                vars(self).pop("grad_scale", None)
            raise
        return loss

    # Tracing could not shorten these few launches, and would start again with each new learning rate.
    @private.outside_compiled_code
    @torch.no_grad()
    def _update(self) -> None:
        """Checks and allocates for all groups before it writes to any, so that an error changes nothing."""
        new_states: States = {}
        sharded: list[Tensor] = []
        batches = [
            batch for index in range(len(self.param_groups)) for batch in self._batches(index, new_states, sharded)
        ]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = None if self.max_grad_norm is None else self._norm(batches, scale)
        if found_inf is not None and sharded:
            found_inf = shards.found_anywhere(
                found_inf, dict.fromkeys(each.sharding for each in batches if each.sharding)
            )
        # An infinite limit only measures. Over a norm that has overflowed, it would scale every gradient by NaN.
        clipped, limit = (None, None) if self.max_grad_norm == math.inf else (norm, self.max_grad_norm)
        updates, scratch = [], Scratch()
        for index, sharding, selection, lists in batches:
            group, device = self.param_groups[index], selection.kind.param.device
            numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            settings = *(_setting(number, device) for number in numbers), bool(group["maximize"])
            scaling = _on(device, clipped), limit, _on(device, scale), _on(device, found_inf)
            call = self._updates[index, sharding, selection.kind]
            updates.append(call.stage(selection, lists, (*settings, *scaling), scratch))

        for param, state in new_states.items():
            self.state[param].update(state)
        for update in updates:
            update()
        if sharded:  # a DTensor counts its versions apart from its shard
            private.increment_versions(sharded)
        self.grad_norm = norm

    def _batches(self, index: int, new_states: States, sharded: list[Tensor]) -> list[_Batch]:
        """Adds to `new_states` and `sharded`. It maps builtins, since the host's time for each parameter counts."""
        group = self.param_groups[index]
        _check_decay(group)
        grads = list(map(attrgetter("grad"), group["params"]))
        present = list(map(is_not, grads, repeat(None)))
        if self._precision.rounding == "nearest" and not self._precision.master_weights:
            return self._batches_of(index, grads, present, False, new_states, sharded)
        narrow = list(map(NARROW.__contains__, map(attrgetter("dtype"), group["params"])))
        return [
            *self._batches_of(index, grads, list(map(and_, present, narrow)), True, new_states, sharded),
            *self._batches_of(index, grads, list(map(gt, present, narrow)), False, new_states, sharded),
        ]

    def _batches_of(
        self,
        index: int,
        grads: list[Tensor],
        mask: list[bool],
        precise: bool,
        new_states: States,
        sharded: list[Tensor],
    ) -> list[_Batch]:
        """For the parameters in `mask`. If `precise`, they get master weights or stochastic rounding."""
        group = self.param_groups[index]
        if not (params := list(compress(group["params"], mask))):
            return []
        amsgrad, mastered = bool(group["amsgrad"]), precise and self.master_weights
        lists = self._lists(params, list(compress(grads, mask)), amsgrad, mastered, new_states)
        if precise and not mastered:  # positions, which become seeds once the shard is known
            first = sum(map(len, map(itemgetter("params"), self.param_groups[:index])))
            lists = lists._replace(seeds=list(compress(count(first), mask)))
        plain = set(map(type, params)).issubset(PLAIN_TENSORS)
        batches = []
        for sharding, given in [(None, lists)] if plain else shards.by_sharding(lists):
            keys = list(map(id, given.params))
            if sharding:
                sharded += given.params
            if given.seeds:
                given = given._replace(
                    seeds=self._precision.seeds(given.seeds, sharding.own_shard() if sharding else ())
                )
            split = self._rosters[index, sharding, amsgrad, precise].split(
                keys, shards.local_lists(given) if sharding else given
            )
            batches += [_Batch(index, sharding, *each) for each in split]
        return batches

    def _lists(
        self, params: list[Tensor], grads: list[Tensor], amsgrad: bool, mastered: bool, new_states: States
    ) -> Lists:
        states: list[Any] = list(map(self.state.get, params))
        if not all(states) or (mastered and not all(map(contains, states, repeat(MASTER)))):
            for at, param in enumerate(params):
                if not states[at] or (mastered and MASTER not in states[at]):
                    states[at] = new_states[param] = _completed(states[at], param, amsgrad, mastered)
        means, squares, steps = (list(map(itemgetter(name), states)) for name in ("exp_avg", "exp_avg_sq", "step"))
        maxima = list(map(itemgetter("max_exp_avg_sq"), states)) if amsgrad else None
        masters = list(map(itemgetter(MASTER), states)) if mastered else None
        return Lists(params, grads, means, squares, maxima, steps, masters)

    def _norm(self, batches: list[_Batch], scale: Tensor | None) -> Tensor:
        alike = defaultdict(list)
        for batch in batches:
            alike[batch.selection.kind.grad, batch.sharding].append((batch.selection, batch.lists))
        parts = [
            (sharding, self._norms[grad, sharding](each, _on(grad.device, scale)))
            for (grad, sharding), each in alike.items()
        ]
        if any(sharding for sharding, _ in parts):
            return shards.joint_norm(parts)
        if not (norms := [norm for _, norm in parts]):
            devices = (param.device for group in self.param_groups for param in group["params"])
            return torch.zeros((), dtype=torch.float32, device=next(devices, None))
        if len(norms) == 1:
            return norms[0]
        return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))


def _check_decay(group: dict[str, Any]) -> None:
    if not group.get("decoupled_weight_decay", True) and (
        isinstance(group["weight_decay"], Tensor) or group["weight_decay"]
    ):
        raise ValueError("decoupled_weight_decay=False is not supported with a weight_decay; use torch.optim.Adam")


def _completed(state: dict[str, Tensor] | None, param: Tensor, amsgrad: bool, mastered: bool) -> dict[str, Tensor]:
    """For a parameter that has no state yet, or one from a run without master weights."""
    if is_capturing(param.device):
        raise RuntimeError("take one step before capturing a CUDA graph: each replay would zero AdamW's state")
    names, dtype = MOMENTS if amsgrad else MOMENTS[:2], torch.float32 if mastered else param.dtype
    if state:
        state = state | {name: state[name].to(dtype) for name in names}
    else:
        state = {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
        state |= {name: torch.zeros_like(param, dtype=dtype) for name in names}
    return state | {MASTER: param.to(dtype)} if mastered else state


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")


def _setting(number: Any, device: torch.device) -> Tensor | float | None:
    if not isinstance(number, Tensor):
        return float(number)
    if not number.is_cpu or device.type == "cpu":
        return _on(device, number)
    if is_capturing(device):
        raise RuntimeError(f"a CUDA graph cannot follow a tensor lr or beta on the CPU; put it on {device}")
    return float(number)
