"""What patching leaves alone: classes, other models, checkpoints, hooks and adapters."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import hybrid
from tests.models.tiny import assert_same_step, batch, build, pair, transformers

from transformers.models.llama import modeling_llama as llama  # isort: skip


def test_only_the_instance_changes(device, tmp_path):
    model, other = build(device), build(device)
    owners = [llama, *{type(module) for module in model.modules()}]
    before, parameters = [dict(vars(owner)) for owner in owners], dict(model.named_parameters())
    report = hybrid.patch(model)
    assert len(report.replaced) == 13 and not report.left and "model.layers.*.mlp (2)" in str(report)
    assert [dict(vars(owner)) for owner in owners] == before
    assert all(parameters[name] is each for name, each in model.named_parameters())
    assert list(model.state_dict()) == list(other.state_dict())
    assert list(inspect.signature(model.forward).parameters) == list(inspect.signature(other.forward).parameters)

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train()
    with hybrid.record() as calls:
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


def test_unpatch_leaves_no_trace(device):
    plain, patched = pair(device, "Qwen3", graphs=True)
    assert_same_step(plain, patched)
    for _ in range(2):
        hybrid.unpatch(patched)
    assert [set(vars(each)) for each in patched.modules()] == [set(vars(each)) for each in plain.modules()]
    with hybrid.record() as calls:
        assert assert_same_step(plain, patched)[1].logits is not None and not calls


@pytest.mark.parametrize("graphs", [False, True])
def test_a_deleted_model_is_freed_without_the_collector(device, graphs):
    model = pair(device, graphs=graphs)[1]
    model(**batch(device)).loss.backward()
    weights = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_a_pretrained_model_stays_patched_through_train_and_eval(device, tmp_path):
    (plain := build(device)).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    hybrid.patch(model)
    for training in (True, False, True):
        with hybrid.record() as calls:
            assert_same_step(plain.train(training), model.train(training), use_cache=True)
        assert (calls["rms_norm"], calls["add_rms_norm"]) == (3, 2)


def test_forward_serves_as_a_bound_method(device):
    plain, patched = pair(device)
    forward = patched.forward
    assert forward.__self__ is patched and inspect.signature(forward) == inspect.signature(plain.forward)
    assert inspect.signature(forward.__func__) == inspect.signature(plain.forward.__func__)
    patched.forward = forward.__func__.__get__(patched)  # as accelerate and TRL do
    assert assert_same_step(plain, patched)[1].logits is None
    hybrid.unpatch(patched)
    assert assert_same_step(plain, patched)[1].logits is not None


def test_a_forward_that_was_bound_anew_is_still_ours(device):
    plain, patched = pair(device)
    patched.forward = patched.forward.__func__.__get__(patched)  # what accelerate's unwrap_model leaves
    assert not hybrid.patch(patched).left
    assert assert_same_step(plain, pickle.loads(pickle.dumps(patched)))[1].logits is None


def test_a_replica_runs_on_its_own_weights(device):
    norm = nn.LayerNorm(4, device=device)
    hybrid.patch(norm)
    replica, x = norm._replicate_for_data_parallel(), torch.randn(3, 4, device=device)
    replica.weight, replica.bias = norm.weight * 2, norm.bias * 1
    with hybrid.record() as calls:
        torch.testing.assert_close(replica(x), 2 * norm(x))
    assert calls["layer_norm"] == 2


@pytest.mark.parametrize("options", [{"unpad": "yes"}, {"graphs": None}, {"fused_loss": 1}])
def test_bad_options_are_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        hybrid.patch(nn.LayerNorm(4), **options)
