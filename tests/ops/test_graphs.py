"""torch.compile's CUDA graphs, which account for every live tensor: one that waits for the collector is an error."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hybrid
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.kernels import launch
from hybrid.ops.losses import linear_cross_entropy


def loss_of(x, target, scale, up, head):
    gate, value = (ops.rms_norm(x, scale.shape, scale) @ up).chunk(2, -1)
    return ops.linear_cross_entropy(ops.swiglu(gate, value), head, target)


def parameters(make):
    return [torch.nn.Parameter(each) for each in (make(64), make(64, 128) / 8, make(200, 64) / 8)]


@pytest.fixture
def no_collector(monkeypatch):
    monkeypatch.setattr(launch, "_interpret", lambda *args: None)  # Triton's interpreter has cycles of its own
    hybrid.registry.forget_plans()
    gc.disable()
    yield
    gc.enable()
    hybrid.registry.forget_plans()


def test_a_compiled_step_frees_its_tensors_at_once(device, no_collector):
    make, compiled = Make(device), torch.compile(loss_of, fullgraph=True, backend="aot_eager")

    def step():
        args = make(32, 64), make.integers(200, 32), *parameters(make)
        compiled(*args).backward()
        return [StorageWeakRef(each.untyped_storage()) for each in args]

    with hybrid.use("triton"):
        step()  # the compiler keeps its examples
        assert [storage.expired() for storage in step()] == [True] * 5


@pytest.mark.gpu
def test_training_with_reduce_overhead(device, monkeypatch):
    sweep, sweeps = linear_cross_entropy._sweep, []
    monkeypatch.setattr(linear_cross_entropy, "_sweep", lambda *args: sweeps.append(None) or sweep(*args))
    make, compiled = Make(device), torch.compile(loss_of, fullgraph=True, mode="reduce-overhead")
    weights = parameters(make)

    def results(function, batch):
        loss = function(*batch, *weights)
        return [each.detach().clone() for each in (loss, *torch.autograd.grad(loss, weights))]

    for _ in range(6):
        batch = make(32, 64), make.integers(200, 32)
        with hybrid.use("triton"):
            expected = results(loss_of, batch)
            sweeps.clear()
            torch.compiler.cudagraph_mark_step_begin()
            got = results(compiled, batch)
        torch.testing.assert_close(got, expected)
        with torch.no_grad():
            for weight, gradient in zip(weights, got[1:], strict=True):
                weight -= 0.1 * gradient
    assert not sweeps  # the last step was a replay
