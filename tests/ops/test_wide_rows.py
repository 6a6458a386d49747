"""Rows that a cluster of programs holds, and the same rows on a GPU that has no clusters."""

from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid.kernels import clusters
from hybrid.measure.inspection import relative_error

pytestmark = pytest.mark.gpu

CALLS = {
    "softmax": lambda op, x, weight, bias: op(x, 1),
    "log_softmax": lambda op, x, weight, bias: op(x, 1),
    "rms_norm": lambda op, x, weight, bias: op(x, x.shape[1:], weight, 1e-6),
    "add_rms_norm": lambda op, x, weight, bias: op(x, x.flip(0), x.shape[1:], weight, 1e-6)[0],
    "layer_norm": lambda op, x, weight, bias: op(x, x.shape[1:], weight, bias),
}


@pytest.fixture(params=[clusters.MOST_PROGRAMS, 0], ids=["clusters", "none"])
def clusters_planned(request, monkeypatch, device):
    """Whether each plan that was made took a cluster, and whether any could."""
    possible = bool(request.param) and torch.cuda.get_device_capability(device) >= (9, 0)
    planned, plan = SimpleNamespace(taken=[], possible=possible), clusters.plan

    def spy(*args, **options):
        found = plan(*args, **options)
        planned.taken.append(found is not None)
        return found

    monkeypatch.setattr(clusters, "MOST_PROGRAMS", request.param)
    monkeypatch.setattr(clusters, "plan", spy)
    hybrid.registry.forget_plans()
    yield planned
    hybrid.registry.forget_plans()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("width", "dtype"), [(20008, torch.float32), (32768, torch.bfloat16), (20001, torch.bfloat16)], ids=str
)
def test_many_wide_rows_agree_with_float64(name, width, dtype, clusters_planned, device):
    def both_passes(op, tensors):
        *leaves, grad = [tensor.detach().requires_grad_() for tensor in tensors]
        out = CALLS[name](op, *leaves)
        return [out, *(each for each in torch.autograd.grad(out, leaves, grad, allow_unused=True) if each is not None)]

    rows, op = 701, getattr(ops, name)  # several turns for each cluster of the norms' backward pass
    x, grad = torch.randn(2, rows, width, device=device).unbind()
    tensors = [x + torch.linspace(0, 3, width, device=device), *torch.randn(2, width, device=device), grad]
    tensors = [tensor.to(dtype, copy=True) for tensor in tensors]
    with hybrid.use("triton"):
        got, again = both_passes(op, tensors), both_passes(op, tensors)
    may_cluster = not (width % 8 and name == "layer_norm")
    assert clusters_planned.taken == [clusters_planned.possible and may_cluster] * (2 if "softmax" in name else 1)
    assert all(map(torch.equal, got, again))
    for ours, exact in zip(got, both_passes(op.reference, [tensor.double() for tensor in tensors]), strict=True):
        assert relative_error(ours, exact) < (2e-6 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("op", [ops.softmax, ops.log_softmax], ids=lambda op: op.name)
def test_chunks_that_are_masked_or_not_finite(op, clusters_planned, device):
    x = torch.randn(5, 40000, device=device)
    x[0, :30000] = x[1] = -torch.inf
    x[2, 39000], x[3, 5], x[4, 20000] = torch.inf, torch.nan, 95
    with hybrid.use("triton"):
        torch.testing.assert_close(op(x, 1), op.reference(x, 1), equal_nan=True)
    assert clusters_planned.taken == [clusters_planned.possible]
