"""The roles that a module can have. Its class's name only suggests which to compare it with."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hybrid.models import causal_lm
from hybrid.models.flat.backbone import backbone_forward
from hybrid.models.installing import Role, roles
from hybrid.models.recognition import parts
from hybrid.models.recognition.attention import compare_attention
from hybrid.models.recognition.decoder import compare_backbone, compare_layer
from hybrid.models.recognition.experts import compare_experts
from hybrid.models.recognition.glus import compare_glu
from hybrid.models.recognition.head import compare_head
from hybrid.models.recognition.norms import compare_other_norm
from hybrid.models.recognition.rope import compare_rope
from hybrid.models.single import decoder, experts, fp8, glus, norms, rope
from hybrid.nn import modules


def _ignoring_finding(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda found, module, *args, **kwargs: forward(module, *args, **kwargs)


def _own_forward(found: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """For a role that only the fusion around it speeds up."""
    return type(module).forward(module, *args, **kwargs)


# Pickles hold these names.
roles.update(
    torch_rms_norm=Role("rms_norm", parts.compare_torch_norm, _ignoring_finding(modules.rms_norm_forward)),
    torch_layer_norm=Role("layer_norm", parts.compare_torch_norm, _ignoring_finding(modules.layer_norm_forward)),
    norm=Role("rms_norm", parts.compare_norm, decoder.norm_forward),
    other_norm=Role("a fused norm", compare_other_norm, norms.other_norm_forward),
    activation=Role("", parts.compare_activation, _own_forward),
    mlp=Role("fused GLU", parts.compare_mlp, decoder.mlp_forward),
    glu=Role("fused GLU", compare_glu, glus.glu_forward),
    experts=Role("experts", compare_experts, experts.experts_forward),
    fp8=Role("FP8 products", parts.compare_linear, fp8.fp8_forward),
    attention=Role("rope", compare_attention, decoder.attention_forward),
    rope=Role("rope", compare_rope, rope.rope_forward),
    layer=Role("add_rms_norm", compare_layer, decoder.layer_forward),
    backbone=Role("the flat stack", compare_backbone, backbone_forward),
    head=Role("linear_cross_entropy", compare_head, causal_lm.causal_lm_forward),
)

# By the end of a class's name, in the order in which they are tried.
_BY_SUFFIX = {
    ("RMSNorm", "LayerNorm", "LayerNorm1P", "L2Norm"): ("norm", "other_norm"),
    ("MLP", "Mlp", "FeedForward"): ("mlp", "glu"),
    ("Attention", "Attn", "MLA"): ("attention", "rope"),
    ("DecoderLayer",): ("layer",),
}


def roles_of(module: nn.Module) -> tuple[str, ...]:
    kinds = type(module).__mro__
    if _is_peft_wrapper(module):
        return ()
    # By name, so that a model without transformers does not import it.
    of_transformers = any(kind.__module__.startswith("transformers.") for kind in kinds)
    if of_transformers and has_head(module):
        return ("head",)
    if of_transformers and {"embed_tokens", "layers"} <= {name for name, _ in module.named_children()}:
        return ("backbone",)
    if of_transformers and hasattr(type(module), "_apply_gate"):
        return ("experts",)
    if isinstance(module, nn.RMSNorm):
        return "torch_rms_norm", "norm", "other_norm"
    if isinstance(module, nn.LayerNorm):
        return "torch_layer_norm", "other_norm"
    return next((found for kind in kinds for ends, found in _BY_SUFFIX.items() if kind.__name__.endswith(ends)), ())


def _is_peft_wrapper(module: nn.Module) -> bool:
    """These are named for the model inside, which is visited in its turn. FSDP2 makes a subclass."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def why_without_role(name: str, module: nn.Module) -> str | None:
    """For what is large, or what a user would expect to be replaced. None for the rest."""
    kind = type(module)
    if _is_peft_wrapper(module):
        return None
    if name.rpartition(".")[2] == "experts" or kind.__name__.endswith("Experts"):
        return "these experts are not on transformers' experts interface"
    if has_head(module):
        return f"the loss of {kind.__name__} is not fused, so its head computes all the logits"
    return "a gated norm is not fused" if kind.__name__.endswith("NormGated") else None


def has_head(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings") and module.get_output_embeddings() is not None  # type: ignore[operator]
