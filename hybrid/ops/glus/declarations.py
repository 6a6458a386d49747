"""swiglu and geglu."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import layouts
from hybrid.ops.glus import emitted
from hybrid.runtime.strides import Operand, allocator

Optional = Tensor | None
_GROWTH = Growth(is_new_form=lambda gate, up, *rest: up is None)


def _parts(gate: Tensor, up: Optional) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    if not gate.dim() or gate.shape[-1] % 2:
        raise ValueError(f"without up, the last dimension must hold two halves, and the shape is {list(gate.shape)}")
    half = gate.shape[-1] // 2
    return gate[..., :half], gate[..., half:]


def _swiglu(gate: Tensor, up: Optional = None) -> Tensor:
    """silu(gate) * up. Without `up`, the two are the halves of the last dimension."""
    gate, up = _parts(gate, up)
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Optional = None, approximate: str = "none") -> Tensor:
    """gelu(gate, approximate) * up. Without `up`, the two are the halves of the last dimension."""
    gate, up = _parts(gate, up)
    return F.gelu(gate, approximate=approximate) * up


def _glu_backward(gate: Tensor, up: Optional, grad: Tensor, activation: str) -> Any:
    """The gradients by `gate` and `up`, still broadcast. `activation` is "silu", or gelu's `approximate`."""
    if up is None:
        return torch.cat(_glu_backward(*_parts(gate, up), grad, activation), -1)
    gate = gate.to(grad.dtype).expand(grad.shape)
    if activation != "silu":
        slope = torch.ops.aten.gelu_backward(grad * up, gate, approximate=activation)
        return slope, grad * F.gelu(gate, approximate=activation)
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * F.silu(gate)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(4, 8, 128) * 3, make(4, 8, 128)
    yield make(5003), make(5003)
    yield tuple(half.detach() for half in make(17, 96).chunk(2, -1))
    yield from ((gate, make(19, 37)) for gate in layouts(make, 19, 37))
    yield make(6, 1), make(5, 6, 8)
    yield make(), make()
    yield make(0, 3), make(0, 3)
    yield make(3, 5, 128), None
    yield make(14, 9).t(), None
    yield make(3, 0), None


def _check(gate: Tensor, up: Optional, approximate: str = "none") -> None:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    torch.broadcast_tensors(*_parts(gate, up))


def _supports(gate: Tensor, up: Optional, *options: Any) -> bool | str:
    return up is None or up.dtype in FLOATS or "up is not of a common float dtype"


def _backward(grad: Tensor, result: None, gate: Tensor, up: Optional, activation: str = "silu") -> tuple[Any, ...]:
    found = glu_backward(gate, up, grad, activation)
    if up is None:
        return found, None
    if gate.shape == up.shape and gate.dtype == up.dtype:
        return found
    return tuple(each.sum_to_size(like.shape).to(like.dtype) for each, like in zip(found, (gate, up), strict=True))


def _launch(backend: str, like: Tensor, outputs: list[Operand], inputs: Sequence[Tensor], activation: str) -> Any:
    operands = [Operand.of(each, like.shape) for each in inputs]
    if backend == "ptx":
        return emitted.plan(like, outputs, operands, activation)
    from hybrid.ops.glus import kernels

    return kernels.plan(like, outputs, operands, activation)


def _plan(backend: str, *args: Any) -> Callable[..., Any]:
    """For swiglu, geglu and their gradient: the tensors, and then the activation unless it is silu."""
    inputs, activation = (args[:-1], args[-1]) if isinstance(args[-1], str) else (args, "silu")
    if inputs[1] is None:
        return _plan_joined(backend, inputs[0], inputs[2:], activation)
    like, dtype, backward = torch.broadcast_tensors(*inputs)[0], torch.result_type(*inputs[:2]), len(inputs) == 3
    launch = _launch(backend, like, [Operand.new(dtype, like.shape)] * (1 + backward), inputs, activation)
    allocate = allocator(like.device, like.shape, dtype)

    def forward(gate: Tensor, up: Tensor, *options: Any) -> Tensor:
        launch(out := allocate(), gate, up)
        return out

    def gradients(gate: Tensor, up: Tensor, grad: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        launch(for_gate := allocate(), for_up := allocate(), gate, up, grad)
        return for_gate, for_up

    return gradients if backward else forward


def _plan_joined(backend: str, joined: Tensor, grads: Sequence[Tensor], activation: str) -> Callable[..., Any]:
    gate, up = _parts(joined, None)
    allocate = allocator(joined.device, (joined if grads else gate).shape, joined.dtype)
    outputs = list(map(Operand.of, _parts(allocate(), None))) if grads else [Operand.new(gate.dtype, gate.shape)]
    launch = _launch(backend, gate, outputs, [gate, up, *grads], activation)
    halves = [gate.shape[-1]] * 2

    def forward(joined: Tensor, *options: Any) -> Tensor:
        launch(out := allocate(), *joined.split_with_sizes(halves, -1))
        return out

    def gradients(joined: Tensor, up: None, grad: Tensor, *options: Any) -> Tensor:
        launch(*(out := allocate()).split_with_sizes(halves, -1), *joined.split_with_sizes(halves, -1), grad)
        return out

    return gradients if grads else forward


_SHARED: dict[str, Any] = {
    "module": "ops",
    "backward": _backward,
    "saves": ["gate", "up"],
    "check": _check,
    "growth": _GROWTH,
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
    growth=_GROWTH,
)

for _op in (swiglu, geglu, glu_backward):
    for _backend in ("triton", "ptx"):
        _register = _op.register(_backend, supports=_supports, dtypes=FLOATS, entry="pointwise", planned=True)
        _register(functools.partial(_plan, _backend))
