"""DTensors as the plain tensors that this rank holds, and the few numbers that ranks must agree on."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from hybrid.optim.ops import Lists


class Sharding(NamedTuple):
    """Ranks along `dims` of the mesh hold different elements. Along its other dimensions they hold copies."""

    mesh: Any
    dims: tuple[int, ...]

    def own_shard(self) -> tuple[int, ...]:
        """The same on all ranks that hold copies of this one's elements."""
        coordinate = self.mesh.get_coordinate()
        return () if coordinate is None else tuple(coordinate[dim] for dim in self.dims)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever there is one
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Without grad mode, this is the DTensor's own memory."""
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # the result of a collective that is under way


def sharding_of(param: Any) -> Sharding:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a parameter is a Partial DTensor; redistribute it to Shard or Replicate")
    dims = (dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return Sharding(param.device_mesh, tuple(dims))


def local_gradient(param: Any) -> Tensor:
    """The gradient of this rank's elements. Tensor parallelism can leave it as a sum that is yet to be taken."""
    grad = param.grad
    if not is_dtensor(grad) or grad.device_mesh != param.device_mesh:
        raise ValueError("the gradient of a DTensor must be a DTensor on the same mesh")
    return local(grad if grad.placements == param.placements else grad.redistribute(placements=param.placements))


def local_moments(params: list[Any], moments: list[Any]) -> list[Tensor]:
    for param, moment in zip(params, moments, strict=True):
        if not is_dtensor(moment) or (moment.device_mesh, moment.placements) != (param.device_mesh, param.placements):
            raise ValueError(
                "AdamW's state is not sharded as its parameter is; load it with "
                "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
            )
    return [local(moment) for moment in moments]


def by_sharding(lists: Lists) -> list[tuple[Sharding | None, Lists]]:
    shardings = [sharding_of(param) if is_dtensor(param) else None for param in lists.params]
    numbers = {sharding: number for number, sharding in enumerate(dict.fromkeys(shardings))}
    if len(numbers) == 1:
        return [(shardings[0], lists)]
    numbered = [numbers[sharding] for sharding in shardings]
    return [(sharding, lists.only([each == number for each in numbered])) for sharding, number in numbers.items()]


def local_lists(lists: Lists) -> Lists:
    params, maxima, masters = lists.params, lists.max_exp_avg_sqs, lists.masters
    return Lists(
        [local(param) for param in params],
        [local_gradient(param) for param in params],
        local_moments(params, lists.exp_avgs),
        local_moments(params, lists.exp_avg_sqs),
        None if maxima is None else local_moments(params, maxima),
        lists.steps,
        None if masters is None else local_moments(params, masters),
        lists.seeds,
    )


def joint_norm(parts: list[tuple[Sharding | None, Tensor]]) -> Tensor:
    """The norm of all elements, from norms of this rank's. What is sharded alike shares its collectives."""
    device = parts[0][1].device
    squares = defaultdict(list)
    for sharding, norm in parts:
        if sharding and sharding.mesh.get_coordinate() is None:
            raise ValueError("max_grad_norm needs this rank to be in the mesh of each of its parameters")
        squares[sharding].append(norm.to(device, torch.float64).square())
    sums = [_add_over_ranks(torch.stack(alike).sum(), sharding) for sharding, alike in squares.items()]
    wide = any(norm.dtype == torch.float64 for _, norm in parts)
    return torch.stack(sums).sum().sqrt().to(torch.float64 if wide else torch.float32)


def found_anywhere(found_inf: Tensor, shardings: Iterable[Sharding]) -> Tensor:
    """GradScaler shares its finding only among the ranks that shard its first gradient."""
    found = found_inf.clone()
    for sharding in shardings:
        if sharding.mesh.get_coordinate() is not None:
            found = _add_over_ranks(found, sharding)
    return found


def _add_over_ranks(value: Tensor, sharding: Sharding | None) -> Tensor:
    """May overwrite `value`. NCCL orders the sum on the stream, so the host does not wait."""
    if sharding is None or not sharding.dims:
        return value
    kind = sharding.mesh.device_type
    total = value if value.device.type == kind else value.to(kind)  # FSDP2 can offload shards to the CPU
    for dim in sharding.dims:
        distributed.all_reduce(total, group=sharding.mesh.get_group(dim))
    return total.to(value.device)
