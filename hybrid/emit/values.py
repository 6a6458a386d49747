"""The values of a descriptor. Each operation on them is checked, and becomes a step of its body."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hybrid.emit.types import FLOAT8, FLOATS, INTEGERS, NARROW, NUMBERS, REGISTERS, SIGNED, STORABLE, widened
from hybrid.runtime.strides import dtype_name

_BITS = INTEGERS | {torch.bool}


class EmitError(ValueError):  # not a TypeError, which a tensor's operators would swallow
    """A descriptor is ill-formed, or a function cannot be fused. The message names the op."""


@dataclass(eq=False, slots=True)
class Step:
    op: str
    results: tuple["Value", ...]
    operands: tuple["Value", ...]
    detail: Any = None
    bodies: tuple[list["Step"], ...] = ()


class Builder(Protocol):
    """What a value needs of its descriptor."""

    def constant(self, number: Any, dtype: torch.dtype) -> "Value": ...
    def operand(self, op: str, given: Any, dtype: torch.dtype) -> "Value": ...
    def compute(self, op: str, dtype: torch.dtype, *operands: "Value", detail: Any = None) -> "Value": ...
    def add(self, step: Step) -> Step: ...


def _operator(
    op: str, allowed: Collection[torch.dtype], result: torch.dtype | None = None, reflected: bool = False
) -> Callable[..., "Value"]:
    def method(self: "Value", *others: Any) -> "Value":
        self.require(op, allowed)
        operands = [self, *(self.descriptor.operand(op, other, self.dtype) for other in others)]
        return self.descriptor.compute(op, result or self.dtype, *(operands[::-1] if reflected else operands))

    return method


class Value:
    """One thread's number. Operands must have one dtype: nothing is promoted, except a Python number."""

    __slots__ = ("constant", "descriptor", "dtype", "scope")

    def __init__(self, descriptor: Builder, dtype: torch.dtype, scope: Any, constant: Any = None) -> None:
        self.descriptor, self.dtype, self.scope, self.constant = descriptor, dtype, scope, constant

    __add__, __radd__ = _operator("add", NUMBERS), _operator("add", NUMBERS, reflected=True)
    __sub__, __rsub__ = _operator("sub", NUMBERS), _operator("sub", NUMBERS, reflected=True)
    __mul__, __rmul__ = _operator("mul", NUMBERS), _operator("mul", NUMBERS, reflected=True)
    __truediv__, __rtruediv__ = _operator("div", FLOATS), _operator("div", FLOATS, reflected=True)
    __floordiv__, __rfloordiv__ = _operator("quotient", INTEGERS), _operator("quotient", INTEGERS, reflected=True)
    __mod__, __rmod__ = _operator("rem", INTEGERS), _operator("rem", INTEGERS, reflected=True)
    __and__ = __rand__ = _operator("and", _BITS)
    __or__ = __ror__ = _operator("or", _BITS)
    __xor__ = __rxor__ = _operator("xor", _BITS)
    __invert__, __neg__, __abs__ = _operator("not", _BITS), _operator("neg", SIGNED), _operator("abs", SIGNED)
    __lt__, __le__ = _operator("lt", NUMBERS, torch.bool), _operator("le", NUMBERS, torch.bool)
    __gt__, __ge__ = _operator("gt", NUMBERS, torch.bool), _operator("ge", NUMBERS, torch.bool)
    __eq__: Any = _operator("eq", NUMBERS, torch.bool)
    __ne__: Any = _operator("ne", NUMBERS, torch.bool)
    __hash__ = object.__hash__
    minimum, maximum = _operator("min", NUMBERS), _operator("max", NUMBERS)  # NaN wins, as in torch
    fma, sqrt = _operator("fma", NUMBERS), _operator("sqrt", FLOATS)  # a.fma(b, c) is a * b + c, rounded once
    floor, ceil = _operator("floor", FLOATS), _operator("ceil", FLOATS)
    trunc, round = _operator("trunc", FLOATS), _operator("round", FLOATS)

    def require(self, op: str, allowed: Collection[torch.dtype]) -> "Value":
        if self.dtype not in allowed:
            raise EmitError(f"{op} takes {', '.join(sorted(map(dtype_name, allowed)))}, not {dtype_name(self.dtype)}")
        return self

    def __lshift__(self, places: Any) -> "Value":
        return self._shift("shl", places)

    def __rshift__(self, places: Any) -> "Value":
        return self._shift("shr", places)

    def _shift(self, op: str, places: Any) -> "Value":
        places = self.descriptor.operand(op, places, torch.uint32)
        return self.descriptor.compute(op, self.require(op, INTEGERS).dtype, self, places)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        """One of two values, by this bool."""
        self.require("select", [torch.bool])
        dtype = next((each.dtype for each in (if_true, if_false) if isinstance(each, Value)), None)
        if dtype is None:
            raise EmitError("select needs a typed value on one side: use descriptor.constant")
        if_true, if_false = (self.descriptor.operand("select", each, dtype) for each in (if_true, if_false))
        if dtype == torch.bool:
            return self & if_true | ~self & if_false
        return self.descriptor.compute("select", dtype, if_true, if_false, self)

    def to(self, dtype: torch.dtype) -> "Value":
        """A cast by torch's rules. For a narrow dtype the result is rounded to it, and then held widened."""
        if dtype not in STORABLE:
            raise EmitError(f"cast: there is no type {dtype!r}")
        if dtype == self.dtype:
            return self._as_it_is_now()
        if dtype in NARROW:
            return unpack(pack([self.for_storing(dtype)], dtype), dtype, 0)
        if dtype == torch.bool:
            return self != 0
        if self.dtype == torch.bool:
            return self.select(self.descriptor.constant(1, dtype), 0)
        return self.descriptor.compute("cast", dtype, self)

    def for_storing(self, dtype: torch.dtype) -> "Value":
        """A cast that leaves the last rounding to the store."""
        wraps = dtype == torch.uint8 and self.dtype in FLOATS
        return (self.to(torch.int64) if wraps else self).to(widened(dtype))

    def view(self, dtype: torch.dtype) -> "Value":
        """The same bits as another type."""
        if dtype not in NUMBERS or self.require("view", NUMBERS).dtype.itemsize != dtype.itemsize:
            raise EmitError(f"view cannot turn {dtype_name(self.dtype)} into {dtype_name(dtype)}")
        return self._as_it_is_now() if dtype == self.dtype else self.descriptor.compute("view", dtype, self)

    def _as_it_is_now(self) -> "Value":
        return self.descriptor.compute("copy", self.dtype, self) if isinstance(self, Variable) else self

    def __bool__(self) -> bool:
        raise EmitError("a value is not known until the kernel runs: use `when`, `select`, `&` or `|`")

    def __repr__(self) -> str:
        return f"<{dtype_name(self.dtype)} value>"


