import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.emit import EmitError
from hybrid.fusion import tracing
from hybrid.ops.common import layouts
from tests.accuracy import assert_accurate, widened
from tests.fusion.common import kernels_made, with_gradients


@hybrid.elementwise
def gated(x, y, scale=1.0):
    """A docstring."""
    return x * torch.sigmoid(x) * (1 - scale) + y


def check(op, *args):
    found = with_gradients(op, args), with_gradients(op.reference, args), with_gradients(op.reference, widened(args))
    for triple in zip(*found, strict=True):
        assert_accurate(*triple)


def test_on_the_cpu_the_function_just_runs():
    unfusible = hybrid.elementwise(lambda x, *, dim=0: x.cumsum(dim))
    assert unfusible(torch.ones(3), dim=-1).tolist() == [1, 2, 3]
    assert gated.__doc__ == "A docstring." and pickle.loads(pickle.dumps(gated)) is gated


def test_layouts_and_broadcasting(make):
    for x in layouts(make, 19, 36):
        check(gated, x, make(19, 36), 0.3)
    for x, y in [(make(5003), make(5003)), (make(4, 1, 8), make(3, 1)), (make(), make()), (make(0, 3), make(3))]:
        check(gated, x, y, 0.3)
    permuted = make(2, 3, 4).permute(2, 0, 1)
    assert gated(permuted, permuted, 0.3).stride() == permuted.stride()


def test_types_are_promoted_as_in_torch(make):
    check(gated, make(64, dtype=torch.bfloat16), make(64, dtype=torch.float16), 2)
    check(gated, make(8, 8, dtype=torch.bfloat16), make(dtype=torch.float64), 0.5)
    # The integers' sigmoid is a float32, so the float64 result has only that precision.
    x, y = make.integers(5, 64), make(64, dtype=torch.float64)
    got, by_torch = gated(x, y, 0.5), gated.reference(x, y, 0.5)
    assert got.dtype == by_torch.dtype == torch.float64
    assert_accurate(got.float(), by_torch.float(), gated.reference(x.double(), y, 0.5))


def test_a_comparison_rounds_its_number_as_torch_does(make):
    x = torch.tensor([0.1, 0.2], dtype=torch.bfloat16, device=make.device)
    found = hybrid.elementwise(lambda x, bound: (x == 0.1, x > bound, x.float() == 0.1))(x, 0.1)
    assert [each.tolist() for each in found] == [[True, False], [False, True], [False, False]]


def test_new_numbers_and_sizes_need_no_new_kernel(make):
    @hybrid.elementwise
    def step(x, y, rate, count):
        assert isinstance(rate, float) and isinstance(count, int)
        moved = torch.add(x, y, alpha=-rate / (1 - 0.9**count))
        return F.leaky_relu(moved, rate).clamp(-count, 2 * rate)

    check(step, make(64), make(64), 0.1, 1)
    before = kernels_made()
    for count, rate in enumerate([0.5, 0.0, 3.0], 2):
        check(step, make(64 * count), make(64 * count), rate, count)
    assert kernels_made() == before


def test_an_exponent_that_is_an_argument_keeps_its_digits(make):
    check(hybrid.elementwise(lambda x, exponent: x**exponent), make(64).abs() * 1e6, 1.7)


def test_an_integer_beyond_int64_raises_naming_the_argument(make):
    x = make(8)
    gated(x, x, 2)
    with pytest.raises(OverflowError, match="from scale does not fit int64"):
        gated(x, x, 2**64)


def test_a_number_that_python_looks_at_is_fixed(make):
    @hybrid.elementwise
    def choose(x, size, other, negate=False):
        y = x / math.sqrt(size) if size > 1 else x + (1 if other > 0 else 2)
        return -y if negate else y

    x = make(8)
    for args in [(4, 1), (16, 1), (4, 1), (4, 1, True), (0, 1), (0, -1)]:
        assert_close(choose(x, *args), choose.reference(x, *args))


def test_a_method_is_refused_where_it_is_defined():
    with pytest.raises((TypeError, RuntimeError)) as raised:  # Python 3.11 wraps it
        type("Block", (), {"forward": hybrid.elementwise(lambda self, x: x)})
    assert "Block.forward is a method" in str(raised.value.__cause__ or raised.value)


def test_a_module_is_a_function(make):
    x, module = make(1), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Hardtanh(0.25, 0.5))
    assert_close(hybrid.elementwise(module)(x), module(x))


def test_an_argument_that_no_gradient_reaches_gets_none(make):
    args = [make(1).requires_grad_() for _ in range(4)]
    hybrid.elementwise(lambda x, compared, detached, unused: x * (compared > 0) * detached.detach())(*args).backward()
    assert [each.grad is None for each in args] == [False, True, True, True]


def test_dtypes_follow_the_default_and_each_number(make):
    function, x = hybrid.elementwise(lambda x, exponent: x * 2**exponent), make.integers(5, 1)
    assert [function(x, exponent).dtype for exponent in (-1, 1)] == [torch.float32, torch.int64]
    torch.set_default_dtype(torch.float64)
    try:
        assert function(x, -1).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_rarer_spellings(make):
    @hybrid.elementwise
    def function(x, y, number):
        kept = x * (2 if type(number) is float else 3)
        kept.to(x.dtype, False, True).add_(1)
        return kept, torch.rsub(x, other=y) * np.float32(2), x.clone().clamp_max_(y)

    x, y = make.integers(5, 3).to(torch.uint8), make.integers(5, 3) - 5
    # On a GPU, torch's own in-place clamp narrows the bound before it compares.
    assert_close(function(x, y, 2.0), function.reference(x.cpu(), y.cpu(), 2.0), check_device=False)


