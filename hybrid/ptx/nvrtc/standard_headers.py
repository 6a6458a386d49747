"""NVRTC has no C library. These stand in for the headers that kernels often include, with what device code uses."""


def _macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


def _limits(name: str, bits: int, suffix: str = "") -> str:
    largest = 2 ** (bits - 1) - 1
    return _macros(**{
        f"{name}_MAX": f"{largest}{suffix}",
        f"{name}_MIN": f"(-{largest}{suffix} - 1)",
        f"U{name}_MAX".replace("USCHAR", "UCHAR"): f"{2**bits - 1}{'U' * (bits >= 32)}{suffix}",
    })  # fmt: skip


# As CCCL declares them for NVRTC, so that a source may include both.
_INTEGERS = {"int8_t": "char", "int16_t": "short", "int32_t": "int", "int64_t": "long long", "intptr_t": "long long"}
_IN_C = {
    "stdint": "".join(f"typedef signed {c} {name}; typedef unsigned {c} u{name};\n" for name, c in _INTEGERS.items())
    + "".join(_limits(f"INT{bits}", bits, "LL" * (bits == 64)) for bits in (8, 16, 32, 64))
    + _macros(SIZE_MAX="(~(size_t)0)"),
    "limits": _limits("SCHAR", 8) + _limits("SHRT", 16) + _limits("INT", 32) + _limits("LLONG", 64, "LL")
    + _macros(CHAR_BIT="8", ULONG_MAX="(~0UL)", LONG_MAX="((long)(~0UL >> 1))", LONG_MIN="(-LONG_MAX - 1)"),
    "float": _macros(
        FLT_MAX="0x1.fffffep127f", FLT_MIN="0x1p-126f", FLT_EPSILON="0x1p-23f",
        DBL_MAX="0x1.fffffffffffffp1023", DBL_MIN="0x1p-1022", DBL_EPSILON="0x1p-52",
    ),
    "math": _macros(
        INFINITY="__builtin_bit_cast(float, 0x7f800000)", NAN="__builtin_bit_cast(float, 0x7fc00000)",
        HUGE_VALF="INFINITY", HUGE_VAL="((double)INFINITY)", M_E="2.718281828459045", M_LOG2E="1.4426950408889634",
        M_LN2="0.6931471805599453", M_LN10="2.302585092994046", M_PI="3.141592653589793", M_PI_2="1.5707963267948966",
        M_1_PI="0.3183098861837907", M_2_PI="0.6366197723675814", M_2_SQRTPI="1.1283791670955126",
        M_SQRT2="1.4142135623730951", M_SQRT1_2="0.7071067811865476",
    ),
    **dict.fromkeys(("assert", "stddef", "stdio", "stdlib", "string"), ""),  # their device functions are built in
}  # fmt: skip
_MATH = (
    "abs fabs fmin fmax fma fmod floor ceil trunc round rint copysign sqrt cbrt hypot pow exp exp2 expm1 "
    "log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc lgamma isnan isinf isfinite"
)
_IN_STD = {
    "math": " ".join(f"using ::{name};" for name in _MATH.split()),
    "stdint": " ".join(f"using ::{name}; using ::u{name};" for name in _INTEGERS),
    "stddef": "using ::size_t; using ::ptrdiff_t;",
}

STANDARD_HEADERS = {f"{name}.h": f"#pragma once\n{text}" for name, text in _IN_C.items()} | {
    f"c{name}": f"#pragma once\n#include <{name}.h>\nnamespace std {{ {_IN_STD.get(name, '')} }}\n" for name in _IN_C
}
