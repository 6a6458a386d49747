"""What the contract's samples leave out: the factors, many tiles, and the ends of float32's range."""

import math
from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid.core.op import FLOATS
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error
from tests.accuracy import assert_accurate, widened
from tests.ops.contract import assert_same_bits, gradients_of

NAN, INF = math.nan, math.inf
SPLIT, THIN = (64, 128, 64), (5, 9, 7)  # (m, k, n) for each float32 path
both_paths = pytest.mark.parametrize("sizes", [SPLIT, THIN], ids=["split", "thin"])
both_backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def gemm(*args, backend="triton", **factors):
    with hybrid.use(backend):
        return ops.gemm(*args, **factors)


def operands(device, sizes, dtype=torch.float32):
    make, (m, k, n) = Make(device, dtype), sizes
    return make(m, k), make(k, n), make(m, n)


def check(a, b, c=None, backend="triton", **factors):
    """The result and the gradients, against the formula in float64."""

    def formula(a, b, c, alpha=1, beta=0):
        return alpha * (a @ b) + (0 if c is None else beta * c)

    def with_gradients(function, args, **options):
        out = function(*args, **factors, **options)
        return [out, *gradients_of([out], args)]

    got, by_torch = (with_gradients(gemm, (a, b, c), backend=name) for name in (backend, "torch"))
    for ours, theirs, exact in zip(got, by_torch, with_gradients(formula, widened((a, b, c))), strict=True):
        assert_accurate(ours, theirs, exact, terms=a.shape[-1])
        finite = exact.isfinite()
        assert relative_error(theirs[finite], exact[finite]) < 32 * torch.finfo(a.dtype).eps


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((65, 130, 70), torch.float32), *((THIN, dtype) for dtype in FLOATS)], ids=str
)
def test_factors_and_their_gradients(device, sizes, dtype):
    check(*(x.requires_grad_() for x in operands(device, sizes, dtype)), alpha=0.3, beta=-1.7)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 9), (9, 7), ()],
        [(5, 9), (2, 9, 7), (5, 1)],
        [(2, 3, 5, 9), (9, 7), (7,)],
        [(2, 3, 5, 9), (9, 7), (3, 1, 7)],
        [(4, 1, 9), (9, 7), (4, 1, 1)],
        [(4, 1, 9), (4, 9, 1), (1, 1)],
        [(2, 3, 5, 9), (2, 1, 9, 7), (2, 3, 5, 7)],
        [(5, 0), (0, 7), (7,)],
        [(0, 5, 9), (1, 9, 7), (7,)],
    ],
    ids=str,
)
def test_batches_and_c_broadcast(device, shapes):
    make = Make(device)
    check(*(make(*shape).requires_grad_() for shape in shapes), alpha=2, beta=3)


def test_every_tile_is_written_when_the_last_group_is_short(device):
    make, (m, k, n) = Make(device), (577, 3, 65)
    a, b, c = (make.integers(9, *shape).float().mT for shape in ((k, m), (n, k), (n, m)))
    assert torch.equal(gemm(a, b, c, beta=1), a @ b + c)


def test_one_plan_serves_every_factor(device):
    a, b, c = operands(device, THIN)
    for alpha, beta in [(1.0, 0.0), (0.0, 1.0), (-2.5, 0.5), (2, 1)]:
        check(a, b, c, alpha=alpha, beta=beta)
    gemm(a, b, beta=0.0)
    with pytest.raises(ValueError, match="no c"):
        gemm(a, b, beta=0.5)


@both_paths
@both_backends
def test_a_factor_of_zero_drops_its_term(device, sizes, backend):
    a, b, c = operands(device, sizes)
    bad_a, bad_c = torch.full_like(a, INF).requires_grad_(), torch.full_like(c, NAN).requires_grad_()
    without_c = gemm(a, b, bad_c, alpha=2, backend=backend)
    without_product = gemm(bad_a, b.requires_grad_(), c, alpha=0, beta=2, backend=backend)
    assert_accurate(without_c, 2 * a @ b, 2 * a.double() @ b.double())
    assert torch.equal(without_product, 2 * c)
    gradients = gradients_of([without_c], [bad_c]) + gradients_of([without_product], [bad_a, b])
    assert [bool(gradient.any()) for gradient in gradients] == [False] * 3


