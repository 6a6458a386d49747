"""What torch's OpInfo samples leave out: other forms of the operators, and all that sits above them."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import hybrid

pytestmark = pytest.mark.usefixtures("lowered")


@pytest.fixture
def x(device):
    return torch.randn(4, 4, device=device)


def compare(function, **tolerance):
    """Checks `function` against itself without the override, and returns what ran."""
    expected = function()
    with hybrid.override_torch(), hybrid.record() as calls:
        got = function()
    torch.testing.assert_close(got, expected, check_stride=True, **tolerance)
    return calls


def gradient(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out, x, x.detach().expand_as(out).to(out.dtype))


def test_out_and_in_place_forms_write_once(x):
    def write():
        outs = [x.clone() for _ in range(3)]
        returned = torch.mm(x, x, out=outs[0]), torch.addmm(outs[1], x, x, beta=2, out=outs[1]), outs[2].addmm_(x, x)
        assert all(a is b and a._version == 1 for a, b in zip(outs, returned, strict=True))
        return outs

    assert compare(write)["gemm"] == 3


def test_outs_that_need_more_than_a_copy_stay_torchs(x):
    def write():
        resized, transposed = torch.mm(x, x, out=x.new_empty(0)), torch.mm(x, x, out=torch.empty_like(x).t())
        return resized, transposed, torch.logsumexp(x, 0, out=x.new_empty(4)), torch.empty_like(x).copy_(x.t())

    assert not compare(write)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_a_product_with_its_activation(use_gelu, x):
    plain = torch.addmm(x[0], x, x)
    expected = F.gelu(plain, approximate="tanh" if x.is_cuda else "none") if use_gelu else plain.relu()
    by_torch = torch._addmm_activation(x[0], x, x, use_gelu=use_gelu)
    with hybrid.override_torch(), hybrid.record() as calls:
        got = torch._addmm_activation(x[0], x, x, use_gelu=use_gelu)
    assert calls["gemm"] == 1
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(got, by_torch, atol=2e-3, rtol=2e-3)  # cuBLAS's tanh may be the hardware's rough one


def test_a_factor_of_zero_drops_nan_as_in_torch(x):
    nan = torch.full_like(x, torch.nan)
    assert (
        compare(lambda: (torch.addmm(nan, x, x, beta=0), torch.addmm(x, nan, x, alpha=0)), equal_nan=True)["gemm"] == 1
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x[:3]),
        lambda x: torch.mm(x[None], x),
        lambda x: torch.mm(x, x[0, 0]),
        lambda x: torch.mm(x.double(), x),
        lambda x: torch.mm(x, x, out=torch.empty_like(x, dtype=torch.int32)),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: torch.addmm(x, x, x, alpha=1e300),
        lambda x: x[:1].clone().addmm_(x, x),
        lambda x: x.softmax(2),
        lambda x: torch._softmax(x, 1, True),
        lambda x: x.sum((1, 1)),
        lambda x: x.logsumexp(5),
        lambda x: F.layer_norm(x, [3]),
        lambda x: F.layer_norm(x, [4], x[0, :3]),
        lambda x: F.layer_norm(x, [4], x[0].double()),
        lambda x: x.t().clone(memory_format=torch.channels_last),
    ],
)
def test_errors_are_torchs(call, x):
    with pytest.raises((RuntimeError, IndexError)) as by_torch:
        call(x)
    with hybrid.override_torch(), pytest.raises(by_torch.type) as ours:
        call(x)
    assert str(ours.value) == str(by_torch.value)


def test_a_copy_keeps_every_bit_and_is_a_fresh_tensor(device):
    bits = torch.randint(-(2**15), 2**15, (2, 5, 3, 4), dtype=torch.int16, device=device)
    bits[0, 0, 0] = 0x7F81  # a signalling NaN
    with hybrid.override_torch(), hybrid.record() as calls:
        copied = bits.view(torch.bfloat16).contiguous(memory_format=torch.channels_last)
        bits.view(torch.bfloat16).transpose(1, 2).contiguous()  # rows move whole
    assert torch.equal(copied.view(torch.int16), bits) and copied.stride() == (60, 1, 20, 5)
    assert calls["copy_"] == 1 and copied._version == 0


def test_a_negated_view_stays_torchs(x):
    assert not compare(lambda: torch._neg_view(x).t().contiguous().resolve_neg())


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norms_backward_pass_uses_its_own_eps(norm, dtype, device):
    norms = [norm(70, eps, device=device, dtype=dtype) for eps in (1.0, 1e-5)]  # with edges
    x = torch.randn(5, 70, device=device, dtype=dtype, requires_grad=True)
    loss = lambda: (norms[0](x) + norms[1](x)) * x.detach().flip(0)  # noqa: E731
    inputs = [x, *norms[0].parameters(), *norms[1].parameters()]
    tolerance = {"atol": 0.07, "rtol": 0.02} if dtype == torch.bfloat16 else {}  # a few roundings of values near 4
    calls = compare(lambda: torch.autograd.grad(loss().sum(), inputs), **tolerance)
    assert calls["norm_backward"] == sum(calls.backward.values()) == 2


def test_torch_differentiates_our_forward_pass(x):
    def offloaded():
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return gradient(lambda x: F.layer_norm(x, [4]) + F.rms_norm(x, [4]), x)

    def weight_alone():
        return gradient(lambda weight: F.layer_norm(x, [4], weight), x[0])

    for function in (offloaded, weight_alone):
        calls = compare(function)
        assert calls["layer_norm"] == 1 and not calls["norm_backward"]


def test_the_backward_pass_may_follow_the_block(x):
    def block(x):
        return F.layer_norm(x @ x, [4]).softmax(1)

    expected = gradient(block, x)[1]
    with hybrid.override_torch():
        out = block(x.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(out, x, x.detach())[0], expected)


def model(x):
    return F.layer_norm(x @ x.t().contiguous(), [4], eps=1.0).softmax(1)


def second_derivative(x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def forward_mode(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


def test_forward_mode_stays_torchs(x, call_path):
    assert not compare(lambda: forward_mode(x))


def inference(x):
    with torch.inference_mode():
        return model(x)


def default_device(x):
    with torch.device("meta"):
        return gradient(model, x)


@pytest.mark.parametrize(
    "function",
    [
        second_derivative,
        default_device,
        inference,
        pytest.param(lambda x: gradient(lambda x: checkpoint(model, x, use_reentrant=False), x), id="checkpoint"),
        pytest.param(lambda x: torch.vmap(model)(torch.stack([x, -x])), id="vmap"),
        pytest.param(lambda x: torch.func.grad(lambda x: model(x).square().sum())(x), id="grad"),
        pytest.param(lambda x: torch.func.functionalize(model)(x), id="functionalize"),
        pytest.param(lambda x: tree_leaves(vars(model(TwoTensor(x, x.flip(0))))), id="wrapper subclass"),
    ],
)
def test_what_sits_above_the_kernels_still_works(function, x):
    calls = compare(lambda: function(x))
    assert calls["softmax"] and calls["layer_norm"]


def test_autocast_has_chosen_the_dtypes_by_then(x):
    def cast():
        with torch.autocast(x.device.type, torch.bfloat16):
            return x @ x, x.bfloat16().softmax(1), x.bfloat16().sum(1)

    assert set(compare(cast)) == {"softmax", "sum"}


def test_a_dispatch_mode_sees_only_torchs_ops(x):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def run():
        with Listing(), Listing():
            return model(x)

    seen = []
    assert compare(run)["softmax"] == 1 and seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_a_subclass_sees_no_more_calls_than_without(x):
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def run():
        leaf = x.clone().requires_grad_()
        out = model(leaf.as_subclass(Watched))
        with torch._C.DisableTorchFunctionSubclass():
            out = out.as_subclass(torch.Tensor)
        return torch.autograd.grad(out, leaf, x)

    seen = []
    compare(run)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_compiled_code_traces_torchs_ops_and_never_our_kernels(x):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        return x @ x

    def function(x):
        return model(eager_part(x))

    expected = function(x)
    with hybrid.override_torch(), hybrid.record() as calls:
        torch.testing.assert_close(torch.compile(function, backend=backend)(x), expected)
    assert calls["gemm"] == 2 and len(graphs) == 1 and "hybrid" not in graphs[0]


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_layer_and_its_fast_path(training, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device).train(training)
    x = torch.randn(2, 4, 16, device=device)
    with contextlib.nullcontext() if training else torch.no_grad():
        calls = compare(lambda: gradient(copy.deepcopy(layer), x) if training else layer(x), atol=2e-5, rtol=1e-5)
    assert calls["gemm"] == (8 if training else 4) and calls["layer_norm"] == 2
