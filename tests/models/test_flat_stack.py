"""The flat stack gives the unpatched model's loss and gradients."""

import copy
import functools
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.kernels import launch
from hybrid.models.flat import tokens
from tests.models.tiny import (
    FAMILIES,
    MASKS,
    assert_same_flat_step,
    assert_same_step,
    batch,
    build,
    gradients,
    of_lengths,
    packed,
    padded,
    pair,
    with_lora,
)


@pytest.fixture
def counts(monkeypatch):
    """How many tokens each call computed."""
    seen, lay_out = [], tokens.lay_out

    def watched(*args):
        flat = lay_out(*args)
        seen.append(flat.real)
        return flat

    monkeypatch.setattr(tokens, "lay_out", watched)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_labels_on_padding_and_packing(device, family, graphs):
    models = pair(device, family, graphs=graphs)
    every = [padded(device, mask, label_padding) for mask in MASKS for label_padding in (False, True)]
    for inputs in (batch(device), packed(device), *every):
        calls = assert_same_flat_step(*models, **inputs)
        assert (calls["flat_attention"], calls["add_rms_norm"], calls["linear_cross_entropy"]) == (2, 4, 1)
        assert calls.backends["flat_stack_graph"]["replay"] == 2 * graphs


@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
def test_on_triton(device, family):
    with hybrid.use("triton"):
        calls = assert_same_flat_step(*pair(device, family, num_hidden_layers=1), **padded(device, "holed"))
    assert all(label.startswith("triton") for backends in calls.backends.values() for label in backends)


@pytest.mark.parametrize(("family", "options"), [("Qwen3", {}), ("Mistral", {"sliding_window": 150})])
def test_samples_that_span_several_blocks(device, family, options, graphs):
    assert_same_flat_step(*pair(device, family, graphs=graphs, **options), **of_lengths(device, 300, 1, 170))


def test_only_what_is_read_is_computed(device, counts):
    plain, patched = pair(device)
    for mask in ("right", "left"):
        assert_same_flat_step(plain, patched, **padded(device, mask))
    assert_same_flat_step(plain, patched, **padded(device, label_padding=True))
    hybrid.patch(patched, unpad=False)
    assert_same_flat_step(plain, patched, **padded(device))
    assert counts == [14, 12 + 2, 17, 18]  # after left padding, a masked position predicts the first token


def test_only_labelled_rows_reach_the_head(device, monkeypatch):
    rows, loss = [], hybrid.ops.linear_cross_entropy
    monkeypatch.setattr(hybrid.ops, "linear_cross_entropy", lambda x, *a, **k: rows.append(len(x)) or loss(x, *a, **k))
    inputs = of_lengths(device, 300, 200)
    inputs["labels"][:, :172] = -100
    inputs["labels"][1] = -100
    assert_same_flat_step(*pair(device), **inputs)
    assert rows == [128]


def test_no_label_at_all(device):
    model, inputs = pair(device)[1], padded(device)
    inputs["labels"] = torch.full_like(inputs["labels"], -100)
    assert model(**inputs).loss.isnan()
    (loss := model(**inputs, num_items_in_batch=5).loss).backward()
    assert loss == 0 and not any(grad.any() for grad in gradients(model).values())


@pytest.mark.parametrize("mask", MASKS)
def test_outputs_that_a_caller_can_read(device, mask, counts, graphs):
    plain, patched = pair(device, "Qwen2", graphs=graphs)
    inputs = {**padded(device, mask), "use_cache": False}
    del inputs["labels"]
    expected = plain.model(**inputs).last_hidden_state
    torch.testing.assert_close(patched.model(**inputs).last_hidden_state, expected)
    hybrid.patch(patched, unpad=True, graphs=graphs)
    for options in ({}, {"return_dict": False}, {"output_hidden_states": True}):
        got = patched.model(**inputs, **options)[0]
        torch.testing.assert_close(got, expected * inputs["attention_mask"][..., None])
    assert counts == [18, *[inputs["attention_mask"].sum()] * 2]
    assert_same_flat_step(plain, patched, **padded(device, mask, label_padding=True))


def test_a_hook_on_the_backbone_sees_every_position(device):
    models = pair(device)
    for model in models:
        model.model.register_forward_hook(lambda _, args, out: type(out)(last_hidden_state=out[0].flip(1)))
    assert_same_flat_step(*models, **padded(device))


def test_eager_attention_keeps_its_own_padded_positions(device):
    models = pair(device, attn_implementation="eager")
    assert_same_flat_step(*models, **padded(device))
    with hybrid.record() as calls:
        assert_same_step(*models, **padded(device, "left"))
    assert not calls["flat_attention"]


