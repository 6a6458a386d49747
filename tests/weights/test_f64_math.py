import math
import random

import mpmath
import pytest
import torch

import hybrid
from hybrid.ptx.shipped import ROOT

MAP = """
.version 7.0
.target sm_80
.address_size 64
#include "INCLUDE"
.visible .entry apply(.param .u64 values)
{
    .reg .u64 %address;
    .reg .u32 %block;
    .reg .f64 %x, %y;
    ld.param.u64 %address, [values];
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %address, %block, 8, %address;
    ld.global.f64 %x, [%address];
    call (%y), FUNCTION, (%x);
    st.global.f64 [%address], %y;
    ret;
}
""".replace("INCLUDE", str(ROOT / "common" / "f64_math.ptx"))

TINY, HUGE = 5e-324, 1.7976931348623157e308


def apply(name, values, device):
    data = torch.tensor(values, dtype=torch.float64, device=device)
    hybrid.ptx.load(MAP.replace("FUNCTION", f"f64_{name}"))["apply"].launch(len(values), 1, data)
    return data.tolist()


def arguments(name):
    rng = random.Random(0)

    def uniform(low, high):
        return [rng.uniform(low, high) for _ in range(1500)]

    small = [2.0**e for e in uniform(-60, 0)]
    anywhere = [2.0**e for e in uniform(-1074, 1023.9)] + [TINY, 2.0**-1022, HUGE]
    # The argument reduction switches at sqrt(1/2) and sqrt(2), where the series is longest.
    seams = uniform(0.69, 0.72) + uniform(1.40, 1.43)
    if name == "log":
        return uniform(0, 2) + anywhere + seams + [1 + x for x in small] + [1 - x / 2 for x in small]
    if name == "log1p":
        near_minus_one = [max(x, 2**-53) - 1 for x in small]
        large = [2.0**e for e in uniform(0, 60)]
        return uniform(-1, 1) + anywhere + large + [x - 1 for x in seams] + [-x for x in small] + near_minus_one
    reach = math.log(2) / 2
    return uniform(-reach, reach) + [x * reach for x in small] + [reach, -reach, 0.0, -TINY]


@pytest.mark.parametrize("name", ["log", "log1p", "exp_reduced"])
def test_within_two_ulp(name, ptx_device):
    values = arguments(name)
    with mpmath.workprec(120):
        for x, got in zip(values, apply(name, values, ptx_device), strict=True):
            exact = getattr(mpmath, name.removesuffix("_reduced"))(mpmath.mpf(x))
            assert abs(got - exact) <= 2 * mpmath.mpf(math.ulp(float(exact))), (x, got)


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("log", [(0.0, "-inf"), (-0.0, "-inf"), (1.0, "0.0"), (-TINY, "nan"), (-math.inf, "nan")]),
        ("log1p", [(-1.0, "-inf"), (0.0, "0.0"), (-0.0, "-0.0"), (-TINY, "-5e-324"), (-1.5, "nan")]),
    ],
)
def test_special_values(name, cases, ptx_device):
    values, expected = zip(*cases, (math.inf, "inf"), (math.nan, "nan"), strict=True)
    assert tuple(map(repr, apply(name, values, ptx_device))) == expected
