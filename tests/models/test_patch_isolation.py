"""What patching leaves alone: classes, other models, checkpoints, hooks and adapters."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import hybrid
from tests.models.tiny import assert_same_step, batch, build, count_op_calls, pair, transformers

llama = transformers.models.llama.modeling_llama


def test_only_the_instance_changes(device, monkeypatch, tmp_path):
    model, other = build(device), build(device)
    owners = [llama, *{type(module) for module in model.modules()}]
    before, parameters = [dict(vars(owner)) for owner in owners], dict(model.named_parameters())
    report = hybrid.patch(model)
    assert len(report.replaced) == 12 and not report.left and "model.layers.*.mlp (2)" in str(report)
    assert [dict(vars(owner)) for owner in owners] == before
    assert all(parameters[name] is each for name, each in model.named_parameters())
    assert list(model.state_dict()) == list(other.state_dict())
    assert list(inspect.signature(model.forward).parameters) == list(inspect.signature(other.forward).parameters)

    calls = count_op_calls(monkeypatch)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train()
    assert other(**batch(device)).logits is not None and loaded(**batch(device)).logits is not None and not calls
    assert_same_step(loaded, model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent(device, clone):
    plain, patched = pair(device)
    copied = clone(patched)
    for parameter in patched.parameters():
        nn.init.zeros_(parameter)
    assert assert_same_step(plain, copied)[1].logits is None
    assert all(parameter.grad is None for parameter in patched.parameters())


def test_patching_again_follows_the_last_call(device):
    plain, patched = pair(device)
    assert not hybrid.patch(patched).left
    assert assert_same_step(plain, patched)[1].logits is None
    assert hybrid.patch(patched, fused_loss=False).left == {"": "fused_loss is False"}
    assert assert_same_step(plain, patched)[1].logits is not None


SKIPPED = ["post_attention_layernorm", "mlp.act_fn", "mlp.up_proj", "mlp.down_proj", "self_attn.k_proj"]


@pytest.mark.parametrize("name", ["lm_head", *(f"model.layers.1.{name}" for name in SKIPPED)])
@pytest.mark.parametrize("how", ["hook", "pre-hook", "backward hook", "forward"])
def test_later_hooks_and_forwards_run(device, name, how):
    models = pair(device)
    for module in (model.get_submodule(name) for model in models):
        if how == "hook":
            module.register_forward_hook(lambda _, args, out: out / 2)
        elif how == "pre-hook":
            module.register_forward_pre_hook(lambda _, args: args[0] + 0.5)
        elif how == "backward hook":
            module.register_full_backward_hook(lambda _, grads, incoming: (grads[0] / 2,))
        else:
            module.forward = lambda x, inner=module.forward: inner(x) / 2
    assert_same_step(*models)


def test_global_hooks_see_every_module(device):
    seen, in_order = [], []
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(module)):
        for model in pair(device):
            model(**batch(device))
            names = {module: name for name, module in model.named_modules()}
            in_order.append([names[module] for module in seen if module in names])
    assert in_order[0] == in_order[1] and "model.layers.0.mlp.act_fn" in in_order[0]


def test_a_custom_loss_function_gets_logits(device):
    models = pair(device)
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(*models)
    assert "loss_function" in hybrid.patch(models[1]).left[""]


def test_subclasses_and_other_activations_are_reported(device):
    class Halved(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) / 2

    plain = build(device, hidden_act="relu", num_hidden_layers=1)
    plain.model.layers[0].post_attention_layernorm = Halved(32).to(device)
    patched = copy.deepcopy(plain)
    assert hybrid.patch(patched).left == {
        "model.layers.0.mlp": "no kernel has its activation, ReLU",
        "model.layers.0.post_attention_layernorm": "Halved has its own forward",
    }
    assert_same_step(plain, patched)


def test_code_that_changed_is_left(device, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=0.1) * self.up_proj(x))

    forward.__module__ = llama.__name__
    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    plain, patched = pair(device, num_hidden_layers=1)
    assert set(hybrid.patch(patched).left) == {"model.layers.0.mlp", "model.layers.0.self_attn"}
    assert_same_step(plain, patched)


@pytest.mark.parametrize("targets", [["q_proj", "up_proj"], ["down_proj", "lm_head"]])
@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(device, targets, patch_first):
    peft = pytest.importorskip("peft", reason="needs peft")
    models = []
    for patched in (False, True):
        torch.manual_seed(0)
        model = build(device, tie_word_embeddings=False)
        if patched and patch_first:
            hybrid.patch(model)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
        if patched and not patch_first:
            assert len(hybrid.patch(models[1]).left) == ("lm_head" in targets)
    _, got = assert_same_step(*models)
    assert (got.logits is None) == ("lm_head" not in targets)
    assert assert_same_step(*(model.merge_and_unload().requires_grad_() for model in models))[1].logits is None


def test_checkpointed_layers_are_still_recomputed(device):
    model, calls = pair(device)[1], []
    model.gradient_checkpointing_enable()
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *args: calls.append(args))
    model.train()(**batch(device)).loss.backward()
    assert len(calls) == 2


def test_the_report_says_when_an_earlier_patch_is_out_of_reach():
    norm = torch.nn.LayerNorm(4)
    hybrid.patch(norm)
    patched = norm.forward
    norm.forward = lambda x: patched(x)  # as accelerate does for mixed precision
    assert "may still call that patch" in hybrid.patch(norm).left[""]
