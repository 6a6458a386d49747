"""A replayed backward pass gives the bits of the general one, and leaves all that is unusual to it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid.core import gradients, plans, replays
from hybrid.core.samples import Make
from hybrid.runtime import probes

pytestmark = pytest.mark.skipif(probes.plain_is_asked_for(), reason="only the fast path replays")
SHAPE, GENERAL = (32,), gradients.backward
BEFORE = 3  # general passes: of the first call, of one that finds its plan, and of one that writes the replay


@pytest.fixture
def make(device):
    return Make(device, torch.float32)


@pytest.fixture
def general(monkeypatch):
    """An entry for each backward pass that was not replayed."""
    passes = []
    monkeypatch.setattr(gradients, "backward", lambda *args: passes.append(1) or GENERAL(*args))
    monkeypatch.setattr(replays, "PATIENCE", 1)
    monkeypatch.setenv("HYBRID_BACKEND", "triton")
    hybrid.registry.forget_plans()
    yield passes
    hybrid.registry.forget_plans()


def norm(x, weight):
    return ops.rms_norm(x, SHAPE, weight, 0.25, 1)


@pytest.fixture
def replayed(general, make):
    """The arguments of `norm` and a gradient, in a layout that is now replayed."""
    args, grad = [make(6, 32).requires_grad_(), make(32).requires_grad_()], make(6, 32)
    for _ in range(BEFORE + 1):
        torch.autograd.grad(norm(*args), args, grad)
    assert len(general) == BEFORE
    general.clear()
    return args, grad


@pytest.mark.parametrize("learning", ["x", "xw", "w", "xb", "xwb"])
@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm], ids=["rms", "layer"])
def test_new_values_get_the_general_bits(op, learning, general, make):
    def arguments():
        named = {"x": make(6, 32), "w": make(32), **({"b": make(32)} if op is ops.layer_norm else {})}
        return [tensor.requires_grad_(name in learning) for name, tensor in named.items()], make(6, 32)

    def backward(args, grad):
        return torch.autograd.grad(op(args[0], SHAPE, *args[1:]), [each for each in args if each.requires_grad], grad)

    kept = arguments()
    expected = backward(*kept)
    for _ in range(BEFORE - 1):
        backward(*arguments())
    assert_close(backward(*kept), expected, rtol=0, atol=0)
    assert len(general) == BEFORE


def test_other_gradients_take_the_general_way(replayed, general, make):
    args, _ = replayed
    for count, grad in enumerate([make(193)[1:].view(6, 32), make(32, 6).t(), make(1).expand(6, 32)], 1):
        expected = torch.autograd.grad(ops.rms_norm.reference(args[0], SHAPE, args[1], 0.25, 1), args, grad)
        assert_close(torch.autograd.grad(norm(*args), args, grad), expected)
        assert len(general) == count


def test_second_derivatives_are_the_references(replayed):
    args, grad = replayed

    def second(out):
        (first,) = torch.autograd.grad(out, args[0], grad, create_graph=True)
        return torch.autograd.grad(first.square().sum(), args)

    assert_close(second(norm(*args)), second(ops.rms_norm.reference(args[0], SHAPE, args[1], 0.25, 1)))


def test_a_checkpoint_and_a_record_see_it(replayed):
    args, grad = replayed
    out = norm(*args)
    with hybrid.record() as calls:
        expected = torch.autograd.grad(out, args, grad)
    assert calls.backends["norm_backward"] == {"triton": 1}
    for _ in range(3):
        found = torch.autograd.grad(checkpoint(norm, *args, use_reentrant=False), args, grad)
        assert_close(found, expected, rtol=0, atol=0)


def test_compiled_autograd_traces_the_general_way(replayed, monkeypatch):
    args, grad = replayed
    expected = torch.autograd.grad(norm(*args), args, grad)
    monkeypatch.setattr(gradients, "backward", GENERAL)
    out = norm(*args)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        out.backward(grad)
    assert_close(tuple(each.grad for each in args), expected, rtol=0, atol=0)


def test_a_changed_or_freed_weight_is_an_error(replayed):
    (x, weight), grad = replayed
    out, storage = norm(x, weight), weight.untyped_storage()
    storage.resize_(0)
    try:
        with pytest.raises(RuntimeError, match="storage of weight was freed"):
            out.backward(grad, retain_graph=True)
    finally:
        storage.resize_(weight.nbytes)
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(grad)


def test_it_is_dropped_with_the_plans_of_the_op_that_it_calls(replayed, general):
    args, grad = replayed
    plans.forget(("gradients", "norm_backward"))
    torch.autograd.grad(norm(*args), args, grad)
    assert len(general) == 1
