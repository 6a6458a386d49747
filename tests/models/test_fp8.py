"""patch(fp8=True). It is compared with FP8Linear in the model's own code, which rounds the same operands."""

import copy
import pickle

import pytest
import torch

import hybrid
from hybrid.nn import FP8Linear
from hybrid.ops.fp8 import products
from tests.models import every_model
from tests.models.tiny import batch, build, gradients, packed, padded, transformers, with_lora
from tests.ops.contract import ARCH

pytestmark = [pytest.mark.skipif(ARCH < 89, reason="needs sm_89"), pytest.mark.filterwarnings("ignore::FutureWarning")]
STEPS = dict.fromkeys(["fp8_rows", "fp8_rows_", "fp8_norm", "fp8_columns"], "triton")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 80}


def pair(device, family="Llama", graphs=False, **options):
    plain = build(device, family, **SIZES, **options)
    hybrid.patch(patched := copy.deepcopy(plain), fp8=True, graphs=graphs)
    return plain, patched


def on_fp8_linears(model):
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and "lm_head" not in name and "lora_" not in name:
            module.__class__ = FP8Linear
    return model


def step(model, **inputs):
    with hybrid.record() as calls:
        loss = model(**{**batch(next(model.parameters()).device), "use_cache": False, **inputs}).loss
        loss.backward()
    return loss.detach(), gradients(model), calls


def distance(got, expected):
    return float(sum((got[name] - each).float().square().sum() for name, each in expected.items()) ** 0.5)


