"""A module's own code and settings around small random parts, on the CPU, so that its weights are never read."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybrid.models.recognition.findings import own_class

TOLERANCE = 2e-5  # of a row's largest value: code that rounds to float32 passes, and GELU's two forms differ


class Stub(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def stand_in(module: nn.Module, **parts: Any) -> Any:
    """Of the module's class and with its plain attributes, but with only these parameters and children."""
    kind = own_class(module)
    twin = object.__new__(kind)
    nn.Module.__init__(twin)
    own = {name: value for name, value in vars(module).items() if name not in vars(twin)}
    vars(twin).update({name: value for name, value in own.items() if not callable(getattr(kind, name, None))})
    if "gradient_checkpointing" in own:
        twin.gradient_checkpointing = False  # type: ignore[assignment]
    for name, value in parts.items():
        vars(twin).pop(name, None)
        setattr(twin, name, value)
    return twin


def config_with(config: Any, **changes: Any) -> Any:
    config = copy.deepcopy(config)
    for name, value in changes.items():
        setattr(config, name, value)
    return config


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def of_many_sizes(*shape: int) -> Tensor:
    """[2, 5, *shape], with rows small enough to show an epsilon and large enough to show a clamp."""
    sizes = torch.logspace(-3, 3, 5, dtype=torch.float64).view(5, *[1] * len(shape))
    return (random(2, 5, *shape).detach() * sizes).requires_grad_()


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.float64)


def bend(width: int) -> Stub:
    """A function of the last dimension that is like no other, and commutes with none."""
    matrix = random(width, width).detach() / width
    return Stub(lambda x: x @ matrix + (x @ matrix.T).asinh())


def has_own_tensors(module: nn.Module) -> bool:
    """A stand-in lacks them, which code that asks with getattr would hide."""
    return bool([*module.parameters(recurse=False), *module.buffers(recurse=False)])


def close(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.shape != ours.shape:
        return False
    theirs, ours = torch.atleast_1d(theirs.double(), ours.double())
    return bool(((theirs - ours).abs() <= TOLERANCE * ours.abs().amax(-1, keepdim=True) + 1e-12).all())


def alike(theirs: Tensor, ours: Tensor, inputs: Sequence[Tensor]) -> bool:
    """In value, and in the gradient by each input."""
    if not close(theirs, ours):
        return False
    incoming = torch.randn_like(ours)
    options: dict[str, Any] = {"retain_graph": True, "materialize_grads": True}
    grads = [torch.autograd.grad(out, inputs, incoming.to(out.dtype), **options) for out in (theirs, ours)]
    return all(map(close, *grads))


def alike_in_any_shape(forward: Callable[[Tensor], Tensor], x: Tensor, ours: Tensor, others: Sequence[Tensor]) -> bool:
    """For a function of the last dimension. Code that names a dimension from the front agrees in one shape only."""
    shapes = (x.shape[:-1], (-1,), (len(x), 1, -1))
    pairs = ((forward(x.view(*shape, x.shape[-1])), ours.view(*shape, ours.shape[-1])) for shape in shapes)
    return all(alike(*pair, [x, *others]) for pair in pairs)


def in_both_modes(twin: nn.Module, holds: Callable[[], bool]) -> bool:
    for training in (True, False):
        for module in twin.modules():
            module.training = training
        if not holds():
            return False
    return True


def differs(module: nn.Module) -> str:
    return f"{own_class(module).__name__} computes something else than ours"
