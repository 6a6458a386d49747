"""The flat stack serves each form of decoder layer that it has, and declines the others with a reason."""

import copy

import pytest
import torch

import hybrid
from tests.models.tiny import (
    MORE_FAMILIES,
    assert_same_flat_step,
    assert_same_step,
    batch,
    build,
    gradients,
    of_lengths,
    packed,
    padded,
    pair,
    transformers,
    with_lora,
)

LOOKALIKES = {
    "Helium": {"head_dim": 8},
    "Ernie4_5": {"head_dim": 16},
    "Glm": {"head_dim": 16},
    "Exaone4": {"sliding_window": 4, "sliding_window_pattern": 2},
    "VaultGemma": {"head_dim": 16, "attn_implementation": "eager", "attn_logit_softcapping": 0.1},
}
RELEASED_HEADS = [("Gemma2", 256), ("Phi3", 96), ("Phi3", 128), ("Olmo2", 128), ("Glm4", 128), ("SmolLM3", 128)]


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_padding_and_packing_then_lora_and_checkpointing(device, family, graphs):
    models = pair(device, family, graphs=graphs)
    mask = "right" if models[0].config._attn_implementation == "eager" else "holed"
    for inputs in (padded(device, mask), packed(device)):
        calls = assert_same_flat_step(*models, **inputs)
        assert calls["linear_cross_entropy"] == 1
        assert calls["flat_attention"] == 2 and calls.backends["flat_stack_graph"]["replay"] == 2 * graphs
    plain, patched = with_lora(models)
    patched.gradient_checkpointing_enable()
    calls = assert_same_flat_step(plain, patched, **padded(device, mask))
    assert calls["flat_attention"] == 4 and calls.backends["flat_stack_graph"]["replay"] == 2 * graphs


@pytest.mark.parametrize("family", LOOKALIKES)
def test_classes_that_behave_alike(device, family):
    assert_same_flat_step(*pair(device, family, **LOOKALIKES[family]), **padded(device))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Gemma2", {"attn_implementation": "eager", "layer_types": ["full_attention"]}),
        ("Phi3", {}),
        ("Olmo2", {}),
        ("Glm4", {}),
        ("SmolLM3", {"no_rope_layers": [0]}),
    ],
)
def test_on_triton(device, family, options):
    plain, patched = pair(device, family, num_hidden_layers=1, **options)
    results = []
    for model in (plain, patched):
        with hybrid.use("triton"), hybrid.record() as calls:
            out = model.model(batch(device)["input_ids"][:1], use_cache=False)[0]
            out[..., 0].mean().backward()
        results.append((out, gradients(model.model)))
    torch.testing.assert_close(*results)
    assert set(calls.backends["rope_heads_backward"]) == set(calls.backends["flat_attention_backward"]) == {"triton"}


@pytest.mark.parametrize("family", ["Phi3", "Olmo2", "Granite", "Glm4", "SmolLM3"])
def test_single_modules_serve_a_cache(device, family):
    ids, results = batch(device)["input_ids"], []
    for model in pair(device, family):
        with hybrid.record() as calls:
            first = model(ids[:, :6], use_cache=True)
            results.append(model(ids[:, 6:], **{list(first)[-1]: first[-1]}).logits)
    torch.testing.assert_close(*results)
    assert calls["rope"] and calls["swiglu"] and not calls["flat_attention"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("family", "dim"),
    [
        *((family, 16) for family in ("Gemma2", "Olmo2", "Granite", "Glm4")),
        *(pytest.param(*each, marks=pytest.mark.gpu) for each in RELEASED_HEADS),
    ],
)
def test_bfloat16_is_as_accurate_as_unpatched(device, family, dim, autocast, replays):
    exact, results = build(device, family, head_dim=dim).bfloat16().float(), []
    plain, patched = (copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16) for _ in range(2))
    hybrid.patch(patched, graphs=True)
    for model in (exact, plain, patched):
        with torch.autocast(device.type, torch.bfloat16, autocast and model is not exact), hybrid.record() as calls:
            loss = model(**padded(device)).loss
        loss.backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    assert calls["flat_attention"] == 2
    assert (results[2] - results[0]).norm() <= 2 * (results[1] - results[0]).norm()


@pytest.mark.parametrize("family", ["Gemma2", "Olmo2", "Glm4"])
def test_second_derivatives(device, family):
    results = []
    for model in pair(device, family, attn_implementation="eager"):
        with hybrid.record() as calls:
            out = model.model(batch(device)["input_ids"], use_cache=False)[0]
        (grad,) = torch.autograd.grad(
            out[..., 0].mean(), model.model.layers[0].self_attn.q_proj.weight, create_graph=True
        )
        grad.square().sum().backward()
        results.append(gradients(model.model))
    torch.testing.assert_close(*results)
    assert calls["flat_attention"] == 2


