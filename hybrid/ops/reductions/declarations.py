"""sum, mean, amax, amin, argmax, var and logsumexp, over any dims."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core.op import FLOATS, Op, define_op
from hybrid.core.samples import Make
from hybrid.emit import reduce as emitted
from hybrid.ops.common import Dims, autocast_widens, dims_of, layouts, rehearse, widens
from hybrid.runtime.tensors import tensors_in

Out = Tensor | None


class Request(NamedTuple):
    """A call's options, whichever way its signature spells them."""

    dim: Dims
    keepdim: bool
    dtype: torch.dtype | None = None
    correction: float = 0


def _sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Out = None
) -> Tensor:
    """The sum over `dim`, as torch.sum."""
    return torch.sum(input, dim, keepdim, dtype=dtype, **_given(out))  # type: ignore[arg-type]


def _mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Out = None
) -> Tensor:
    """The mean over `dim`, as torch.mean."""
    return torch.mean(input, dim, keepdim, dtype=dtype, **_given(out))  # type: ignore[arg-type]


def _amax(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Out = None) -> Tensor:
    """The largest value over `dim`, as torch.amax."""
    return torch.amax(input, dim, keepdim, **_given(out))  # type: ignore[arg-type]


def _amin(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Out = None) -> Tensor:
    """The smallest value over `dim`, as torch.amin."""
    return torch.amin(input, dim, keepdim, **_given(out))  # type: ignore[arg-type]


def _argmax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Out = None) -> Tensor:
    """The index of the first largest value, as torch.argmax. Over several dims, it counts in their row-major order."""
    if not isinstance(dim, (tuple, list)):
        return torch.argmax(input, dim, keepdim, **_given(out))  # type: ignore[arg-type]
    shape = torch.amax(input.detach(), dim, keepdim).shape  # also checks the dims
    dims = dims_of(input.dim(), dim)
    rows = input.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)) if dims else input
    indices = torch.argmax(rows, -1).reshape(shape)
    return indices if out is None else out.resize_(shape).copy_(indices)


def _var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Out = None,
) -> Tensor:
    """The variance over `dim`, as torch.var."""
    request = _var_request(dim, unbiased, keepdim, correction)
    return torch.var(input, request.dim, correction=request.correction, keepdim=keepdim, **_given(out))  # type: ignore[arg-type]


def _var_request(dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None) -> Request:
    if isinstance(dim, bool):  # torch.var(input, unbiased)
        dim, unbiased = None, dim
    if unbiased is not None and (correction is not None or not isinstance(unbiased, bool)):
        raise TypeError("var(): give either unbiased, a bool, or correction")
    return Request(dim, keepdim, None, int(unbiased is not False) if correction is None else correction)


def _check_var(input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: Any, out: Out) -> None:
    request = _var_request(dim, unbiased, keepdim, correction)
    # With the real correction, the stand-in would have no degree of freedom left, and torch would warn.
    valid = isinstance(request.correction, numbers.Real | Tensor)
    rehearse(torch.var, input, request.dim, correction=-1 if valid else correction, keepdim=keepdim)


def _logsumexp(
    input: Tensor, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None, out: Out = None
) -> Tensor:
    """log(sum(exp(input))) over `dim` without overflow, as torch.logsumexp. `dtype` casts the input first."""
    return torch.logsumexp(input if dtype is None else input.to(dtype), dim, keepdim, **_given(out))  # type: ignore[arg-type]


def _given(out: Out) -> dict[str, Any]:
    return {} if out is None else {"out": out}


def _spread(reduced: Tensor, shape: Sequence[int], request: Request) -> Tensor:
    """A result or its gradient, with the reduced dims back in place at size 1."""
    dims = dims_of(len(shape), request.dim)
    return reduced.reshape([1 if dim in dims else size for dim, size in enumerate(shape)])


def _count(shape: Sequence[int], request: Request) -> int:
    return math.prod(shape[dim] for dim in dims_of(len(shape), request.dim))


def _sum_gradient(grad: Tensor, result: None, input: Any, request: Request) -> Tensor:
    return _spread(grad, input.shape, request).to(input.dtype).expand(input.shape)


def _mean_gradient(grad: Tensor, result: None, input: Any, request: Request) -> Tensor:
    return _sum_gradient(grad / _count(input.shape, request), None, input, request)


def _extreme_gradient(grad: Tensor, result: Tensor, input: Tensor, request: Request) -> Tensor:
    ties = input == _spread(result, input.shape, request)
    return _spread(grad, input.shape, request) / ties.sum(dims_of(input.dim(), request.dim), keepdim=True) * ties


