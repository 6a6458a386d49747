"""A module is replaced only if it computes what ours does, and the report names what is left."""

import copy
import functools

import pytest
import torch
from torch.nn import functional

import hybrid
from tests.models.tiny import assert_same_flat_step, assert_same_step, build, padded, pair, transformers

from transformers.loss import loss_utils  # isort: skip
from transformers.models.llama import modeling_llama as llama  # isort: skip


def offset_norm(self, x):
    return functional.rms_norm(x, x.shape[-1:], 1 + self.weight, self.variance_epsilon)


def centred_norm(self, x):
    return functional.layer_norm(x, x.shape[-1:], self.weight, None, self.variance_epsilon)


def norm_with_a_constant_scale(self, x):
    return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt().detach() * self.weight


def norm_of_the_third_dimension(self, x):
    return x * (x.square().mean(2, keepdim=True) + self.variance_epsilon).rsqrt() * self.weight


def mlp_with_rare_dropout(self, x):
    return functional.dropout(self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)), 1e-9, self.training)


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1.5)) * self.up_proj(x))


def parallel_layer(self, x, **options):
    return x + self.self_attn(self.input_layernorm(x), **options)[0] + self.mlp(self.post_attention_layernorm(x))


def smoothed_loss(logits, target, *options, **others):
    return functional.cross_entropy(logits, target, label_smoothing=0.1)


CHANGES = {
    "an offset in the norm": (llama.LlamaRMSNorm, "forward", offset_norm, None),
    "a centred norm": (llama.LlamaRMSNorm, "forward", centred_norm, "model"),
    "a norm of the third dimension": (llama.LlamaRMSNorm, "forward", norm_of_the_third_dimension, "model.norm"),
    "another gradient": (llama.LlamaRMSNorm, "forward", norm_with_a_constant_scale, "model.norm"),
    "a clamp": (llama.LlamaMLP, "forward", clamped_mlp, "model.layers.0.mlp"),
    "rare dropout": (llama.LlamaMLP, "forward", mlp_with_rare_dropout, "model.layers.0.mlp"),
    "a parallel layer": (llama.LlamaDecoderLayer, "forward", parallel_layer, "model.layers.0"),
    "no rope": (llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k), "model.layers.0.self_attn"),
    "interleaved rope": (
        llama,
        "rotate_half",
        lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
        "model.layers.0.self_attn",
    ),
    "no mask": (llama, "create_causal_mask", lambda **options: None, "model"),
    "a smoothed loss": (loss_utils, "fixed_cross_entropy", smoothed_loss, ""),
    "another linear": (torch.nn.Linear, "forward", lambda self, x: (x @ self.weight.T).tanh(), "model"),
}


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_code_gives_its_own_results(device, monkeypatch, change, before):
    *replacement, left = CHANGES[change]
    plain = build(device, mlp_bias=False)
    patched = copy.deepcopy(plain)
    if not before:
        hybrid.patch(patched, graphs=True)
        assert_same_flat_step(plain, patched)
    monkeypatch.setattr(*replacement)
    if before:
        report = hybrid.patch(patched)
        assert left in report.left and left not in report.replaced if left is not None else not report.left
    assert_same_step(plain, patched, **padded(device, "holed"))


def test_changed_settings_are_followed(device):
    models = pair(device, "Mistral", graphs=True)
    assert_same_flat_step(*models)
    for model in models:
        model.config.sliding_window = 2
        model.model.layers[0].self_attn.scaling = 0.9
        model.model.layers[1].input_layernorm.variance_epsilon = 0.5
        model.resize_token_embeddings(72, mean_resizing=False)
    models[1].load_state_dict(models[0].state_dict())
    assert assert_same_flat_step(*models)["linear_cross_entropy"] == 1


def test_a_config_that_turns_bidirectional_is_followed(device):
    models = pair(device)
    assert_same_flat_step(*models)
    for model in models:
        model.config.is_causal = False
    assert_same_step(*models)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("attention", "owner", "name"),
    [
        ("eager", llama, "eager_attention_forward"),
        ("eager", llama, "repeat_kv"),
        ("sdpa", functional, "scaled_dot_product_attention"),
    ],
)
def test_a_replaced_attention_function_runs(device, monkeypatch, attention, owner, name, before):
    (plain, patched), original = pair(device, attn_implementation=attention), getattr(owner, name)
    assert_same_flat_step(plain, patched)

    @functools.wraps(original)
    def halved(*args, **options):
        out = original(*args, **options)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    monkeypatch.setattr(owner, name, halved)
    if before:
        assert "model" in hybrid.patch(patched).left
    assert_same_step(plain, patched)


