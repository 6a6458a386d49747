"""The generated entry of an op, and the plain one. test_dispatch.py and the contract tests run on both."""

import linecache
import traceback

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid.runtime import probes


def test_each_path_is_taken_and_a_traceback_shows_its_source(device, call_path):
    def kernel(x):
        if x.any():
            raise ZeroDivisionError
        return x + x

    op = hybrid.define_op("brittle", lambda x: 2 * x)
    op.register("torch", "kernel")(kernel)
    for _ in range(3):
        op(torch.zeros(2, device=device))
    linecache.checkcache()
    with pytest.raises(ZeroDivisionError) as caught:
        op(torch.ones(2, device=device))
    _, entry, inner, *_ = traceback.extract_tb(caught.tb)
    assert entry.filename.startswith("<hybrid: call of brittle") and entry.line.startswith("return _latest[0](x")
    if probes.plain_is_asked_for():
        assert inner.filename.endswith("plain_call.py")
    else:
        assert inner.filename.startswith("<hybrid: shortcut") and inner.line.startswith("return _run(")


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_freed_storage_is_an_error_until_it_is_back(device, backend, offset, call_path):
    whole = torch.zeros(offset + 8, device=device)
    x, storage = whole[offset:], whole.untyped_storage()
    size = storage.nbytes()
    with hybrid.use(backend):
        for _ in range(3):
            ops.softmax(x, 0)
        storage.resize_(0)
        messages = []
        for call in (lambda op, *args: op(*args), hybrid.explain, hybrid.compare, hybrid.tune):
            try:
                call(ops.softmax, x, 0)
            except RuntimeError as error:
                messages.append(str(error))
        storage.resize_(size)  # before any assertion, since pytest would print the tensor
        whole.zero_()
        assert len(messages) == 4 and all("softmax: the storage of input was freed" in text for text in messages)
        torch.testing.assert_close(ops.softmax(x, 0), torch.full_like(x, 0.125))


def test_a_weight_that_is_freed_before_the_backward_pass_is_an_error(device, call_path):
    x, weight = torch.randn(2, 8, device=device, requires_grad=True), torch.ones(8, device=device)
    with hybrid.use("triton"):
        first, second = (ops.rms_norm(x, [8], weight).sum() for _ in range(2))
    first.backward()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of weight was freed"):
        second.backward()


def test_torchscript_traces_the_op(device, call_path):
    x = torch.randn(2, 8, device=device)
    with hybrid.use("triton"):
        ops.softmax(x, 1)
        traced = torch.jit.trace(lambda x: ops.softmax(x, 1), x)
    torch.testing.assert_close(traced(2 * x), (2 * x).softmax(1))
