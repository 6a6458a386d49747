"""`hybrid.record()`."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid.core import fast_call


def test_counts_calls_by_backend_also_of_an_op_that_is_warm(double, device, call_path):
    x = torch.ones(2, device=device)
    with hybrid.use("triton"):
        for _ in range(3):
            double(x)
        with hybrid.record() as record:
            for _ in range(3):
                double(x)
            with hybrid.use("torch"):
                double(x)
        double(x)
    assert record == {"double": 4} and record["softmax"] == 0
    assert record.backends["double"] == {"triton": 3, "torch": 1}
    assert str(record).split() == ["op", "calls", "backward", "backends", "double", "4", "triton", "3,", "torch", "1"]


def test_backward_passes_and_their_ops_are_counted(device, call_path):
    x, target = torch.randn(4, 8, device=device, requires_grad=True), torch.arange(4, device=device)
    with hybrid.record() as record:
        with hybrid.use("triton", softmax="torch"):
            loss = ops.cross_entropy(ops.softmax(ops.rms_norm(x, [8]), 1), target)
        assert not record.backward and not record["norm_backward"]
        loss.backward()
    assert record.backward == {"rms_norm": 1, "softmax": 1, "cross_entropy": 1}
    assert record.backends["norm_backward"] == record.backends["cross_entropy_backward"] == {"triton": 1}
    assert record["rms_norm"] == 1 and record["softmax_backward"] == 0


def test_a_backward_pass_after_the_block_is_left_out(double, device):
    x = torch.ones(2, device=device, requires_grad=True)
    with hybrid.record() as record, hybrid.use("triton"):
        y = double(x)
        with hybrid.use("torch"):
            y = double(y)
    y.sum().backward()
    assert record == {"double": 2} and not record.backward


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_counts(double, device, reentrant):
    x = torch.ones(2, device=device, requires_grad=True)
    with hybrid.record() as record, hybrid.use("triton"):
        checkpoint(lambda x: double(x).sin(), x, use_reentrant=reentrant).sum().backward()
    assert record == {"double": 2} and record.backward == {"double": 1}


def test_compiled_code_counts_runs_and_not_traces(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ops.softmax(x, 1), fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 8, device=device, requires_grad=True)
    with hybrid.record() as record, hybrid.use("triton"):
        for _ in range(3):
            compiled(x).square().sum().backward()
    assert record == {"softmax": 3, "softmax_backward": 3} and not record.backward


def test_an_in_place_call_that_needs_a_gradient_counts_once(device):
    value = torch.ones((), device=device, requires_grad=True)
    with hybrid.record() as record, hybrid.use("triton"):
        ops.fill_(torch.zeros(3, device=device), value).sum().backward()
    assert record == record.backward == {"fill_": 1}


def test_threads_lose_no_count(double, device, call_path):
    def work(size):
        x = torch.ones(size, device=device)
        with hybrid.use("triton"):
            for _ in range(200):
                double(x)

    with hybrid.record() as record, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 1, 2, 3]))
    assert record.backends["double"] == {"triton": 800} and record["double"] == 800


def test_records_nest_end_with_an_error_and_can_be_copied(double):
    x = torch.ones(2)
    with hybrid.record() as outer:
        with pytest.raises(TypeError), hybrid.record() as inner:
            double(x)
            double(None)
        double(x)
    assert (outer["double"], inner["double"]) == (2, 1)
    assert str(outer.copy()) == str(pickle.loads(pickle.dumps(outer))) == str(outer)
    with hybrid.record() as empty:
        hybrid.explain(double, x)
    assert str(empty) == "no op ran"


def test_an_optimizers_repeated_steps_are_counted(device):
    param = torch.nn.Parameter(torch.ones(4, device=device))
    param.grad = torch.ones_like(param)
    optimizer = hybrid.optim.AdamW([param], max_grad_norm=1.0)
    with hybrid.use("triton"):
        optimizer.step()
        with hybrid.record() as record:
            optimizer.step()
            optimizer.step()
    assert record.backends["adamw_"] == record.backends["global_norm"] == {"triton": 2}


def test_off_it_adds_no_step_to_a_repeated_call(double, device):
    if not fast_call.is_available():
        pytest.skip("the plain path has no shortcut")
    x = torch.ones(2, device=device)

    def functions_of_a_call():
        entered = []
        for _ in range(3):
            double(x)
        sys.setprofile(lambda frame, event, _: entered.append(frame.f_code) if event == "call" else None)
        try:
            double(x)
        finally:
            sys.setprofile(None)
        return entered

    before = functions_of_a_call()
    with hybrid.record():
        assert "note" in [code.co_name for code in functions_of_a_call()]
    assert functions_of_a_call() == before
    assert not any(name.endswith("records") for code in before for name in code.co_names)
