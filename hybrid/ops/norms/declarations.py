"""rms_norm, add_rms_norm and layer_norm."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid.core.growth import Growth
from hybrid.core.op import FLOATS, define_op
from hybrid.core.replays import BACKWARD_CALLS, OneCall
from hybrid.core.samples import Make
from hybrid.ops.common import autocast_widens, layouts
from hybrid.runtime import private

Shape = int | Sequence[int]
Vector = Tensor | None

WIDEST = 1 << 22  # elements a row, for the kernels
_GROWTH = Growth(("offset",))


def _sizes(shape: Shape) -> Sequence[int]:
    return shape if isinstance(shape, (tuple, list)) else (shape,)  # type: ignore[return-value]


def _default_eps(eps: float | None, dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if eps is None else eps


def _in_one_dtype(
    function: Callable[..., Tensor], input: Tensor, shape: Shape, vectors: Sequence[Vector], eps: Any
) -> Tensor:
    """torch's norms want their weights in the input's dtype."""
    if not input.is_floating_point() or all([vector is None or vector.dtype == input.dtype for vector in vectors]):
        return function(input, _sizes(shape), *vectors, eps)
    wide = torch.promote_types(input.dtype, torch.float32)
    widened = [vector if vector is None else vector.to(wide) for vector in vectors]
    return function(input.to(wide), _sizes(shape), *widened, eps).to(input.dtype)


def _shifted(weight: Vector, offset: float, like: Tensor) -> Vector:
    """Wide, since a 16-bit sum would lose the weight's last digits."""
    if not isinstance(offset, int | float):
        raise TypeError(f"offset must be a number, not {type(offset).__name__}")
    if not offset:
        return weight
    if weight is None:
        raise ValueError("offset is added to the weight, and there is none")
    return weight.to(torch.promote_types(like.dtype, torch.float32)) + offset


def _rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Vector = None, eps: float | None = None, offset: float = 0
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * (offset + weight), as torch's rms_norm. `weight` may be float32."""
    return _in_one_dtype(F.rms_norm, input, normalized_shape, [_shifted(weight, offset, input)], eps)


def _add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Vector = None,
    eps: float | None = None,
    offset: float = 0,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + residual), x + residual), both in the dtype of the sum, also under autocast."""
    total = x + residual
    return _rms_norm(total, normalized_shape, weight, eps, offset).to(total.dtype), total


def _layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Vector = None, bias: Vector = None, eps: float = 1e-5
) -> Tensor:
    """As torch.nn.functional.layer_norm. `weight` and `bias` may be float32."""
    return _in_one_dtype(F.layer_norm, input, normalized_shape, [weight, bias], eps)


def _norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Vector,
    extra: Tensor | None,
    dims: int,
    eps: float,
    centred: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    offset: float = 0,
) -> Any:
    """A norm's gradient by x, plus `extra`; then those by the weight and the bias, where a dtype asks for them."""
    wide, along = torch.promote_types(x.dtype, torch.float32), tuple(range(-dims, 0))
    deviation, grad = x.to(wide), grad.to(wide)
    weighted = grad if weight is None else grad * (weight.to(wide) + offset if offset else weight.to(wide))
    if centred:
        deviation = deviation - deviation.mean(along, keepdim=True)
    scale = (deviation.square().mean(along, keepdim=True) + eps).rsqrt()
    normed = deviation * scale
    dx = weighted - normed * (weighted * normed).mean(along, keepdim=True)
    dx = scale * (dx - weighted.mean(along, keepdim=True) if centred else dx)
    dx = (dx if extra is None else dx + extra).to(x.dtype)
    terms = [(grad * normed, weight_dtype), (grad, bias_dtype)]
    others = [term[None].sum(tuple(range(1 + x.dim() - dims))).to(dtype) for term, dtype in terms if dtype]
    return (dx, *others) if others else dx


def _inputs(make: Make) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    yield make(33, 128), (128,)
    yield make(3, 7, 101), (101,)  # with edges
    yield make(11, 1000) + 5, (1000,)
    yield make(2, 33000), (33000,)  # in chunks
    yield make(9, 33001), (33001,)  # in chunks, with edges
    yield make(3, 12288), (12288,)
    yield make(4, 10, 24), (10, 24)
    yield make(4, 24, 10).transpose(1, 2), (10, 24)
    yield make(2, 5, 3, 16).transpose(1, 2), (16,)
    yield from ((x, (37,)) for x in layouts(make, 19, 37))
    yield make(0, 5), (5,)


