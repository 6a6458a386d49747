"""torch's AdamW, with gradient clipping folded into the step."""

import math
from collections import defaultdict
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hybrid.optim import shards
from hybrid.optim.ops import adamw_, global_norm
from hybrid.optim.repeated_call import RepeatedCall
from hybrid.runtime import private
from hybrid.runtime.devices import is_capturing

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Kind(NamedTuple):
    """What the parameters of one launch have in common."""

    group: int
    device: torch.device
    dtype: torch.dtype
    grad_dtype: torch.dtype
    sharding: shards.Sharding | None = None  # of DTensors


class _Batch(NamedTuple):
    params: list[Tensor]
    grads: list[Tensor]  # of DTensors, this rank's shards


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, which with `max_grad_norm` also clips the gradients of all groups by their joint norm.

    `grad_norm` is then the last step's norm, unscaled and before clipping, on the device. The gradients themselves
    are only read. `foreach`, `fused` and `capturable` change nothing here; they travel in the state dict.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` instead of syncing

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
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._forget_plans()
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if group["differentiable"]:
            raise ValueError("differentiable=True is not supported; use torch.optim.AdamW")
        if "max_grad_norm" in group:
            raise ValueError("max_grad_norm covers all groups; pass it to AdamW, not in a parameter group")
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. torch's unfused AdamW keeps its step counts on the host."""
        super().__setstate__(state)
        self._forget_plans()
        for param, values in self.state.items():
            if isinstance(param, Tensor) and "step" in values:
                values["step"] = values["step"].to(param.device, torch.float32)

    def _forget_plans(self) -> None:
        self._updates: dict[_Kind, RepeatedCall] = defaultdict(lambda: RepeatedCall(adamw_))
        self._norms: dict[Any, RepeatedCall] = defaultdict(lambda: RepeatedCall(global_norm))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # Tracing could not shorten these few launches, and would start again with each new learning rate.
    @private.outside_compiled_code
    @torch.no_grad()
    def _update(self) -> None:
        batches = self._batches()
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = None if self.max_grad_norm is None else self._norm(batches, scale)
        if found_inf is not None and (spread := dict.fromkeys(kind.sharding for kind in batches if kind.sharding)):
            found_inf = shards.found_anywhere(found_inf, spread)
        # An infinite limit only measures. Over a norm that has overflowed, it would scale every gradient by NaN.
        clipped, limit = (None, None) if self.max_grad_norm == math.inf else (norm, self.max_grad_norm)
        calls = []
        for kind, batch in batches.items():
            group, device = self.param_groups[kind.group], kind.device
            numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            settings = *(_setting(number, device) for number in numbers), bool(group["maximize"])
            scaling = _on(device, clipped), limit, _on(device, scale), _on(device, found_inf)
            params, (*moments, steps) = batch.params, self._state_lists(batch.params, group["amsgrad"])
            if kind.sharding:
                moments = [shards.local_moments(params, each) for each in moments]
                params = [shards.local(param) for param in params]
            calls.append((kind, (params, batch.grads, *moments, steps, *settings, *scaling)))
        for kind, args in calls:  # apart from the above, so that a refusal leaves no group updated
            self._updates[kind](*args)
            if kind.sharding:  # a DTensor counts its versions apart from its shard
                private.increment_versions(batches[kind].params)
        self.grad_norm = norm

    def _batches(self) -> dict[_Kind, _Batch]:
        batches: dict[Any, _Batch] = defaultdict(lambda: _Batch([], []))
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    if grad.layout is not torch.strided:
                        raise RuntimeError("AdamW does not support sparse gradients; consider torch.optim.SparseAdam")
                    sharding = None
                    if type(param) is not torch.nn.Parameter and shards.is_dtensor(param):
                        sharding, grad = shards.sharding_of(param), shards.local_gradient(param)
                    params, grads = batches[index, param.device, param.dtype, grad.dtype, sharding]
                    params.append(param)
                    grads.append(grad)
        return {_Kind(*kind): batch for kind, batch in batches.items()}

    def _norm(self, batches: dict[_Kind, _Batch], scale: Tensor | None) -> Tensor:
        alike: dict[tuple[torch.device, torch.dtype, shards.Sharding | None], list[Tensor]] = defaultdict(list)
        for kind, batch in batches.items():
            alike[kind.device, kind.grad_dtype, kind.sharding] += batch.grads
        norms = [self._norms[key](grads, _on(key[0], scale)) for key, grads in alike.items()]
        if not norms:
            devices = (param.device for group in self.param_groups for param in group["params"])
            return torch.zeros((), dtype=torch.float32, device=next(devices, None))
        if any(key[2] for key in alike):
            return shards.joint_norm([(key[2], norm) for key, norm in zip(alike, norms, strict=True)])
        if len(norms) == 1:
            return norms[0]
        return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))

    def _state_lists(self, params: list[Tensor], amsgrad: bool) -> list[list[Tensor] | None]:
        """The moments and the step counts, as `adamw_` takes them."""
        states = [self.state[param] for param in params]
        names = _MOMENTS if amsgrad else _MOMENTS[:2]
        if not all(states):
            if is_capturing(params[0].device):
                raise RuntimeError("take one step before capturing a CUDA graph: each replay would zero AdamW's state")
            for param, state in zip(params, states, strict=True):
                if not state:
                    state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                    state.update({name: torch.zeros_like(param) for name in names})
        wanted = (*names, "step")
        return [[state[name] for state in states] if name in wanted else None for name in (*_MOMENTS, "step")]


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
