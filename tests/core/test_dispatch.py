import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import KernelId, ops, registry

pytestmark = pytest.mark.usefixtures("call_path")


def test_use_beats_the_environment_which_beats_the_rank(double, calls, device, monkeypatch):
    x = torch.ones(2, device=device)
    assert hybrid.explain(double, x).backend == ("triton" if x.is_cuda else "torch")
    monkeypatch.setenv("HYBRID_BACKEND", "torch, double=triton:short")
    double(x)
    with hybrid.use("triton"):
        double(x)
        with hybrid.use("triton", double="torch"):
            double(x)
        double(x)
    monkeypatch.setenv("HYBRID_BACKEND", "torch")
    double(x)
    assert calls == ["short", "triton", "triton"]


def test_a_forced_backend_says_why_it_cannot_serve(double, device):
    x = torch.ones(9, device=device)
    for backend, reason in (("triton:short", "x is long"), ("ptx", "no such kernel"), ("triton:other", "only triton")):
        with hybrid.use(backend), pytest.raises(hybrid.BackendNotSupported, match=reason):
            double(x)
    with hybrid.use("triton"), pytest.raises(hybrid.BackendNotSupported, match=r"torch\.int32"):
        ops.sum(x.int())


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="opencl"):
        hybrid.use("opencl")
    with pytest.raises(ValueError, match="softmx"):
        hybrid.use(softmx="torch")
    monkeypatch.setenv("HYBRID_BACKEND", "trition")
    with pytest.raises(ValueError, match=r"HYBRID_BACKEND.*trition"):
        ops.sum(torch.ones(2))


def test_explain_says_why_each_candidate_lost(double, calls, device):
    with hybrid.use("triton"):
        explanation = hybrid.explain(double, torch.ones(9, device=device))
    assert explanation.backend == "triton" and not calls
    assert explanation.rejected == {"triton:short": "x is long", "torch": "triton is chosen by hybrid.use"}


def test_compare_measures_each_backend_and_leaves_the_inputs_alone(ptx_device):
    device = ptx_device
    x, y = torch.randn(64, device=device), torch.randn(64, device=device)
    before = y.clone()
    comparison = hybrid.compare(ops.axpy, 2.0, x, y, out=y)
    assert list(comparison) == ["triton", "ptx", "torch"] and torch.equal(y, before)
    assert all(0 < row.error < 1e-6 and row.ms > 0 and row.gb_per_s > 0 for row in comparison.values())


