"""Torch's private parts that fused functions use. Read them from `private`."""

from collections.abc import Callable

import torch

from hybrid.runtime.probes import expect, part


@part(plain=None)
def _only_runs_forward() -> Callable[[torch.nn.Module], bool]:
    """Whether calling a module runs no hook. Without it, a caller must assume that it does."""
    shared = vars(torch.nn.modules.module)

    def only_runs_forward(module: torch.nn.Module) -> bool:
        return not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl
            or shared["_global_forward_hooks"]
            or shared["_global_forward_pre_hooks"]
            or shared["_global_backward_hooks"]
            or shared["_global_backward_pre_hooks"]
        )

    only_runs_forward(torch.nn.Identity())  # raises if a name is gone; the user's global hooks decide the answer
    for kind in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        module = torch.nn.Identity()
        getattr(module, f"register_{kind}")(lambda *args: None)
        expect(not only_runs_forward(module), "sees a module's hooks")
    return only_runs_forward