def test_the_soft_cap_follows_the_attention_function(device):
    plain, patched = models = pair(device, "Gemma2", attn_implementation="eager")
    assert_same_flat_step(*models)
    capped = plain(**batch(device)).loss
    for model in models:
        model.config._attn_implementation = "sdpa"
    try:
        uncapped = plain(**batch(device)).loss
    except ValueError:  # newer releases refuse the cap, where older ones ignore it
        with pytest.raises(ValueError, match="softcap"):
            patched(**batch(device))
    else:
        assert abs(uncapped - capped) > 1e-3
        assert_same_flat_step(*models)
    for name in ("flex_attention", "flash_attention_2"):  # both apply it
        patched.config._attn_implementation = name
        torch.testing.assert_close(patched(**batch(device)).loss, capped)


def test_eager_attention_serves_padded_positions_that_see_a_key(device):
    plain, patched = pair(device, "Gemma2", attn_implementation="eager")
    for lengths, served in (((9, 6), True), ((9, 5), False)):  # the window is 4
        inputs = {**of_lengths(device, *lengths), "labels": None, "use_cache": False}
        with hybrid.record() as calls:
            torch.testing.assert_close(patched(**inputs).logits, plain(**inputs).logits)
        assert bool(calls["flat_attention"]) == served


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("Llama", {"rope_type": "dynamic", "factor": 4.0}),
        ("Phi3", {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [2.0, 3.0, 5.0]}),
    ],
)
def test_rope_that_depends_on_the_length(device, family, rope, graphs):
    sizes = {"max_position_embeddings": 8 if family == "Llama" else 32, "original_max_position_embeddings": 8}
    models = pair(device, family, graphs=graphs, rope_parameters={"rope_theta": 100.0, **rope}, **sizes)
    for lengths in ((6, 3), (20, 3), (12, 12), (5, 4)):
        assert_same_flat_step(*models, **of_lengths(device, *lengths))


def test_changed_multipliers_and_ropes_are_followed(device, replays):
    for family, changes in {
        "Granite": {"model.embedding_multiplier": 0.5, "model.layers.1.residual_multiplier": 2},
        "SmolLM3": {"model.layers.0.self_attn.use_rope": 0, "model.layers.1.self_attn.use_rope": 1},
    }.items():
        models = pair(device, family, graphs=True)
        assert_same_flat_step(*models)
        for path, value in changes.items():
            for model in models:
                owner, _, name = path.rpartition(".")
                setattr(model.get_submodule(owner), name, value)
            assert_same_flat_step(*models)


def test_residual_dropout_keeps_only_training_from_the_stack(device):
    models, losses = pair(device, "Phi3", resid_pdrop=0.2), []
    assert "resid_attn_dropout applies dropout" in hybrid.patch(models[1]).left["model"]
    for model in models:
        torch.manual_seed(0)
        losses.append(model(**padded(device)).loss)
    torch.testing.assert_close(*losses)
    assert_same_flat_step(*(model.eval() for model in models), use_cache=False)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("Olmo", {"clip_qkv": 8.0}, "norm differs"),
        ("Ministral3", {"head_dim": 16}, "self_attn differs"),  # it scales its queries at far positions
        ("HunYuanDenseV1", {"head_dim": 16}, "self_attn differs"),  # its norms follow the rope
        ("Arcee", {}, "mlp differs"),  # it has no gate
    ],
)
def test_other_forms_are_declined(device, family, options, reason):
    models = pair(device, family, **options)
    assert reason in hybrid.patch(models[1]).left["model"]
    assert_same_step(*models, **padded(device))


def test_clipping_is_declined(device):
    models, olmo = pair(device), transformers.models.olmo.modeling_olmo
    for model in models:
        model.config.clip_qkv = 0.5
        model.model.layers[1].self_attn.__class__ = olmo.OlmoAttention
    assert "OlmoAttention clips large values" in hybrid.patch(models[1]).left["model"]
    assert_same_step(*models)
    for model in models:
        model.config.clip_qkv = None
    assert_same_flat_step(*models)


def test_parts_that_do_nothing_and_layers_beyond_the_config(device):
    models = pair(device, "Glm4")
    for model in models:
        model.model.layers[0].post_mlp_layernorm = model.model.layers[1].input_layernorm = torch.nn.Identity()
    assert_same_flat_step(*models)
    for model in models:
        model.config.num_hidden_layers = 1
    assert "another number of layers" in hybrid.patch(models[1]).left["model"]
