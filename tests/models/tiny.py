"""Tiny models of transformers in pairs, one patched, and the comparison of their training steps."""

import copy

import pytest
import torch

import hybrid

transformers = pytest.importorskip("transformers", reason="needs transformers")

FAMILIES = {
    "Llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "Qwen3": {"head_dim": 16},
    "Gemma3": {"head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 24},
}
_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# Each has something that those above lack. The tests of all that is the same in every family leave them out.
MORE_FAMILIES = {
    "Ministral": {"head_dim": 16, **_SLIDING},
    "Gemma": {"head_dim": 16},
    "Gemma2": {"head_dim": 16, "query_pre_attn_scalar": 6, "attn_logit_softcapping": 0.7, **_SLIDING},
    "Phi3": {"partial_rotary_factor": 0.75, "sliding_window": 6},
    "Olmo2": {},
    "Olmo3": {"attention_bias": True, **_SLIDING},
    "Granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "Glm4": {"head_dim": 16},
    "SmolLM3": {"no_rope_layers": [1, 0]},
}
_ROUTED = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MIXTURES = {
    "Qwen3Moe": {"num_experts": 5, "moe_intermediate_size": 16, "norm_topk_prob": True, "head_dim": 16, **_ROUTED},
    "Mixtral": {"num_local_experts": 4, "sliding_window": 4, **_ROUTED},
    "Olmoe": {"num_experts": 4, **_ROUTED},
}
VOCABULARY = 67


def build(device, family="Llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    own = FAMILIES.get(family) or {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **(MORE_FAMILIES | MIXTURES).get(family, {}),
    }
    options = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, **sizes, **own, **options}
    if family == "Gemma3":
        options["layer_types"] = ["sliding_attention", "full_attention"][: options["num_hidden_layers"]]
    kind = getattr(transformers, family + "ForCausalLM")
    model = kind(kind.config_class(**options))
    with torch.no_grad():  # weights of one, zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device)


def pair(device, family="Llama", unpad=None, graphs=False, **options):
    plain = build(device, family, **options)
    patched = copy.deepcopy(plain)
    hybrid.patch(patched, unpad=unpad, graphs=graphs)
    return plain, patched


def with_lora(models, name="default", **options):
    """The same random adapters on each model."""
    peft, adapted = pytest.importorskip("peft", reason="needs peft"), []
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False, **options}
    for model in models:
        torch.manual_seed(len(name))
        config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        adapted.append(model if isinstance(model, peft.PeftModel) else peft.get_peft_model(model, config, name))
    return adapted


MASKS = {
    "right": [[1, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0, 0]],
    "left": [[0, 0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 1]],
    "holed": [[1, 1, 0, 0, 1, 1, 1, 0, 1], [0, 1, 1, 0, 0, 0, 0, 1, 1]],
    "an empty row": [[0, 0, 0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0, 0, 0]],
}


def padded(device, mask="right", label_padding=False):
    inputs = {**batch(device), "attention_mask": torch.tensor(MASKS[mask], device=device)}
    if not label_padding:
        inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
    return inputs


def packed(device):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 0, 1, 2, 3, 4, 5, 0, 1]], device=device)
    return {**batch(device), "position_ids": positions, "use_cache": False}


def of_lengths(device, *lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
    ids = torch.randint(VOCABULARY, mask.shape, device=device)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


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


def assert_same_flat_step(plain, patched, **options):
    """Also that the flat stack served it, on our kernels if there is a GPU. Returns the record."""
    with hybrid.record() as calls:
        assert_same_step(plain, patched, **options)
    assert calls["flat_attention"] and calls["flat_attention_backward"] and not calls["rope"], calls
    if next(patched.parameters()).is_cuda:
        assert not [op for op, backends in calls.backends.items() if backends["torch"]], calls
    return calls