def test_flash_attentions_lengths(device):
    plain, patched = pair(device)
    inputs = {name: value.view(1, -1) if name != "use_cache" else value for name, value in packed(device).items()}
    ends = torch.tensor([0, 3, 9, 10, 16, 18], dtype=torch.int32, device=device)
    lengths = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 6, "max_length_k": 6}
    expected = plain(**inputs).loss
    del inputs["position_ids"]  # rope sees only differences of positions
    torch.testing.assert_close(patched(**inputs, **lengths).loss, expected)
    with pytest.warns(UserWarning, match="attend to each other: the call passes output_hidden_states"):
        patched(**inputs, **lengths, output_hidden_states=True)
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        patched(**inputs, cu_seq_lens_q=ends[:-1])


def test_packing_under_a_default_cache_is_ignored_as_unpatched_and_warns(device):
    with pytest.warns(UserWarning, match="use_cache=False"):
        assert_same_flat_step(*pair(device), **{**packed(device), "use_cache": None})


def test_the_default_cache_is_filled_when_it_is_used(device):
    results = []
    for model in pair(device):
        ids, out = batch(device)["input_ids"], model(**batch(device))
        name = list(out)[-1]
        assert out[name].get_seq_length() == 9 and copy.copy(out[name]).get_seq_length() == 9
        model(ids[:, :2], **{name: out[name]}).logits.square().mean().backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("change", [None, "weights", "adapters", "mask"])
def test_a_default_cache_warns_if_it_is_filled_too_late(device, change):
    (model,), inputs = with_lora(pair(device)[1:]), padded(device)
    *_, cache = model.train()(**inputs).values()
    model.eval()
    if change == "weights":
        model.load_state_dict(model.state_dict())
    elif change == "adapters":
        model.disable_adapter_layers()
    elif change == "mask":
        inputs["attention_mask"].fill_(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.get_seq_length() == 9
    assert any("use_cache=True" in str(each.message) for each in caught) == bool(change)


def test_packing_under_checkpointing_without_gradients(device):
    models = pair(device, unpad=True)
    for model in models:
        model.gradient_checkpointing_enable()
    with torch.no_grad():
        torch.testing.assert_close(*(model(**{**packed(device), "use_cache": None}).loss for model in models))


def custom_checkpoint(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
@pytest.mark.parametrize("kind", ["reentrant", "usual", "custom"])
def test_checkpointing(device, family, kind, graphs):
    plain, patched = pair(device, family, graphs=graphs)
    patched.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    if kind == "custom":
        for layer in patched.model.layers:
            layer._gradient_checkpointing_func = custom_checkpoint
    for inputs in (padded(device, "left"), packed(device)):
        calls = assert_same_flat_step(plain, patched, **inputs)
        assert calls["flat_attention"] == 4 and calls["add_rms_norm"] >= 5


def test_a_checkpointed_layer_keeps_only_its_input(device):
    model, kept = pair(device)[1], []
    model.gradient_checkpointing_enable()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model.model(batch(device)["input_ids"])
    weights = set(map(torch.Tensor.data_ptr, model.parameters()))
    activations = [x for x in kept if x.is_floating_point() and x.data_ptr() not in weights and x.shape[-1] > 1]
    assert {x.shape[-1] for x in activations} == {32} and len(activations) <= 6


def test_a_checkpoint_around_the_model(device, graphs):
    plain, patched = pair(device, graphs=graphs)
    assert_same_flat_step(plain, patched, forward=functools.partial(checkpoint, patched, use_reentrant=False))


def test_frozen_weights_embeddings_as_input_and_a_retained_graph(device, graphs):
    results = []
    for model in pair(device, "Qwen3", graphs=graphs):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in ("k_proj", "q_norm", "0.mlp", "embed")))
        inputs = padded(device)
        x = model.model.embed_tokens(inputs.pop("input_ids")).requires_grad_()
        loss = model(inputs_embeds=x, **inputs).loss
        loss.backward(retain_graph=True)
        loss.backward()
        results.append((x.grad, gradients(model)))
    torch.testing.assert_close(*results)


def test_a_weight_that_changed_before_the_backward_pass_raises(device, graphs):
    model = pair(device, graphs=graphs)[1]
    loss = model(**batch(device)).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_report_says_why_a_call_missed_the_stack(device):
    model = build(device)
    report = hybrid.patch(model)
    model(**batch(device))
    assert not report.notes
    model(**batch(device), output_hidden_states=True)
    model.model.layers[1].mlp.register_forward_hook(lambda *args: None)
    model(**batch(device))
    assert list(report.notes) == ["the call passes output_hidden_states", "layers.1.mlp is hooked"]
    assert "layers.1.mlp is hooked" in str(report)


@pytest.mark.gpu
def test_a_new_length_compiles_nothing(device):
    model = pair(device, "Qwen3", vocab_size=9000)[1].bfloat16()
    model(**of_lengths(device, 200, 300)).loss.backward()
    before = set(launch._compiled)
    for lengths in ([2], [50, 9], [129], [256, 256], [700, 31, 5], [1000] * 5, [2048] * 9):
        model(**of_lengths(device, *lengths)).loss.backward()
    assert not [key[0].__name__ for key in launch._compiled.keys() - before]