@both_backends
def test_alpha_scales_before_float16_overflows(device, backend):
    a = torch.full((2, 4, 16), 256, dtype=torch.float16, device=device)
    for b in (a.mT, a[0].T):
        assert (gemm(a, b, alpha=2**-10, backend=backend) == 1024).all()


def test_float64_keeps_every_bit_of_its_factors(device):
    one = torch.ones(1, 1, dtype=torch.float64, device=device)
    assert gemm(one, one, alpha=0.1).item() == gemm(one, one, one, alpha=0, beta=0.1).item() == 0.1


@pytest.mark.parametrize("value", [NAN, -INF, 3.4e38, 1e-42])
def test_one_extreme_value_reaches_just_its_row_or_column(device, value):
    a, b, c = operands(device, (64, 128, 64))
    a[63], b[:, 3] = 0, 0
    b[5].clamp_(-1, 1)[7] = 0  # inf * 0
    a[:, 9].clamp_(-1, 1)
    a[63, 5] = b[9, 3] = value
    c[63], c[:, 3] = 0, 0
    got, exact = gemm(a, b, c, beta=1), (a.double() @ b.double() + c).float()
    torch.testing.assert_close(got, exact, rtol=1e-5, atol=1e-4, equal_nan=True)
    assert_same_bits([got[63], got[:, 3]], [exact[63], exact[:, 3]])  # each is a single product


def test_a_flag_is_found_in_its_own_matrix(device):
    make = Make(device)
    a, b, c = make(2, 1, 64, 128), make(2, 128, 129), make(2, 1, 1, 129)
    b[1, 0, 128] = INF
    check(a, b, c, beta=1)


@pytest.mark.parametrize("exponents", [(-80, 55), (-68, -68)], ids=str)
def test_float32_is_as_accurate_at_any_scale(device, exponents):
    a, b, _ = operands(device, (64, 128, 64))
    a, b = ((x.double() * 2.0**exponent).float() for x, exponent in zip((a, b), exponents, strict=True))
    assert_accurate(gemm(a, b), a @ b, a.double() @ b.double())


def test_a_float32_sum_that_cancels_has_no_more_error_than_torchs(device):
    a, b, _ = operands(device, (64, 256, 64))
    a, b = a - 0.5, b - 0.5
    exact = a.double() @ b.double()
    assert (gemm(a, b) - exact).norm() <= (a @ b - exact).norm()


def test_the_split_loses_no_bit(device):
    a, identity = operands(device, (128, 128, 1))[0], torch.eye(128, device=device)
    a[0, :4] = torch.tensor([2.0**-100 * (1 + 2**-23), 2.0**60 * (1 - 2**-24), 2 - 2**-23, 1 + 2**-8 + 2**-23])
    assert_same_bits([gemm(a, identity), gemm(identity, a)], [a, a])


def test_ordinary_values_stay_on_the_tensor_cores(device):
    from hybrid.ops.matmul import split_kernels as gemm_split
    from hybrid.ops.matmul import tile_kernels as gemm_tiles

    a, b, out = operands(device, (129, 128, 64))
    product = gemm_tiles.Product.of(a, b, None, out.shape)
    run = gemm_split.plan(a, b, None, product, gemm_split.tile_for(product, gemm_tiles.arch_of(device)))
    a[0] = 0
    a[128, 0] = 2.0**61
    assert run(out, a, b, None, 1.0, 0.0).tolist() == [0, 1]


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_is_matmuls(device, backend, dtype):
    a, b, c = operands(device, THIN, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        got, expected = gemm(a.requires_grad_(), b, c, beta=1, backend=backend), torch.addmm(c, a, b)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients_of([got], [a]), gradients_of([expected], [a]), rtol=0.01, atol=0.01)


