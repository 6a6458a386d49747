"""Patched models under DDP and FSDP2, against one unpatched model on the whole batch. Each rank runs these."""

import contextlib
import copy
import warnings

import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import hybrid
from hybrid.optim import AdamW
from tests.distributed.optimizer_checks import SETTINGS, grids, line, whole
from tests.models.replaying import graphs_on
from tests.models.tiny import VOCABULARY, build, of_lengths, pair, with_lora
from tests.ops.contract import ARCH

LIMIT = 0.5
# Whether lm_head is tied, and what gets a group of its own before the root does.
GROUPINGS = {
    "root": (True, lambda model: [*model.model.layers]),
    "own": (False, lambda model: [*model.model.layers, model.lm_head]),
    "norm": (False, lambda model: [*model.model.layers, [model.model.norm, model.lm_head]]),
    "tied": (True, lambda model: [*model.model.layers, [model.model.embed_tokens, model.lm_head]]),
}


def models(device, tied=True):
    plain = build(device, num_hidden_layers=1, tie_word_embeddings=tied)
    return plain, copy.deepcopy(plain)


def batches(device):
    """All ranks' rows, and this rank's."""
    ids = torch.randint(VOCABULARY, (distributed.get_world_size(), 1, 3)).to(device)
    return [{"input_ids": rows, "labels": rows} for rows in (ids[:, 0], ids[distributed.get_rank()])]


def backward_alike(plain, model, device, fused=True, flat=True):
    everyone, own = batches(device)
    with hybrid.record() as calls:
        expected, got = plain(**everyone), model(**own)
        expected.loss.backward()
        got.loss.backward()
    assert (got.logits is None) == fused
    assert bool(calls["flat_attention_backward"]) == flat and bool(calls["rope"]) != flat, calls
    distributed.all_reduce(loss := got.loss.detach().clone())
    torch.testing.assert_close(loss / distributed.get_world_size(), expected.loss)


def assert_same_gradients(plain, model):
    torch.testing.assert_close(*([whole(param.grad) for param in each.parameters()] for each in (model, plain)))


def train_alike(plain, model, device, between_steps=lambda optimizer: optimizer):
    ours = AdamW(model.parameters(), max_grad_norm=LIMIT, **SETTINGS)
    theirs = torch.optim.AdamW(plain.parameters(), **SETTINGS)
    for step in range(2):
        ours = between_steps(ours) if step else ours
        backward_alike(plain, model, device)
        norm = nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert norm > LIMIT
        torch.testing.assert_close(ours.grad_norm, norm)
        torch.testing.assert_close([whole(param) for param in model.parameters()], list(plain.parameters()))


def shard(model, grouping, mesh, **options):
    for modules in (*GROUPINGS[grouping][1](model), model):
        fully_shard(modules, mesh=mesh, **options)


def only_the_loss_in_triton():
    """The interpreter is slow, and where lm_head lies is nothing to the other kernels."""
    return hybrid.use("torch", linear_cross_entropy="triton")


def check_ddp(device):
    plain, model = models(device)
    hybrid.patch(model)
    train_alike(plain, DistributedDataParallel(model, gradient_as_bucket_view=True), device)


def check_patching_after_ddp(device):
    plain, model = models(device)
    model = DistributedDataParallel(model, find_unused_parameters=True)
    assert not hybrid.patch(model).left
    with only_the_loss_in_triton():
        backward_alike(plain, model, device)
    assert_same_gradients(plain, model)


def accumulate_alike(plain, model, device, without_sync):
    """Two steps of two batches. The ranks' lengths differ, so that they capture at different times."""
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    trained = [[each for each in owner.parameters() if each.requires_grad] for owner in (plain, model)]
    optimizers = [torch.optim.SGD(each, lr=0.1) for each in trained]
    with hybrid.use("auto"), hybrid.record() as calls:
        for step in range(2):
            for context in (without_sync, contextlib.nullcontext):
                every = [of_lengths(device, 140 if at == step else 9, 5) for at in range(ranks)]
                for inputs in every:
                    (plain(**inputs).loss / ranks).backward()
                with context():
                    model(**every[rank]).loss.backward()
            torch.testing.assert_close(*([whole(param.grad) for param in each] for each in trained))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert calls["flat_attention_backward"] == 8 and not calls["rope"], calls
    return calls


