"""`hybrid.patch` and `hybrid.unpatch`."""

from typing import Any

from torch import nn

from hybrid.models import causal_lm, installing
from hybrid.models.flat import obstacles
from hybrid.models.flat.backbone import Runner
from hybrid.models.installing import Patch, roles
from hybrid.models.report import PatchReport
from hybrid.models.roles import has_head, roles_of, why_without_role
from hybrid.models.single import experts
from hybrid.models.single import fp8 as single_fp8
from hybrid.nn import modules
from hybrid.ops.fp8 import linear, products
from hybrid.runtime.module_calls import is_gathered_by_fsdp


def patch(
    model: nn.Module,
    fused_loss: bool = True,
    *,
    unpad: bool | None = None,
    graphs: bool = False,
    fp8: bool = False,
    fp8_head: bool = False,
) -> PatchReport:
    """Makes this instance run our ops: wherever one of its modules, or its whole decoder, computes the same.

    Classes, parameters and state dicts stay as they are. With `fused_loss`, a causal language model that is given
    labels in training mode returns its float32 loss and no logits. Padding is dropped where no result can change;
    with `unpad=True` always, so that padded positions of the output are zeros; with False, never. With `graphs`, the
    decoder's layers replay from CUDA graphs. With `fp8`, linear layers multiply in FP8; with `fp8_head`, the head too.
    """
    _check_model("patch", model)
    flags = {"fused_loss": fused_loss, "graphs": graphs, "fp8": fp8, "fp8_head": fp8_head}
    for name, value in {**flags, "unpad": False if unpad is None else unpad}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False{', or None' * (name == 'unpad')}, not {value!r}")
    if fp8_head and not fp8:
        raise ValueError("fp8_head=True needs fp8=True")
    for device in {each.device for each in model.parameters()} if fp8 else ():
        products.check_device(device)
    report, named = PatchReport(), list(model.named_modules())
    _set_precision(named, fp8, fp8_head, report)
    for name, module in named:
        role = _best_role(module)
        if reason := _install(module, role, fused_loss, unpad, graphs) if role else why_without_role(name, module):
            report.left[name] = reason
            if (fused_loss or role != "head") and has_head(module):
                head = module.get_output_embeddings()  # type: ignore[operator]
                heads = [own for own, each in named if each is head and own not in report.replaced]
                report.left.update(dict.fromkeys(heads, "it computes all the logits"))
        elif role and (idle := _why_idle(module, report)):
            report.left[name] = f"unfused while {idle}"
        elif role:
            report.replaced[name] = roles[role].description + ", from graphs" * (graphs and role == "backbone")
    for _, module in named:
        installing.survive_kernel_resets(module)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module its own forward back, and frees the graphs. An unpatched model stays as it is."""
    _check_model("unpatch", model)
    for module in model.modules():
        installing.uninstall(module)
        linear.forget(module)


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")


def _set_precision(named: list[tuple[str, Any]], fp8: bool, fp8_head: bool, report: PatchReport) -> None:
    """Each linear layer's own patch says whether it runs in FP8, also to the flat stack and the fused loss."""
    heads = [] if fp8_head or not fp8 else [each.get_output_embeddings() for _, each in named if has_head(each)]
    inside_heads = {part for head in heads for part in head.modules()}
    for name, module in named:
        if installing.is_fp8(module):
            installing.uninstall(module)
            linear.forget(module)
        if fp8 and single_fp8.is_candidate(name, module) and module not in inside_heads:
            if reason := single_fp8.obstacle(name, module) or _install(module, "fp8", False, None, False):
                report.left[name] = reason
            else:
                report.replaced[name] = roles["fp8"].description


def _best_role(module: nn.Module) -> str | None:
    """The first that fits. If none does, the first, whose reason the report gives."""
    tried = roles_of(module)
    if len(tried) < 2:
        return next(iter(tried), None)
    return next((role for role in tried if not isinstance(Patch(role, {}).found(module), str)), tried[0])


def _install(module: Any, role: str, fused_loss: bool, unpad: bool | None, graphs: bool) -> str | None:
    """The reason, if the module is left."""
    if isinstance(module, modules.RMSNorm | modules.LayerNorm):
        return "it is already one of hybrid.nn"
    wrapped = not installing.has_own_forward(module)
    if wrapped and not installing.patch_of(module):
        return "something else has set this instance's forward"
    new = Patch(role, {"unpad": unpad, "graphs": graphs} if role == "backbone" else {})
    found = "fused_loss is False" if role == "head" and not fused_loss else new.found(module)
    if (
        role in ("mlp", "glu", "experts")
        and not isinstance(found, str)
        and (name := getattr(found, "activation", "act_fn"))
    ):
        if isinstance(activation := (inner := Patch("activation", {})).found(getattr(module, name)), str):
            found = activation
        else:
            installing.attach(getattr(module, name), inner)
    if isinstance(found, str):
        installing.uninstall(module)
        return found
    installing.install(module, new)
    since = "something else has set this instance's forward since it was patched, and may still call that patch"
    return since if wrapped else None


def _why_idle(module: Any, report: PatchReport) -> str | None:
    """Why its calls do not take the fused path as the model stands now."""
    installed = installing.patch_of(module)
    assert installed is not None
    if installed.role == "head":
        return causal_lm.obstacle(installed.found(module), module, between_calls=True)
    if installed.role == "experts":
        return experts.obstacle(installed.found(module), module, is_gathered_by_fsdp(module))
    if installed.role != "backbone":
        return None
    runner = installed.kept = Runner(**installed.options, notes=report.notes)
    if obstacle := obstacles.in_config(module.config):
        return obstacle
    stack = runner.current_stack(module, installed.found(module))
    if runner.graphs and not stack.obstacle and (obstacle := runner.graphs.obstacle(stack, stack.tensors[0].dtype)):
        report.notes[obstacle] = "the stack runs without graphs"
    return stack.obstacle
