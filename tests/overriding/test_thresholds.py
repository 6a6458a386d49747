"""Which calls are taken, at the real thresholds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybrid
from hybrid.core.plans import Plan
from hybrid.overriding import norms, routes
from tests.accuracy import assert_accurate

pytestmark = pytest.mark.usefixtures("real_thresholds")
MIB = 1 << 18  # of float32


class Planned(Exception):
    pass


@pytest.mark.parametrize(
    ("call", "shape", "op"),
    [
        (lambda x: x @ x, (1536, 1536), "gemm"),
        (lambda x: torch.mm(x, x.t(), out=x.new_empty(1536, 1536)), (1536, 1536), "gemm"),
        (lambda x: x @ x, (64, 64), None),
        (lambda x: x.softmax(1), (16384, 1024), "softmax"),
        (lambda x: x.softmax(1), (8192, 1024), None),
        (lambda x: x.log_softmax(1), (2 * MIB, 32), None),
        (lambda x: F.layer_norm(x, [1024]), (32768, 1024), "layer_norm"),
        (lambda x: F.layer_norm(x, [1024]), (8192, 1024), None),
        (lambda x: F.layer_norm(x, [65536]), (512, 65536), None),
        (lambda x: x.logsumexp(0), (1024, 1024), "logsumexp"),
        (lambda x: x.sum(1), (4 * MIB, 8), "sum"),
        (lambda x: x.sum(1), (8192, 1024), None),
        (lambda x: x.sum(0), (8, 4 * MIB), None),
        (lambda x: x.t().contiguous(), (8192, 1024), "copy_"),
        (lambda x: x.t().contiguous(), (16 * MIB, 2), None),
        (lambda x: x.t().clone(), (8192, 1024), None),
    ],
)
def test_only_calls_that_gain_are_planned(call, shape, op, device, monkeypatch):
    def refuse(*args):
        raise Planned

    def plan(route, args, choice):
        planned.append(route.op.name)
        return Plan(refuse, "triton", False)

    planned = []
    for kind in (routes.Route, norms._WithStatistics):
        monkeypatch.setattr(kind, "plan", plan)
    hybrid.registry.forget_plans()
    try:
        with hybrid.override_torch():
            call(torch.zeros(shape, device=device))
    except Planned:
        pass
    finally:
        hybrid.registry.forget_plans()
    assert planned == ([op] if op else [])


def with_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out, x, grad.to(out.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("call", "shape", "op"),
    [
        (lambda x: x.softmax(-1), (32, 1024, 1024), "softmax"),
        (lambda x: x.log_softmax(-1), (32, 1024, 1024), "log_softmax"),
        (lambda x: F.layer_norm(x, [1024]), (64, 1024, 1024), "layer_norm"),
        (lambda x: F.rms_norm(x, [5001]), (16384, 5001), "rms_norm"),
        (lambda x: x.logsumexp(0), (4096, 1024), "logsumexp"),
        (lambda x: x.sum(1), (1 << 21, 8), "sum"),
        (lambda x: x.t().contiguous(), (4096, 4096), "copy_"),
    ],
)
def test_large_calls_are_ours_and_as_accurate(call, shape, op, dtype, device):
    x = torch.randn(shape, device=device, dtype=dtype)
    grad = torch.randn_like(call(x))
    by_torch, exact = with_gradient(call, x, grad), with_gradient(call, x.double(), grad)
    with hybrid.override_torch(), hybrid.record() as calls:
        ours = with_gradient(call, x, grad)
    assert calls.backends[op] == {"triton": 1}
    for got, theirs, wanted in zip(ours, by_torch, exact, strict=True):
        assert got.stride() == theirs.stride()
        assert_accurate(got, theirs, wanted)


@pytest.mark.gpu
def test_half_to_float(device):
    x, grad = torch.randn(2, 32768, 1024, device=device)
    call = lambda x: x.softmax(1, torch.promote_types(x.dtype, torch.float32))  # noqa: E731
    by_torch, exact = with_gradient(call, x.half(), grad), with_gradient(call, x.half().double(), grad)
    with hybrid.override_torch(), hybrid.record() as calls:
        ours = with_gradient(call, x.half(), grad)
    assert calls["softmax"] == calls["softmax_backward"] == 1
    for results in zip(ours, by_torch, exact, strict=True):
        assert_accurate(*results)


def products_are_ours():
    return torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.gpu
def test_a_graph_replays_our_kernels(device):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.Softmax(1)).to(device)
    x, graph, stream = torch.randn(32768, 1024, device=device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with hybrid.override_torch(), torch.cuda.stream(stream):
            model(x)
            with hybrid.record() as calls, torch.cuda.graph(graph, stream=stream):
                out = model(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, model(x))
    assert (calls["gemm"], calls["layer_norm"], calls["softmax"]) == (products_are_ours(), 1, 1)


@pytest.mark.gpu
def test_inductors_products_are_ours(device):
    x = torch.randn(2048, 1024, device=device) / 8
    function = lambda x: x @ x.t()  # noqa: E731
    compiled = torch.compile(function, fullgraph=True)
    with hybrid.override_torch():
        compiled(x)
        with hybrid.record() as calls:
            got = compiled(x)
    assert calls["gemm"] == products_are_ours()
    assert_accurate(got, function(x), function(x.double()))
