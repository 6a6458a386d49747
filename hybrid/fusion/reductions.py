"""Ops over the last dimension, in terms of pointwise ops and a stand-in's `reduced`. Each has torch's parameter names.

As in torch, 16-bit floats are computed in float32, and rounded once at the end.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.emit.values import EmitError
from hybrid.fusion.views import dimension
from hybrid.runtime import private
from hybrid.runtime.strides import accumulator, dtype_name


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of an op that CUDA autocast runs in float32."""
    return torch.float32 if torch.is_autocast_enabled("cuda") and dtype in (torch.float16, torch.bfloat16) else dtype


def in_floats(op: str, input: Any) -> Any:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{op} takes floating point, not {dtype_name(input.dtype)}")
    return input.to(accumulator(input.dtype))


def _last(op: str, input: Any, dim: Any) -> None:
    """Refuses any dimension but the last."""
    count = len(input.sizes)
    dims = [dim] if isinstance(dim, int) else dim or range(count)
    if [dimension(each, count) for each in dims] != [count - 1]:
        raise EmitError(
            f"{op} cannot be fused over {f'dim={dim}' if dim or dim == 0 else 'all dimensions'}, only over the last"
        )


def _kept(result: Any, keepdim: bool, dtype: torch.dtype) -> Any:
    return result.to(dtype) if keepdim else result.to(dtype).squeeze(-1)


def _row_mean(x: Any) -> Any:
    return x.reduced("sum") / x.width()


def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    _last("sum", input, dim)
    dtype = dtype or (autocast_dtype(input.dtype) if input.dtype.is_floating_point else torch.int64)
    x = input if dtype == input.dtype else input.to(dtype)
    return _kept(x.to(accumulator(dtype) if dtype.is_floating_point else torch.int64).reduced("sum"), keepdim, dtype)


def _mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    _last("mean", input, dim)
    input = input.to(dtype or input.dtype)
    return _kept(_row_mean(in_floats("mean", input)), keepdim, input.dtype)


def _comparable(input: Any) -> Any:
    """Rounded to its dtype, which decides what ties, and then in one that a register holds."""
    rounded = input.to(input.dtype, copy=True) if input.dtype.itemsize < 4 else input
    return rounded.to(accumulator(input.dtype) if input.dtype.is_floating_point else torch.int64)


def _extreme(how: str) -> Callable[..., Any]:
    def extreme(input: Any, dim: Any = (), keepdim: bool = False) -> Any:
        _last(how, input, dim)
        return _kept(_comparable(input).reduced(how), keepdim, input.dtype)

    return extreme


