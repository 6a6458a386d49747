"""Modules under FSDP2, whose weights are whole only between the hooks that FSDP2 puts around a call."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hybrid.models.installing import has_own_forward, hooks_of
from hybrid.runtime import private
from hybrid.runtime.tensors import PLAIN_TENSORS

_FSDP = "torch.distributed.fsdp"


def has_plain_shards(weight: Any) -> bool:
    """Whether gathering gives an ordinary tensor, and not a quantized one."""
    return type(weight.detach().to_local() if hasattr(weight, "to_local") else weight) in PLAIN_TENSORS


def has_only_fsdp_hooks(module: nn.Module) -> bool:
    return all((getattr(hook, "__module__", None) or "").startswith(_FSDP + ".") for hook in hooks_of(module))


def is_sharded_linear(module: nn.Module) -> bool:
    """Whether this is an `nn.Linear` that `fully_shard` was given, alone or in a list, and nothing else altered."""
    if not hasattr(module, "unshard") or not has_own_forward(module):
        return False
    fsdp = sys.modules.get(_FSDP)
    if fsdp is None or not isinstance(module, fsdp.FSDPModule) or type(module).__bases__[1:] != (nn.Linear,):
        return False
    return has_only_fsdp_hooks(module) and has_plain_shards(module.weight)


# FSDP2's hooks break a compiled graph anyway.
@private.outside_compiled_code
def call_as_forward(module: nn.Module, function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
    """`function` in place of the module's forward, so that FSDP2 gathers, frees and reduces as it always does.

    Returns its result as FSDP2 hands it on, and as it was before FSDP2 cast it.
    """
    results, own = [], vars(module).get("forward")

    def forward(*inputs: Any) -> Any:
        results.append(function(*inputs))
        return results[0]

    vars(module)["forward"] = forward
    try:
        return nn.Module.__call__(module, *inputs), results[0]  # a layer's own __call__ may checkpoint
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