def _samples(make: Make, vectors: int) -> Iterator[tuple[Any, ...]]:
    for x, shape in _inputs(make):
        yield x, shape, *(make(*shape) for _ in range(vectors)), 1e-5
    yield make(20, 64), (64,), *(None for _ in range(vectors)), 0.0
    yield make(20, 64), [64], *(make(128, dtype=torch.float32)[::2] for _ in range(vectors)), 0.1


def _rms_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield from _samples(make, 1)
    for rows, width, offset in ((9, 128, 1), (5, 101, -0.5), (2, 12288, 1), (2, 33001, 1)):
        yield make(rows, width), (width,), make(width) / 64, 1e-5, offset


def _backward_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield make(33, 128), make(33, 128), make(128), make(33, 128), 1, 1e-5, False, make.dtype, None
    yield make(9, 77), make(9, 77), None, None, 1, 1e-5, True, None, make.dtype


norm_backward = define_op(
    "norm_backward", _norm_backward, module="gradients", samples=_backward_samples, growth=_GROWTH
)


@norm_backward.register("triton", dtypes=FLOATS, entry="norm_backward", planned=True)
def _plan_backward(
    grad: Tensor, x: Tensor, weight: Vector, extra: Tensor | None, dims: int, eps: float, centred: bool,
    weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None, offset: float,
) -> Callable[..., Any]:  # fmt: skip
    from hybrid.ops.norms.backward_plans import plan_backward

    run = plan_backward(grad, x, weight, extra, dims, eps, centred, (weight_dtype, bias_dtype), offset)
    return lambda grad, x, weight, extra, *options: run(x, grad, extra, weight)


def _backward_call(
    grad: Tensor, x: Tensor, extra: Any, shape: Shape, eps: Any, offset: float, vectors: Sequence[Any],
    needed: Sequence[bool],
) -> OneCall:  # fmt: skip
    """`vectors` has the weight, and for layer_norm the bias. `needed` has a flag for each of those."""
    dtypes = [vector.dtype if wanted else None for vector, wanted in zip(vectors, needed, strict=True)]
    centred, positions = len(vectors) == 2, [0, *(at for at, dtype in enumerate(dtypes, 2) if dtype)]
    options = len(_sizes(shape)), _default_eps(eps, x.dtype), centred, dtypes[0], dtypes[1] if centred else None
    return OneCall(norm_backward, (grad, x, vectors[0], extra, *options, offset), positions)


def _gradients(call: OneCall) -> list[Any]:
    """One for each argument of rms_norm or layer_norm."""
    found, gradients = norm_backward(*call.args), [None] * 5
    for position, gradient in zip(call.positions, found if isinstance(found, tuple) else [found], strict=True):
        gradients[position] = gradient
    return gradients


def _rms_call(
    grad: Tensor, result: None, input: Tensor, shape: Shape, weight: Vector, eps: Any, offset: float, *,
    needed: Sequence[bool],
) -> OneCall:  # fmt: skip
    return _backward_call(grad, input, None, shape, eps, offset, [weight], needed[2:3])


def _layer_call(
    grad: Tensor, result: None, input: Tensor, shape: Shape, weight: Vector, bias: Vector, eps: float, *,
    needed: Sequence[bool],
) -> OneCall:  # fmt: skip
    return _backward_call(grad, input, None, shape, eps, 0, [weight, bias], needed[2:4])


def _rms_backward(*args: Any, needed: Sequence[bool]) -> list[Any]:
    return _gradients(_rms_call(*args, needed=needed))


def _layer_backward(*args: Any, needed: Sequence[bool]) -> list[Any]:
    return _gradients(_layer_call(*args, needed=needed))


def _add_rms_backward(
    grads: Any, results: Any, x: Any, residual: Any, shape: Shape, weight: Vector, eps: Any, offset: float, *,
    needed: Sequence[bool],
) -> Any:  # fmt: skip
    (for_normed, for_total), (_, total) = grads, results
    dx, _, dw, _, _ = _gradients(
        _backward_call(for_normed, total, for_total, shape, eps, offset, [weight], needed[3:4])
    )
    return (
        dx if x.dtype == dx.dtype else dx.to(x.dtype),
        dx if residual.dtype == dx.dtype else dx.to(residual.dtype),
        None,
        dw,
        None,
        None,
    )