def _with_index(name: str) -> Callable[..., Any]:
    def extreme(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        _last(name, input, dim)
        x, columns = _comparable(input), input.counting(input.sizes[-1:])
        value = x.detach().reduced(f"a{name}")
        index = columns.where((x == value) | x.isnan(), 2**62).reduced("amin")
        value = x.reduced("at_index", value=value, index=index, columns=columns)
        found = _kept(value, keepdim, input.dtype), _kept(index, keepdim, torch.int64)
        return value.squeeze(-1).to(input.dtype) if dim is None else getattr(torch.return_types, name)(found)

    return extreme


def _index_only(name: str) -> Callable[..., Any]:
    def index(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        _last(f"arg{name}", input, dim)
        return _with_index(name)(input, -1, keepdim)[1]

    return index


def _truth(name: str, how: str) -> Callable[..., Any]:
    def truth(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        _last(name, input, dim)
        return _kept(
            input.bool().int().reduced(how), keepdim, torch.uint8 if input.dtype == torch.uint8 else torch.bool
        )

    return truth


def _root(x: Any) -> Any:
    """As in torch's norms, it has no slope at 0."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def _spread(name: str, finish: Callable[[Any], Any], with_mean: bool) -> Callable[..., Any]:
    def spread(
        input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        _last(name, input, dim)
        x, correction = in_floats(name, input), int(unbiased is not False) if correction is None else correction
        mean = _row_mean(x)
        variance = (x - mean.detach()).square().reduced("sum") / max(0.0, input.width() - float(correction))
        result = _kept(finish(variance), keepdim, input.dtype)
        return (result, _kept(mean, keepdim, input.dtype)) if with_mean else result

    return spread


def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    _last("logsumexp", input, dim)
    input = input if input.dtype.is_floating_point else input.to(torch.get_default_dtype())
    x = in_floats("logsumexp", input)
    top = x.detach().reduced("amax")
    top = torch.where(top.isinf(), 0, top)
    return _kept((x - top).exp().reduced("sum").log() + top, keepdim, autocast_dtype(input.dtype))


def _softmax(name: str) -> Callable[..., Any]:
    def softmax(input: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
        _last(name, input, int(len(input.sizes) not in (0, 1, 3)) if dim is None else dim)  # torch's implicit choice
        x = in_floats(name, input.to(dtype or input.dtype))
        shifted = x - x.detach().reduced("amax")
        total = (powers := shifted.exp()).reduced("sum")
        result = powers * total.reciprocal() if name == "softmax" else shifted - total.log()
        return result.to(dtype or autocast_dtype(input.dtype))

    return softmax


def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    _last("norm", x, dim)
    wide, ord = in_floats("norm", x.to(dtype or x.dtype)), 2 if ord in ("fro", None) else float(ord)
    if ord not in (1, 2, math.inf):
        raise EmitError(f"norm can be fused for p of 1, 2 or inf, not {ord}")
    result = _root(wide.square().reduced("sum")) if ord == 2 else wide.abs().reduced("sum" if ord == 1 else "amax")
    return _kept(result, keepdim, dtype or autocast_dtype(x.dtype))


def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _vector_norm(input, p, dim, keepdim, dtype=dtype)


def _normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    x = in_floats("normalize", input)
    return (x / _vector_norm(x, p, dim, True).clamp_min(eps)).to(autocast_dtype(input.dtype))


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    dtype, shape = torch.result_type(x1, x2), (x1 + x2).sizes
    units = [_normalize(in_floats("cosine_similarity", x.to(dtype)).expand(shape), 2, dim, eps) for x in (x1, x2)]
    return _kept((units[0] * units[1]).reduced("sum"), False, autocast_dtype(dtype))


def _normalized(op: str, input: Any, normalized_shape: Sequence[int], *affine: Any) -> Any:
    sizes = tuple(map(operator.index, normalized_shape))
    if len(sizes) != 1:
        raise EmitError(f"{op} can be fused only over the last dimension, not over {list(sizes)}")
    if any(shape != sizes for shape in (input.sizes[-1:], *(each.sizes for each in affine if each is not None))):
        raise RuntimeError(f"{op}: the input's last dimension, and the weight and bias, must be {list(sizes)}")
    return in_floats(op, input)


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = _normalized("layer_norm", input, normalized_shape, weight, bias)
    centred = x - _row_mean(x)
    result = centred * (_row_mean(centred.square()) + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).apply_rule("unrounded", autocast_dtype(input.dtype))


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    x = _normalized("rms_norm", input, normalized_shape, weight)
    result = x * (_row_mean(x.square()) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    dtype = autocast_dtype(input.dtype) if private.rms_norm_autocasts else input.dtype
    return (result if weight is None else result * weight).apply_rule("unrounded", dtype)


def at_columns(input: Any, index: Any) -> Any:
    """Each row's element at `index`, [..., 1]. An index out of range gives NaN, since a kernel must not trap."""
    x = in_floats("gather", input)
    picked = x.where(input.counting(input.sizes[-1:]) == index, 0).reduced("sum")
    return torch.where((index >= 0) & (index < input.width()), picked, math.nan)


def _gather(input: Any, dim: int, index: Any) -> Any:
    _last("gather", input, dim)
    if index.sizes != (*input.sizes[:-1], 1) or not input.dtype.is_floating_point or index.dtype.is_floating_point:
        raise EmitError("gather can be fused only for floats, with one index for each row")
    return at_columns(input, index).to(input.dtype)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    **{name: _extreme(name) for name in ("amax", "amin")},
    **{name: _with_index(name) for name in ("max", "min")},
    **{f"arg{name}": _index_only(name) for name in ("max", "min")},
    "any": _truth("any", "amax"),
    "all": _truth("all", "amin"),
    **{f"var{end}": _spread(f"var{end}", lambda x: x, bool(end)) for end in ("", "_mean")},
    **{f"std{end}": _spread(f"std{end}", _root, bool(end)) for end in ("", "_mean")},
    "logsumexp": _logsumexp,
    **{name: _softmax(name) for name in ("softmax", "log_softmax")},
    "norm": _norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_norm": _vector_norm,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "gather": _gather,
}
