"""Models and modules that are not like Llama's: their heads, norms, gated MLPs and rotations."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import hybrid
from tests.models import every_model
from tests.models.tiny import assert_same_step, batch, gradients, padded, with_lora

from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def pair(device, kind):
    plain = every_model.build(every_model.classes()[kind], device)
    patched = copy.deepcopy(plain)
    hybrid.patch(patched)
    return plain, patched


def fused_step(plain, patched, *ops, **options):
    with hybrid.record() as calls:
        expected, got = assert_same_step(plain, patched, **options)
    assert got.logits is None and all(calls[op] for op in ("linear_cross_entropy", *ops)), calls
    return expected, got


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_routers_loss_is_added_as_the_model_adds_it(device, backend):
    plain, patched = pair(device, "mixtral")
    with hybrid.use(linear_cross_entropy=backend):
        for options in ({}, {"num_items_in_batch": 40}):
            expected, got = fused_step(plain, patched, **padded(device), **options)
            torch.testing.assert_close((got.aux_loss, got.router_logits), (expected.aux_loss, expected.router_logits))
        alone = fused_step(plain, patched, **padded(device), **options, output_router_logits=False)[1]
    assert alone.aux_loss is None and alone.loss < got.loss


def test_a_batch_with_an_image(device):
    plain, patched = pair(device, "llava")
    vision, inputs = plain.config.vision_config, batch(device)
    images = torch.randn(1, 3, vision.image_size, vision.image_size, device=device)
    marks = torch.full((1, (vision.image_size // vision.patch_size) ** 2), plain.config.image_token_id, device=device)
    ids = torch.cat([marks, inputs["input_ids"][:1]], 1)
    labels = ids.masked_fill(ids == plain.config.image_token_id, -100)
    fused_step(plain, patched, "layer_norm", "flat_attention", input_ids=ids, labels=labels, pixel_values=images)


def test_a_vision_tower_rotates_without_a_batch_dimension(device):
    towers = [model.model.visual for model in pair(device, "qwen3_vl")]
    patches = torch.randn(8, towers[0].patch_embed.proj.weight[0].numel(), device=device)
    with hybrid.record() as calls:
        outs = [tower(patches, torch.tensor([[1, 2, 4]], device=device)).last_hidden_state for tower in towers]
    assert calls["rope"] == 2
    (outs[0].square().mean() + outs[1].square().mean()).backward()
    torch.testing.assert_close((outs[1], gradients(towers[1])), (outs[0], gradients(towers[0])))


def test_a_cap_that_changes_is_followed(device):
    models = pair(device, "gemma4")
    for cap in (0.5, None):
        for model in models:
            model.config.text_config.final_logit_softcapping = cap
        fused_step(*models)
    for model in models:
        model.config.text_config.final_logit_softcapping = -2.0  # the fused loss has no such cap
    expected, got = assert_same_step(*models)
    torch.testing.assert_close(got.logits, expected.logits)


def test_a_model_that_starts_to_read_its_logits_gets_them(device):
    models = pair(device, "bamba")
    fused_step(*models)
    for model in models:
        model.z_loss_coefficient = 0.1
    expected, got = assert_same_step(*models)
    torch.testing.assert_close(got.logits, expected.logits)


def test_a_hook_on_an_inner_language_model_gets_logits(device):
    models = pair(device, "llama4+images")
    fused_step(*models)
    for model in models:
        model.language_model.register_forward_hook(lambda module, args, out: type(out)(logits=out.logits.sin()))
    assert assert_same_step(*models)[1].logits is not None


@pytest.mark.parametrize("kind", ["gemma4_text", "llama4_text", "gpt_oss", "deepseek_v3", "glm4v"])
def test_on_triton(device, kind):
    models = pair(device, kind)
    with hybrid.use(rope="triton", rms_norm="triton", swiglu="triton", geglu="triton"):
        fused_step(*models, "rope", use_cache=True)


@pytest.mark.parametrize("kind", ["gemma4_text", "llama4_text", "cohere", "olmo"])
@pytest.mark.parametrize(("weights", "autocast"), [(torch.float32, True), (torch.bfloat16, False)])
def test_bfloat16_is_as_accurate_as_unpatched(device, kind, weights, autocast):
    plain, patched = (model.to(weights) for model in pair(device, kind))

    def step(model, autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            out = model(**batch(device), output_hidden_states=True)
        out.loss.backward()
        grads = [grad.flatten().float() for grad in gradients(model).values() if grad is not None]
        return [each.dtype for each in out.hidden_states], torch.cat(grads)

    exact = step(copy.deepcopy(plain).float(), False)[1]
    (expected, theirs), (got, ours) = step(plain, autocast), step(patched, autocast)
    assert got == expected and (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_lora_checkpointing_and_pickling(device):
    plain, patched = pair(device, "qwen3_5_text")
    models = with_lora([plain, pickle.loads(pickle.dumps(patched))])
    for model in models:
        model.gradient_checkpointing_enable()
    fused_step(*models, "rope", "swiglu", "rms_norm")


def test_generation(device):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = pair(device, "cohere")
    with hybrid.record() as calls:
        expected, got = (each.eval().generate(batch(device)["input_ids"], **options) for each in models)
    assert calls["rope"] == 6
    torch.testing.assert_close(got.logits, expected.logits)


def test_compiles_to_one_graph(device):
    plain, patched = pair(device, "cohere")
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert assert_same_step(plain, patched, compiled)[1].logits is None


def test_only_the_patched_instance_rotates_on_our_op(device, monkeypatch):
    names = dict(vars(gpt_oss))
    plain, patched = pair(device, "gpt_oss")
    fused_step(plain, patched, "rope")
    with hybrid.record() as calls:
        plain(**batch(device)).loss.backward()
    plain.zero_grad()
    assert not calls and vars(gpt_oss) == names
    monkeypatch.setattr(gpt_oss, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, 2 * k))
    fused_step(plain, patched)


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.epsilon = 1e-3

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon)


class OwnFeedForward(nn.Module):
    def __init__(self, swapped):
        super().__init__()
        self.out, self.both, self.swapped = nn.Linear(6, 4), nn.Linear(4, 12), swapped

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.out(functional.gelu(up) * gate if self.swapped else functional.silu(gate) * up)


def test_a_model_of_ones_own(device):
    plain = nn.Sequential(OwnRMSNorm(), OwnFeedForward(False), OwnFeedForward(True)).to(device)
    patched, x = copy.deepcopy(plain), torch.randn(3, 4, device=device)
    assert hybrid.patch(patched).replaced == {"0": "a fused norm", "1": "fused GLU", "2": "fused GLU"}
    with hybrid.record() as calls:
        expected, got = plain(x), patched(x)
    assert (calls["rms_norm"], calls["swiglu"], calls["geglu"]) == (1, 1, 1)
    (expected.square().sum() + got.square().sum()).backward()
    torch.testing.assert_close((got, gradients(patched)), (expected, gradients(plain)))
