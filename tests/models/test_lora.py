"""peft's LoRA inside the flat stack."""

import pytest
import torch

import hybrid
from hybrid.ops.dropout.declarations import seeded_dropout
from tests.models.tiny import (
    assert_same_flat_step,
    assert_same_step,
    batch,
    build,
    gradients,
    packed,
    padded,
    pair,
    with_lora,
)

OPTIONS = {
    "all linears": {},
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "one layer's MLP": {"target_modules": ["up_proj", "down_proj"], "layers_to_transform": [1]},
    "rsLoRA with other ranks": {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"o_proj": 20}},
    "trained biases": {"bias": "all"},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("family", ["Qwen2", "Gemma3"])
def test_adapters_added_after_patching(device, family, options, graphs):
    models = with_lora(pair(device, family, graphs=graphs), **OPTIONS[options])
    for inputs in (padded(device, "left"), packed(device)):
        assert_same_flat_step(*models, **inputs)


def test_adapters_added_before_patching_on_triton(device):
    plain, patched = with_lora([build(device, "Qwen3", num_hidden_layers=1) for _ in range(2)])
    patched.load_state_dict(plain.state_dict())
    assert not hybrid.patch(patched).left
    with hybrid.use("triton"):
        assert_same_flat_step(plain, patched, **padded(device))


def test_with_checkpointing(device, graphs):
    plain, patched = with_lora(pair(device, "Qwen3", graphs=graphs))
    patched.gradient_checkpointing_enable()
    assert assert_same_flat_step(plain, patched, **padded(device))["flat_attention"] == 4


def test_switched_disabled_and_merged_adapters(device, graphs):
    models = with_lora(with_lora(pair(device, graphs=graphs)), "other", r=2, target_modules=["k_proj", "up_proj"])

    def assert_same_loss():
        with hybrid.record() as calls:
            torch.testing.assert_close(*(model(**padded(device)).loss for model in models))
        assert calls["flat_attention"] == 2

    for active in ("default", "other", ["other", "default"], "default"):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_flat_step(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_loss()
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in models:
            getattr(model, change)()
        assert_same_loss()
    for model in models:
        model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3.0)
    assert_same_flat_step(*models)
    assert_same_flat_step(*(model.merge_and_unload().requires_grad_() for model in models))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_gives_the_gradient_of_its_own_masks(device, checkpointing, graphs):
    (model,) = with_lora(pair(device, graphs=graphs)[1:], lora_dropout=0.3)
    if checkpointing:
        model.gradient_checkpointing_enable()
    trained = [each for each in model.train().parameters() if each.requires_grad]

    def loss(seed):
        torch.manual_seed(seed)
        return model(**padded(device)).loss

    with hybrid.record() as calls:
        by_kernels = torch.autograd.grad(loss(0), trained)
    by_autograd = torch.autograd.grad(loss(0), trained, create_graph=True)  # it differentiates the forward pass
    torch.testing.assert_close(by_kernels, by_autograd)
    assert calls["seeded_dropout"] >= 3 * 14 and loss(0) == loss(0) != loss(1) != model(**padded(device)).loss
    assert model.eval()(**padded(device)).loss == model(**padded(device)).loss


def test_dropout_masks_are_fair_and_independent(device):
    ones, seed = torch.ones(400, 256, device=device), torch.tensor(2**40 + 5, device=device)
    with hybrid.use("triton"):
        outs = [seeded_dropout(ones, seed + step, salt, 0.25) for step, salt in ((0, 0), (0, 16), (2**33, 0))]
    kept = torch.stack([*outs, outs[0].roll(1, 0), outs[0].roll(1, 1)]).flatten(1)
    assert (kept.mean(1) - 1).abs().max() < 0.01 and (kept.corrcoef() - torch.eye(5, device=device)).abs().max() < 0.015


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_bfloat16_weights_are_as_accurate_as_unpatched(device, autocast, graphs):
    narrow = [model.bfloat16() for model in pair(device, "Qwen3", graphs=graphs)]
    models = with_lora([*narrow, build(device, "Qwen3")])
    models[2].load_state_dict(models[0].state_dict())
    results = []
    for model, casting in zip(models, (autocast, autocast, False), strict=True):
        with torch.autocast(device.type, torch.bfloat16, enabled=casting), hybrid.record() as calls:
            loss = model(**padded(device)).loss
        loss.backward()
        assert bool(calls["flat_attention"]) == (model is models[1])
        assert bool(calls["low_rank"]) == (model is models[1] and not graphs)
        assert device.type == "cpu" or not calls.backends["low_rank"]["torch"]
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    theirs, ours, exact = results
    assert ours.dtype == torch.float32 and (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"target_modules": ["lm_head"]}])
def test_other_adapters_keep_working(device, options):
    models = with_lora(pair(device, tie_word_embeddings=False, attention_bias=True), **options)
    assert len(hybrid.patch(models[1]).left) == 1
    with hybrid.record() as calls:
        assert_same_step(*models)
    assert calls["add_rms_norm"]


def test_a_quantized_base_keeps_working(device):
    class Rounded(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight.mul(8).round() / 8, self.bias)

    models = pair(device)
    for model in models:
        model.model.layers[1].mlp.up_proj.__class__ = Rounded
    models = with_lora(models)
    assert "Rounded" in hybrid.patch(models[1]).left["base_model.model.model"]
    assert_same_step(*models)


def test_an_adapter_for_each_sample(device):
    models = with_lora(pair(device))
    options = {"adapter_names": ["default", "__base__"], "use_cache": False}
    torch.testing.assert_close(*(model.eval()(batch(device)["input_ids"], **options).logits for model in models))
