"""A kernel as data: its parameters, its arrays, and a body of typed steps."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from hybrid.emit.bindings import INDEX_BITS, Binding
from hybrid.emit.types import INTEGERS, NUMBERS, STORABLE
from hybrid.emit.values import EmitError, Product, Step, Value, Variable, constant_of
from hybrid.runtime.strides import dtype_name, round_up

MOST_SHARED_BYTES = 48 * 1024
MOST_BINDINGS = 255
SHUFFLES = ("up", "down", "xor", "index")
_RESERVED = ("WARP_SZ", "function_name", "inlined_at")


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", str(name))


class Descriptor:
    """The kernel's parameters are its scalars and global bindings, in the order of their declaration.

    With `checked`, an access outside a binding's length is skipped, and noted in an error word: the first parameter.
    """

    most_threads: int | None = None  # of a block; the assembler then keeps to the registers that so many can have

    def __init__(self, name: str, *, checked: bool = False) -> None:
        name = _safe(name)
        self.name = name if name[:1].isalpha() and name not in _RESERVED else f"kernel_{name}"
        self.body: list[Step] = []
        self.parameters: dict[str, Value | Binding] = {}
        self.bindings: list[Binding] = []
        self._open = [self.body]  # the bodies that the next step lies in
        self._names: set[str] = set()
        self.error_word: Binding | None = None
        if checked:
            self.error_word = self.binding("error", torch.uint64)
        self.thread_index, self.block_index, self.block_size, self.grid_size = (
            self.compute("special", torch.uint32, detail=register) for register in ("tid", "ctaid", "ntid", "nctaid")
        )

    def scalar(self, name: str, dtype: torch.dtype) -> Value:
        if dtype not in NUMBERS:
            raise EmitError(f"scalar {name}: a parameter cannot be of type {dtype_name(dtype)}")
        value = self.parameters[self._unique(name)] = Value(self, dtype, self.body)
        return value

    def binding(self, name: str, dtype: torch.dtype, *, read_only: bool = False, length: Any = None) -> Binding:
        """An array in global memory. Nothing may write to a `read_only` one while the kernel runs."""
        binding = self._bind(name, dtype, "read_only" if read_only else "global", length)
        self.parameters[binding.name] = binding
        return binding

    def shared(self, name: str, dtype: torch.dtype, length: int) -> Binding:
        """An array in the block's shared memory."""
        if not isinstance(length, int) or length < 1:
            raise EmitError(f"shared {name}: the length must be a positive int, not {length!r}")
        binding = self._bind(name, dtype, "shared", length)
        if sum(shared_bytes(each) for each in self.bindings if each.space == "shared") > MOST_SHARED_BYTES:
            raise EmitError(f"shared {name}: a kernel's shared arrays may hold {MOST_SHARED_BYTES} bytes in all")
        return binding

    def _bind(self, name: str, dtype: torch.dtype, space: str, length: Any) -> Binding:
        if dtype not in STORABLE:
            raise EmitError(f"binding {name}: there is no type {dtype!r}")
        if len(self.bindings) == MOST_BINDINGS:
            raise EmitError(f"binding {name}: a kernel may have {MOST_BINDINGS} bindings")
        if length is not None:
            length = self.operand("length", length, length.dtype if isinstance(length, Value) else torch.int64)
            length.require(f"the length of {name}", INTEGERS)
        self.bindings.append(Binding(self, self._unique(name), dtype, space, length))
        return self.bindings[-1]

    def _unique(self, name: str) -> str:
        name = _safe(name)
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        return self.operand("constant", number, dtype)

    def variable(self, initial: Any, dtype: torch.dtype | None = None) -> Variable:
        if dtype is None and not isinstance(initial, Value):
            raise EmitError("variable: a Python number needs a dtype")
        initial = self.operand("variable", initial, dtype or initial.dtype)
        variable = Variable(self, initial.dtype, self._open[-1])
        self.add(Step("copy", (variable,), (initial,)))
        return variable

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        step = self.add(Step("when", (), (self.operand("when", condition, torch.bool),), bodies=([],)))
        with self._inside(step.bodies[0]):
            yield

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        steps = self._open[-1]
        if not steps or steps[-1].op != "when" or len(steps[-1].bodies) > 1:
            raise EmitError("otherwise must come straight after a `when` block")
        steps[-1].bodies += ([],)
        with self._inside(steps[-1].bodies[1]):
            yield

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Counts up, as `range` does. The counter must not overflow its type."""
        dtype = next((each.dtype for each in (start, stop, step) if isinstance(each, Value)), torch.int32)
        bounds = [self.operand("loop", each, dtype).require("loop", INTEGERS) for each in (start, stop, step)]
        if bounds[2].constant is not None and bounds[2].constant < 1:
            raise EmitError(f"loop: the step must be positive, not {step}")
        fixed = [self.compute("copy", dtype, each) if isinstance(each, Variable) else each for each in bounds]
        body: list[Step] = []
        counter = Value(self, dtype, body)
        self.add(Step("loop", (counter,), tuple(fixed), bodies=(body,)))
        with self._inside(body):
            yield counter

    @contextlib.contextmanager
    def _inside(self, body: list[Step]) -> Iterator[None]:
        self._open.append(body)
        try:
            yield
        finally:
            self._open.pop()

    def stop(self) -> None:
        """Ends this thread."""
        self.add(Step("stop", (), ()))

    def barrier(self) -> None:
        """Every thread of the block must reach the same one."""
        self.add(Step("barrier", (), ()))

    def shuffle(self, value: Value, how: str, lane: Any) -> Value:
        """Another lane's value: `lane` up or down, this lane xor `lane`, or lane `lane`. A whole warp must call it."""
        if how not in SHUFFLES or not isinstance(value, Value):
            raise EmitError(f"shuffle takes a value and one of {', '.join(SHUFFLES)}, not {value!r} and {how!r}")
        lane = self.operand("shuffle", lane, torch.uint32)
        if value.require("shuffle", NUMBERS).dtype.itemsize == 4:
            return self.compute("shuffle", value.dtype, value, lane, detail=how)
        bits = value.view(torch.uint64)
        low, high = (self.shuffle(half.to(torch.uint32), how, lane).to(torch.uint64) for half in (bits, bits >> 32))
        return (high << 32 | low).view(value.dtype)

    def comment(self, text: str) -> None:
        self.add(Step("comment", (), (), ascii(str(text))[1:-1]))

    def fault(self, error_word: int | torch.Tensor) -> str | None:
        """What an error word, which must start at 0, has recorded."""
        number, index = divmod(int(error_word) % 2**64, 1 << INDEX_BITS)
        index -= (index >> INDEX_BITS - 1) << INDEX_BITS
        return f"index {index} is out of bounds for {self.bindings[number - 1].name}" if number else None

    def operand(self, op: str, given: Any, dtype: torch.dtype) -> Value:
        if not isinstance(given, Value):
            return Value(self, dtype, self.body, constant_of(op, given, dtype))
        if given.dtype != dtype:
            raise EmitError(f"{op} needs {dtype_name(dtype)}, not {dtype_name(given.dtype)}: cast with `to`")
        return given

    def new_value(self, dtype: torch.dtype) -> Value:
        return Value(self, dtype, self._open[-1])

    def compute(self, op: str, dtype: torch.dtype, *operands: Value, detail: Any = None) -> Value:
        result = self.new_value(dtype)
        if op == "mul" and not any(isinstance(each, Variable) for each in operands):
            result = Product(self, dtype, result.scope)
            result.factors = operands
        self.add(Step(op, (result,), operands, detail))
        return result

    def add(self, step: Step) -> Step:
        here = self._open[-1]
        for operand in step.operands:
            if operand.scope is not here and not any(operand.scope is body for body in self._open):
                origin = "a block that has ended: use a variable" if operand.descriptor is self else "another kernel"
                raise EmitError(f"{step.op}: an operand comes from {origin}")
        here.append(step)
        return step


def shared_bytes(binding: Binding) -> int:
    assert binding.length is not None
    return round_up(binding.length.constant * binding.dtype.itemsize, 16)
