"""Runs PyTorch's own OpInfo samples under the override, and prints which of our ops served each entry, as JSON.

    python -m tests.overriding.opinfo_checks [DTYPE ...]

It is a program because importing those samples freezes torch's global flags.
"""

import contextlib
import importlib.util
import json
import sys
import types
import unittest
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.conftest import HAS_GPU  # isort: skip (it turns the interpreter on)
import hybrid
from tests.accuracy import widened
from tests.overriding.lowering import lowered

# For each entry, our ops that must serve some of its samples.
ENTRIES = {
    "mm": {"gemm"},
    "addmm": {"gemm"},
    "nn.functional.linear": {"gemm"},
    "softmax": {"softmax", "softmax_backward"},
    "log_softmax": {"log_softmax", "softmax_backward"},
    "_softmax_backward_data": {"softmax_backward"},
    "logsumexp": {"logsumexp"},
    "native_layer_norm": {"layer_norm", "norm_backward"},
    "nn.functional.layer_norm": {"layer_norm", "norm_backward"},
    "nn.functional.rms_norm": {"rms_norm", "norm_backward"},
    "sum": {"sum"},
    "clone": {"copy_"},
    "contiguous": {"copy_"},
}
DEVICE = "cuda:0" if HAS_GPU else "cpu"


def entries():
    if importlib.util.find_spec("expecttest") is None:  # torch's test case derives from it; the samples do not use it
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_methods_invocations import op_db

    return [entry for entry in op_db if entry.name in ENTRIES and not entry.variant_test_name]


def results(entry, arguments):
    """The outputs, then the gradients."""
    args, kwargs = arguments
    outputs = tree_leaves(entry(*args, **kwargs))
    inputs = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.requires_grad]
    if not outputs[0].requires_grad:
        return outputs
    grad = torch.arange(outputs[0].numel(), device=DEVICE).mul(7).remainder(11).sub(5).div(4).view(outputs[0].shape)
    return [*outputs, *torch.autograd.grad(outputs[0], inputs, grad.to(outputs[0].dtype))]


def check(entry, sample):
    arguments = (sample.input, *sample.args), sample.kwargs
    by_torch = results(entry, arguments)
    with hybrid.override_torch(), hybrid.record() as calls:
        ours = results(entry, arguments)
    exact = results(entry, tree_map(widened, arguments)) if calls else by_torch
    for got, theirs, wanted in zip(ours, by_torch, exact, strict=True):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        assert not got.numel() or all(
            a == b for a, b, size in zip(got.stride(), theirs.stride(), got.shape, strict=True) if size > 1
        )
        try:  # torch's own tolerances
            torch.testing.assert_close(got, theirs, equal_nan=True)
        except AssertionError:  # where terms cancel, either may be the one that is off
            ours_off, theirs_off = ((each.double() - wanted).abs().max() for each in (got, theirs))
            assert ours_off <= 2 * theirs_off, f"off by {ours_off}, and torch by {theirs_off}"
    return calls


def check_errors(entry):
    for case in entry.error_inputs_func(entry, DEVICE) if entry.error_inputs_func else ():
        sample, messages = case.sample_input, []
        for context in (contextlib.nullcontext, hybrid.override_torch):
            with context():
                try:
                    entry(sample.input, *sample.args, **sample.kwargs)
                except Exception as error:
                    messages.append((type(error), str(error)))
        assert len(messages) in (0, 2) and messages[:1] == messages[1:], messages


def samples(entry, dtype):
    if entry.name in ("clone", "contiguous"):  # only the longer list transposes
        return entry.reference_inputs_func(entry, DEVICE, dtype, False)
    return entry.sample_inputs_func(entry, DEVICE, dtype, True)


def main(dtypes):
    torch.manual_seed(0)
    served, failures = {name: Counter() for name in ENTRIES}, []
    with lowered():
        for entry in entries():
            check_errors(entry)
            for dtype in dtypes:
                if (entry.name, DEVICE) == ("native_layer_norm", "cpu") and dtype != torch.float32:
                    continue  # there, unlike on a GPU, torch's statistics are 16-bit
                for sample in samples(entry, dtype):
                    try:
                        served[entry.name].update(check(entry, sample))
                    except Exception as error:
                        failures.append(f"{entry.name}, {dtype}: {sample.summary()}: {error!r:.200}")
    assert not failures, "\n".join(failures)
    print(json.dumps(served))
    if torch.float32 in dtypes:  # the only one in which products are taken
        assert not {name: missing for name, ops in ENTRIES.items() if (missing := ops - served[name].keys())}


if __name__ == "__main__":
    main([getattr(torch, name) for name in sys.argv[1:] or ["float32"]])
