"""ops.experts."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.gradients import differentiate_reference
from hybrid.core.op import FLOATS, Op, define_op
from hybrid.core.samples import Make
from hybrid.ops.common import check_number, needs_reference
from hybrid.ops.experts import passes
from hybrid.ops.experts.gating import expert_glu
from hybrid.ops.experts.passes import Operands
from hybrid.ops.experts.routing import sort_slots
from hybrid.ops.experts.types import IGNORED, Routing
from hybrid.runtime.strides import accumulator

Optional = Tensor | None
ACTIVATIONS = {"silu": "silu", "gelu": "none", "gelu_tanh": "tanh"}  # to the names that the GLUs' kernels use
PUBLIC_ACTIVATIONS = {name: public for public, name in ACTIVATIONS.items()}
MOST_EXPERTS, MOST_SLOTS = 1 << 14, 1 << 30  # for the kernels


def _experts(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    indices: Tensor,
    weights: Tensor,
    activation: str = "silu",
    gate_up_bias: Optional = None,
    down_bias: Optional = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    ignore_index: int | None = None,
) -> Tensor:
    """Each token's weighted sum of the gated MLPs that `indices` choose for it.

    `x` is [..., hidden], and `indices` and `weights` are [..., choices]. `gate_up_weight` is [experts, 2 * width,
    hidden], with the gate's rows first unless `interleaved`, and `down_weight` is [experts, hidden, width]. The GLU is
    activation(alpha * gate) / alpha * (up + up_offset), where `limit` first clamps the gate from above and up from
    both sides. An index that equals `ignore_index` adds nothing. One out of range gives its token NaN.
    """
    _check(x, gate_up_weight, down_weight, indices, weights, activation, gate_up_bias, down_bias, interleaved, limit,
           alpha, up_offset, ignore_index)  # fmt: skip
    gating, count = (ACTIVATIONS[activation], interleaved, limit, alpha, up_offset), len(gate_up_weight)
    bounds, _, sources, places = sort_slots.reference(_as_rows(indices), count, ignore_index)
    sizes, results = bounds.diff().tolist(), []
    biases = [[None] * count if each is None else each.unbind() for each in (gate_up_bias, down_bias)]
    groups = _as_rows(x)[sources[: sum(sizes)]].split(sizes)
    for rows, first, second, first_bias, second_bias in zip(groups, gate_up_weight, down_weight, *biases, strict=True):
        results.append(F.linear(expert_glu.reference(F.linear(rows, first, first_bias), gating), second, second_bias))
    wide = accumulator(results[0].dtype)
    unserved = torch.tensor([[torch.nan], [0]], dtype=wide, device=x.device).expand(2, x.shape[-1])  # INVALID, IGNORED
    factors = _as_rows(weights).to(wide).where(places != IGNORED, 0)
    return (torch.cat([*results, unserved])[places] * factors[..., None]).sum(1).to(results[0].dtype).view(x.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def _check(
    x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor, activation: str, gate_up_bias: Optional,
    down_bias: Optional, interleaved: bool, limit: float | None, alpha: float, up_offset: float, ignored: int | None,
) -> None:  # fmt: skip
    if x.dim() == 0 or not x.is_floating_point():
        raise RuntimeError(f"x must be floats of shape [..., hidden], not {x.dtype} {list(x.shape)}")
    hidden = x.shape[-1]
    if gate_up.dim() != 3 or gate_up.shape[2] != hidden or gate_up.shape[1] % 2 or gate_up.shape[0] == 0:
        raise RuntimeError(f"gate_up_weight must be [experts, 2 * width, {hidden}], not {list(gate_up.shape)}")
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    for name, tensor, shape in (
        ("gate_up_weight", gate_up, gate_up.shape),
        ("down_weight", down, (count, hidden, width)),
        ("gate_up_bias", gate_up_bias, (count, 2 * width)),
        ("down_bias", down_bias, (count, hidden)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"{name} must be {list(shape)}, not {list(tensor.shape)}")
        if tensor is not None and tensor.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
            raise RuntimeError(f"{name} must have the dtype of x, {x.dtype}, not {tensor.dtype}")
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"indices must be int64 or int32, not {indices.dtype}")
    if indices.dim() != x.dim() or indices.shape[:-1] != x.shape[:-1]:
        raise RuntimeError(f"indices must have a row for each token of x, {list(x.shape)}, not {list(indices.shape)}")
    if weights.shape != indices.shape or not weights.is_floating_point():
        raise RuntimeError(
            f"weights must be floats of {list(indices.shape)}, not {weights.dtype} {list(weights.shape)}"
        )
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if ignored is not None and not isinstance(ignored, int):
        raise TypeError(f"ignore_index must be an int or None, not {type(ignored).__name__}")
    check_number("alpha", alpha, above=0)
    check_number("up_offset", up_offset)
    if limit is not None:
        check_number("limit", limit, above=0)


def _supports(x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> bool | str:
    _check(x, gate_up, down, indices, weights, *rest)  # torch.compile traces this, and not the check
    if x.dtype not in FLOATS or weights.dtype not in FLOATS:
        return "a tensor is not of a common float dtype"
    if any([each is not None and each.dtype != x.dtype for each in (gate_up, down, *rest[1:3])]):
        return "the experts have another dtype than x"
    if gate_up.shape[0] > MOST_EXPERTS or indices.numel() > MOST_SLOTS:
        return f"there are more than {MOST_EXPERTS:,} experts or {MOST_SLOTS:,} indices"
    return gate_up.numel() > 0 or "the experts have no width"


def _autocast(
    x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor, activation: str, gate_up_bias: Optional,
    down_bias: Optional, *rest: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """As for linear layers. The routing weights stay as they are."""
    layers = [x, gate_up, down, gate_up_bias, down_bias]
    if x.dtype in FLOATS[:3] and torch.is_autocast_enabled(x.device.type):
        layers = [each if each is None else each.to(torch.get_autocast_dtype(x.device.type)) for each in layers]
    return *layers[:3], indices, weights, activation, *layers[3:], *rest


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    """Their values are alike in size, so that the largest error is that of many roundings, and not of one."""

    def layer(tokens: tuple[int, ...], hidden: int, width: int, count: int, choices: int) -> list[Tensor]:
        x, gate_up, down, weights = (
            (make(*shape) - 0.5).sign() * 0.5 + make(*shape) / 16
            for shape in ((*tokens, hidden), (count, 2 * width, hidden), (count, hidden, width), (*tokens, choices))
        )
        return [x, gate_up * 2 / hidden**0.5, down / width**0.5, make.integers(count, *tokens, choices), weights]

    yield tuple(layer((48,), 32, 32, 3, 2))
    x, gate_up, down, indices, weights = layer((11, 5), 29, 27, 4, 3)
    x, gate_up, down, indices = (each.mT.contiguous().mT for each in (x, gate_up, down, indices.int()))
    yield x, gate_up, down, indices, weights.float(), "silu", make(4, 54) / 4, make(4, 29), True, 1.0, 1.702, 1.0
    x, gate_up, down, indices, weights = layer((140,), 32, 32, 3, 1)
    yield x, gate_up, down, indices * 0 + 1, weights, "gelu_tanh"
    yield *layer((64,), 32, 32, 3, 2), "gelu", None, make(3, 32), False, None, 1.0, 0.0, 1
    yield tuple(layer((0,), 16, 8, 2, 2))


def _bench(make: Make, size: int) -> tuple[Tensor, ...]:
    """The rows that go into the first product take about `size` bytes."""
    x = make.rows(size // 4, 1024)
    return x, make(16, 1024, 1024) / 32, make(16, 1024, 512) / 32, make.integers(16, len(x), 4), make(len(x), 4)


experts = define_op(
    "experts",
    _experts,
    module="ops",
    check=_check,
    autocast=_autocast,
    samples=_samples,
    bench=_bench,
    fake=lambda x, *rest: x.new_empty(x.shape),
    opaque=True,
)


def _in_triton(step: Op, *args: Any) -> Any:
    return step.call_on("triton", *args)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, activation: str, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        given, gating = Operands(*tensors), (ACTIVATIONS[activation], *options[:-1])
        joined, routing = passes.first_half(_in_triton, given, indices, options[-1])
        ctx.save_for_backward(indices, joined, *routing, *tensors)
        ctx.activation, ctx.options, ctx.gating = activation, options, gating
        return passes.second_half(_in_triton, given, joined, routing, gating)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (indices, joined, *saved), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        routing, given = Routing(*saved[:4]), Operands(*saved[4:])
        if needs_reference(grad):
            args = *given[:3], indices, given.weights, ctx.activation, *given[4:], *ctx.options
            wanted = *needed[:3], False, needed[3], False, *needed[4:], *[False] * len(ctx.options)
            every = differentiate_reference(experts, args, [grad], wanted)
            return None, None, None, *every[:3], every[4], *every[6:8]
        found = passes.backward(_in_triton, given, indices, joined, routing, ctx.gating, grad.contiguous(), needed)
        return None, None, None, *found


@experts.register("triton", supports=_supports, entry="grouped_product", composite=True)
def _from_steps(
    x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor, activation: str, gate_up_bias: Optional,
    down_bias: Optional, interleaved: bool, limit: float | None, alpha: float, up_offset: float, ignored: int | None,
) -> Tensor:  # fmt: skip
    rows, indices, weights = [_as_rows(each).contiguous() for each in (x, indices, weights)]
    biases = [each if each is None else each.contiguous() for each in (gate_up_bias, down_bias)]
    options = bool(interleaved), limit, alpha, up_offset, ignored
    return _Experts.apply(indices, activation, options, rows, gate_up, down, weights, *biases).view(x.shape)