@both_backends
def test_compiles_with_changing_factors_and_sizes(device, backend):
    torch.compiler.reset()

    def function(a, b, c, alpha):
        return gemm(a, b, c, alpha=alpha, beta=0.5, backend=backend)

    compiled, make = torch.compile(function, fullgraph=True, backend="aot_eager"), Make(device)
    for rows, alpha in [(5, 2.0), (6, 3.0)]:
        args = [make(*shape).requires_grad_() for shape in ((2, rows, 9), (9, 7), (7,))]
        outputs = [run(*args, alpha) for run in (compiled, function)]
        torch.testing.assert_close(*([out, *gradients_of([out], args)] for out in outputs))


@both_backends
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b, c: {"b": a}, RuntimeError, r"not \[5, 9\] and \[5, 9\]"),
        (lambda a, b, c: {"a": a[0]}, RuntimeError, r"not \[9\] and"),
        (lambda a, b, c: {"a": a.expand(2, 5, 9), "b": b.expand(3, 9, 7)}, RuntimeError, "batches"),
        (lambda a, b, c: {"b": b.double()}, RuntimeError, "b is torch.float64"),
        (lambda a, b, c: {"c": c.T}, RuntimeError, r"c \[7, 5\] does not broadcast"),
        (lambda a, b, c: {"c": c[None]}, RuntimeError, r"c \[1, 5, 7\] does not broadcast"),
        (lambda a, b, c: {"c": 1.0}, TypeError, "c must be a Tensor"),
        (lambda a, b, c: {"alpha": c[0, 0]}, TypeError, "alpha must be a number"),
        (lambda a, b, c: {"beta": 1}, ValueError, "no c"),
    ],
)
def test_bad_arguments_are_named(device, backend, change, error, message):
    a, b, c = operands(device, THIN)
    with pytest.raises(error, match=message):
        gemm(**{"a": a, "b": b} | change(a, b, c), backend=backend)


def test_the_kernel_serves_only_large_float32_products_unforced(device, monkeypatch):
    def suits(m, k, n, dtype=torch.float32, arch=90):
        monkeypatch.setattr("hybrid.ops.matmul.kernels.arch_of", lambda device: arch)
        a, b = (torch.empty(shape, dtype=dtype, device=device) for shape in ((m, k), (k, n)))
        entry = hybrid.registry.list("ops", "gemm", backend="triton")[0]
        return entry.suits(a, b, None, 1.0, 0.0) is True

    assert suits(2048, 2048, 2048)
    assert not any(suits(*sizes) for sizes in [(256, 256, 256), (16, 4096, 4096), (4096, 64, 4096), (0, 512, 512)])
    assert not suits(2048, 2048, 2048, torch.bfloat16) and not suits(2048, 2048, 2048, arch=89)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert not suits(2048, 2048, 2048)


def test_a_long_thin_float32_sum_keeps_its_digits(device):
    a, b, _ = operands(device, (16, 4096, 16))
    assert relative_error(gemm(a, b), a.double() @ b.double()) <= 2 * torch.finfo(torch.float32).eps


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(2048, 4096, 1024), (1001, 2003, 515)], ids=str)
def test_large_products_in_each_orientation(device, sizes, dtype):
    a, b, c = operands(device, sizes, dtype)
    for left, right in [(a, b), (a.T.contiguous().T, b.T.contiguous().T)]:
        got, by_torch = (gemm(left, right, c, alpha=0.5, beta=2, backend=name) for name in ("triton", "torch"))
        assert_accurate(got, by_torch, torch.addmm(*widened((c, a, b)), alpha=0.5, beta=2), terms=sizes[1])


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 4])  # truncation shows most where the terms have one sign
def test_a_large_float32_product_has_no_more_error_than_cublas(device, mean):
    a, b = torch.randn(2, 4096, 4096, device=device) + mean
    exact = a.double() @ b.double()
    assert relative_error(gemm(a, b), exact) <= relative_error(a @ b, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_offsets_pass_2_to_the_31(device, dtype):
    if torch.cuda.mem_get_info(device)[0] < 32 << 30:
        pytest.skip("needs 32 GiB")
    a, b = torch.zeros(524289, 4096, dtype=dtype, device=device), Make(device, dtype)(4096, 64)
    a[-1, -1] = 1
    out = gemm(a, b)
    assert torch.equal(out[-1], b[-1]) and not out[:-1].any()