def test_an_autocast_block_inside_the_function_counts():
    def function(x):
        with torch.autocast("cuda", enabled=False):
            narrow = x.exp()
        return narrow, x.exp()

    traced = tracing.trace(function, {"x": torch.ones(1, dtype=torch.bfloat16)}, autocast=True)
    assert [node.dtype for node in traced.outputs] == [torch.bfloat16, torch.float32]
    assert not torch.is_autocast_enabled("cuda")


def test_several_outputs_of_several_shapes(make):
    @hybrid.elementwise
    def three(x, y):
        total = x * 2
        total += 1
        return total * y, total.log(), x > y

    check(three, make(4).abs(), make(3, 1))
    assert three.ptx(make(4), make(3, 1)).count(".entry") == 2
    x = torch.full((4,), -0.5, device=make.device, requires_grad=True)  # the unused log has an infinite slope
    assert torch.autograd.grad(three(x, torch.ones_like(x))[0].sum(), x)[0].tolist() == [2] * 4


def test_second_derivatives_and_checkpoints(make):
    x, y = (make(4, dtype=torch.float64).requires_grad_() for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda *both: gated(*both, 0.3), (x, y))
    recomputed = with_gradients(lambda *both: checkpoint(gated, *both, 0.3, use_reentrant=False), (x, y))
    assert_close(recomputed, with_gradients(gated, (x, y, 0.3)), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["ptx", "auto"])
def test_compiles_as_one_graph(backend, make):
    def step(x, y):
        with hybrid.use(backend):
            return gated(x, y, 0.3)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if make.device.type == "cuda" else "aot_eager")
    args = make(19, 36), make(19, 36)
    assert_close(with_gradients(compiled, args), with_gradients(step, args))


def test_the_text_needs_no_gpu_and_has_wide_accesses():
    x = torch.zeros(64, dtype=torch.bfloat16)
    for gradient in (False, True):
        text = gated.ptx(x, x, arch="sm_90", gradient=gradient)
        assert ".target sm_90" in text and "ld.global.nc.v4.u32" in text and "st.global.v4.u32" in text
        assert not any(usage.spills for usage in hybrid.ptx.check(text).resources().values())
    assert "ld.global.nc.v4" not in gated.ptx(x[1:], x[1:])


def test_functions_nest(make):
    check(hybrid.elementwise(lambda x, y: hybrid.ops.swiglu(gated(x, y), y)), make(8), make(8))


def test_a_tensor_in_place_of_a_number_raises(make):
    with pytest.raises(EmitError, match="leaky_relu cannot be fused with a tensor as negative_slope"):
        hybrid.elementwise(lambda x, slope: F.leaky_relu(x, slope))(make(3), make().requires_grad_())


CAPTURED = torch.ones(3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x if factor is None else x * factor

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(0), "cumsum cannot be fused"),
        (lambda x: x[None].sum(), "sum cannot be fused over all dimensions"),
        (lambda x: x[:, None].softmax(0), "softmax cannot be fused over dim=0"),
        (lambda x: x[x > 0], "indexing can be fused only"),
        (lambda x: torch.cat([x, x]).sum(-1), "sum cannot be fused after cat"),
        (lambda x: x[None].sum(-1, keepdim=True).mT, "moves the last dimension of a reduction"),
        (lambda x: F.mse_loss(x, x), 'only with reduction="none"'),
        (lambda x: (x * 2)[1:].add_(1), "add in place on an argument or a view"),
        (lambda x: x if x > 0 else -x, "bool cannot"),
        (lambda x: torch.rand_like(x), "rand_like cannot"),
        (lambda x: x.round(decimals=2), "round cannot be fused with these arguments"),
        (lambda x: x.mul_(2), "mul in place on an argument"),
        (lambda x: F.relu(x, inplace=True), "relu in place"),
        (lambda x: x * 2 if x.device.type == "cuda" else x, "device cannot"),
        (lambda x: x * 2 if x.requires_grad else x, "requires_grad cannot"),
        (lambda x: (x * 2).contiguous().add_(1), "add in place"),
        (lambda x: x.to("cpu"), "to with out= or a device"),
        (lambda x: x + CAPTURED, "add takes a tensor that is not an argument"),
        (lambda x: x * 1j, "mul in complex64"),
        (lambda x: Reversed.apply(x, 2), "mul under no_grad or in an autograd.Function"),
        (lambda x: Reversed.apply(x, None) + 1, "cannot be fused|not an argument"),
        (lambda x: [x + 1], "must return a tensor"),
    ],
)
def test_what_cannot_be_fused_raises_naming_the_op(function, message, make):
    with pytest.raises(EmitError, match=message):
        hybrid.elementwise(function)(make(3))


@pytest.mark.gpu
def test_autocast_gives_torchs_dtypes(make):
    function = hybrid.elementwise(lambda x: (x.exp(), x**2, x.square(), 1 / x, F.softplus(x), x.tanh(), x.sqrt()))
    with torch.autocast("cuda", torch.bfloat16):
        check(function, make(64, dtype=torch.bfloat16).abs() + 1)


@pytest.mark.gpu
def test_a_captured_graph_sees_new_inputs(make):
    x, y, graph = make(1000), make(1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(gated, (x, y, 0.3))
    x.mul_(2)
    graph.replay()
    assert_close(captured, with_gradients(gated, (x, y, 0.3)), rtol=0, atol=0)
