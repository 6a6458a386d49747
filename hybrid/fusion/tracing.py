"""Records the torch ops of a function, by calling it on stand-ins of one element.

Each pointwise op also runs on the stand-ins, so result types and errors are torch's own. Shapes are kept beside them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.core.choice import call_under
from hybrid.emit.values import EmitError
from hybrid.fusion.composites import COMPOSITES
from hybrid.fusion.nodes import Output, Placement, Shape, Trace, needed_for
from hybrid.fusion.recording import Recording, Symbol
from hybrid.fusion.reductions import REDUCTIONS
from hybrid.fusion.rules import RULES
from hybrid.fusion.scalars import Scalar, ValueNeeded, example_of
from hybrid.fusion.views import VIEWS
from hybrid.runtime.tensors import tensors_in

_MADE_OF_OTHERS = VIEWS | REDUCTIONS | COMPOSITES

_SPELLINGS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "truediv": "div", "negative": "neg",
    "absolute": "abs", "sgn": "sign", "fix": "trunc", "clip": "clamp", "log_sigmoid": "logsigmoid",
    "special_expit": "sigmoid", "special_erf": "erf", "special_expm1": "expm1", "special_log1p": "log1p",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "_threshold": "threshold",
    "mod": "remainder", "floordiv": "floor_divide", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "special_xlogy": "xlogy", "special_softmax": "softmax", "special_log_softmax": "log_softmax",
    "special_logsumexp": "logsumexp", "swapaxes": "transpose", "swapdims": "transpose",
}  # fmt: skip
_CASTS = (
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "short",
    "char",
    "byte",
    "bool",
)
_PROMOTING = ("add", "sub", "mul", "div", "pow", "clamp", "clamp_min", "clamp_max")
_NUMBERS = ("alpha", "beta", "value", "threshold", "negative_slope", "min_val", "max_val", "fill_value")
_FILLS = {"zeros_like": 0, "ones_like": 1}
_QUERIES = ("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "result_type")
_SHAPE_QUERIES = ("shape", "size", "numel", "nelement", "len", "dim", "ndim", "ndimension")
_DISPATCHERS_QUERIES = ("device", "requires_grad")  # a stand-in's answers are not the argument's
_AUTOCAST_TO_FLOAT32 = (
    "exp",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "pow",
    "square",
    "reciprocal",
    "rsqrt",
    "softplus",
    "tan",
)


class _Traced(Tensor):
    """Its own methods are what the ops in views.py, reductions.py and composites.py are made of."""

    symbol: Symbol
    recording: Recording
    is_aliased: bool  # with the caller or another result, so it cannot be changed in place

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        op, in_place, _ = _parse(name)
        kwargs = dict(kwargs or {})
        if op in _MADE_OF_OTHERS and not _is_pairwise(op, args, kwargs):
            return _made_of_others(op, in_place, args, kwargs)
        # Tensor's own method calls it with this one switched off.
        return Tensor.__torch_function__(_record, (), (name, function, args, kwargs))

    @property
    def sizes(self) -> Shape:
        self.recording.depends_on_shapes = True
        return self.symbol.shape

    def width(self) -> int:
        self.recording.reads_sizes = True
        return self.sizes[-1]

    def moved(self, op: str, *move: Any) -> "_Traced":
        self.is_aliased = True
        return _traced(self.recording, self.recording.view(op, self.symbol, move), is_aliased=True)

    def joined(self, tensors: Sequence["_Traced"], dim: int) -> "_Traced":
        return _traced(self.recording, self.recording.concatenate([each.symbol for each in tensors], dim))

    def reduced(self, how: str, **others: "_Traced") -> "_Traced":
        symbols = {name: each.symbol for name, each in others.items()}
        return _traced(self.recording, self.recording.reduce(how, self.dtype, input=self.symbol, **symbols))

    def counting(self, shape: Shape) -> "_Traced":
        return _traced(self.recording, self.recording.counting(shape))

    def uniform(self) -> "_Traced":
        """A new random float32 below 1 for each element."""
        recording = self.recording
        operands = {"index": recording.counting(self.sizes), "seed": recording.seed(), "stream": str(recording.draws)}
        return _traced(recording, recording.pointwise("uniform", operands, torch.float32, torch.int64))

    def apply_rule(self, op: str, dtype: torch.dtype | None = None, **others: Any) -> "_Traced":
        """It is computed in our dtype, which is also the result's by default."""
        operands = {name: _held(each) for name, each in {"input": self, **others}.items()}
        return _traced(self.recording, self.recording.pointwise(op, operands, dtype or self.dtype, self.dtype))

    def become(self, result: "_Traced") -> "_Traced":
        if self.is_aliased:
            raise EmitError("an op in place on an argument or a view cannot be fused")
        self.symbol = result.symbol
        return self


def is_traced(value: Any) -> bool:
    return type(value) is _Traced


def _traced(recording: Recording, symbol: Symbol, is_aliased: bool = False) -> _Traced:
    tensor = torch.ones((1,) * min(len(symbol.shape), 1), dtype=symbol.nodes[0].dtype, device="cpu").as_subclass(
        _Traced
    )
    tensor.symbol, tensor.recording, tensor.is_aliased = symbol, recording, is_aliased
    return tensor


