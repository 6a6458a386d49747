"""What the contract tests share: every kernel of every declared op, and its samples."""

import copy
import functools

import pytest
import torch

import hybrid
from hybrid.core.op import FLOATS, ops_by_name
from hybrid.core.samples import Make
from hybrid.runtime.tensors import tensors_in

OPS = [op for op in ops_by_name.values() if op.module != "user"]
# Functions of tensors in torch's sense. The others are steps of a feature, which keeps autograd away from them.
TENSOR_OPS = [op for op in OPS if op.module in ("ops", "gradients")]
ARCH = int("{}{}".format(*torch.cuda.get_device_capability())) if torch.cuda.is_available() else 90
_TABLES = torch.float32, torch.float64
_DTYPES = {"weights": _TABLES, "circuits": _TABLES, "htm": (torch.float32,), "anomaly": (torch.float32,)}


def _adamw_samples(make):
    def tensors():
        return [make(7, 9), make(1100), make(2, 40)]

    def squares():
        return [tensor.abs() for tensor in tensors()]

    for highest, clipping in ((None, ()), (squares(), (True, make(dtype=torch.float32).abs() + 1, 0.5))):
        steps = [torch.full((), step, device=make.device) for step in (2.0, 2.0, 7.0)]
        yield tensors(), tensors(), tensors(), squares(), highest, steps, 0.1, 0.9, 0.99, 1e-8, 0.01, *clipping


def _norm_samples(make):
    yield ([make(3, 5), make(1100), make()],)
    yield [make(7, 9).t()], make(dtype=torch.float32).abs() + 1


_UNDECLARED_SAMPLES = {"adamw_": _adamw_samples, "global_norm": _norm_samples}


def dtypes_of(op):
    if op.name.startswith("low_rank"):
        return FLOATS[1:3]
    return FLOATS[:3] if op.name.startswith(("flat_attention", "fp8")) else _DTYPES.get(op.module, FLOATS)


def kernels(ops):
    """(op, backend) for each kernel."""
    entries = [(op, entry) for op in ops for entry in hybrid.registry.list(op.module, op.name)]
    pairs = {(op, entry.label): None for op, entry in entries if entry.min_arch <= ARCH}
    return [pytest.param(op, label, id=f"{op.name}-{label}") for op, label in pairs if label != "torch"]


def is_differentiable(op, position, value):
    if op not in TENSOR_OPS and not op.backward:
        return False
    class_weights = op.name.endswith("cross_entropy") and op.parameters[position] == "weight"
    return torch.is_tensor(value) and value.is_floating_point() and position not in op.mutates and not class_weights


def unbound_samples(op, device, dtype=None):
    dtype = dtype or dtypes_of(op)[0]
    if op.opaque:
        return map(copy.deepcopy, _slow_samples(op, device, dtype))
    return iter((op.samples or _UNDECLARED_SAMPLES[op.name])(Make(device, dtype)))


@functools.cache
def _slow_samples(op, device, dtype):
    """These train a model or compile a circuit."""
    return list(op.samples(Make(device, dtype)))


def samples(op, device, dtype=None, gradients=False):
    """Arguments, by position. Each call makes the same values afresh, so that each run can have its own."""
    for sample in unbound_samples(op, device, dtype):
        args = op.bind(*sample)
        if gradients:
            for position, value in enumerate(args):
                if is_differentiable(op, position, value):
                    value.requires_grad_()
        yield args


def results(op, run, args):
    out = run(*args)
    return list(tensors_in([args[position] for position in op.written(args) if position not in op.scratch] or [out]))


def differentiable_sample(op, device, dtype=torch.float32):
    """The first whose reference gives a gradient, or None."""
    if op in TENSOR_OPS or op.backward:
        for tried, fresh in zip(*(samples(op, device, dtype, gradients=True) for _ in range(2)), strict=True):
            if any(out.requires_grad for out in results(op, op.call_reference, tried)):
                return fresh
    return None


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