class Variable(Value):
    """A value that `set` can change, to carry results out of branches and loops."""

    __slots__ = ()

    def set(self, value: Any) -> None:
        self.descriptor.add(Step("set", (), (self, self.descriptor.operand("set", value, self.dtype))))


class Product(Value):
    """The result of a multiplication, which `fused_sum` can do again."""

    __slots__ = ("factors",)
    factors: tuple[Value, ...]


def fused_sum(a: Value, b: Value) -> Value:
    """a + b, in one step with the multiplication that gave either, whose result is then not rounded."""
    product, other = (b, a) if isinstance(b, Product) else (a, b)
    return product.factors[0].fma(product.factors[1], other) if isinstance(product, Product) else a + b


def constant_of(op: str, number: Any, dtype: torch.dtype) -> Any:
    if dtype not in REGISTERS:
        raise EmitError(f"{op}: a value cannot be of type {dtype_name(dtype)}")
    if dtype in FLOATS and isinstance(number, int | float):
        return float(number)
    if dtype == torch.bool and isinstance(number, bool):
        return number
    if dtype in INTEGERS and isinstance(number, int) and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
        return int(number)
    raise EmitError(f"{op}: {number!r} is not of type {dtype_name(dtype)}")


def pack(values: list[Value], dtype: torch.dtype) -> Value:
    """A uint32 that holds these values as a narrow dtype or as bools, the first lowest."""
    descriptor, bits = values[0].descriptor, 8 * dtype.itemsize
    if dtype in FLOAT8:
        values = [_float8_bits(value, dtype) for value in values]
    elif dtype.is_floating_point:
        high = values[1] if len(values) > 1 else descriptor.constant(0, torch.float32)
        return descriptor.compute(f"pack_{dtype_name(dtype)}", torch.uint32, high, values[0])
    word, *others = (value.to(torch.uint32) & (1 << bits) - 1 for value in values)
    for place, other in enumerate(others, 1):
        word = word | other << bits * place
    return word


def unpack(word: Value, dtype: torch.dtype, place: int) -> Value:
    bits = 8 * dtype.itemsize
    if dtype == torch.float16:
        return word.descriptor.compute("from_float16", torch.float32, word >> 16 if place else word)
    if dtype == torch.bfloat16:
        return (word & 0xFFFF0000 if place else word << 16).view(torch.float32)
    if dtype in FLOAT8:
        return _from_float8(word >> 8 * place & 0xFF, dtype)
    on_top = word << 32 - bits * (place + 1)
    field = (on_top.view(torch.int32) if dtype.is_signed else on_top) >> 32 - bits
    return field != 0 if dtype == torch.bool else field.view(torch.int32)


# torch's e4m3 overflowed to NaN at first, and now saturates.
_E4M3_SATURATES = not torch.tensor(1e3, dtype=torch.float32, device="cpu").to(FLOAT8[0]).float().isnan()


def _float8_bits(x: Value, dtype: torch.dtype) -> Value:
    """Rounded to nearest even, in integer steps, since only sm_89 and later have an instruction for it."""
    is_e4m3 = dtype == torch.float8_e4m3fn
    dropped, bias = (20, 7) if is_e4m3 else (21, 15)  # bits of float32's fraction
    bits = abs(x).view(torch.uint32)
    normal = bits + (bits >> dropped & 1) + (1 << dropped - 1) - 1 - (127 - bias << 23) >> dropped
    rounder = 2.0 ** (dropped + 1 - bias)  # its last digit is the least subnormal
    subnormal = (abs(x) + rounder).view(torch.uint32) & 0xFF
    largest = (0x7E if _E4M3_SATURATES else 0x7F) if is_e4m3 else 0x7C
    size = (abs(x) < 2.0 ** (1 - bias)).select(subnormal, normal.minimum(largest))
    return (x != x).select(0x7F, size) | x.view(torch.uint32) >> 24 & 0x80


def _from_float8(byte: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float8_e5m2:  # the upper half of a float16
        return byte.descriptor.compute("from_float16", torch.float32, byte << 8)
    value = ((byte & 0x80) << 24 | (byte & 0x7F) << 20).view(torch.float32) * 2.0**120
    return (byte & 0x7F == 0x7F).select(math.nan, value)