def assert_as_accurate_as_fp8_linears(plain, patched, **inputs):
    """Two runs in FP8 drift apart wherever one rounding falls the other way, so each is compared with the exact one."""
    (loss, grads, calls), theirs, exact = (step(each, **inputs) for each in (patched, on_fp8_linears(plain), plain))
    assert abs(loss / exact[0] - 1) < 0.02
    assert 0.3 < distance(grads, exact[1]) / distance(theirs[1], exact[1]) < 1.5
    for name, wanted in exact[1].items():
        assert grads[name].dtype == wanted.dtype
        assert (grads[name] - wanted).norm() <= 3 * (theirs[1][name] - wanted).norm() + 1e-6, name
    if loss.is_cuda:
        assert set(calls.backends["fp8_product"]) == {"scaled_mm"} and set(calls.backends["fp8_rows"]) == {"triton"}
    return calls


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Gemma3", "Phi3", "Olmo2", "Granite"])
def test_the_flat_stack_runs_every_product_in_fp8(device, family):
    calls = assert_as_accurate_as_fp8_linears(*pair(device, family), **padded(device))
    assert calls["fp8_product"] == 2 * 4 * 3 and calls["flat_attention"] == 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_from_pretrained_on_our_kernels(device, graphs, checkpointed, tmp_path):
    if graphs and device.type == "cpu":
        pytest.skip("takes minutes in the interpreter; other tests replay FP8 on torch's ops")
    build("cpu", "Qwen3", **SIZES).save_pretrained(tmp_path)
    plain, patched = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train() for _ in range(2))
    report = hybrid.patch(patched, fp8=True, graphs=graphs)
    assert not report.left and report.replaced["model.layers.1.mlp.down_proj"] == "FP8 products"
    assert "lm_head" not in report.replaced
    if checkpointed:
        patched.gradient_checkpointing_enable()
    with hybrid.use(**STEPS):
        calls = assert_as_accurate_as_fp8_linears(plain, patched, **packed(device))
    assert calls.backends["fp8_norm"]["triton"] >= 4 and bool(calls["flat_stack_graph"]) == graphs
    assert not calls["joined_glu_backward"] and not calls["swiglu"] and not report.notes
    torch.testing.assert_close(patched.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"], ["up_proj"]])
def test_lora_stays_out_of_fp8_and_frozen_weights_get_no_product(device, graphs, targets):
    plain, patched = with_lora(pair(device, "Qwen3", graphs), target_modules=targets, r=16)
    assert not [name for name in hybrid.patch(patched, fp8=True, graphs=graphs).replaced if "lora_" in name]
    assert assert_as_accurate_as_fp8_linears(plain, patched, **padded(device))["fp8_product"] <= 2 * 4 * 2


def test_lora_dropout_uses_one_mask_in_both_passes(device):
    found = []
    for model in with_lora(pair(device, "Qwen3"), lora_dropout=0.3):
        hybrid.patch(model, fp8=bool(found))
        torch.manual_seed(1)
        found.append(step(model)[1])
    assert 0 < distance(*found) < 0.3 * distance(dict.fromkeys(found[0], 0), found[0])


@pytest.mark.parametrize(("weights", "autocast"), [(torch.float32, True), (torch.bfloat16, False)])
def test_bfloat16(device, graphs, weights, autocast):
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_as_accurate_as_fp8_linears(*(each.to(weights) for each in pair(device, "Qwen3", graphs)))


def test_weights_are_quantized_once_for_each_optimizer_step(device, graphs):
    model = pair(device, "Qwen3", graphs)[1]
    optimizer, counts = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True), []
    optimizer.step()
    for _ in range(2):
        for _ in range(2):
            with hybrid.record() as calls:
                (loss := model(**batch(device)).loss).backward()
            counts.append(calls["fp8_rows_"])
        torch.testing.assert_close(loss, copy.deepcopy(model)(**batch(device)).loss, rtol=1e-3, atol=0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert counts == [2 * 7, 0] * 2


def test_two_forward_passes_before_one_backward_pass(device, graphs):
    model, inputs = pair(device, "Qwen3", graphs)[1], [batch(device), packed(device)]
    apart = [step(model, **each)[1] for each in inputs]
    sum(model(**each).loss for each in inputs).backward()
    torch.testing.assert_close(gradients(model), {name: apart[0][name] + apart[1][name] for name in apart[0]})


def test_calls_and_models_off_the_stack_run_in_fp8_too_but_not_steps_of_generation(device):
    plain, patched = pair(device)
    assert assert_as_accurate_as_fp8_linears(plain, patched, output_hidden_states=True)["fp8_product"] == 2 * 7 * 3
    with hybrid.record() as calls:
        patched.eval().generate(batch(device)["input_ids"], max_new_tokens=3, do_sample=False)
    assert calls["fp8_product"] == 2 * 7
    plain = every_model.build(every_model.classes()["cohere"], device)
    hybrid.patch(patched := copy.deepcopy(plain), fp8=True)
    assert assert_as_accurate_as_fp8_linears(plain, patched)["fp8_product"] == 2 * 7 * 3


def test_experts_and_routers_stay_as_they_are(device):
    calls = assert_as_accurate_as_fp8_linears(*pair(device, "Mixtral", num_experts_per_tok=4))
    assert calls["fp8_product"] == 2 * 2 * 3 and calls["grouped_product"]


def test_the_head_when_asked(device):
    plain, patched = pair(device)
    assert hybrid.patch(patched, fp8=True, fp8_head=True).replaced["lm_head"] == "FP8 products"
    calls = assert_as_accurate_as_fp8_linears(plain, patched)
    assert calls["fp8_product"] == 2 * 4 * 3 + 3 and calls["linear_cross_entropy"]
    with pytest.raises(ValueError, match="needs fp8=True"):
        hybrid.patch(plain, fp8_head=True)


def test_a_layer_of_an_odd_size_is_left_and_named(device):
    model = build(device, **{**SIZES, "intermediate_size": 40})
    assert "multiples of 16" in hybrid.patch(model, fp8=True).left["model.layers.0.mlp.up_proj"]
    assert step(model)[2]["fp8_product"] == 2 * 2 * 3


def test_it_survives_pickling_and_ends_with_another_patch_or_unpatch(device):
    plain, patched = pair(device)
    loss, copied = step(patched)[0], pickle.loads(pickle.dumps(patched))
    assert torch.equal(step(copied)[0], loss)
    hybrid.patch(patched)
    hybrid.unpatch(copied)
    for model in (patched, copied):
        torch.testing.assert_close(step(model)[:2], step(plain)[:2])


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_the_loss(device, special):
    model = pair(device)[1]
    model.model.layers[0].mlp.up_proj.weight.data[3, 4] = special
    with hybrid.use(**STEPS):
        assert step(model)[0].isnan()


def test_an_older_gpu_is_refused_before_anything_changes(device, monkeypatch):
    model, check = build(device), products.check_device
    monkeypatch.setattr(products, "_capability", lambda device: (8, 6))
    monkeypatch.setattr(products, "check_device", lambda device: check(torch.device("cuda", 0)))
    with pytest.raises(RuntimeError, match="FP8 needs a GPU of sm_89 or later"):
        hybrid.patch(model, fp8=True)
    assert not any("forward" in vars(each) for each in model.modules())
