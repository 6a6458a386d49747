"""Turning it on and off, and the settings under which it stands aside."""

import gc
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid import ops
from hybrid.overriding import switch

pytestmark = pytest.mark.usefixtures("lowered")


@pytest.fixture
def x(device):
    return torch.randn(4, 4, device=device)


def taken(x):
    with hybrid.record() as calls:
        x @ x, x.softmax(1)
    return set(calls)


def dispatch_tables():
    return [torch._C._dispatch_dump_table(f"aten::{name}") for each in switch.OPERATORS.values() for name in each]


def test_a_block_restores_torchs_dispatcher_silently_even_if_it_raises(x):
    before = dispatch_tables()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        filters = list(warnings.filters)
        with pytest.raises(KeyError), hybrid.override_torch():
            assert all(was != now for was, now in zip(before, dispatch_tables(), strict=True))
            assert warnings.filters == filters and taken(x) == {"gemm", "softmax"}
            raise KeyError
    assert dispatch_tables() == before and not taken(x)


def test_plain_calls_nest_and_end_in_any_order(x):
    everything, products = hybrid.override_torch(), hybrid.override_torch("gemm")
    with hybrid.override_torch():
        pass
    assert taken(x) == {"gemm", "softmax"}
    everything.undo(), everything.undo()
    assert taken(x) == {"gemm"} and repr(products) == "<override_torch of gemm: on>"
    products.undo()
    assert not taken(x)
    with products:
        assert taken(x) == {"gemm"}
    assert not taken(x)


def test_it_outlives_a_handle_that_nobody_keeps(x, monkeypatch):
    monkeypatch.setattr(switch, "_holders", switch.Counter())
    monkeypatch.setattr(switch, "_libraries", {})
    hybrid.override_torch("gemm")
    found = taken(x)
    switch._libraries.clear()
    assert found == {"gemm"}


@pytest.mark.parametrize("name", ["matmul", ["gemm"], torch.mm])
def test_an_unknown_op_is_refused(name, x):
    with pytest.raises(ValueError, match="choose from gemm, softmax"):
        hybrid.override_torch("softmax", name)
    assert not taken(x)


def test_without_cuda_it_does_nothing(x, monkeypatch):
    monkeypatch.setattr(switch, "DISPATCH_KEY", None)
    with hybrid.override_torch():
        assert not taken(x)


def test_another_librarys_python_kernel_stays(x):
    other = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        other.impl("mm", lambda a, b: a + b, switch.DISPATCH_KEY)
    try:
        with hybrid.override_torch():
            assert taken(x) == {"softmax"} and torch.equal(x @ x, x + x)
    finally:
        other._destroy()


def test_threads_compute_while_others_switch(x):
    wide, done, failures = x.double(), threading.Event(), []
    expected = wide @ wide

    def compute():
        try:
            while not done.is_set():
                assert torch.equal(wide @ wide, expected)
        except Exception as error:
            failures.append(error)

    def flip():
        for _ in range(10):
            with hybrid.override_torch("gemm"):
                failures.extend([] if "gemm" in switch._libraries else ["it was off inside a block"])

    threads = [threading.Thread(target=job) for job in (compute, compute, flip, flip)]
    for thread in threads:
        thread.start()
    threads[2].join(), threads[3].join(), done.set(), threads[0].join(), threads[1].join()
    assert not failures and not taken(x)


def test_tf32_is_read_at_each_call(x):
    with hybrid.override_torch():
        assert "gemm" in taken(x)
        before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
        try:
            assert taken(x) == {"softmax"}
        finally:
            torch.backends.cuda.matmul.fp32_precision = before
        assert "gemm" in taken(x)


def test_deterministic_mode_gives_torchs_bits(x):
    expected = x.softmax(1)
    with hybrid.override_torch(), hybrid.record() as calls:
        x.softmax(1)
        torch.use_deterministic_algorithms(True)
        try:
            assert torch.equal(x.softmax(1), expected)
        finally:
            torch.use_deterministic_algorithms(False)
    assert calls["softmax"] == 1


def test_use_and_the_environment_choose(x, monkeypatch):
    with hybrid.override_torch():
        for choice, expected in [(hybrid.use("torch"), set()), (hybrid.use(gemm="torch"), {"softmax"})]:
            with choice:
                assert taken(x) == expected
        with hybrid.use("ptx"):  # there is no such kernel, and torch's op must still work
            assert not taken(x)
        monkeypatch.setenv("HYBRID_BACKEND", "triton,softmax=torch")
        with hybrid.record() as calls:
            x.requires_grad_().softmax(1).backward(x.detach())
        assert not calls


def test_our_references_reach_torch_and_count_once(x):
    ops.softmax(x, 1)  # its first call checks the arguments with torch, on a stand-in that would now be large enough
    with hybrid.override_torch(), hybrid.record() as calls:
        with hybrid.use("torch"):
            expected = ops.softmax(x, 1)
        torch.testing.assert_close(ops.softmax(x, 1), expected)
    assert calls.backends["softmax"] == {"torch": 1, "triton": 1}


def test_what_a_composite_prefers_forces_no_product(x, monkeypatch):
    monkeypatch.delenv("HYBRID_BACKEND")
    with hybrid.override_torch("gemm"):
        assert not hybrid.core.choice.call_under(hybrid.core.choice.preferring("triton", True), taken, x)


def test_torch_serves_when_our_kernel_runs_out_of_memory(x, monkeypatch):
    def full():
        raise torch.OutOfMemoryError

    expected = x @ x
    monkeypatch.setattr("hybrid.ops.matmul.kernels.allocator", lambda *args: full)
    with hybrid.override_torch():
        assert torch.equal(x @ x, expected) and taken(x) == {"softmax"}


def test_plans_keep_no_tensor(device):
    with hybrid.override_torch():
        x = torch.randn(4, 4, device=device, requires_grad=True)
        F.layer_norm((x @ x.t().contiguous()).softmax(1), [4], x[0]).logsumexp(0).sum().backward()
        storage = weakref.ref(x.untyped_storage())
        del x
        if storage():
            gc.collect()
        assert storage() is None
