"""A linear layer under FSDP2, whose weight is whole only between the hooks that FSDP2 puts around a call."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hybrid.models.forwards import hooks_of
from hybrid.runtime import private
from hybrid.runtime.tensors import PLAIN_TENSORS


def has_plain_shards(weight: Any) -> bool:
    """Whether gathering gives an ordinary tensor, and not a quantized one."""
    return type(getattr(weight, "_local_tensor", weight)) in PLAIN_TENSORS


def is_sharded_linear(module: nn.Module) -> bool:
    """Whether this is an `nn.Linear` that `fully_shard` was given, alone or in a list, and nothing else altered."""
    if not hasattr(module, "unshard") or "forward" in vars(module):
        return False
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule) or type(module).__bases__[1:] != (nn.Linear,):
        return False
    origins = (getattr(hook, "__module__", None) or "" for hook in hooks_of(module))
    return all(origin.startswith("torch.distributed.fsdp.") for origin in origins) and has_plain_shards(module.weight)


# FSDP2's hooks break a compiled graph anyway.
@private.outside_compiled_code
def call_as_forward(module: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` in place of the module's forward, so that FSDP2 gathers, frees and reduces as it always does."""
    results = []

    def forward(x: Tensor) -> Tensor:
        results.append(function(x))
        return results[0]

    vars(module)["forward"] = forward
    try:
        returned = module(x)
    finally:
        del vars(module)["forward"]
    # An output_dtype that was meant for logits must not round a loss. FSDP2 hooks the result before it casts it.
    return returned if returned.dtype == results[0].dtype else results[0]