def _check(function: Callable[..., Tensor], input: Tensor, shape: Shape, *rest: Any) -> None:
    """Raises torch's own errors, on no rows at all where the shape fits."""
    fits = 0 < len(_sizes(shape)) <= input.dim() and input.shape[-len(_sizes(shape)) :] == tuple(_sizes(shape))
    function(input.new_empty(0, *_sizes(shape)) if fits else input.detach(), shape, *rest)


def _supports(input: Tensor, shape: Shape, *rest: Any) -> bool | str:
    *vectors, eps = rest
    if any(isinstance(vector, Tensor) and vector.dtype not in FLOATS for vector in vectors) or isinstance(eps, Tensor):
        return "the weights are not of a common float dtype, or eps is a tensor"
    return math.prod(_sizes(shape)) <= WIDEST or f"rows are wider than {WIDEST:,} elements"


def _supports_rms(*args: Any) -> bool | str:
    return _supports(*args[:-1])


def _supports_add(x: Tensor, residual: Tensor, *rest: Any) -> bool | str:
    alike = isinstance(residual, Tensor) and residual.shape == x.shape and residual.dtype in FLOATS
    return _supports_rms(x, *rest) if alike else "residual is not a float tensor of x's shape"


def _autocast(input: Tensor, *rest: Any) -> tuple[Any, ...]:
    return input.float() if autocast_widens(input) else input, *rest


rms_norm = define_op(
    "rms_norm",
    _rms_norm,
    module="ops",
    backward=_rms_backward,
    saves=["input", "weight"],
    check=lambda *args: _check(_rms_norm, *args),
    autocast=_autocast if private.rms_norm_autocasts else None,  # older releases of torch leave it out
    samples=_rms_samples,
    growth=_GROWTH,
    bench=lambda make, size: (make.rows(size), (4096,), make(4096), 1e-6),
)
add_rms_norm = define_op(
    "add_rms_norm",
    _add_rms_norm,
    module="ops",
    backward=_add_rms_backward,
    saves=["result[1]", "weight"],
    check=lambda x, residual, *rest: _check(_rms_norm, torch.broadcast_tensors(x, residual)[0], *rest),
    samples=lambda make: ((x, make(*x.shape), *rest) for x, *rest in _rms_samples(make)),
    growth=_GROWTH,
    bench=lambda make, size: (make.rows(size), make.rows(size), (4096,), make(4096), 1e-6),
)
layer_norm = define_op(
    "layer_norm",
    _layer_norm,
    module="ops",
    backward=_layer_backward,
    saves=["input", "weight", "bias"],
    check=lambda *args: _check(_layer_norm, *args),
    autocast=_autocast,
    samples=lambda make: _samples(make, 2),
    bench=lambda make, size: (make.rows(size), (4096,), make(4096), make(4096)),
)
BACKWARD_CALLS.update({rms_norm: _rms_call, layer_norm: _layer_call})


def _plan(
    x: Tensor, residual: Any, shape: Shape, weight: Vector, bias: Vector, eps: Any, centred: bool, offset: float = 0
) -> Callable[..., Any]:
    from hybrid.ops.norms.forward_kernels import plan_forward

    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return plan_forward(x, residual, weight, bias, len(_sizes(shape)), _default_eps(eps, dtype), centred, offset)


@rms_norm.register("triton", supports=_supports_rms, dtypes=FLOATS, entry="norm_forward", planned=True)
def _plan_rms(input: Tensor, shape: Shape, weight: Vector, eps: Any, offset: float) -> Callable[..., Any]:
    run = _plan(input, None, shape, weight, None, eps, centred=False, offset=offset)
    return lambda input, shape, weight, eps, offset: run(input, None, weight, None)


@add_rms_norm.register("triton", supports=_supports_add, dtypes=FLOATS, entry="norm_forward", planned=True)
def _plan_add_rms(
    x: Tensor, residual: Tensor, shape: Shape, weight: Vector, eps: Any, offset: float
) -> Callable[..., Any]:
    run = _plan(x, residual, shape, weight, None, eps, centred=False, offset=offset)
    return lambda x, residual, shape, weight, eps, offset: run(x, residual, weight, None)


@layer_norm.register("triton", supports=_supports, dtypes=FLOATS, entry="norm_forward", planned=True)
def _plan_layer(input: Tensor, shape: Shape, weight: Vector, bias: Vector, eps: float) -> Callable[..., Any]:
    run = _plan(input, None, shape, weight, bias, eps, centred=True)
    return lambda input, shape, weight, bias, eps: run(input, None, weight, bias)
