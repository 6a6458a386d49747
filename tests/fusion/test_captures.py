"""What a fused function reads from outside itself is never stale."""

import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.emit import EmitError
from hybrid.fusion import programs
from hybrid.runtime import private
from tests.fusion.common import kernels_made, with_gradients

SCALE = 1.0
WATCHED, TRACED = {}, {}


def case(table):
    """A case gives a function that multiplies negative numbers by some k, and what sets k."""
    return lambda function: table.setdefault(function.__name__, function)


def attribute_of(owner, name="k"):
    return functools.partial(setattr, owner, name)


def config():
    return types.SimpleNamespace(k=1.0)


@case(WATCHED)
def a_global():
    return lambda x: x * SCALE, attribute_of(sys.modules[__name__], "SCALE")


@case(WATCHED)
def an_object_in_a_list():
    objs = [config()]
    return lambda x: x * objs[0].k, attribute_of(objs[0])


@case(WATCHED)
def a_replaced_object_in_a_list():
    objs = [config()]
    return lambda x: x * objs[0].k, lambda k: objs.insert(0, types.SimpleNamespace(k=k))


@case(WATCHED)
def a_module_in_a_dict():
    modules = {"act": nn.LeakyReLU()}
    return lambda x: modules["act"](x), attribute_of(modules["act"], "negative_slope")


@case(WATCHED)
def a_replaced_module_in_a_module_dict():
    modules = nn.ModuleDict({"act": nn.ReLU()})
    return lambda x: modules["act"](x), lambda k: modules.update({"act": nn.LeakyReLU(k)})


@case(WATCHED)
def a_module_in_a_sequential():
    module = nn.Sequential(nn.Identity(), nn.LeakyReLU())
    return module, attribute_of(module[1], "negative_slope")


@case(WATCHED)
def a_partials_argument():
    cfg = config()
    return functools.partial(lambda cfg, x: x * cfg.k, cfg), attribute_of(cfg)


@case(WATCHED)
def a_partials_keyword():
    helper = functools.partial(lambda x, k: x * k, k=1.0)
    return lambda x: helper(x), lambda k: helper.keywords.update(k=k)


@case(WATCHED)
def a_helpers_default():
    def helper(x, k=1.0):
        return x * k

    return lambda x: helper(x), lambda k: setattr(helper, "__defaults__", (k,))


@case(WATCHED)
def a_helpers_keyword_default():
    def helper(x, *, k=1.0):
        return x * k

    return lambda x: helper(x), lambda k: helper.__kwdefaults__.update(k=k)


@case(WATCHED)
def a_list_that_is_looped_over():
    factors = [1.0]
    return lambda x: x * math.prod([each for each in factors]), lambda k: factors.append(k / math.prod(factors))


@case(WATCHED)
def a_property():
    class Options:
        half = 0.5
        k = property(lambda self: 2 * self.half)

    options = Options()
    return lambda x: x * options.k, lambda k: setattr(Options, "half", k / 2)


@case(WATCHED)
def a_tensor_written_through_numpy():
    tensor = torch.ones(())
    return lambda x: x * tensor.item(), tensor.numpy().fill


@case(WATCHED)
def a_nested_fused_function():
    cfg = config()
    inner = hybrid.elementwise(lambda x: x * cfg.k)
    return lambda x: inner(x), attribute_of(cfg)


@case(TRACED)
def an_array():
    array = np.ones(2)
    return lambda x: x * float(array[0]), array.fill


@case(TRACED)
def a_tensors_element():
    tensor = torch.ones(2)
    return lambda x: x * tensor[0].item(), tensor.fill_


@case(TRACED)
def an_object_as_a_helpers_default():
    cfg = config()

    def helper(x, cfg=cfg):
        return x * cfg.k

    return lambda x: helper(x), attribute_of(cfg)


@case(TRACED)
def an_object_at_a_computed_index():
    objs = [config()]
    return lambda x: x * objs[len(objs) - 1].k, attribute_of(objs[0])


@case(TRACED)
def an_attribute_by_name():
    cfg, name = config(), "k"
    return lambda x: x * getattr(cfg, name), attribute_of(cfg)


@case(TRACED)
def an_object_that_acts_as_a_number():
    class Rate:
        def __float__(self):
            return self.k

    rate = Rate()
    return lambda x: x * float(rate), attribute_of(rate)


@case(TRACED)
def a_deque():
    recent = collections.deque([1.0])
    return lambda x: x * recent[-1], recent.append


@case(TRACED)
def a_context_variable():
    variable = contextvars.ContextVar("k", default=1.0)  # a GPU's backward pass has another thread
    return lambda x: x * variable.get(), variable.set


@case(TRACED)
def a_thread_local():
    local = threading.local()
    return lambda x: x * getattr(local, "k", 1.0), attribute_of(local)


