"""A kernel's parameters: read from its PTX, and used to check and convert arguments."""

import math
import numbers
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_STRUCT_CODES = {
    "s8": "b", "s16": "h", "s32": "i", "s64": "q",
    "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
    "b8": "B", "b16": "H", "b32": "I", "b64": "Q",
    "f16": "e", "f32": "f", "f64": "d",
}  # fmt: skip

_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?([^{};]*)[{;]")
_FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\([^()]*\)\s*)?([\w$%]+)")
_PARAMETER = re.compile(r"(?P<qualifiers>.*?)(?P<name>[\w$%]+)\s*(?P<lengths>(?:\[\s*\w+\s*\]\s*)*)", re.DOTALL)

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    length: int | None = None  # of an array
    # Known only for CUDA C++:
    cxx_type: str | None = None
    dtypes: tuple[torch.dtype, ...] | None = None  # of the tensors that it takes; None for all
    small_float: torch.dtype | None = None  # what its bytes are, for a struct such as __half

    @property
    def code(self) -> str:
        """Its `struct` format."""
        code = _STRUCT_CODES[self.type]
        return code if self.length is None else f"{self.length * struct.calcsize(code)}s"

    @property
    def size(self) -> int:
        return struct.calcsize(self.code)

    @property
    def holds_address(self) -> bool:
        return self.code in ("Q", "q") and self.dtypes != ()

    def convert(self, value: Any) -> int | float | bytes:
        """Anything but a tensor, as `struct` packs it."""
        if self.length is not None:
            return self._to_bytes(value)
        if self.type[0] == "f":
            return self._to_float(value)
        if value is None and self.holds_address:
            return 0
        if self.type[0] == "b" and isinstance(value, np.floating) and value.itemsize == self.size:
            return int.from_bytes(value.tobytes(), "little")
        return self._to_integer(value)

    def _to_bytes(self, value: Any) -> bytes:
        if self.small_float and isinstance(value, numbers.Real):
            if torch.finfo(self.small_float).max < abs(float(value)) < math.inf:
                raise ValueError(f"cannot hold {value}")
            return bytes(torch.tensor([float(value)], dtype=self.small_float, device="cpu").view(torch.uint8).tolist())
        try:
            content = memoryview(value).tobytes()
        except TypeError:
            raise TypeError(f"takes {self.size} bytes (bytes, ctypes or numpy), not {type(value).__name__}") from None
        if len(content) != self.size:
            raise ValueError(f"takes {self.size} bytes, not {len(content)}")
        return content

    def _to_float(self, value: Any) -> float:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"takes a number, not {type(value).__name__}")
        try:
            struct.pack(f"<{self.code}", float(value))
        except OverflowError:
            raise ValueError(f"cannot hold {value}") from None
        return float(value)

    def _to_integer(self, value: Any) -> int:
        if not isinstance(value, numbers.Integral | np.bool_):
            wanted = "a tensor or an integer" if self.holds_address else "an integer"
            hint = f" (for a float's bits, pass numpy.float{8 * self.size})" if self.type in ("b32", "b64") else ""
            raise TypeError(f"takes {wanted}, not {type(value).__name__}{hint}")
        # nvcc declares signed parameters as unsigned, so those take both ranges.
        number, bits, signed = int(value), 8 * self.size, self.type[0] == "s"
        if not -(1 << bits - 1) <= number < 1 << bits - signed:
            raise ValueError(f"cannot hold {number}")
        return number if signed else number % (1 << bits)

    def __str__(self) -> str:
        if self.cxx_type:
            return self.cxx_type
        return f".{self.type} {self.name}" + ("" if self.length is None else f"[{self.length}]")


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    required_block: Dim3 | None = None

    @classmethod
    def parse(cls, types: str | Sequence[str]) -> "Signature":
        """From types such as "f32, ptr, ptr, u32, b8[24]"."""
        parameters = []
        for index, word in enumerate(types.replace(",", " ").split() if isinstance(types, str) else types):
            match = re.fullmatch(r"\.?(\w+)(?:\[([1-9]\d*)\])?", word)
            if not match or match[1] not in (*_STRUCT_CODES, "ptr"):
                raise ValueError(f"signature: unknown type {word!r}; use ptr, b8[n] or {', '.join(_STRUCT_CODES)}")
            kind = "u64" if match[1] == "ptr" else match[1]
            parameters.append(Parameter(f"param_{index}", kind, int(match[2]) if match[2] else None))
        return cls(tuple(parameters))


def entries(code: str) -> dict[str, tuple[str, str]]:
    """The text of each entry's parameters and directives, from PTX without comments."""
    return {match[1]: (match[2] or "", match[3]) for match in _ENTRY.finditer(code)}


def declared_signature(parameters: str, directives: str) -> Signature:
    required = re.search(r"\.reqntid\s+(\d+)(?:\s*,\s*(\d+))?(?:\s*,\s*(\d+))?", directives)
    block = (int(required[1]), int(required[2] or 1), int(required[3] or 1)) if required else None
    return Signature(tuple(_declared(text.strip()) for text in parameters.split(",") if text.strip()), block)


def _declared(text: str) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    kinds = [word for word in re.findall(r"\.(\w+)", match["qualifiers"]) if word in _STRUCT_CODES] if match else []
    if not match or len(kinds) != 1:
        raise ValueError(f"cannot pass an argument for {text!r}; give the kernel a signature")
    lengths = [int(length, 0) for length in re.findall(r"\w+", match["lengths"])]
    return Parameter(match["name"], kinds[0], math.prod(lengths) if lengths else None)


def function_starts(code: str) -> list[tuple[int, str]]:
    """The first line and the name of each entry and function."""
    starts, line, position = [], 1, 0
    for match in _FUNCTION.finditer(code):
        line += code.count("\n", position, match.start())
        position = match.start()
        starts.append((line, match[1]))
    return starts
