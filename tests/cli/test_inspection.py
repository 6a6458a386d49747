"""`explain` and `compare`, which `hybrid demo` and `hybrid bench` report."""

import pytest
import torch

import hybrid
from hybrid.core.op import ops_by_name


@pytest.fixture
def define():
    yield lambda reference, **options: hybrid.define_op("inspected", reference, **options)
    del ops_by_name["inspected"]
    hybrid.registry.forget("user", "inspected")


def test_each_row_measures_its_own_kernel(define, device):
    op = define(lambda x: x + 1)
    op.register("triton", rank=1)(lambda x: x + 3)
    op.register("triton", "fast")(lambda x: x + 2)
    op.register("torch", "other")(lambda x: x + 4)
    errors = {label: row.error for label, row in hybrid.compare(op, torch.zeros(4, device=device)).items()}
    assert errors == {"triton:fast": 1, "triton": 2, "torch:other": 3, "torch": 0}


def test_an_imaginary_error_counts(define):
    op = define(lambda x: x + 1j)
    op.register("torch", "wrong")(lambda x: x + 3j)
    assert hybrid.compare(op, torch.zeros(2, dtype=torch.complex64))["torch:wrong"].error == 2


def test_an_in_place_op_is_timed_in_the_layout_given(define):
    op, strides = define(lambda x: x.zero_(), mutates=["x"]), set()
    op.register("torch", "spy")(lambda x: strides.add(x.zero_().stride()))
    x = torch.ones(4, 6)[:, ::2]
    hybrid.compare(op, x)
    assert strides == {(6, 2)} and x.all()


def test_explain_knows_that_torch_serves_an_in_place_gradient(define):
    op, calls = define(lambda x, out: out.copy_(x), mutates=["out"]), []
    op.register("torch", "kernel")(lambda x, out: calls.append(out.copy_(x)))
    x = torch.ones(2, requires_grad=True)
    op(x, torch.zeros(2))
    explanation = hybrid.explain(op, x, torch.zeros(2))
    assert not calls and explanation.variant is None and "gradient" in explanation.rejected["torch:kernel"]
    with torch.no_grad():
        assert hybrid.explain(op, x, torch.zeros(2)).variant == "kernel"