def test_use_is_local_to_its_thread(double, device):
    x = torch.ones(2, device=device)
    with hybrid.use("triton:short"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(hybrid.explain, double, x).result().variant is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_checkpoint_recomputes_as_it_first_ran(double, calls, device, reentrant):
    def mixed(x):
        with hybrid.use("triton:short"):
            x = double(x)
        return double(x).sin()

    x = torch.ones(2, device=device, requires_grad=True)
    with hybrid.use("triton"):
        first = checkpoint(mixed, x, use_reentrant=reentrant)
    with hybrid.use("torch"):
        second = checkpoint(mixed, x, use_reentrant=reentrant)
    calls.clear()
    with hybrid.use("ptx"):
        first.sum().backward()
    second.sum().backward()
    assert calls == ["short", "triton", "short"]


def test_backward_uses_the_forwards_backend(double, calls, device):
    outer = hybrid.define_op("outer", lambda x: 2 * x, backward=lambda grad, result, x: double(grad))
    outer.register("triton")(lambda x: x + x)
    x = torch.ones(2, device=device, requires_grad=True)
    with hybrid.use("triton"):
        y = outer(x)
    with hybrid.use("torch"):
        y.sum().backward()
    assert calls == ["triton"] and x.grad.tolist() == [2, 2]


def test_a_compiled_function_follows_the_choice_around_it(double, calls, device):
    compiled = torch.compile(lambda x: double(x) + 1, fullgraph=True, backend="aot_eager")
    for backend in ("triton", "torch", "triton:short"):
        with hybrid.use(backend):
            assert compiled(torch.ones(2, device=device)).tolist() == [3, 3]
    assert calls == ["triton", "short"]


def test_compiled_with_dynamic_shapes(device):
    compiled = torch.compile(lambda x: ops.softmax(x, -1) * 2, fullgraph=True, dynamic=True, backend="aot_eager")
    for width in (5, 9):
        x = torch.randn(3, width, device=device)
        with hybrid.use("triton"):
            torch.testing.assert_close(compiled(x), x.softmax(-1) * 2)


def test_torch_serves_what_no_kernel_does(device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4, device=device)
    negated = torch.complex(x, x).conj().imag
    assert type(ops.softmax(x.as_subclass(Tagged), 1)) is Tagged
    torch.testing.assert_close(ops.sum(negated), -x.sum())
    torch.testing.assert_close(torch.vmap(lambda row: ops.softmax(row, 0))(x), x.softmax(1))
    torch.testing.assert_close(torch.func.grad(ops.sum)(x), torch.ones_like(x))
    assert ops.sum(x.to("meta"), 0).shape == (4,)
    assert ops.sum(x.to_sparse()).item() == pytest.approx(x.sum().item(), abs=1e-5)
    out = torch.empty(0, device=device)
    assert ops.amax(x, 1, out=out) is out and torch.equal(out, x.amax(1))
    with hybrid.use("triton"):
        assert hybrid.explain(ops.sum, torch.nn.Parameter(x)).backend == "triton"
        with pytest.raises(hybrid.BackendNotSupported, match="lazy view"):
            ops.sum(negated)


def test_forward_derivatives_are_never_dropped(device):
    x = torch.ones(3, device=device)
    with hybrid.use("triton"):
        ops.sum(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert forward_ad.unpack_dual(ops.sum(dual)).tangent == 3
        with hybrid.use("triton"), pytest.raises(hybrid.BackendNotSupported, match="forward-mode"):
            ops.sum(dual)


def test_tracers_see_the_op(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.randn(2, 8, device=device)
    with hybrid.use("triton"):
        traced = make_fx(lambda x: ops.softmax(x, 1))(x)
    torch.testing.assert_close(traced(2 * x), (2 * x).softmax(1))


def test_registry(double):
    id = KernelId("ops", "softmax", "float32")
    assert id == KernelId("ops", "softmax", torch.float32) and id.name == "ops.softmax.float32"
    assert [registry.get(id, backend).backend for backend in (None, "torch")] == ["triton", "torch"]
    assert registry.get(id).min_arch == 80 and not registry.has(id, "ptx")
    with pytest.raises(hybrid.KernelNotFound, match="nothing"):
        registry.get(KernelId("ops", "nothing"))
    with pytest.raises(ValueError, match="already"):
        double.register("triton")(abs)
    with pytest.raises(ValueError, match="taken"):
        hybrid.define_op("softmax", lambda x: x)
    assert copy.deepcopy(ops.sum) is ops.sum


def test_registering_from_many_threads_loses_nothing_and_takes_effect(double, device):
    x = torch.ones(2, device=device)
    with hybrid.use("triton"):
        double(x)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: double.register("triton", f"v{n}", rank=-n)(lambda x: x * n), range(1, 65)))
        assert len(registry.list("user", "double")) == 67 and double(x).tolist() == [64, 64]


def test_a_plan_is_not_reused_for_arguments_that_only_look_alike(device):
    x = torch.randn(2, 3, device=device)
    for dim in (0, 1):
        torch.testing.assert_close(ops.softmax(x, torch.tensor(dim, device=device)), x.softmax(dim))
    ratio = hybrid.define_op("ratio", lambda x, by: x / by)
    ratio.register("torch", "baked", planned=True)(lambda x, by: lambda x, _: x / by)
    assert [ratio(x.abs(), zero).sum().item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]
    z = torch.complex(x, x)
    ratio(z, 1)
    assert hybrid.explain(ratio, z.conj(), 1).variant is None
    with hybrid.use("torch"):
        assert hybrid.explain(ratio, x, 1).variant is None


def test_arguments_that_change_before_backward_do_no_harm(device):
    x, dims = torch.ones(2, 2, device=device, requires_grad=True), [0]
    scaled = hybrid.define_op("scaled", lambda x, factors: x * factors[0])
    scaled.register("triton")(scaled.reference)
    with hybrid.use("triton"):
        total, product = ops.sum(x, dims), scaled(x, [factor := x.detach().clone()])
    dims[0] = 1
    factor.add_(1)
    assert torch.autograd.grad(total, x, x.new_tensor([1, 2]))[0].tolist() == [[1, 2], [1, 2]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_replaced_op_says_so(double):
    double(torch.ones(1))
    hybrid.define_op("double", lambda x: 3 * x)
    with pytest.raises(RuntimeError, match="replaced"):
        double(torch.ones(1))
