import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid.nn import FP8Linear
from hybrid.ops.fp8 import products
from tests.ops.contract import ARCH

pytestmark = pytest.mark.skipif(ARCH < 89, reason="needs sm_89")
STEPS = dict.fromkeys(["fp8_rows", "fp8_rows_", "fp8_columns"], "triton")
# e4m3 rounds a value by 2.7% in the mean, so a product of two is off by 3.8%.
ERROR = 0.05


@pytest.fixture(autouse=True)
def kernels():
    with hybrid.use(**STEPS):
        yield


def step(layer, x, incoming, forward=None):
    x = x.detach().requires_grad_()
    out = (layer if forward is None else forward)(x)
    return [out, *torch.autograd.grad(out, [x, *layer.parameters()], incoming.to(out.dtype))]


def exact_step(layer, x, incoming):
    plain = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, x.device, torch.float64)
    plain.load_state_dict(layer.state_dict())
    return step(plain, x.double(), incoming)


def errors(got, exact):
    return [((ours - wide).norm() / wide.norm()).item() for ours, wide in zip(got, exact, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_all_three_products_run_in_fp8_and_are_close(device, dtype):
    layer, x = FP8Linear(48, 80, device=device, dtype=dtype), torch.randn(3, 48, 7, device=device, dtype=dtype).mT
    incoming = torch.randn(3, 7, 80, device=device)
    with hybrid.record() as calls:
        got = step(layer, x, incoming)
    assert calls.backends["fp8_product"] == {"scaled_mm" if x.is_cuda else "float32": 3}
    assert {each.dtype for each in got} == {dtype}
    *of_products, of_bias = errors(got, exact_step(layer, x, incoming))
    assert all(ERROR / 5 < each < ERROR for each in of_products) and of_bias < 0.01


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_values_of_any_size(device, size):
    layer, x = FP8Linear(32, 32, False, device), torch.randn(20, 32, device=device) * size
    incoming = torch.randn(20, 32, device=device) / size
    assert max(errors(step(layer, x, incoming), exact_step(layer, x, incoming))) < ERROR


def test_an_outlying_token_and_tokens_of_zeros_cost_the_others_nothing(device):
    layer, (x, incoming) = FP8Linear(64, 64, False, device), torch.randn(2, 40, 64, device=device)
    x[0], incoming[0], x[1], incoming[2] = x[0] * 1e8, incoming[0] / 1e8, 0, 0
    got, exact = step(layer, x, incoming), exact_step(layer, x, incoming)
    assert max(errors([got[0][1:], *got[1:]], [exact[0][1:], *exact[1:]])) < ERROR
    assert not got[0][1].any() and not got[1][2].any()


def test_all_zeros_and_no_tokens(device):
    layer = FP8Linear(16, 32, False, device)
    for tokens in (5, 0):
        found = step(layer, torch.zeros(tokens, 16, device=device), torch.zeros(tokens, 32, device=device))
        assert [each.shape for each in found] == [(tokens, 32), (tokens, 16), (32, 16)]
        assert not any(each.any() for each in found)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", range(3))
def test_what_torch_makes_infinite_or_nan_is_never_finite(device, special, where):
    layer, (x, incoming) = FP8Linear(32, 32, False, device), torch.randn(2, 20, 32, device=device)
    (x, incoming, layer.weight.data)[where][3, 5] = special
    got, exact = step(layer, x, incoming), exact_step(layer, x, incoming)
    for ours, wide in zip(got, exact, strict=True):
        finite = ours.isfinite()
        assert wide[finite].isfinite().all() and (ours - wide)[finite].norm() <= ERROR * wide[finite].norm()
    assert got[0][:, 4].isfinite().sum() == (19 if where == 0 else 20)


def test_autocast_checkpointing_compiling_and_pickling(device):
    layer, (x, incoming) = FP8Linear(32, 32, device=device), torch.randn(2, 20, 32, device=device)
    expected = step(layer, x, incoming)
    torch.compiler.reset()
    for forward in (
        lambda x: checkpoint(layer, x, use_reentrant=False),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ):
        assert all(map(torch.equal, step(layer, x, incoming, forward), expected))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected[0])
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert max(errors(step(layer, x, incoming), exact_step(layer, x, incoming))) < ERROR


@pytest.mark.gpu
def test_replays_from_a_graph_with_new_weights(device):
    layer, (x, incoming) = FP8Linear(32, 32, device=device), torch.randn(2, 20, 32, device=device)
    step(copy.deepcopy(layer), x, incoming)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(layer, x, incoming)
    layer.weight.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step(copy.deepcopy(layer), x, incoming)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [products.LONGEST_FAST_SUM, 1 << 18])
def test_a_long_sum_of_one_sign_keeps_its_size(device, tokens):
    layer, (x, incoming) = FP8Linear(128, 128, False, device), torch.rand(2, tokens, 128, device=device)
    assert errors(step(layer, x, incoming), exact_step(layer, x, incoming))[2] < ERROR / 2


def test_weights_are_quantized_once_a_step_and_never_stale(device):
    layer, x = FP8Linear(16, 16, device=device), torch.randn(4, 16, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)

    def quantizations():
        with hybrid.record() as calls:
            (out := layer(x)).sum().backward()
        assert torch.equal(out, copy.deepcopy(layer)(x))
        return calls["fp8_rows_"]

    optimizer.step()
    assert [quantizations() for _ in range(3)] == [1, 0, 0]
    layer.weight.data.mul_(2)  # as some optimizers do
    optimizer.step()
    assert [quantizations() for _ in range(2)] == [1, 0]
    with torch.no_grad():
        layer.weight.mul_(2)
    assert quantizations() == 1
    layer.weight.data.mul_(2)
    layer.zero_grad()
    assert quantizations() == 1


def test_second_derivatives_raise(device):
    x = torch.randn(4, 16, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(FP8Linear(16, 16, device=device)(x).sum(), x, create_graph=True)


def test_bad_sizes_dtypes_and_gpus_are_named(device, monkeypatch):
    with pytest.raises(ValueError, match="multiples of 16, not 24 and 16"):
        FP8Linear(24, 16)
    with pytest.raises(RuntimeError, match=r"must be \[..., 16\]"):
        FP8Linear(16, 16)(torch.ones(2, 8))
    with pytest.raises(RuntimeError, match=r"not torch\.float64"):
        FP8Linear(16, 16).double()(torch.ones(2, 16).double())
    monkeypatch.setattr(products, "_capability", lambda device: (8, 0))
    with pytest.raises(RuntimeError, match=r"sm_89 or later.*cuda:0 is sm_80"):
        products.check_device(torch.device("cuda", 0))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_in_fp8(device, backend, reduction, monkeypatch):
    monkeypatch.setattr("hybrid.ops.losses.driver.tokens_per_chunk", lambda *args: 24)
    head, x = torch.nn.Linear(32, 80, device=device), torch.randn(50, 32, device=device)
    target = torch.randint(80, (50,), device=device).index_fill(0, torch.tensor(3, device=device), -100)

    def found(**options):
        def loss(x):
            return ops.linear_cross_entropy(
                x, head.weight, target, linear_bias=head.bias, reduction=reduction, **options
            )

        with hybrid.use(linear_cross_entropy=backend), hybrid.record() as calls:
            return step(head, x, torch.ones(() if reduction == "mean" else 50, device=device), loss), calls

    (got, calls), (expected, _) = found(fp8=True), found()
    assert calls["fp8_product"] >= 3 and 0 < max(errors(got, expected)) < ERROR
