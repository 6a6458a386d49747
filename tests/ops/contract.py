"""What the contract tests share: every kernel of every declared op, and its samples."""

import pytest
import torch

import hybrid
from hybrid.core.op import ops_by_name
from hybrid.core.samples import Make
from hybrid.runtime.tensors import tensors_in

TENSOR_OPS = [op for op in ops_by_name.values() if op.module in ("ops", "gradients")]


def kernels(ops):
    """(op, backend) for each kernel."""
    pairs = {(op, entry.label): None for op in ops for entry in hybrid.registry.list(op.module, op.name)}
    return [pytest.param(op, label, id=f"{op.name}-{label}") for op, label in pairs if label != "torch"]


def is_differentiable(op, position, value):
    class_weights = op.name.endswith("cross_entropy") and op.parameters[position] == "weight"
    return torch.is_tensor(value) and value.is_floating_point() and position not in op.mutates and not class_weights


def samples(op, device, dtype=torch.float32, gradients=False):
    """Arguments, by position. Each call makes the same values afresh, so that each run can have its own."""
    for sample in op.samples(Make(device, dtype)):
        args = op.bind(*sample)
        if gradients:
            for position, value in enumerate(args):
                if is_differentiable(op, position, value):
                    value.requires_grad_()
        yield args


def results(op, run, args):
    out = run(*args)
    return list(tensors_in([args[position] for position in op.written(args)] or [out]))


def gradients_of(outputs, args, incoming=None, **options):
    """Empty if nothing is differentiable. The default incoming gradients have the same values in every dtype."""
    outputs = [out for out in outputs if out.requires_grad]
    inputs = [tensor for tensor in tensors_in(args) if tensor.requires_grad and tensor.is_leaf]
    if not outputs:
        return []
    if not incoming:
        make = Make(outputs[0].device, torch.bfloat16, seed=1)
        incoming = [make(*out.shape).half().to(out.dtype) for out in outputs]
    return list(torch.autograd.grad(outputs, inputs, incoming, materialize_grads=True, **options))


def assert_same_bits(got, expected):
    assert len(got) == len(expected)
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
