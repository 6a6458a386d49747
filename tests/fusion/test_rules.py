"""Every fusible op against torch. Many ops share a kernel, each with inputs of its own, since assembling is slow."""

import inspect
import itertools
import math

import mpmath
import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid.fusion import rules
from tests.accuracy import assert_accurate

UNARY = """neg abs sign square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf tanh sigmoid floor ceil
trunc round clone detach isnan isinf isfinite logical_not sin cos tan nan_to_num"""
ACTIVATIONS = "relu relu6 leaky_relu silu gelu mish softplus softsign logsigmoid elu celu selu hardsigmoid hardswish"
BINARY = "add sub mul div pow maximum minimum clamp_min clamp_max lt le gt ge eq ne logical_and logical_or logical_xor"
BINARY += " logaddexp xlogy remainder fmod"

CASES = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"power {n}": lambda x, y, n=n: x**n for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)},
    "gelu by tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus with options": lambda x, y: F.softplus(x, 2, threshold=9),
    "elu with alpha": lambda x, y: F.elu(x, 0.3),
    "celu with alpha": lambda x, y: F.celu(x, 0.5),
    "hardtanh": lambda x, y: F.hardtanh(x, -0.5, 2),
    "threshold": lambda x, y: F.threshold(x, 0.5, -2),
    "clamp": lambda x, y: x.clamp(-1, 0.5),
    "clamp from below": lambda x, y: x.clamp(min=0) + y.clamp_max(1),
    "clamp by a tensor above": lambda x, y: torch.clamp(x, torch.ones_like(y), y),
    "clamp from above": lambda x, y: x.clip(max=y),
    "clamp by tensors": lambda x, y: torch.clamp(x, y, torch.ones_like(y)),
    "where": lambda x, y: torch.where(x > 0, x, 0.25) + y.where(x < y, x),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
    "lerp": lambda x, y: x.lerp(y, 0.25),
    "addcmul": lambda x, y: torch.addcmul(torch.full_like(x, 2), x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(torch.zeros_like(x), x, y, value=3),
    "with alpha": lambda x, y: torch.sub(x, y, alpha=3),
    "floor_divide": lambda x, y: x.div(y, rounding_mode="floor"),
    "truncating_divide": lambda x, y: x.div(y, rounding_mode="trunc"),
    "reflected": lambda x, y: 2 / (1 - x),
    "power of a number": lambda x, y: 1.5**x,
}
INTEGER_CASES = {
    **{name: CASES[name] for name in "neg abs sign square floor relu add sub mul maximum lt isinf".split()},  # noqa: SIM905
    "true division": lambda x, y: x / y,
    "bits": lambda x, y: (x & y) ^ (~x | 5),
    "power": lambda x, y: x**5,
    "remainders": lambda x, y: x % (y | 1) + x.fmod(-7) + x // (y | 1) + x.div(y | 1, rounding_mode="trunc"),
    "shifts": lambda x, y: (x << (y & 7)) + (x >> (y & 3)) + (1 << (y & 3)) + (x >> 2),
    "wraps between ops": lambda x, y: (x * y + 100) > 0,
    "bools": lambda x, y: ((x > 0) + (y > 0)) * ~(x == y) | (x < 3),
    "against a float": lambda x, y: (x > 2.5) * 1.5 + x.exp().isinf(),
    "casts": lambda x, y: (x.float() * 0.5).long() + x.bool() + y.to(torch.int16).type_as(x),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 3.0, 6.0, math.inf, -math.inf, math.nan]


def side_by_side(cases):
    def function(*xs):
        return tuple(case(xs[2 * at], xs[2 * at + 1]) for at, case in enumerate(cases.values()))

    names = [f"x{at}" for at in range(2 * len(cases))]
    function.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names])
    return function


