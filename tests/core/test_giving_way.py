"""A kernel that cannot launch on this device."""

from pathlib import Path

import pytest
import torch
from triton.runtime.errors import OutOfResources

import hybrid
from hybrid.ptx.driver import CannotLaunch, DriverError

pytestmark = pytest.mark.usefixtures("call_path")


def failing(calls, error, wide=0):
    def kernel(x):
        calls.append("large")
        if len(x) > wide:
            raise error
        return x + x

    return kernel


@pytest.fixture
def twice(calls):
    """Variants of the torch backend serve unforced on any device."""
    op = hybrid.define_op("twice", lambda x: 2 * x)
    op.register("torch", "small", rank=1)(lambda x: calls.append("small") or x + x)
    return op


@pytest.mark.parametrize(
    "error",
    [
        CannotLaunch("it needs 135,168 bytes"),
        OutOfResources(135168, 101376, "shared memory"),
        DriverError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "too many registers"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_next_kernel_serves_such_calls_and_explain_says_why(twice, calls, error):
    twice.register("torch", "large")(failing(calls, error, wide=2))
    x = torch.ones(3, requires_grad=True)
    with hybrid.record() as record:
        for _ in range(3):
            twice(x).sum().backward()
    assert calls == ["large", "small", "small", "small"] and x.grad.tolist() == [6, 6, 6]
    assert record.backends["twice"] == {"torch:small": 3}
    explanation = hybrid.explain(twice, x)
    assert explanation.variant == "small" and explanation.rejected["torch:large"] == f"it cannot launch: {error}"
    assert hybrid.explain(twice, torch.ones(2)).variant == "large"


def test_explain_learns_it_from_a_planner_before_any_call(twice, calls):
    twice.register("torch", "large", planned=True)(failing(calls, CannotLaunch("too wide")))
    assert "not torch:large: it cannot launch: too wide" in str(hybrid.explain(twice, torch.ones(3)))
    assert twice(torch.ones(3)).tolist() == [2, 2, 2] and calls == ["large", "small"]


@pytest.mark.parametrize("planned", [False, True])
def test_a_forced_kernel_raises_with_the_reason(twice, calls, planned):
    twice.register("torch", "large", planned=planned)(failing(calls, CannotLaunch("too wide")))
    with hybrid.use("torch:large"), pytest.raises(hybrid.BackendNotSupported, match="cannot launch: too wide"):
        twice(torch.ones(3))
    assert calls == ["large"]


def test_other_errors_are_not_hidden(twice, calls):
    twice.register("torch", "large")(failing(calls, DriverError("CUDA_ERROR_ILLEGAL_ADDRESS")))
    for _ in range(2):
        with pytest.raises(DriverError):
            twice(torch.ones(3))
    assert calls == ["large", "large"]


def test_the_backward_of_a_forced_forward_does_not_give_way(calls, device):
    slope = hybrid.define_op("slope", lambda x: 2 * x)
    slope.register("triton")(failing(calls, CannotLaunch("too wide")))
    outer = hybrid.define_op("outer", lambda x: 2 * x, backward=lambda grad, result, x: slope(grad))
    outer.register("triton")(lambda x: x + x)
    with hybrid.use("triton"):
        y = outer(torch.ones(3, device=device, requires_grad=True))
    with pytest.raises(hybrid.BackendNotSupported, match="too wide"):
        y.sum().backward()


def test_an_in_place_call_is_never_applied_twice():
    def half_done(x):
        x[0] += 1
        raise CannotLaunch("the second launch is too wide")

    add_one = hybrid.define_op("add_one_", lambda x: x.add_(1), mutates=["x"])
    add_one.register("torch", "large")(half_done)
    x = torch.zeros(2)
    with pytest.raises(CannotLaunch, match="may have written part"):
        add_one(x)
    assert x.tolist() == [1, 0] and add_one(x).tolist() == [2, 1]


def test_a_real_launch_with_too_much_shared_memory(ptx_device):
    kernel = hybrid.ptx.load(Path(__file__).parents[2] / "examples/saxpy.ptx")["saxpy"]
    triple = hybrid.define_op("triple", lambda x: 3 * x)

    @triple.register("ptx")
    def greedy(x):
        out = torch.zeros_like(x)
        kernel.launch(1, 32, 3.0, x, out, len(x), shared=1 << 20)
        return out

    x = torch.ones(3, device=ptx_device)
    assert hybrid.explain(triple, x).backend == "ptx"
    assert triple(x).tolist() == [3, 3, 3]
    assert hybrid.explain(triple, x).rejected["ptx"].startswith("it cannot launch")
