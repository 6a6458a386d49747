"""Mixtures of experts: on the flat stack, and as single modules."""

import copy
import pickle

import pytest
import torch

import hybrid
from tests.models import every_model
from tests.models.tiny import (
    MIXTURES,
    assert_same_flat_step,
    assert_same_step,
    batch,
    build,
    gradients,
    packed,
    padded,
    pair,
    transformers,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
STEPS = dict.fromkeys(["sort_slots", "grouped_product", "grouped_outer", "sum_rows", "expert_glu"], "triton")


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("router_loss", [False, True])
def test_the_flat_stack_gives_the_same_step(device, graphs, family, router_loss):
    plain, patched = pair(device, family, graphs=graphs, output_router_logits=router_loss)
    for inputs in (batch(device), padded(device, "holed"), packed(device)):
        calls = assert_same_flat_step(plain, patched, **inputs)
        assert calls["grouped_outer"] >= 4 and bool(calls["flat_stack_graph"]) == graphs


def test_from_pretrained_on_our_kernels_with_a_dense_layer_between(device, tmp_path):
    build("cpu", "Qwen3Moe", mlp_only_layers=[1], num_hidden_layers=3).save_pretrained(tmp_path)
    plain, patched = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train() for _ in range(2))
    assert not hybrid.patch(patched).left
    with hybrid.use(**STEPS, expert_glu_backward="triton"):
        calls = assert_same_flat_step(plain, patched, **padded(device), output_router_logits=True)
    assert calls.backends["grouped_product"] == {"triton": 8}


@pytest.mark.parametrize("unpad", [None, True])
def test_router_logits_and_their_loss_with_padding(device, graphs, unpad):
    plain, patched = pair(device, "Qwen3Moe", unpad, graphs)
    inputs = padded(device)
    expected, got = assert_same_step(plain, patched, **inputs, output_router_logits=True)
    kept = inputs["attention_mask"].view(-1, 1) if unpad else 1
    torch.testing.assert_close(got.aux_loss, expected.aux_loss)
    torch.testing.assert_close(got.router_logits, tuple(each * kept for each in expected.router_logits))
    assert assert_same_step(plain, patched, **inputs)[1].router_logits is None


def test_checkpointing_and_lora_on_attention(device, graphs):
    models = pair(device, "Mixtral", graphs=graphs, output_router_logits=True)
    for model in models:
        model.gradient_checkpointing_enable()
    assert_same_flat_step(*models)
    calls = assert_same_flat_step(*with_lora(models, target_modules=["q_proj", "o_proj"]))
    assert calls["grouped_product"] and not calls["grouped_outer"]


def test_lora_on_the_experts_themselves_leaves_the_stack_and_keeps_the_op(device):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    models = with_lora(pair(device, "Qwen3Moe"), target_modules=["q_proj"], target_parameters=stacks)
    with hybrid.record() as calls:
        assert_same_step(*models)
    assert calls["experts"] == 2 and not calls["flat_attention"]


def test_second_derivatives(device, graphs):
    found = []
    for model in pair(device, "Qwen3Moe", graphs=graphs, attn_implementation="eager", experts_implementation="eager"):
        out = model.model(batch(device)["input_ids"], output_router_logits=True, use_cache=False)
        loss = out.last_hidden_state.sin().sum() + out.router_logits[0].sin().sum()
        slopes = torch.autograd.grad(loss, list(model.model.parameters()), create_graph=True)
        sum(each.square().sum() for each in slopes).backward()
        found.append(torch.cat([each.flatten() for each in gradients(model.model).values()]))
    assert (found[0] - found[1]).norm() <= 1e-4 * found[0].norm()


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
@pytest.mark.parametrize(("weights", "autocast"), [(torch.float32, True), (torch.bfloat16, False)])
def test_bfloat16_is_as_accurate_as_unpatched(device, graphs, family, weights, autocast):
    """Every expert is chosen, since a rounding that changes a choice would outweigh all others."""
    options = {"num_experts_per_tok": 4, "num_experts" if family == "Qwen3Moe" else "num_local_experts": 4}
    plain, patched = (model.to(weights) for model in pair(device, family, graphs=graphs, **options))

    def step(model, autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch(device), output_router_logits=True).loss
        loss.backward()
        return torch.cat([grad.flatten().float() for grad in gradients(model).values()])

    exact = step(copy.deepcopy(plain).float(), False)
    assert (step(patched, autocast) - exact).norm() <= 2 * (step(plain, autocast) - exact).norm()


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen2_moe"])
def test_other_routers_and_shared_experts_run_around_the_op(device, kind):
    plain = every_model.build(every_model.classes()[kind], device)
    for module in plain.modules():
        if hasattr(module, "limit"):
            module.limit = 0.3  # within reach of these weights
    hybrid.patch(patched := copy.deepcopy(plain))
    with hybrid.use(experts="triton"), hybrid.record() as calls:
        expected, got = assert_same_step(plain, patched, **padded(device))
    torch.testing.assert_close(got.get("aux_loss"), expected.get("aux_loss"))
    assert set(calls.backends["experts"]) == {"triton"} and calls["grouped_outer"]


def test_generation(device):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with hybrid.record() as calls:
        expected, got = (
            each.eval().generate(batch(device)["input_ids"], **options) for each in pair(device, "Mixtral")
        )
    assert calls["experts"] == 6
    torch.testing.assert_close(got.logits, expected.logits)


def test_compiles_to_one_graph(device):
    plain, patched = pair(device, "Qwen3Moe")
    hybrid.patch(patched := pickle.loads(pickle.dumps(patched)))
    torch.compiler.reset()
    assert_same_step(plain, patched, torch.compile(patched, fullgraph=True, backend="aot_eager"))


def test_jitter_and_a_hooked_router_leave_the_stack(device):
    jittered = build(device, "Mixtral", router_jitter_noise=0.1)
    assert "layers.0.mlp differs" in hybrid.patch(jittered).left["model"]
    models = pair(device, "Mixtral")
    for model in models:
        model.model.layers[1].mlp.gate.register_forward_hook(lambda module, args, out: (out[0], 2 * out[1], out[2]))
    with hybrid.record() as calls:
        assert_same_step(*models)
    assert calls["experts"] == 2


def test_a_gate_or_a_function_of_the_users_own_is_kept(device, monkeypatch):
    from transformers.integrations import moe

    plain, patched = pair(device, "Mixtral", experts_implementation="batched_mm")
    assert_same_flat_step(plain, patched)
    with monkeypatch.context() as changed, hybrid.record() as calls:
        changed.setattr(type(plain.model.layers[0].mlp.experts), "_apply_gate", lambda self, x: x.chunk(2, -1)[1])
        assert_same_step(plain, patched)
    monkeypatch.setitem(
        moe.ExpertsInterface._global_mapping, "own", lambda *args: 2 * moe.batched_mm_experts_forward(*args)
    )
    for model in (plain, patched):
        model.config._experts_implementation = "own"
    with hybrid.record() as later:
        assert_same_step(plain, patched)
    assert not calls["experts"] and not later["experts"] and not later["grouped_product"]
    assert "experts_implementation is own" in hybrid.patch(patched).left["model.layers.0.mlp.experts"]
