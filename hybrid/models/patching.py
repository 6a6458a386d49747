"""`hybrid.patch`: puts our ops into one model, and reports what it did."""

import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from hybrid.models import forwards
from hybrid.models.forwards import Replacement
from hybrid.nn import modules

_TORCH_NORMS: dict[type, Replacement] = {
    nn.RMSNorm: Replacement("rms_norm", modules.rms_norm_forward),
    nn.LayerNorm: Replacement("layer_norm", modules.layer_norm_forward),
}
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_ROLES = ("RMSNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM")
# By name, so that a model without them does not import transformers.
_ROLE_BY_CLASS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + role): role
    for family in _FAMILIES
    for role in _ROLES
}


@dataclass(repr=False)
class PatchReport:
    """By module name: `replaced` has what a module now runs, and `left` why it stays as it was."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("replaced", self.replaced), ("left", self.left)):
            groups = defaultdict(list)
            for name, text in entries.items():
                groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
            lines.append(f"{title}: {len(entries)}")
            for (pattern, text), names in groups.items():
                label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "the model"
                lines.append(f"  {label}: {text}")
        return "\n".join(lines)


def patch(model: nn.Module, fused_loss: bool = True) -> PatchReport:
    """Makes this instance run our ops: torch's norms, and transformers' Llama, Mistral, Qwen2 and Qwen3.

    Classes, parameters and state dicts stay as they are. With `fused_loss`, a causal language model that is given
    labels in training mode returns its float32 loss and no logits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(fused_loss, bool):
        raise TypeError(f"fused_loss must be True or False, not {fused_loss!r}")
    report = PatchReport()
    for name, module in model.named_modules():
        decision = _decide(module, fused_loss)
        if isinstance(decision, Replacement):
            forwards.install(module, decision)
            if decision.idle:
                report.left[name] = f"unfused while {decision.idle}"
            else:
                report.replaced[name] = decision.description
        elif decision:
            if forwards.is_installed(module):
                forwards.uninstall(module)
            report.left[name] = decision
    return report


def _inherits_forward(kind: type[nn.Module], owner: type[nn.Module]) -> bool:
    """Newer transformers wrap the forward of every subclass of a layer again, in the same wrapper."""
    same_code = getattr(kind.forward, "__code__", None) is owner.forward.__code__
    return same_code and inspect.unwrap(kind.forward) is inspect.unwrap(owner.forward)


def _decide(module: nn.Module, fused_loss: bool) -> Replacement | str | None:
    """A new forward, a reason to leave the module, or None where nobody would expect either."""
    kind = type(module)
    if isinstance(module, modules.RMSNorm | modules.LayerNorm):
        return "it is already one of hybrid.nn"
    owner = next((base for base in kind.__mro__ if base in _TORCH_NORMS or _role(base)), None)
    if owner is None:
        # peft's wrappers are named for the model inside, which is visited in its turn.
        from_peft = any(base.__module__.startswith("peft.") for base in kind.__mro__)  # FSDP2 makes a subclass
        expected = kind.__name__.endswith((*_ROLES, "LayerNorm")) and not from_peft
        return f"{kind.__name__} is not a class that patch knows" if expected else None
    assert issubclass(owner, nn.Module)
    if not _inherits_forward(kind, owner):
        return f"{kind.__name__} has its own forward"
    if "forward" in vars(module) and not forwards.is_installed(module):
        since = " since it was patched, and may still call that patch" if forwards.was_installed(module) else ""
        return f"something else has set this instance's forward{since}"
    if owner.forward.__module__ != owner.__module__:
        return f"{owner.forward.__module__} has replaced the forward of {owner.__name__}"
    if owner in _TORCH_NORMS:
        return _TORCH_NORMS[owner]
    if _role(owner) == "ForCausalLM" and not fused_loss:
        return "fused_loss is False"
    from hybrid.models import llama_family

    return llama_family.replacement_for(module, owner, _role(owner))


def _role(kind: type) -> str:
    return _ROLE_BY_CLASS.get((kind.__module__, kind.__name__), "")