def test_a_subclass_keeps_what_only_some_inputs_show(device):
    class Weighted(llama.LlamaForCausalLM):
        def forward(self, input_ids, labels, weight=1, **options):
            out = super().forward(input_ids, labels=labels.masked_fill(labels == 9, -100), **options)
            out.loss = out.loss * weight
            return out

    plain = build(device)
    plain.__class__ = Weighted
    patched = copy.deepcopy(plain)
    assert "custom forward" in hybrid.patch(patched).left[""]
    assert_same_flat_step(plain, patched, weight=2)


GAIN = 1


def mlp_that_keeps_its_input(self, x):
    self.gain = x.detach().mean()
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def mlp_with_a_global_gain(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * GAIN


def mlp_with_a_default_gain(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * getattr(self, "gain", 1)


@pytest.mark.parametrize("forward", [mlp_that_keeps_its_input, mlp_with_a_global_gain, mlp_with_a_default_gain])
def test_custom_code_that_agrees_only_for_now(device, monkeypatch, forward):
    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    models = pair(device)
    assert_same_step(*models)
    monkeypatch.setitem(globals(), "GAIN", 2)
    mlps = [model.model.layers[0].mlp for model in models]
    for mlp in mlps:
        mlp.gain = torch.full((32,), 2.0, device=device)
    assert_same_step(*models)
    torch.testing.assert_close(*(mlp.gain for mlp in mlps))


@pytest.mark.parametrize("how", ["forward", "module"])
def test_another_last_norm_sees_the_batch_in_its_shape(device, how):
    models = pair(device)
    for model in models:
        if how == "forward":
            model.model.norm.forward = lambda x, norm=model.model.norm.forward: norm(x - x[:, :1])
        else:
            model.model.norm = torch.nn.Softmax(dim=1)
    assert_same_step(*models, **padded(device))


def test_the_stack_returns_once_a_cast_has_lifted_its_obstacle(device):
    plain, patched = pair(device)
    for model in (plain, patched):
        model.model.layers[0].mlp.to(torch.float8_e4m3fn)
    assert "quantized" in hybrid.patch(patched).left["model"]
    assert_same_flat_step(plain.float(), patched.float())


def test_a_window_that_the_class_ignores_is_ignored(device):
    assert_same_flat_step(*pair(device, "Llama", sliding_window=2))


def test_subclasses_and_other_activations_are_reported(device):
    class Halved(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) / 2

    plain = build(device, hidden_act="relu", num_hidden_layers=1)
    plain.model.layers[0].post_attention_layernorm = Halved(32).to(device)
    patched = copy.deepcopy(plain)
    left = hybrid.patch(patched).left
    assert left.pop("model").startswith("unfused while layers.0.")
    assert left == {
        "model.layers.0.mlp": "no kernel has its activation, ReLU",
        "model.layers.0.post_attention_layernorm": "Halved computes something else than ours",
    }
    assert_same_step(plain, patched)


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"use_bidirectional_attention": True}, "model"),
        ({"attention_dropout": 0.5}, "model"),
    ],
)
def test_options_that_ours_lack(device, options, left):
    models = pair(device, "Gemma3", **options)
    assert left in hybrid.patch(models[1]).left
    losses = []
    for model in models:
        torch.manual_seed(0)
        losses.append(model(**padded(device)).loss)
    torch.testing.assert_close(*losses)


def test_a_registered_attention_function_runs(device):
    def halved(module, q, k, v, mask, **options):
        return llama.eager_attention_forward(module, q, k, v / 2, mask, **options)

    transformers.AttentionInterface.register("halved", halved)
    models = pair(device, attn_implementation="halved")
    assert "halved" in hybrid.patch(models[1]).left["model"]
    assert_same_step(*models)


def test_patching_reads_no_weight_and_draws_no_number():
    with torch.device("meta"):
        model = build("meta", "Qwen3", rms_norm_eps=3e-6)
        state = torch.get_rng_state()
        assert not hybrid.patch(model).left
    assert torch.equal(state, torch.get_rng_state())


def test_the_report_names_unfused_heads_and_experts():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = transformers.Llama4TextConfig(vocab_size=40, num_key_value_heads=2, **small)
    with torch.device("meta"):
        models = {
            transformers.BartForCausalLM(transformers.BartConfig(decoder_layers=1)): {"", "lm_head"},
            transformers.Llama4ForCausalLM(experts): {"model.layers.0.feed_forward.experts"},
        }
    for model, names in models.items():
        assert names <= hybrid.patch(model).left.keys()
