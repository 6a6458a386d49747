"""What C++ types tell beyond PTX, where every pointer is a 64-bit integer and every array is bytes."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from hybrid.ptx.signature import Parameter, Signature
from hybrid.ptx.variables import Variable

_DTYPES = {
    "bool": torch.bool, "char": torch.int8, "signed char": torch.int8, "unsigned char": torch.uint8,
    "short": torch.int16, "unsigned short": torch.uint16, "int": torch.int32, "unsigned int": torch.uint32,
    "long": torch.int64, "unsigned long": torch.uint64, "long long": torch.int64, "unsigned long long": torch.uint64,
    "__half": torch.float16, "__nv_bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64,
    "__nv_fp8_e4m3": torch.float8_e4m3fn, "__nv_fp8_e5m2": torch.float8_e5m2,
}  # fmt: skip
# The dtypes that a pointer to one of a group takes. A pointer to bytes, to void or to a struct takes any.
_ALIKE = (
    (torch.int16, torch.uint16), (torch.int32, torch.uint32), (torch.int64, torch.uint64),
    (torch.float16, torch.complex32), (torch.float32, torch.complex64), (torch.float64, torch.complex128),
    (torch.bfloat16,), (torch.float8_e4m3fn,), (torch.float8_e5m2,), (torch.bool,),
)  # fmt: skip
# PTX declares these as unsigned, or as bits. Whether a plain char is signed depends on the host.
_PTX_TYPES = {
    "signed char": "s8", "short": "s16", "int": "s32", "long": "s64", "long long": "s64",
    "float": "f32", "double": "f64",
}  # fmt: skip
_QUALIFIER = re.compile(r"\b(?:const|volatile|restrict)\b")


def _bare(cxx_type: str) -> str:
    return _QUALIFIER.sub("", cxx_type).strip()


def typed_signature(signature: Signature, cxx_types: Sequence[str] | None) -> Signature:
    if cxx_types is None or len(cxx_types) != len(signature.parameters):
        return signature
    return replace(signature, parameters=tuple(map(_typed_parameter, signature.parameters, cxx_types)))


def _typed_parameter(parameter: Parameter, cxx_type: str) -> Parameter:
    bare, parameter = _bare(cxx_type), replace(parameter, cxx_type=cxx_type)
    if bare.endswith("*"):
        element = _DTYPES.get(bare[:-1].strip())
        return replace(parameter, dtypes=next((group for group in _ALIKE if element in group), None))
    if bare not in _DTYPES:
        return parameter
    if parameter.length is not None:  # a float of under 32 bits is a struct
        return replace(parameter, small_float=_DTYPES[bare])
    kind = _PTX_TYPES.get(bare, parameter.type)
    return replace(parameter, type=kind if kind[1:] == parameter.type[1:] else parameter.type, dtypes=())


def typed_variable(variable: Variable, cxx_type: str | None) -> Variable:
    """`cxx_type` may be a reference, as in "float (&) [4]"."""
    element, _, lengths = re.sub(r"\(&\)|&", "", _bare(cxx_type or "")).partition("[")
    if element.strip() not in _DTYPES:
        return variable
    typed = Variable(_DTYPES[element.strip()], tuple(map(int, re.findall(r"\d+", lengths))))
    return typed if typed.size == variable.size else variable
