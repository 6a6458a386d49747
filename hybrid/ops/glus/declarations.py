"""swiglu and geglu."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import layouts
from hybrid.ops.glus import emitted
from hybrid.runtime.strides import Operand, allocator


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate, approximate) * up."""
    return F.gelu(gate, approximate=approximate) * up


def _glu_backward(gate: Tensor, up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients by `gate` and `up`, still broadcast. `activation` is "silu", or gelu's `approximate`."""
    gate = gate.to(grad.dtype).expand(grad.shape)
    if activation != "silu":
        slope = torch.ops.aten.gelu_backward(grad * up, gate, approximate=activation)
        return slope, grad * F.gelu(gate, approximate=activation)
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * F.silu(gate)


def _samples(make: Make) -> Iterator[tuple[Tensor, ...]]:
    yield make(4, 8, 128) * 3, make(4, 8, 128)
    yield make(5003), make(5003)
    yield tuple(half.detach() for half in make(17, 96).chunk(2, -1))
    yield from ((gate, make(19, 37)) for gate in layouts(make, 19, 37))
    yield make(6, 1), make(5, 6, 8)
    yield make(), make()
    yield make(0, 3), make(0, 3)


def _check(gate: Tensor, up: Tensor, approximate: str = "none") -> None:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    torch.broadcast_tensors(gate, up)


def _supports(gate: Tensor, up: Tensor, *options: Any) -> bool | str:
    return up.dtype in FLOATS or "up is not of a common float dtype"


def _backward(grad: Tensor, result: None, gate: Tensor, up: Tensor, activation: str = "silu") -> tuple[Tensor, ...]:
    found = glu_backward(gate, up, grad, activation)
    if gate.shape == up.shape and gate.dtype == up.dtype:
        return found
    return tuple(each.sum_to_size(like.shape).to(like.dtype) for each, like in zip(found, (gate, up), strict=True))


def _plan(backend: str, *args: Any) -> Callable[..., Any]:
    """For swiglu, geglu and their gradient: the tensors, and then the activation unless it is silu."""
    inputs, activation = (args[:-1], args[-1]) if isinstance(args[-1], str) else (args, "silu")
    like, dtype, backward = torch.broadcast_tensors(*inputs)[0], torch.result_type(*inputs[:2]), len(inputs) == 3
    operands = [Operand.new(dtype, like.shape)] * (1 + backward), [Operand.of(each, like.shape) for each in inputs]
    if backend == "ptx":
        launch = emitted.plan(like, *operands, activation)
    else:
        from hybrid.ops.glus import kernels

        launch = kernels.plan(like, *operands, activation)
    allocate = allocator(like.device, like.shape, dtype)

    def forward(gate: Tensor, up: Tensor, *options: Any) -> Tensor:
        launch(out := allocate(), gate, up)
        return out

    def gradients(gate: Tensor, up: Tensor, grad: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        launch(for_gate := allocate(), for_up := allocate(), gate, up, grad)
        return for_gate, for_up

    return gradients if backward else forward


_SHARED: dict[str, Any] = {
    "module": "ops",
    "backward": _backward,
    "saves": ["gate", "up"],
    "check": _check,
    "bench": lambda make, size: (make.rows(size), make.rows(size)),
}

swiglu = define_op("swiglu", _swiglu, samples=_samples, **_SHARED)
geglu = define_op(
    "geglu",
    _geglu,
    samples=lambda make: ((*pair, "tanh" if index % 2 else "none") for index, pair in enumerate(_samples(make))),
    **_SHARED,
)
glu_backward = define_op(
    "glu_backward",
    _glu_backward,
    module="gradients",
    samples=lambda make: ((make(9, 64), make(9, 64), make(9, 64), name) for name in ("silu", "none", "tanh")),
)

for _op in (swiglu, geglu, glu_backward):
    for _backend in ("triton", "ptx"):
        _register = _op.register(_backend, supports=_supports, dtypes=FLOATS, entry="pointwise", planned=True)
        _register(functools.partial(_plan, _backend))
