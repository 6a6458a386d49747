"""The types of a descriptor, which are torch dtypes."""

from typing import NamedTuple

import torch


class Register(NamedTuple):
    suffix: str  # of instructions
    storage: str  # of the register's declaration
    prefix: str  # of its name


REGISTERS = {
    torch.bool: Register("pred", "pred", "%p"),
    torch.int32: Register("s32", "b32", "%r"),
    torch.uint32: Register("u32", "b32", "%r"),
    torch.int64: Register("s64", "b64", "%rd"),
    torch.uint64: Register("u64", "b64", "%rd"),
    torch.float32: Register("f32", "f32", "%f"),
    torch.float64: Register("f64", "f64", "%fd"),
}
FLOATS = frozenset((torch.float32, torch.float64))
SIGNED = FLOATS | {torch.int32, torch.int64}
INTEGERS = frozenset((torch.int32, torch.uint32, torch.int64, torch.uint64))
NUMBERS = FLOATS | INTEGERS
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

# These exist only in memory. A register holds them widened.
NARROW = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.int16: torch.int32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
}
STORABLE = frozenset((*REGISTERS, *NARROW))


def widened(dtype: torch.dtype) -> torch.dtype:
    return NARROW.get(dtype, dtype)