def _held(value: Any) -> Any:
    return value.symbol if type(value) is _Traced else value


def _is_pairwise(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return op in ("max", "min") and ("other" in kwargs or (len(args) == 2 and isinstance(args[1], Tensor)))


def _check_use(op: str, tensors: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if any(type(tensor) is not _Traced for tensor in tensors):
        raise EmitError(f"{op} takes a tensor that is not an argument of the function: pass it as one")
    if not torch.is_grad_enabled():  # the derivative of its ops would be the wrong gradient
        raise EmitError(f"{op} under no_grad or in an autograd.Function cannot be fused: use detach")
    if kwargs.pop("out", None) is not None or "device" in kwargs:
        raise EmitError(f"{op} with out= or a device cannot be fused")


def _made_of_others(op: str, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _check_use(op, list(tensors_in([*args, *kwargs.values()])), kwargs)
    if "axis" in kwargs and "dim" not in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    if "keepdims" in kwargs:
        kwargs["keepdim"] = kwargs.pop("keepdims")
    try:
        inspect.signature(_MADE_OF_OTHERS[op]).bind(*args, **kwargs)
    except TypeError as error:
        raise EmitError(f"{op} cannot be fused with these arguments: {error}") from None
    result = _MADE_OF_OTHERS[op](*args, **kwargs)
    return args[0].become(result) if in_place else result


@functools.cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(RULES[op])


def _parse(spelled: str) -> tuple[str, bool, bool]:
    """The op, whether it works in place, and whether its first two arguments are swapped."""
    name = spelled.strip("_") if spelled.startswith("__") else spelled.removesuffix("_")
    in_place, swapped = spelled.endswith("_") and not spelled.startswith("__"), False
    if _SPELLINGS.get(name, name) not in RULES and (spelled.startswith("__") or name == "rsub") and name[0] in "ir":
        in_place, swapped, name = name[0] == "i", name[0] == "r", name[1:]
    return _SPELLINGS.get(name, name), in_place, swapped


def is_understood(spelled: str) -> bool:
    """Whether a trace records or answers the function, method or property of this name."""
    others = (*_CASTS, *_FILLS, "contiguous", "positive", *_MADE_OF_OTHERS, *_SHAPE_QUERIES)
    return spelled in _QUERIES or (op := _parse(spelled)[0]) in RULES or op in others


def _asked_by_user() -> bool:
    """Whether the code that reads a stand-in's property is neither torch's nor ours."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name.endswith("torch_function__")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith("<hybrid:"):
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("hybrid", "torch")


def _shape_query(op: str, tensor: _Traced, dim: Any = None) -> Any:
    shape = torch.Size(tensor.sizes)
    if op in ("dim", "ndim", "ndimension"):
        return len(shape)
    tensor.recording.reads_sizes = True
    if op in ("numel", "nelement"):
        return shape.numel()
    return shape[0] if op == "len" else shape if dim is None else shape[dim]


def _record(spelled: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op, in_place, swapped = _parse(spelled)
    if spelled in _QUERIES or (spelled in _DISPATCHERS_QUERIES and not _asked_by_user()):
        return function(*args, **kwargs)
    if op in _SHAPE_QUERIES:
        return _shape_query(op, *args, **kwargs)
    if op in ("contiguous", "positive", "pos"):
        args[0].is_aliased |= op == "contiguous"  # whether it copies depends on the strides
        return args[0]
    if op in ("max", "min"):
        op += "imum"
    if op not in (*RULES, *_CASTS, *_FILLS):
        raise EmitError(f"{spelled.strip('_')} cannot be fused: it is not among the ops that are supported")
    tensors: list[Any] = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    _check_use(op, tensors, kwargs)
    recording, target = tensors[0].recording, tensors[0]
    in_place |= bool(kwargs.get("inplace"))
    if in_place and target.is_aliased:
        raise EmitError(f"{op} in place on an argument or a view, or after detach or contiguous, cannot be fused")
    if op in _CASTS and any(type(x) in (str, int, torch.device) for x in args):
        raise EmitError(f"{op} with out= or a device cannot be fused")

    args, kwargs = [*map(_as_python, args)], {name: _as_python(value) for name, value in kwargs.items()}
    plain = [*map(_plain, args)]
    example = function(*plain, **{name: _plain(value) for name, value in kwargs.items()})
    if not isinstance(example, Tensor) or example.device.type != "cpu":
        raise EmitError(f"{op} cannot be fused in this form")
    dtype = example.dtype
    if op in _CASTS and example is plain[0]:
        return target
    op, operands = _operands(op, function, args, kwargs, dtype)
    if swapped:
        first, second, *_ = operands
        operands[first], operands[second] = operands[second], operands[first]
    for name, value in operands.items():  # torch would read it as a number, or raise if it needs a gradient
        if type(value) is _Traced and name in _NUMBERS and op != "masked_fill":
            raise EmitError(f"{op} cannot be fused with a tensor as {name}: pass a number")
    if type(operands.get("exponent")) is Scalar and not dtype.is_floating_point:
        operands["exponent"].need_value()
    widens = op in _AUTOCAST_TO_FLOAT32 or (op == "div" and swapped)  # torch takes that as a reciprocal
    if torch.is_autocast_enabled("cuda") and widens and not in_place and dtype in (torch.float16, torch.bfloat16):
        dtype = torch.float32
    common, values = dtype, [*map(_plain, operands.values())]
    # The result's type says nothing of the operands' after a comparison, or in place.
    if op in ("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isfinite") or (in_place and op in _PROMOTING):
        types = [torch.result_type(values[0], each) for each in values if isinstance(each, Tensor | int | float)]
        common = functools.reduce(torch.promote_types, types)
    symbol = recording.pointwise(op, {name: _held(each) for name, each in operands.items()}, dtype, common)
    target.is_aliased |= op == "detach"
    return target.become(_traced(recording, symbol)) if in_place else _traced(recording, symbol, op == "detach")


def _as_python(value: Any) -> Any:
    return value.item() if issubclass(type(value), np.generic) else value


def _plain(value: Any) -> Any:
    if type(value) is _Traced:
        return torch.ones(value.shape, dtype=value.dtype, device="cpu")
    return example_of(value)


def _operands(
    op: str, function: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
) -> tuple[str, dict[str, Any]]:
    """The rule for a call, and its arguments by name."""
    if op in _CASTS:
        return "to", {"input": args[0]}
    if op in _FILLS:
        return "full_like", {"input": args[0] if args else kwargs["input"], "fill_value": _FILLS[op]}
    if op == "div" and kwargs.get("rounding_mode") is not None:
        op = {"floor": "floor_divide", "trunc": "truncating_divide"}[kwargs.pop("rounding_mode")]
    if op == "bitwise_not" and dtype == torch.bool:
        op = "logical_not"
    if function is Tensor.where:
        args = [args[1] if len(args) > 1 else kwargs.pop("condition"), args[0], *args[2:]]
    options = {name: value for name, value in kwargs.items() if name not in ("inplace", "dtype", "memory_format")}
    if op.startswith("clamp") and sum(isinstance(each, Tensor) for each in (*args, *options.values())) > 1:
        options["bounds"] = "tensors"
    try:
        return op, _signature(op).bind(*args, **options).arguments
    except TypeError as error:
        raise EmitError(f"{op} cannot be fused with these arguments: {error}") from None


def trace(
    function: Callable[..., Any], arguments: Mapping[str, Any], autocast: bool, real_numbers: bool = False
) -> Trace:
    """`function` takes the arguments by position. A number stays a parameter unless the function needs its value.

    With `real_numbers` none does, and the function runs exactly once.
    """
    numbers = {at for at, value in enumerate(arguments.values()) if is_number(value)}
    fixed = numbers if real_numbers else set()
    while True:
        try:
            return _trace(function, arguments, autocast, fixed)
        except ValueNeeded as needed:
            fixed |= needed.positions
        except (TypeError, AttributeError, RuntimeError):  # something may want a real number
            if fixed == numbers:
                raise
            fixed = numbers


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _trace(function: Callable[..., Any], arguments: Mapping[str, Any], autocast: bool, fixed: set[int]) -> Trace:
    recording, stand_ins = Recording(list(arguments.values())), []
    for position, (name, value) in enumerate(arguments.items()):
        if isinstance(value, Tensor):
            value = _traced(recording, recording.argument(position, value.dtype), is_aliased=True)
        elif is_number(value) and position not in fixed:
            value = Scalar.at(position, name, value)
        elif not isinstance(value, int | float | str | torch.dtype | None):
            raise EmitError(f"{name} must be a tensor, a number, a string, a dtype or None, not {type(value).__name__}")
        stand_ins.append(value)
    was_autocast = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", autocast)  # the function may have autocast blocks of its own
    try:
        with torch.enable_grad():
            returned = call_under("torch", function, *stand_ins)  # our own ops are traced through their references
    finally:
        torch.set_autocast_enabled("cuda", was_autocast)
    several = type(returned) is tuple or type(returned).__module__ == "torch.return_types"
    outputs = returned if several else (returned,)
    if not outputs or any(type(output) is not _Traced for output in outputs):
        raise EmitError("to be fused, a function must return a tensor computed from its arguments, or a tuple of them")
    symbols = [output.symbol for output in outputs]
    nodes = tuple(node for symbol in symbols for node in symbol.nodes)
    results = tuple(Output(*symbol[1:]) for symbol in symbols)
    return Trace(
        parameters=tuple(arguments),
        nodes=needed_for(recording.nodes, nodes),
        outputs=nodes,
        several=several,
        fixed=tuple(sorted(fixed)),
        placement=Placement(tuple(recording.inputs), tuple(recording.widths), results)
        if recording.depends_on_shapes
        else None,
        reads_sizes=recording.reads_sizes,
        draws=recording.draws > 0,
    )
