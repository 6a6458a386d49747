"""Plans follow the GPU's shared memory and L2 cache, and a kernel that cannot fit gives way."""

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError

import hybrid
from hybrid import ops
from hybrid.core import dispatch
from hybrid.core.samples import Make
from hybrid.kernels import clusters, gpu, launch, rows
from hybrid.ops.norms import backward_plans
from hybrid.ptx.driver import CannotLaunch
from tests.accuracy import widened
from tests.kernels.cards import CARDS

H200 = CARDS[90]._replace(name="H200", l2_bytes=60 << 20)


@pytest.fixture(autouse=True)
def fresh_plans():
    hybrid.registry.forget_plans()
    yield
    hybrid.registry.forget_plans()


def planned_for(card, module, monkeypatch):
    """The keyword arguments of each launch that `module` prepares from now on. None of them runs."""
    prepared = []
    monkeypatch.setattr(gpu, "info", lambda device: card)
    monkeypatch.setattr(module, "prepare", lambda *args, **fixed: prepared.append(fixed) or (lambda *args: None))
    return prepared


@pytest.mark.parametrize(("card", "mebibytes"), [(CARDS[90], 14), (H200, 14), (CARDS[89], 14), (CARDS[86], 0.875)])
def test_a_chunks_second_visit_finds_it_in_the_l2_cache(card, mebibytes, device, monkeypatch):
    prepared = planned_for(card, rows, monkeypatch)
    monkeypatch.setattr(clusters, "MOST_PROGRAMS", 0)
    with hybrid.use("triton"):
        ops.softmax(torch.empty(128, 1 << 16, device=device), 1)
    (fixed,) = prepared
    assert fixed["lag"] * (32 << 10) == mebibytes * 2**20


@pytest.mark.parametrize(
    ("arch", "width", "stages"), [(90, 1024, 3), (90, 4096, 3), (90, 8192, 2), (86, 2048, 2), (86, 1024, 1)]
)
def test_the_norms_pipeline_is_as_deep_as_shared_memory_allows(arch, width, stages, device, monkeypatch):
    prepared, x = planned_for(CARDS[arch], backward_plans, monkeypatch), torch.empty(64, width, device=device)
    backward_plans.plan_backward(x, x, x[0], x, 1, 1e-6, False, (torch.float32, None))
    assert prepared[0]["STAGES"] == stages


def test_a_pipeline_is_shortened_until_it_fits():
    def fitting(most):
        def attempt(stages):
            if stages > most:
                raise CannotLaunch(f"{stages} stages")
            return stages

        return attempt

    assert [launch.with_most_stages(3, fitting(most)) for most in (4, 2, 1)] == [3, 2, 1]
    with pytest.raises(CannotLaunch, match="1 stages"):
        launch.with_most_stages(3, fitting(0))


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OutOfResources(2048, 1024, "threads"), CannotLaunch),
        (PTXASError("Internal error\nptxas fatal : (C7600) Register allocation failed"), CannotLaunch),
        (PTXASError("Internal error\nptxas fatal : Parsing error"), PTXASError),
    ],
)
def test_only_a_lack_of_resources_in_the_compiler_means_cannot_launch(error, raised, monkeypatch):
    def compile(*args, **options):
        assert options["options"]["enable_fp_fusion"] is True
        raise error

    def kernel(x):
        pass

    monkeypatch.setattr(triton, "compile", compile)
    with pytest.raises(raised):
        launch.compile_for(86, triton.JITFunction(kernel), (launch.Slot("*fp32", 16),), 4, None)


def test_an_unforced_call_gives_way_where_a_kernel_cannot_fit(device, monkeypatch):
    def refuse(*args, **fixed):
        raise CannotLaunch("it needs too much shared memory")

    monkeypatch.setattr(rows, "prepare", refuse)
    monkeypatch.setattr(dispatch, "_device_obstacle", lambda *args: None)
    x = torch.randn(8, 64, device=device)
    assert torch.equal(ops.softmax(x, 1), x.softmax(1))
    assert "too much shared memory" in hybrid.explain(ops.softmax, x, 1).rejected["triton"]
    with hybrid.use("triton"), pytest.raises(dispatch.BackendNotSupported, match="too much shared memory"):
        ops.softmax(x, 1)


@pytest.mark.gpu
def test_a_kernel_beyond_the_shared_memory_is_refused_by_name(device, monkeypatch):
    card, x = gpu.info(device)._replace(max_shared=0), torch.randn(8, 4096, device=device)
    monkeypatch.setattr(gpu, "info", lambda device: card)
    assert torch.equal(ops.softmax(x, 1), x.softmax(1))
    assert "softmax_forward needs" in hybrid.explain(ops.softmax, x, 1).rejected["triton"]


@pytest.mark.parametrize(
    ("op", "width"),
    [(ops.add_rms_norm, 896), (ops.add_rms_norm, 1024), (ops.layer_norm, 5004), (ops.layer_norm, 40000)],
)
def test_the_plans_for_a_small_gpu_are_right(op, width, device, monkeypatch):
    def train(function, tensors):
        x, other, weight, grad = [tensor.detach().requires_grad_() for tensor in tensors]
        if op is ops.layer_norm:
            out = [function(x, (width,), weight, other[0])]
        else:
            out = function(x, other, (width,), weight, 1e-6)
        return [*out, *torch.autograd.grad(out, (x, other, weight), [grad] * len(out))]

    card = gpu.info(device)._replace(max_shared=CARDS[86].max_shared, l2_bytes=CARDS[86].l2_bytes)
    monkeypatch.setattr(gpu, "info", lambda device: card)
    make = Make(device)
    tensors = [make(9, width), make(9, width), make(width), make(9, width)]
    with hybrid.use("triton"):
        got = train(op, tensors)
    torch.testing.assert_close(got, [each.float() for each in train(op.reference, widened(tensors))])
