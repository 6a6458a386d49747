"""AdamW on DTensors, against torch's AdamW on the whole tensors. Each rank runs these."""

import contextlib
import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

from hybrid.optim import AdamW
from tests.optim.training import assert_same_bits, everything

# With torch's eps, the first update is the gradient's sign, which would hide a wrong norm.
SETTINGS = {"lr": 0.1, "eps": 0.1}


def line(device):
    return init_device_mesh(device.type, (distributed.get_world_size(),))


def grids(device):
    """Replicated ranks by sharding ranks, with more than one of each kind in turn."""
    size = distributed.get_world_size()
    shapes = dict.fromkeys([(max(1, size // 2), min(2, size)), (min(2, size), max(1, size // 2))])
    return [init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard")) for shape in shapes]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def no_host_sync(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


class Twins:
    """Parameters from (shape, mesh, placements...), with None for a plain one, beside whole copies."""

    def __init__(self, device, layouts, dtype=torch.float32, **options):
        self.device, self.layouts, self.stepped = device, layouts, False
        self.wholes = [nn.Parameter(torch.randn(shape, dtype=dtype).to(device)) for shape, *_ in layouts]
        self.params = [nn.Parameter(self.spread(at, each.detach())) for at, each in enumerate(self.wholes)]
        self.ours = AdamW(self.params, max_grad_norm=1, **SETTINGS, **options)
        self.theirs = torch.optim.AdamW(self.wholes, **SETTINGS, **options)

    def spread(self, at, tensor):
        _, mesh, *placements = self.layouts[at]
        return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None) if mesh else tensor.clone()

    def give_gradients(self, scale=1):
        for at, (param, twin) in enumerate(zip(self.params, self.wholes, strict=True)):
            twin.grad = torch.randn(twin.shape, dtype=twin.dtype).to(self.device)
            param.grad = self.spread(at, twin.grad * scale)

    def step(self, step=None):
        # The first step compiles, and opens NCCL's connections.
        with no_host_sync(self.device) if self.stepped else contextlib.nullcontext():
            (step or self.ours.step)()
        self.stepped, norm = True, nn.utils.clip_grad_norm_(self.wholes, 1)
        self.theirs.step()
        assert type(self.ours.grad_norm) is torch.Tensor
        torch.testing.assert_close(self.ours.grad_norm, norm)
        self.compare()

    def compare(self):
        for param, twin in zip(self.params, self.wholes, strict=True):
            torch.testing.assert_close(whole(param), twin)
            state = {name: whole(value) for name, value in self.ours.state[param].items()}
            torch.testing.assert_close(state, self.theirs.state[twin], check_device=False)


def check_the_norm_counts_each_element_once(device):
    mesh = line(device)
    layouts = [((5, 3), mesh, Shard(0)), ((1, 4), mesh, Shard(0)), ((3,), mesh, Replicate()), ((7,), None)]
    for grid in grids(device):
        layouts += [((5, 3), grid, Replicate(), Shard(1)), ((3, 3), grid, Shard(0), Shard(1))]
    twins = Twins(device, layouts, amsgrad=True)
    for _ in range(2):
        twins.give_gradients()
        twins.step()


def check_a_rank_with_only_empty_shards(device):
    twins = Twins(device, [((1, 4), line(device), Shard(0))], torch.float64)
    twins.give_gradients()
    loss = twins.params[0].square().sum()
    twins.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def check_partial_gradients_are_summed(device):
    mesh, size = line(device), distributed.get_world_size()
    twins = Twins(device, [((5,), mesh, Replicate()), ((5, 2), mesh, Shard(0))])
    for param, twin in zip(twins.params, twins.wholes, strict=True):
        parts = torch.randn(size, *twin.shape).to(device)
        param.grad, twin.grad = DTensor.from_local(parts[distributed.get_rank()], mesh, [Partial()]), parts.sum(0)
    twins.step()


def check_grad_scaler(device):
    twins = Twins(device, [((5, 3), line(device), Shard(0))])
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**80)
    scaler.scale(torch.ones((), device=device))
    twins.give_gradients(2.0**80)
    twins.step(lambda: scaler.step(twins.ours))
    scaler.update()
    if distributed.get_rank() == 0:
        twins.params[0].grad.to_local()[0, 0] = torch.inf
    scaler.step(twins.ours)
    scaler.update()
    twins.compare()
    assert scaler.get_scale() == 2.0**79

    # One rank's finding stops them all, even if nothing has shared it.
    twins.give_gradients()
    twins.ours.found_inf = torch.tensor(float(distributed.get_rank() == 0), device=device)
    twins.ours.step()
    twins.compare()


def check_state_that_is_sharded_otherwise_is_refused(device):
    twins = Twins(device, [((4, 4), line(device), Shard(0))])
    twins.give_gradients()
    twins.step()
    state = twins.ours.state[twins.params[0]]
    kept, state["exp_avg"] = state["exp_avg"], state["exp_avg"].redistribute(placements=[Shard(1)])
    with pytest.raises(ValueError, match="not sharded as its parameter"):
        twins.ours.step()
    state["exp_avg"] = kept
    twins.compare()


def of_every_rank(tensor):
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor.contiguous())
    return parts


def check_ddp_ranks_round_alike(device):
    torch.manual_seed(distributed.get_rank())  # as many programs do
    model = nn.parallel.DistributedDataParallel(nn.Linear(20, 10).to(device, torch.bfloat16))
    optimizer, before = AdamW(model.parameters(), rounding="stochastic"), model.module.weight.clone()
    for _ in range(2):
        model(torch.randn(3, 20).to(device, torch.bfloat16)).square().sum().backward()
        optimizer.step()
    assert not torch.equal(model.module.weight, before)
    for tensor in map(torch.flatten, everything(optimizer)):
        assert all(torch.equal(tensor, other) for other in of_every_rank(tensor))


def check_copies_round_alike_and_shards_apart(device):
    for grid in grids(device):
        ones = torch.ones(grid["shard"].size(), 200, dtype=torch.bfloat16, device=device)
        param = distribute_tensor(ones * 1.5, grid, [Replicate(), Shard(0)], src_data_rank=None)
        param.grad = torch.ones_like(param)
        AdamW([param], lr=2**-8, rounding="stochastic").step()
        own = torch.tensor([grid.get_local_rank("shard")], device=device)
        for shard, other in zip(of_every_rank(own), of_every_rank(param.to_local()), strict=True):
            assert torch.equal(other, param.to_local()) == torch.equal(shard, own)


def check_fsdp_resumes_16_bit_weights_exactly(device):
    def started(options):
        model = fully_shard(nn.Linear(20, 5).to(device, torch.bfloat16), mesh=line(device))
        return model, AdamW(model.parameters(), max_grad_norm=1, **options)

    def stepped(model, optimizer):
        model(inputs).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return [whole(tensor) for tensor in everything(optimizer)]

    inputs = torch.randn(3, 20).to(device, torch.bfloat16)
    for options in ({"rounding": "stochastic"}, {"master_weights": True}):
        stepped(*(first := started(options)))
        kinds = [StateDictOptions(full_state_dict=full) for full in (False, True)]
        saved = [copy.deepcopy(get_state_dict(*first, options=kind)) for kind in kinds]
        wanted = stepped(*first)
        for kind, (weights, state) in zip(kinds, saved, strict=True):
            set_state_dict(
                *(second := started(options)), model_state_dict=weights, optim_state_dict=state, options=kind
            )
            assert_same_bits(stepped(*second), wanted)