def check_ddp_with_graphs_and_accumulation(device):
    for lora, syncs, options in (
        (False, True, {"gradient_as_bucket_view": True}),
        (False, False, {}),
        (True, False, {"gradient_as_bucket_view": True, "find_unused_parameters": True}),
    ):
        both = pair(device, "Qwen3", graphs=True)
        plain, model = with_lora(both) if lora else both
        model = DistributedDataParallel(model, **options)
        with graphs_on(device):
            calls = accumulate_alike(plain, model, device, contextlib.nullcontext if syncs else model.no_sync)
        assert dict(calls.backends["flat_stack_graph"]) == {"capture": 2, "replay": 8}


def check_fsdp_with_checkpointing_runs_flat_without_graphs(device):
    for lora in (False, True):
        both = pair(device, "Qwen3", graphs=True)
        plain, model = with_lora(both) if lora else both
        model.gradient_checkpointing_enable()
        for module in (*(model.get_base_model() if lora else model).model.layers, model):
            fully_shard(module, mesh=line(device))
        with graphs_on(device):
            assert not accumulate_alike(plain, model, device, contextlib.nullcontext)["flat_stack_graph"]


def check_fsdp_on_the_root_alone_runs_flat_without_graphs(device):
    plain, model = pair(device, "Qwen3", graphs=True)
    fully_shard(model, mesh=line(device), reshard_after_forward=True)
    with graphs_on(device):
        assert not accumulate_alike(plain, model, device, contextlib.nullcontext)["flat_stack_graph"]


def check_experts_with_their_routers_loss(device):
    for sharded in (False, True):
        plain, model = pair(device, "Qwen3Moe", output_router_logits=True)
        for module in (*model.model.layers, model) if sharded else ():
            fully_shard(module, mesh=line(device))
        assert not hybrid.patch(model).left
        model = model if sharded else DistributedDataParallel(model)
        assert accumulate_alike(plain, model, device, contextlib.nullcontext)["grouped_outer"] == 16


