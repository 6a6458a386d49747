"""Kernels that users wrote for an op before it gained an option."""

import copy

import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid import ops
from hybrid.core import registry
from hybrid.core.tuning_keys import size_class
from hybrid.optim.ops import adamw_


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {key: copy.copy(each) for key, each in registry._entries.items()})
    yield lambda op, function, **options: op.register("torch", "mine", rank=-1, **options)(function)
    registry.forget_plans()


def served_by_mine(op, *args, **options):
    with hybrid.record() as calls:
        torch.testing.assert_close(op(*args, **options), op.reference(*args, **options))
    return bool(calls.backends[op.name]["torch:mine"])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x, shape, weight, eps: F.rms_norm(x, shape, weight, eps), {"supports": lambda x, s, w, eps: True}),
        (lambda *args: F.rms_norm(*args), {"suits": lambda x, shape, weight, eps: True}),
        (lambda x, shape, weight, eps: F.rms_norm, {"planned": True}),
    ],
)
def test_an_older_kernel_serves_only_calls_without_the_option(register, function, options):
    register(ops.rms_norm, function, **options)
    args = torch.randn(3, 8), (8,), torch.randn(8), 1e-6
    assert served_by_mine(ops.rms_norm, *args) and not served_by_mine(ops.rms_norm, *args, 1)


def test_a_kernel_that_names_the_option_gets_it(register):
    register(ops.rms_norm, lambda x, shape, weight, eps, offset: F.rms_norm(x, shape, weight + offset, eps))
    assert served_by_mine(ops.rms_norm, torch.randn(3, 8), (8,), torch.randn(8), 1e-6, 1)


def test_an_older_kernel_is_spared_a_new_form_of_its_arguments(register):
    register(ops.swiglu, lambda gate, up: F.silu(gate) * up)
    x = torch.randn(3, 8)
    assert served_by_mine(ops.swiglu, x, x) and not served_by_mine(ops.swiglu, x)


def test_an_older_kernel_keeps_its_keywords(register):
    def mine(x, matrix, target, *, linear_bias, weight, reduction, ignore_index, label_smoothing, options, dtype):
        return F.cross_entropy(F.linear(x, matrix, linear_bias), target, reduction=reduction)

    register(op := ops.linear_cross_entropy, mine)
    args = torch.randn(3, 8), torch.randn(5, 8), torch.arange(3)
    assert served_by_mine(op, *args, reduction="sum") and not served_by_mine(op, *args, softcap=2.0)


def test_tuned_choices_keep_their_keys():
    x = torch.ones(4, 4)
    assert "offset" not in size_class(ops.rms_norm, ops.rms_norm.bind(x, (4,)), x)
    assert "offset" in size_class(ops.rms_norm, ops.rms_norm.bind(x, (4,), x[0], offset=1), x)


def test_an_older_adamw_kernel_is_spared_stochastic_rounding(register):
    register(adamw_, lambda *args: given.append(len(args)))
    given, params = [], torch.ones(2, 9, dtype=torch.bfloat16).unbind()
    for param, rounding in zip(params, ("nearest", "stochastic"), strict=True):
        param.grad = torch.ones_like(param)
        hybrid.optim.AdamW([param], lr=0.1, rounding=rounding).step()
    assert given == [16] and (params[1] < 1).all()
