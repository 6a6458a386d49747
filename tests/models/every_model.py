"""Builds each language model of transformers from a tiny config, and compares a patched step with its own."""

import contextlib
import copy
import inspect
import warnings

import torch

import hybrid
from tests.models.tiny import gradients, transformers

from transformers.models.auto import modeling_auto  # isort: skip

VOCABULARY, WIDTH, MOST_PARAMETERS = 96, 32, 20_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size text_vocab_size",
    WIDTH: """hidden_size d_model n_embd embed_dim embedding_size emb_dim word_embed_proj_dim out_hidden_size lru_width
        attention_hidden_size projection_dim projector_input_dim projector_output_dim vision_output_dim embedding_dim
        hidden_dim output_proj_dims text_hidden_size encoder_hidden_size""",
    48: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp
        ffn_hidden_size dense_intermediate_size prefix_dense_intermediate_size dim_ff mlp_dim""",
    16: """head_dim global_head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank v_head_dim
        kv_channels index_head_dim mamba_d_head mamba_head_dim mamba_headdim swa_head_dim d_kv dim_head d_head
        expert_intermediate_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input linear_key_head_dim
        linear_value_head_dim state_size mamba_d_state ssm_state_size mamba_chunk_size chunk_size laurel_rank""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size
        mamba_n_heads mamba_num_heads zero_expert_num""",
    2: """num_attention_heads num_key_value_heads num_global_key_value_heads n_head n_heads num_heads num_kv_heads
        decoder_attention_heads encoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads linear_num_value_heads index_n_heads o_groups swa_num_attention_heads
        swa_num_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")
# At their defaults, mistakes in these would not show.
TELLING = {
    "final_logit_softcapping": 2.0,
    "logits_soft_cap": 2.0,
    "logit_scale": 0.7,
    "logits_scaling": 1.5,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "is_decoder": True,
}


def _sections(*sizes, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes), **others}}


_GEMMA4 = {"global_head_dim": 32}
OF_TYPE = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 90}},
    "cosmos3_edge_text": _sections(2, 3, 3),
    "cohere_compass_text": {"rope_parameters": {"full_attention": _sections(2, 3, 3)["rope_parameters"]}},
    "cpmant": {"init_std": 0.02},  # at its default of 1, rounding errors are amplified
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4v_text": _sections(2, 3, 3),
    "glm4v_moe_text": _sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm_ocr_text": _sections(2, 3, 3),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_vl_text": _sections(2, 2, 2, 2),
    "hy_v4_vl_text": _sections(2, 1, 1),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "paddleocr_vl_text": _sections(2, 3, 3),
    "qwen2_vl_text": _sections(2, 3, 3),
    "qwen2_5_vl_text": _sections(2, 3, 3),
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def classes():
    """By model type. Those that also read images get text alone."""
    found = {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    for kind, name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items():
        found[kind if found.get(kind, name) == name else f"{kind}+images"] = name
    return dict(sorted(found.items()))


def _shrunk(default, depth):
    """Each list with an entry a layer keeps one of each kind of entry."""
    fields = {*inspect.signature(type(default)).parameters, *getattr(default, "__dataclass_fields__", ())}
    values = {name: value for name, value in vars(default).items() if name in fields}
    options = {name: value for name, value in {**SMALL, **TELLING}.items() if name in values}
    for name in options.keys() & SMALL.keys():
        if isinstance(values[name], list | tuple):
            options[name] = [options[name]] * len(values[name])
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    layers = next((values[name] for name in DEPTHS if isinstance(values.get(name), int)), None)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = _shrunk(value, depth)
        elif name in DEPTHS and isinstance(value, int):
            options[name] = depth
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            options[name] = VOCABULARY - 1 - sum(each.endswith(("token_id", "token_index")) for each in options)
        elif isinstance(value, list) and len(value) == layers and depth != 4:
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            options[name] = options[name][:depth] if name in options else (kinds * depth)[:depth]
    return type(default)(**{**options, **OF_TYPE.get(default.model_type, {})})


def _batch(device):
    ids = torch.randint(3, 60, (2, 8), generator=torch.Generator().manual_seed(1)).to(device)
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).to(device)
    labels = ids.masked_fill(~mask, -100)
    labels[0, :3] = -100
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def step(model, **options):
    torch.manual_seed(0)  # for dropout
    out = model(**_batch(next(model.parameters()).device), **options)
    out.loss.backward()
    return out, gradients(model)


@contextlib.contextmanager
def _quietly():
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)


class Unbuildable(Exception):
    """The unpatched model does not train from a tiny config."""


def _build(name, depth, device):
    kind = getattr(transformers, name)
    config = _shrunk(kind.config_class(), depth)
    with torch.device("meta"):
        if (size := kind(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():  # weights of one, zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    out, grads = step(model.to(device).train())
    if not all(each.isfinite().all() for each in (out.loss, *grads.values()) if each is not None):
        raise ValueError("its own step is not finite")
    return model


def build(name, device):
    errors = []
    for depth in (2, 4):
        try:
            with _quietly():
                return _build(name, depth, device)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    raise Unbuildable(errors[0])


def _dtypes_in_bfloat16(model):
    model = copy.deepcopy(model).bfloat16()
    with torch.no_grad():
        out = model(**_batch(model.device), output_hidden_states=True)
    return [each.dtype for each in (out.logits, *(out.get("hidden_states") or ())) if torch.is_tensor(each)]


def compare(name, device):
    """Asserts that loss, gradients and logits are the unpatched model's. Returns the ops of a training step."""
    model = build(name, device)
    with _quietly():
        expected, expected_grads = step(model)
        with torch.no_grad():
            logits = model.eval()(**_batch(device)).logits
        try:
            dtypes = _dtypes_in_bfloat16(model)
        except RuntimeError:  # its own code lacks bfloat16 on this device
            dtypes = None
        hybrid.patch(model.train())
        with hybrid.record() as calls:
            got, grads = step(model)
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(**_batch(device)).logits, logits)
        assert dtypes is None or _dtypes_in_bfloat16(model) == dtypes
    assert type(got) is type(expected) and set(expected) - set(got) == ({"logits"} if got.logits is None else set())
    assert (got.logits is None) == bool(calls["linear_cross_entropy"])
    torch.testing.assert_close((got.loss, got.get("aux_loss")), (expected.loss, expected.get("aux_loss")))
    torch.testing.assert_close(grads, expected_grads)
    return calls
