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
from hybrid.models.recognition.head import compare_head
from hybrid.models.single import decoder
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
    activation=Role("", parts.compare_activation, _own_forward),
    mlp=Role("fused GLU", parts.compare_mlp, decoder.mlp_forward),
    attention=Role("rope", compare_attention, decoder.attention_forward),
    layer=Role("add_rms_norm", compare_layer, decoder.layer_forward),
    backbone=Role("the flat stack", compare_backbone, backbone_forward),
    head=Role("linear_cross_entropy", compare_head, causal_lm.causal_lm_forward),
)

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3")
_BY_SUFFIX = {
    "RMSNorm": "norm",
    "MLP": "mlp",
    "Attention": "attention",
    "DecoderLayer": "layer",
    "Model": "backbone",
    "TextModel": "backbone",
    "ForCausalLM": "head",
}
# By name, so that a model without them does not import transformers.
_BY_CLASS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + suffix): role
    for family in _FAMILIES
    for suffix, role in _BY_SUFFIX.items()
    if family + suffix != "Gemma3Model"  # it has a vision tower too
}
_BY_CLASS.update({(nn.RMSNorm.__module__, "RMSNorm"): "torch_rms_norm"})
_BY_CLASS.update({(nn.LayerNorm.__module__, "LayerNorm"): "torch_layer_norm"})
_EXPECTED = ("RMSNorm", "LayerNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM")


def role_of(module: nn.Module) -> str | None:
    return next(filter(None, (_BY_CLASS.get((base.__module__, base.__name__)) for base in type(module).__mro__)), None)


def why_without_role(name: str, module: nn.Module) -> str | None:
    """For what is large, or what a user would expect to be replaced. None for the rest."""
    kind = type(module)
    # peft's wrappers are named for the model inside, which is visited in its turn. FSDP2 makes a subclass.
    if any(base.__module__.startswith("peft.") for base in kind.__mro__):
        return None
    if name.rpartition(".")[2] == "experts" or kind.__name__.endswith("Experts"):
        return "experts are not fused"
    if has_head(module):
        return f"the loss of {kind.__name__} is not fused, so its head computes all the logits"
    return f"{kind.__name__} is not a class that patch knows" if kind.__name__.endswith(_EXPECTED) else None


def has_head(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings") and module.get_output_embeddings() is not None  # type: ignore[operator]