def check_fp8_gives_what_one_process_gives(device):
    for way in ("DDP", "layers", "root", "linears") if ARCH >= 89 else ():
        alone, model = pair(device, "Qwen3", vocab_size=80, num_hidden_layers=1, tie_word_embeddings=False)
        for each in (alone, model):
            hybrid.patch(each, fp8=True, fp8_head=True)
        layers, linears = model.model.layers, [model.model.layers[0].mlp.up_proj, model.lm_head]
        for module in {"DDP": [], "layers": [*layers, model], "root": [model], "linears": [*linears, model]}[way]:
            fully_shard(module, mesh=line(device), reshard_after_forward=True)
        if way == "linears":  # it leaves the stack, and so rounds in other places
            alone.model.layers[0].register_forward_pre_hook(lambda *args: None)
        wrapped = DistributedDataParallel(model) if way == "DDP" else model
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (alone, model)]
        for _ in range(2):
            every = [of_lengths(device, 9, 5) for _ in range(distributed.get_world_size())]
            with hybrid.use("auto"):
                for inputs in every:
                    (alone(**inputs).loss / len(every)).backward()
                with hybrid.record() as calls:
                    wrapped(**every[distributed.get_rank()]).loss.backward()
            assert calls["fp8_product"] == 3 * (8 if way == "linears" else 5), calls
            assert_same_gradients(alone, model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def check_fsdp_across_a_checkpoint(device):
    plain, model = models(device, tied=False)
    hybrid.patch(model)
    shard(model, "own", line(device))

    def reloaded(optimizer):
        fresh = AdamW(model.parameters(), max_grad_norm=LIMIT, **SETTINGS)
        with hybrid.use("torch"):  # for the step that torch takes to make the state
            set_optimizer_state_dict(model, fresh, get_optimizer_state_dict(model, optimizer))
        return fresh

    train_alike(plain, model, device, reloaded)


def check_hsdp(device):
    for grid in grids(device):
        plain, model = models(device)
        shard(model, "root", grid)
        hybrid.patch(model)
        with hybrid.use("torch", global_norm="triton"):
            train_alike(plain, model, device)


def check_the_loss_stays_fused_wherever_lm_head_lies(device):
    mesh = line(device)
    for at, (grouping, (tied, _)) in enumerate(GROUPINGS.items()):
        for reshard in (False, True):
            plain, model = models(device, tied)
            if patch_first := at % 2 == reshard:
                hybrid.patch(model)
            shard(model, grouping, mesh, reshard_after_forward=reshard)
            assert patch_first or not hybrid.patch(model).left
            for _ in range(2):  # the second pass meets what the first has left
                with only_the_loss_in_triton():
                    backward_alike(plain, model, device)
            assert_same_gradients(plain, model)


def check_a_group_for_each_part_of_a_layer(device):
    plain, model = models(device)
    hybrid.patch(model)
    layer, mesh = model.model.layers[0], line(device)
    for module in (layer.self_attn, layer.post_attention_layernorm, layer.mlp, layer, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    with only_the_loss_in_triton(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LlamaMLP.*returned a view")
        backward_alike(plain, model, device, flat=False)
    assert_same_gradients(plain, model)


def check_a_hook_on_a_sharded_head_gets_logits(device):
    plain, model = models(device, tied=False)
    hybrid.patch(model)
    shard(model, "own", line(device))
    for each in (plain, model):
        each.lm_head.register_forward_hook(lambda _, args, logits: logits / 2)
    with only_the_loss_in_triton():
        backward_alike(plain, model, device, fused=False)
    assert_same_gradients(plain, model)
    assert "hooked" in hybrid.patch(model).left[""]


def check_the_dtype_of_the_logits_does_not_round_the_loss(device):
    plain, model = models(device, tied=False)
    hybrid.patch(model)
    mesh, policy = line(device), MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    fully_shard(model, mesh=mesh)
    with only_the_loss_in_triton():
        backward_alike(plain, model, device)
    assert_same_gradients(plain, model)


class WithHTM(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(1, 1)
        self.register_buffer("offset", torch.zeros(1))  # so that DDP does broadcast buffers

    def forward(self, bits):
        return self.head(self.layer(bits).anomaly[..., None] + self.offset).sum()


def check_each_rank_keeps_its_own_htm(device):
    rank = distributed.get_rank()
    config = hybrid.htm.Config(input_bits=64, columns=128, active_columns=20, max_segments=64)
    torch.manual_seed(rank)
    with hybrid.use("auto"):  # HTM has no Triton kernel
        layer, alone = (hybrid.nn.HTMLayer(config, 2, seed=rank + 1, device=device) for _ in range(2))
        model = DistributedDataParallel(WithHTM(layer).to(device))
        first = alone.htm.state.clone()
        assert torch.equal(layer.htm.state, first)
        for _ in range(2):
            bits = (torch.rand(2, 4, 64) < 0.3).to(device)
            model(bits).backward()
            alone(bits)
            assert torch.equal(layer.htm.state, alone.htm.state)
        saved = copy.deepcopy(get_model_state_dict(model))
        layer(bits)
    set_model_state_dict(model, saved)
    assert torch.equal(layer.htm.state, alone.htm.state) and not torch.equal(layer.htm.state, first)
    distributed.broadcast(of_rank_0 := first.clone(), 0)
    assert torch.equal(first, of_rank_0) == (rank == 0)