@case(TRACED)
def a_hook():
    module, cfg = nn.Identity(), config()
    module.register_forward_hook(lambda module, args, out: out * cfg.k)
    return lambda x: module(x), attribute_of(cfg)


@pytest.fixture
def x(make):
    return torch.tensor([-1.0, -2.0, -0.5], device=make.device, requires_grad=True)


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each time that a function was traced."""
    calls, trace = [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *args: calls.append(args) or trace(*args))
    return calls


def assert_multiplies(function, x, k):
    assert_close(with_gradients(function, [x]), [x * k, torch.full_like(x, k)], rtol=0, atol=0)


@pytest.mark.parametrize("name", [*WATCHED, *TRACED])
def test_a_change_reaches_result_and_gradient(name, x, traces):
    plain, change = (WATCHED | TRACED)[name]()
    function = hybrid.elementwise(plain)
    for k in (2.0, 4.0, 2.0):
        change(k)
        assert_multiplies(function, x, k)
    if "module" not in name or private.only_runs_forward:
        traces.clear()
        assert_multiplies(function, x, 2.0)
        assert (len(traces), function.unwatched() is None) == ((0, True) if name in WATCHED else (1, False))


@pytest.mark.parametrize("name", [*WATCHED, *TRACED])
def test_a_change_before_the_backward_pass_gives_the_forwards_gradient_or_raises(name, x):
    plain, change = (WATCHED | TRACED)[name]()
    function = hybrid.elementwise(plain)
    change(2.0)
    out = function(x).sum()
    change(4.0)
    if function.unwatched():
        function(x)
        assert torch.autograd.grad(out, x, retain_graph=True)[0].tolist() == [2.0] * 3
    else:
        with pytest.raises(EmitError, match="changed since the forward pass"):
            torch.autograd.grad(out, x, retain_graph=True)
    with pytest.raises(EmitError, match="changed since the forward pass"):  # this one runs the function again
        torch.autograd.grad(out, x, create_graph=True)


def test_the_environment_is_read_at_every_call(x, monkeypatch):
    function = hybrid.elementwise(lambda x: x * float(os.environ["FUSED_SCALE"]))
    for k in (2.0, 4.0):
        monkeypatch.setenv("FUSED_SCALE", str(k))
        assert_multiplies(function, x, k)


def test_a_function_with_effects_runs_once_a_call(x):
    counter = itertools.count(1)
    function = hybrid.elementwise(lambda x, k: x * (k * next(counter)))
    outs = [function(x, 0.5) for _ in range(3)]
    assert [torch.autograd.grad(out.sum(), x)[0][0].item() for out in outs] == [0.5, 1.0, 1.5]
    assert next(counter) == 4


def test_numbers_that_are_read_again_need_no_new_kernel(x):
    array = np.array([2.0, 1.5])
    function = hybrid.elementwise(lambda x, shift: (x.abs() ** (array[0] + 0.1) + shift).clamp(min=array[1]))
    with_gradients(function, [x, 1.0])
    before = kernels_made()
    for shift in (0.25, 0.5):
        array -= 0.25
        assert_close(with_gradients(function, [x, shift]), with_gradients(function.reference, [x, shift]))
    assert kernels_made() == before


def test_a_value_that_is_read_again_may_change_the_ops_and_the_type(x):
    flags = np.zeros(1)
    function = hybrid.elementwise(lambda x: x.double() * 2 if flags[0] else -x)
    assert_multiplies(function, x, -1)
    flags[0] = 1
    assert_close(with_gradients(function, [x]), [x.double() * 2, torch.full_like(x, 2)])


def test_a_hook_that_is_added_later_runs(x):
    module = nn.LeakyReLU(2.0)
    function = hybrid.elementwise(module)
    assert_multiplies(function, x, 2)
    with module.register_forward_hook(lambda module, args, out: out * 2):
        assert_multiplies(function, x, 4)
    assert_multiplies(function, x, 2)


def test_without_torchs_private_hooks_a_module_is_traced_at_every_call(x, monkeypatch):
    monkeypatch.setattr(private, "only_runs_forward", None)
    module = nn.LeakyReLU(2.0)
    function = hybrid.elementwise(module)
    assert_multiplies(function, x, 2)
    module.register_forward_hook(lambda module, args, out: out * 2)
    assert_multiplies(function, x, 4)
    assert "hooks" in function.unwatched()


def test_checkpoints_and_second_derivatives_of_a_function_that_is_read_again(make):
    array, x = np.array([1.5]), make(4, dtype=torch.float64).requires_grad_()
    function = hybrid.elementwise(lambda x: (x * array[0]).tanh())
    assert torch.autograd.gradgradcheck(function, (x,))
    for reentrant in (False, True):
        x.grad = None
        checkpoint(function, x, use_reentrant=reentrant).sum().backward()
        assert_close(x.grad, with_gradients(function.reference, [x])[1])


def test_a_call_from_a_saved_tensor_hook_leaves_the_gradient_alone(x):
    array = np.ones(1)
    function = hybrid.elementwise(lambda x, k: x * (k * array[0]))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: function(saved.detach(), 1.0), lambda saved: saved):
        assert_multiplies(lambda x: function(x, 3.0), x, 3)


def test_under_torch_compile_a_forced_kernel_reads_again(x):
    plain, change = an_array()
    function = hybrid.elementwise(plain)

    def step(x):
        with hybrid.use("ptx"):
            return function(x)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for k in (2.0, 4.0):
        change(k)
        assert_multiplies(compiled, x, k)


def test_unwatched_names_the_value():
    assert "array[0] in <lambda>" in hybrid.elementwise(an_array()[0]).unwatched()


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Options:
    eps: float = 1e-3
    mode: Mode = Mode.FAST


OPTIONS, COEFFICIENTS = Options(), (1.0, 0.5, 0.25)


def polynomial(x, scale=1.0):
    if not isinstance(scale, (int, float)):
        raise TypeError(f"scale is {scale}")
    total = torch.zeros_like(x)
    for power, coefficient in enumerate(COEFFICIENTS):
        total += coefficient * x**power
    return total * scale


@pytest.mark.parametrize(
    "plain",
    [
        polynomial,
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3)))),
        lambda x: F.gelu(x.float(), approximate="tanh").to(x.dtype) * np.sqrt(2.0),
        lambda x: F.silu(x) + F.logsigmoid(x) + F.softplus(x) + F.threshold(x, 0, 1) + torch.special.expit(x),
        lambda x: torch.where(x > 0, x, torch.finfo(x.dtype).eps).clamp(min=OPTIONS.eps),
        lambda x: sum(polynomial(x, scale) for scale in range(2)) if OPTIONS.mode is Mode.FAST else x,
        lambda x: hybrid.ops.swiglu(x, x),
    ],
)
def test_pure_code_is_traced_once(plain, x, traces):
    function = hybrid.elementwise(plain)
    for _ in range(2):
        assert_close(with_gradients(function, [x]), with_gradients(plain, [x]))
    assert (function.unwatched(), len(traces)) == (None, 1)


@pytest.mark.gpu
def test_a_function_that_is_read_again_can_be_captured_in_a_graph(make):
    array, x, graph = np.array([2.0]), make(1000), torch.cuda.CUDAGraph()
    function = hybrid.elementwise(lambda x: x * float(array[0]))
    function(x)
    with torch.cuda.graph(graph):
        out = function(x)
    x.add_(1)
    graph.replay()
    assert_close(out, x * 2, rtol=0, atol=0)


def test_a_captured_number_is_read_at_every_call(make):
    factor, options, x = 2, types.SimpleNamespace(shift=1), make(8)
    function = hybrid.elementwise(lambda x: x * factor + options.shift)
    assert_close(function(x), x * 2 + 1)
    factor = 3
    assert_close(function(x), x * 3 + 1)
    options.shift = 5
    assert_close(function(x), x * 3 + 5)


def test_captured_code_and_what_it_reads_are_watched(make):
    options, activation, x = types.SimpleNamespace(shift=1, factor=2), torch.nn.LeakyReLU(0.5), make(1) * 0 - 1
    inner = hybrid.elementwise(functools.partial(lambda x, power: x**power * options.factor, power=1))
    function = hybrid.elementwise(lambda x: options.shift + activation(inner(x)))
    assert function(x).item() == 0
    options.factor = 4
    assert function(x).item() == -1
    activation.negative_slope = 1
    assert function(x).item() == -3
    activation = torch.relu
    with torch.autocast(make.device.type):
        assert function(x).item() == 1


def test_a_capture_that_changes_before_the_backward_pass_raises(make):
    factor, x = 2, make(1).requires_grad_()
    function = hybrid.elementwise(lambda x: x * factor)
    out, factor = function(x), 3
    with pytest.raises(EmitError, match="changed since the forward pass"):
        out.backward()
    factor = 2
    assert torch.autograd.grad(out, x)[0].item() == 2


def test_training_the_module_that_holds_a_function_needs_no_new_kernel(make):
    class Layer(torch.nn.Linear):
        def scaled(self, x):
            return x * self.in_features

    layer = Layer(1, 1, device=make.device)
    function = hybrid.elementwise(layer.scaled)
    function(make(1))
    before = kernels_made()
    layer.reset_parameters()
    function(make(1))
    assert kernels_made() == before
