"""Tiny models of transformers in pairs, one patched, and the comparison of their training steps."""

import copy

import pytest
import torch

import hybrid
from hybrid import ops

transformers = pytest.importorskip("transformers", reason="needs transformers")

FAMILIES = {
    "Llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "Qwen3": {"head_dim": 16},
}
VOCABULARY = 67


def build(device, family="Llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, **sizes, **FAMILIES[family], **options}
    model = getattr(transformers, family + "ForCausalLM")(getattr(transformers, family + "Config")(**options))
    with torch.no_grad():  # weights of one, zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device)


def pair(device, family="Llama", **options):
    plain = build(device, family, **options)
    patched = copy.deepcopy(plain)
    hybrid.patch(patched)
    return plain, patched


def batch(device):
    ids = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "labels": labels}


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    model.zero_grad()
    return found


def assert_same_step(plain, patched, forward=None, **options):
    inputs = {**batch(next(plain.parameters()).device), **options}
    expected, got = plain(**inputs), (patched if forward is None else forward)(**inputs)
    torch.testing.assert_close(got[0], expected[0])
    expected[0].backward()
    got[0].backward()
    torch.testing.assert_close(gradients(patched), gradients(plain))
    return expected, got


def count_op_calls(monkeypatch):
    calls = {}

    def counting(name, op):
        def call(*args, **kwargs):
            calls[name] = calls.get(name, 0) + 1
            return op(*args, **kwargs)

        return call

    for name in ("rms_norm", "add_rms_norm", "swiglu", "geglu", "rope", "linear_cross_entropy"):
        monkeypatch.setattr(ops, name, counting(name, getattr(ops, name)))
    return calls
