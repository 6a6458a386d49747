"""The torch operators behind the ops, and the steps that composite ops are made of."""

import pytest
import torch

import hybrid
from hybrid.core.op import ops_by_name
from hybrid.core.tracing import flatten
from tests.ops.contract import TENSOR_OPS, dtypes_of, kernels, results, samples

STEPS = [op for op in ops_by_name.values() if op.module == "steps"]


@pytest.mark.parametrize(("op", "backend"), kernels(TENSOR_OPS + STEPS))
def test_opcheck(op, backend, device):
    differentiable = op in TENSOR_OPS and not op.written(next(samples(op, device)))
    args = next(samples(op, device, gradients=differentiable))
    lists, form = flatten(args, op.written(args))
    written = [lists["written"]] if lists["written"] else []
    operator = op.in_place_operator if written else op.operator
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(torch.is_tensor(value) and value.dtype == torch.float8_e4m3fn for value in args):
        checks.append("test_schema")  # it cannot compare FP8; test_contract.py checks which arguments are written
    given = *written, lists["tensors"], lists["integers"], lists["reals"], form, backend
    report = torch.library.opcheck(operator, given, test_utils=checks)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("op", "backend"), kernels(op for op in STEPS if torch.float64 in dtypes_of(op)))
def test_steps_agree_with_their_references_in_float64(op, backend, device):
    for ours, theirs in zip(*(samples(op, device, torch.float64) for _ in range(2)), strict=True):
        with hybrid.use(backend):
            found, expected = results(op, op.call, ours), results(op, op.call_reference, theirs)
        torch.testing.assert_close(found, expected, equal_nan=op.name == "sum_rows")  # its NaN marks a bad index
