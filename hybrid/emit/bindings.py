"""A descriptor's arrays."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from hybrid.emit.types import INTEGERS, NARROW, REGISTERS, widened
from hybrid.emit.values import Builder, EmitError, Step, Value, Variable, pack, unpack

VECTOR_BYTES = 16
INDEX_BITS = 56  # of an error word; the binding's number, from 1, is above them


class Owner(Builder, Protocol):
    """What an array needs of its descriptor."""

    bindings: list["Binding"]
    error_word: "Binding | None"

    def new_value(self, dtype: torch.dtype) -> Value: ...
    def variable(self, initial: Any, dtype: torch.dtype | None = None) -> Variable: ...
    def when(self, condition: Value) -> AbstractContextManager[None]: ...
    def otherwise(self) -> AbstractContextManager[None]: ...


class Beyond(NamedTuple):
    """An index plus a constant that the instruction holds, for unchecked kernels. One `base` needs one address."""

    base: Value
    elements: int

    def after(self, start: Value) -> "Beyond":
        return Beyond(start + self.base, self.elements)


class Access(NamedTuple):
    """The detail of a load or a store. In a descriptor that was pickled by the first release, it is a plain tuple."""

    binding: "Binding"
    suffix: str  # the instruction's type
    offset: int  # in bytes, from the indexed element


@dataclass(eq=False)
class Binding:
    """`binding[index]` reads an element, and `binding[index] = value` writes one."""

    descriptor: Owner
    name: str
    dtype: torch.dtype
    space: str  # "global", "read_only" or "shared"
    length: Value | None

    def __getitem__(self, index: Any) -> Value:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, [value])

    def __iter__(self) -> Any:  # Python would otherwise index it without end
        raise EmitError(f"load: {self.name} cannot be iterated; use `loop`")

    def load(self, index: Any, count: int) -> list[Value]:
        """`count` neighbours, in accesses of up to 16 bytes. Their address must be aligned to that size."""
        place, descriptor = self._place("load", index, count), self.descriptor
        if not self._is_checked:
            return self._load(place, count)
        found = [descriptor.variable(False, widened(self.dtype)) for _ in range(count)]

        def read() -> None:
            for variable, value in zip(found, self._load(place, count), strict=True):
                variable.set(value)

        self._if_in_bounds(place.base, count, read)
        return [*found]

    def store(self, index: Any, values: Sequence[Any]) -> None:
        place = self._place("store", index, len(values))
        if self.space == "read_only":
            raise EmitError(f"store: {self.name} is read-only")
        typed = [self.descriptor.operand(f"store to {self.name}", value, widened(self.dtype)) for value in values]
        if self._is_checked:
            self._if_in_bounds(place.base, len(typed), lambda: self._store(place, typed))
        else:
            self._store(place, typed)

    def prefetch(self, index: Any) -> None:
        """Asks for an element of a global array to be brought into L2."""
        place = self._place("prefetch", index, 1)
        self.descriptor.add(Step("prefetch", (), (place.base,), self._access(place)))

    def copy_later(self, target: Beyond, source: "Binding", start: Beyond, count: int) -> None:
        """Starts a copy of whole vectors from a global array into this shared one."""
        for vector in range(count * self.dtype.itemsize // VECTOR_BYTES):
            accesses = self._access(target, vector), source._access(start, vector)
            self.descriptor.add(Step("copy_later", (), (target.base, start.base), accesses))

    def _access(self, place: Beyond, vector: int = 0, suffix: str = "") -> Access:
        return Access(self, suffix, place.elements * self.dtype.itemsize + vector * VECTOR_BYTES)

    @property
    def _is_checked(self) -> bool:
        return self.descriptor.error_word is not None and self.length is not None

    def _place(self, op: str, index: Any, count: int) -> Beyond:
        if type(index) is Beyond:
            return index
        if count not in (1, 2, 4, 8, 16):
            raise EmitError(f"{op} takes 1, 2, 4, 8 or 16 elements, not {count!r}")
        index = self.descriptor.operand(op, index, index.dtype if isinstance(index, Value) else torch.int64)
        first, length = index.require(f"the index of a {op}", INTEGERS).constant, getattr(self.length, "constant", None)
        if (
            first is not None
            and not self._is_checked
            and (first < 0 or (length is not None and first + count > length))
        ):
            raise EmitError(f"{op}: index {first} is out of bounds for {self.name}")
        return Beyond(index, 0)

    def _if_in_bounds(self, index: Value, count: int, access: Callable[[], None]) -> None:
        descriptor = self.descriptor
        assert self.length is not None and descriptor.error_word is not None
        first, length = index.to(torch.uint64), self.length.maximum(0).to(torch.uint64)
        with descriptor.when((first < length) & (length - first >= count)):
            access()
        with descriptor.otherwise():
            record = first & (1 << INDEX_BITS) - 1 | descriptor.bindings.index(self) + 1 << INDEX_BITS
            descriptor.add(Step("record", (), (record,), descriptor.error_word))

    def _words(self, count: int) -> tuple[torch.dtype, str, int]:
        """The registers' type, the instruction's type, and how many elements one register holds."""
        if self.dtype not in NARROW and self.dtype != torch.bool:
            return self.dtype, REGISTERS[self.dtype].suffix, 1
        size = min(4, count * self.dtype.itemsize)
        return torch.uint32, f"u{8 * size}", size // self.dtype.itemsize

    def _accesses(self, op: str, place: Beyond, words: list[Value], suffix: str) -> None:
        at_once, index = VECTOR_BYTES // words[0].dtype.itemsize, place.base
        for first in range(0, len(words), at_once):
            part, detail = tuple(words[first : first + at_once]), self._access(place, first // at_once, suffix)
            step = Step(op, part, (index,), detail) if op == "load" else Step(op, (), (index, *part), detail)
            self.descriptor.add(step)

    def _load(self, index: Beyond, count: int) -> list[Value]:
        dtype, suffix, each = self._words(count)
        words = [self.descriptor.new_value(dtype) for _ in range(count // each)]
        self._accesses("load", index, words, suffix)
        if dtype == self.dtype:
            return words
        return [unpack(word, self.dtype, place) for word in words for place in range(each)]

    def _store(self, index: Beyond, values: list[Value]) -> None:
        dtype, suffix, each = self._words(len(values))
        if dtype != self.dtype:
            values = [pack(values[first : first + each], self.dtype) for first in range(0, len(values), each)]
        self._accesses("store", index, values, suffix)