def _var_gradient(grad: Tensor, result: None, input: Tensor, request: Request) -> Tensor:
    freedom = _count(input.shape, request) - request.correction
    deviations = input - mean(input, dims_of(input.dim(), request.dim), True)
    if freedom <= 0:
        return _spread(grad, input.shape, request) * torch.where(deviations == 0, math.nan, math.inf).to(input.dtype)
    return 2 / freedom * _spread(grad, input.shape, request) * deviations


def _logsumexp_gradient(grad: Tensor, result: Tensor, input: Tensor, request: Request) -> Tensor:
    weights = (input - _spread(result, input.shape, request)).exp()
    return (_spread(grad, input.shape, request) * weights).to(input.dtype)


def _samples(make: Make) -> Iterator[tuple[Tensor, Dims, bool]]:
    yield make(33, 100), -1, False
    yield make(70001), 0, False  # split, and not a whole number of tiles
    yield make(3, 4500), 1, True
    yield make(600, 130), 0, False
    yield make(600, 8), 1, False
    yield make(3, 5, 7, 9).permute(2, 0, 3, 1), (0, 3), True
    yield make(2, 3, 4), (0, 1, 2), False
    yield from ((x, 1, False) for x in layouts(make, 19, 37))
    yield make(), 0, False
    yield make(0, 5), 1, False


def _autocast(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Out) -> tuple[Any, ...]:
    return (
        input,
        dim,
        keepdim,
        torch.float32 if dtype is None and out is None and autocast_widens(input) else dtype,
        out,
    )


def _declare(
    name: str,
    reference: Callable[..., Tensor],
    gradient: Callable[..., Tensor] | None,
    saves: Sequence[str],
    read: Callable[..., Request] = Request,
    **options: Any,
) -> Op:
    """`read` takes the arguments between `input` and `out`."""

    def check(input: Tensor, *rest: Any) -> None:
        *settings, _ = rest
        rehearse(op.call_reference, input, *settings, None)

    def supports(input: Tensor, *rest: Any) -> bool | str:
        *settings, out = rest
        if list(tensors_in(settings)):  # a plan is kept by a tensor's layout, not by its value
            return "a tensor as dim or correction is left to torch"
        return "out= is left to torch" if out is not None else widens(input.dtype, read(*settings).dtype)

    def request_in(rest: Sequence[Any]) -> Request:
        *settings, _ = rest
        return read(*settings)

    def backward(grad: Tensor, result: Tensor, input: Tensor, *rest: Any) -> Tensor | None:
        return gradient and gradient(grad, result, input, request_in(rest))

    def plan(input: Tensor, *rest: Any) -> Callable[..., Tensor]:
        from hybrid.kernels import reduce

        dim, keepdim, dtype, correction = request_in(rest)
        dtype = torch.int64 if name == "argmax" else dtype or input.dtype
        return reduce.plan(name, input, dims_of(input.dim(), dim), keepdim, dtype, correction)

    def plan_ptx(input: Tensor, *rest: Any) -> Callable[..., Tensor]:
        dim, keepdim, dtype, _ = request_in(rest)
        return emitted.plan(name, input, dims_of(input.dim(), dim), keepdim, dtype or input.dtype)

    options = {"samples": _samples, "bench": lambda make, size: (make.rows(size), -1), "check": check, **options}
    op = define_op(
        name, reference, module="ops", backward=backward, saves=saves, mutates=["out"], fusible=True, **options
    )
    op.register("triton", supports=supports, dtypes=FLOATS, entry="reduce_rows", planned=True)(plan)
    if name in emitted.REDUCERS:
        op.register("ptx", supports=supports, dtypes=FLOATS, entry=f"reduce_{name}", planned=True)(plan_ptx)
    return op


def _var_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield from (
        (x, dim, index % 2 == 0 and x.dim() > 0, keepdim) for index, (x, dim, keepdim) in enumerate(_samples(make))
    )


sum = _declare("sum", _sum, _sum_gradient, [], autocast=_autocast)
mean = _declare("mean", _mean, _mean_gradient, [])
amax = _declare("amax", _amax, _extreme_gradient, ["input", "result"])
amin = _declare("amin", _amin, _extreme_gradient, ["input", "result"])
argmax = _declare("argmax", _argmax, None, [])
var = _declare("var", _var, _var_gradient, ["input"], _var_request, samples=_var_samples, check=_check_var)
logsumexp = _declare("logsumexp", _logsumexp, _logsumexp_gradient, ["input", "result"], autocast=_autocast)