def run(function, cases, x, y):
    """Each case's result, and its gradients. The odd width and the gap keep a thread to one element."""
    inputs = [F.pad(each.view(-1, 3), (0, 1))[:, :3].detach() for _ in cases for each in (x, y)]
    outputs = function(*(each.requires_grad_(each.is_floating_point()) for each in inputs))
    used = [output for output in outputs if output.requires_grad]
    found = used and torch.autograd.grad(used, inputs, [torch.ones_like(o) for o in used], materialize_grads=True)
    return {name: [outputs[at], *found[2 * at : 2 * at + 2]] for at, name in enumerate(cases)}


def test_every_rule_has_a_case():
    untested = set(rules.RULES) - set(CASES)
    bits = {f"bitwise_{name}" for name in ("and", "or", "xor", "not", "left_shift", "right_shift")}
    assert untested == {*bits, "to", "full_like"}  # inside others


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_results_and_gradients_are_torchs(dtype, half, ptx_device, monkeypatch):
    cases = dict(list(CASES.items())[half::2])  # all of them would pass a kernel's limit of bindings
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its gelu(inf) is NaN, unlike torch's own
    plain = side_by_side(cases)
    fused = hybrid.elementwise(plain)
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=2)), dtype=dtype).T.contiguous()
    for x, y in [special, *(torch.randn(2, 600, dtype=dtype) * scale for scale in (1e-3, 1, 5))]:
        with hybrid.use("ptx"):
            got = run(fused, cases, x.to(ptx_device), y.to(ptx_device))
        by_torch, exact = run(plain, cases, x, y), run(plain, cases, x.double(), y.double())
        for found in (got, by_torch) if "hardsigmoid" in cases else ():  # torch's slope is a float32 1/6 in every dtype
            found["hardsigmoid"][1] = found["hardsigmoid"][1].float()
        failures = []
        for name in cases:
            for which, (ours, theirs, wide) in enumerate(zip(got[name], by_torch[name], exact[name], strict=True)):
                try:
                    assert_accurate(ours.cpu(), theirs, wide)
                except AssertionError as error:
                    failures.append(f"{name}, result {which}: {str(error).splitlines()[0]}")
        assert not failures


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_approximations_hold_for_every_16_bit_value(dtype, ptx_device):
    cases = {name: CASES[name] for name in ("exp", "sigmoid", "tanh", "erf", "silu", "softplus", "gelu by tanh")}
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)

    def plain(x):
        return tuple(case(x, None) for case in cases.values())

    fused, limits = hybrid.elementwise(plain), torch.finfo(dtype)
    but_tanh = hybrid.elementwise(lambda x: tuple(case(x, None) for name, case in cases.items() if name != "tanh"))
    assert "ex2.approx" in fused.ptx(x) and "ex2.approx" not in but_tanh.ptx(x.float())  # tanh stays within 2 ulp
    with hybrid.use("ptx"):
        results = fused(x.to(ptx_device))
    for name, got, exact in zip(cases, results, plain(x.double()), strict=True):
        # Within one rounding. In its far tail, torch's own gelu cancels, and float32's exp overflows.
        least = 1e-15 if name == "gelu by tanh" else 100 * torch.finfo(torch.float32).tiny
        close = torch.isclose(got.cpu().double(), exact, 0.52 * limits.eps, max(least, limits.tiny * limits.eps), True)
        assert (close | (got.cpu() == exact.to(dtype))).all(), name


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_integers_and_bools_are_torchs(dtype, ptx_device):
    plain, (x, y) = side_by_side(INTEGER_CASES), torch.randint(-120, 120, (2, 300)).to(dtype)
    inputs = [each.view(-1, 4)[:, :3] for _ in INTEGER_CASES for each in (x.to(ptx_device), y.to(ptx_device))]
    with hybrid.use("ptx"):
        got = dict(zip(INTEGER_CASES, hybrid.elementwise(plain)(*inputs), strict=True))
    expected = dict(zip(INTEGER_CASES, plain(*inputs), strict=True))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_are_within_two_ulps_over_their_whole_range(dtype, ptx_device):
    reach, generator = -math.log(torch.finfo(dtype).tiny * torch.finfo(dtype).eps), torch.Generator().manual_seed(0)

    def uniform(low, high):
        return torch.empty(150, dtype=torch.float64).uniform_(low, high, generator=generator)

    small = uniform(-reach, 0).exp() * uniform(-1, 1).sign()
    signed = torch.cat([uniform(-reach, 0.85 * reach), uniform(-4, 4), uniform(-1, 1), small])
    positive = torch.cat([uniform(-reach + 1, 0.85 * reach).exp(), uniform(0.5, 2), uniform(0, 30), 1 + small / 2])
    exponents = (torch.cat([uniform(-30, 30)] * 4) / positive.log().abs().clamp_min(0.01)).to(dtype)
    inputs = {"exp": signed, "expm1": signed, "tanh": signed, "erf": signed, "log": positive, "pow": positive}
    inputs = {name: x.to(dtype) for name, x in (inputs | {"log1p": torch.cat([positive[:450], small])}).items()}

    @hybrid.elementwise
    def functions(a, b, c, d, e, f, g, y):
        return a.exp(), b.expm1(), c.tanh(), d.erf(), e.log(), f**y, g.log1p()

    with hybrid.use("ptx"):
        results = functions(*(x.to(ptx_device) for x in (*inputs.values(), exponents)))
    with mpmath.workprec(200):
        for (name, x), got in zip(inputs.items(), results, strict=True):
            arguments = zip(x.tolist(), exponents.tolist(), strict=True) if name == "pow" else zip(x.tolist())
            exact = [getattr(mpmath, name.replace("pow", "power"))(*each) for each in arguments]
            rounded = torch.tensor([float(each) for each in exact], dtype=dtype).abs()
            ulps = (rounded.nextafter(rounded * 2 + 1) - rounded).tolist()
            worst = max(abs(ours - right) / ulp for ours, right, ulp in zip(got.tolist(), exact, ulps, strict=True))
            assert worst <= 2, (name, float(worst))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sin_cos_and_remainders_over_the_whole_range(dtype, ptx_device):
    generator, bits = torch.Generator().manual_seed(0), torch.int32 if dtype == torch.float32 else torch.int64
    x, y = (
        torch.randint(torch.iinfo(bits).min, torch.iinfo(bits).max, (2, 600), generator=generator).to(bits).view(dtype)
    )
    near_zeros = (torch.logspace(0, 12, 200, dtype=torch.float64).round() * (math.pi / 2)).to(dtype)
    worst = 6381956970095103 * 2.0**797 if dtype == torch.float64 else 16367173 * 2.0**72  # the nearest to a zero
    x[:201] = torch.cat([near_zeros, near_zeros.new_tensor([worst])])
    x, y = x.nan_to_num(1), y.nan_to_num(1)
    with hybrid.use("ptx"):
        found = hybrid.fuse(lambda x, y: (x.sin(), x.cos(), x.fmod(y)))(x.to(ptx_device), y.to(ptx_device))
    assert found[2].tolist() == list(map(math.fmod, x.tolist(), y.tolist()))
    with mpmath.workprec(1300):
        for got, function in zip(found, (mpmath.sin, mpmath.cos), strict=False):
            exact = torch.tensor([float(function(each)) for each in x.tolist()], dtype=torch.float64)
            assert ((got.cpu() - exact).abs() <= 2 * torch.finfo(dtype).eps * exact.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_casts_give_torchs_bits(dtype, ptx_device):
    halves = torch.arange(-(2**15), 2**15, 8, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0), halves * 1e20])
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    with hybrid.use("ptx"):
        narrow = hybrid.fuse(lambda x: x.to(dtype))(x.to(ptx_device)).cpu()
        wide = hybrid.fuse(lambda x: x.float())(every.to(ptx_device)).cpu()
    for got, expected in ((narrow.float(), x.to(dtype).float()), (wide, every.float())):
        assert torch.equal(got.nan_to_num(7).view(torch.int32), expected.nan_to_num(7).view(torch.int32))
