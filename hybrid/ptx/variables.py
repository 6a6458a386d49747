"""The `.global` and `.const` variables that PTX declares."""

import math
import re
from typing import NamedTuple

import torch

_DTYPES = {
    "s8": torch.int8, "s16": torch.int16, "s32": torch.int32, "s64": torch.int64,
    "u8": torch.uint8, "u16": torch.uint16, "u32": torch.uint32, "u64": torch.uint64,
    "b8": torch.uint8, "b16": torch.uint16, "b32": torch.uint32, "b64": torch.uint64,
    "f16": torch.float16, "f32": torch.float32, "f64": torch.float64,
}  # fmt: skip

_DECLARATION = re.compile(
    r"(?<![\w.])(?P<extern>\.extern\s+)?\.(?:global|const)\b"
    r"(?P<qualifiers>(?:\s*\.(?:align\s+\w+|attribute\s*\((?:[^()]|\([^()]*\))*\)|\w+))++)(?P<declarators>[^;]*);"
)
_PARAMETERS = re.compile(r"\.ptr\s*\.(?:global|const)\b|\"[^\"\n]*\"")
_DECLARATOR = re.compile(r"\s*([\w$%]+)\s*((?:\[[^\]]*\]\s*)*)")
_INNERMOST_LIST = re.compile(r"\{[^{}]*\}")


class Variable(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # -1 for a length that follows from the size

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        """The variable's bytes, in its type."""
        fits = len(memory) % self.size == 0 if -1 in self.shape else len(memory) == self.size
        return memory.view(self.dtype).view(self.shape) if fits else memory


BYTES = Variable(torch.uint8, (-1,))


def declared_variables(code: str) -> dict[str, Variable]:
    """From PTX without comments."""
    found = {}
    for match in _DECLARATION.finditer(_PARAMETERS.sub("", code)):
        words = re.findall(r"\.(\w+)", match["qualifiers"])
        dtype = next((_DTYPES[word] for word in words if word in _DTYPES), None)
        lanes = [int(word[1]) for word in words if word in ("v2", "v4")]
        declarators, lists = match["declarators"], 1
        while lists:
            declarators, lists = _INNERMOST_LIST.subn("", declarators)
        for declarator in filter(None, map(_DECLARATOR.match, [] if match["extern"] else declarators.split(","))):
            lengths = list(map(_length, re.findall(r"\[([^\]]*)\]", declarator[2])))
            shape = [-1] if lengths.count(-1) > 1 else lengths
            found[declarator[1]] = Variable(dtype, (*shape, *lanes)) if dtype else BYTES
    return found


def _length(text: str) -> int:
    return int(text, 0) if re.fullmatch(r"\s*(?:[1-9]\d*|0[xX][\da-fA-F]+)\s*", text) else -1
