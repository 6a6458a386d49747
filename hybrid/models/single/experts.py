"""The forward of stacked experts, with the signature of the functions in transformers' experts interface."""

from typing import Any

from torch import Tensor

from hybrid import ops
from hybrid.models.installing import found_as
from hybrid.models.recognition.experts import STACKS, Experts
from hybrid.runtime.tensors import PLAIN_TENSORS

# The interface's functions in plain torch. A user who has chosen another wants that one.
_PLAIN_FUNCTIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


def obstacle(found: Experts, module: Any, sharded: bool = False) -> str | None:
    """Why its calls run its own code, as it stands now. FSDP2 makes `sharded` weights whole during a call."""
    if (name := module.config._experts_implementation) not in _PLAIN_FUNCTIONS:
        return f"its experts_implementation is {name}"
    if type(module)._apply_gate is not found.gate or "_apply_gate" in module.__dict__:
        return "its gate was replaced"
    stacks = [getattr(module, name) for name in STACKS]
    plain = sharded or all([type(each) in PLAIN_TENSORS for each in stacks])
    if not plain or getattr(module, "_is_expert_parallel", False) or stacks[0].shape[0] != module.num_experts:
        return "its experts are quantized or spread over several GPUs"
    return None if stacks[0].is_floating_point() and stacks[0].itemsize > 1 else "its experts are quantized"


def experts_forward(found: Experts, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    activation = "silu"
    if found.activation:
        activation = getattr(found_as("activation", getattr(module, found.activation)), "name", "")
    inputs = [*args, *[kwargs[name] for name in found.parameters[len(args) :] if name in kwargs]]
    if not activation or len(inputs) != 3 or len(args) + len(kwargs) != 3 or obstacle(found, module):
        return type(module).forward(module, *args, **kwargs)
    x, indices, weights = inputs
    return found.run(ops.experts, module, activation, x.to(module.gate_up_proj.dtype), indices, weights).to(x.dtype)
