"""The contract of every op, driven by the ops' declarations."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.core.op import FLOATS
from hybrid.core.samples import Make
from hybrid.runtime.tensors import tensors_in
from tests.accuracy import assert_accurate, widened
from tests.ops.contract import TENSOR_OPS, assert_same_bits, gradients_of, is_differentiable, kernels, results, samples

pytestmark = pytest.mark.parametrize(("op", "backend"), kernels(TENSOR_OPS))
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def first_sample(op, device, **options):
    return next(samples(op, device, **options))


def forward_and_backward(op, run, args):
    outputs = results(op, run, args)
    return outputs + gradients_of(outputs, args)


def check_against_torch(op, backend, make_args, reference=None):
    for index, (ours, theirs, exact) in enumerate(zip(make_args(), make_args(), make_args(), strict=True)):
        with hybrid.use(backend):
            got = forward_and_backward(op, op.call, ours)
        by_torch = forward_and_backward(op, reference or op.call_reference, theirs)
        wide = forward_and_backward(op, op.call_reference, widened(exact))
        for which, triple in enumerate(zip(got, by_torch, wide, strict=True)):
            try:
                assert_accurate(*triple, terms=next(tensors_in(ours)).numel())
            except AssertionError as error:
                error.add_note(f"sample {index}, result {which}")
                raise
        unwritten = [position for position in range(len(ours)) if position not in op.mutates]
        assert_same_bits(*(list(tensors_in([args[position] for position in unwritten])) for args in (ours, theirs)))


@every_dtype
def test_results_and_gradients_are_as_accurate_as_torch(op, backend, device, dtype):
    def affordable():  # the interpreter is slow, so it gets the widest rows in one dtype only
        for args in samples(op, device, dtype, gradients=True):
            if device.type == "cuda" or dtype == torch.float32 or next(tensors_in(args)).numel() < 70_000:
                yield args

    check_against_torch(op, backend, affordable)


@pytest.mark.parametrize("special", [float("nan"), float("inf"), float("-inf")])
def test_nan_and_infinities_come_out_as_in_torch(op, backend, device, special, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its gelu(inf) is NaN, unlike torch's own

    def poisoned():
        # The interpreter is slow, so there the infinities skip some samples, and between them cover all.
        chosen = slice(7) if device.type == "cuda" or special != special else slice(int(special < 0), 7, 2)
        for args in list(itertools.islice(samples(op, device), 7))[chosen]:
            first = next(tensors_in(args))
            if first.numel() > 2:
                for share in (0.3, 0.95):
                    first[tuple(int(size * share) for size in first.shape)] = special
                yield args

    def on_the_cpu(*args):
        out = op.call_reference(*(value.cpu() if torch.is_tensor(value) else value for value in args))
        return tuple(each.to(device) for each in tensors_in([out]))

    # On a GPU, torch's rms_norm spreads an infinity differently for aligned and for odd widths.
    check_against_torch(op, backend, poisoned, on_the_cpu if op.name.endswith("rms_norm") else None)


def test_64_bit_offsets_give_the_same_bits(op, backend, device, monkeypatch):
    def run_some():
        hybrid.registry.forget_plans()
        with hybrid.use(backend):
            return [out for args in itertools.islice(samples(op, device), 5) for out in results(op, op.call, args)]

    narrow = run_some()
    monkeypatch.setattr("hybrid.runtime.strides.INT32_LIMIT", 0)
    wide = run_some()
    hybrid.registry.forget_plans()
    assert_same_bits(wide, narrow)


def test_incoming_gradients_may_have_stride_0_and_stay_unchanged(op, backend, device):
    found = []
    for expand in (True, False):
        args = first_sample(op, device, gradients=True)
        with hybrid.use(backend):
            outputs = [out for out in results(op, op.call, args) if out.requires_grad]
        incoming = [out.new_full((), 2).expand(out.shape) if expand else torch.full_like(out, 2) for out in outputs]
        found.append(gradients_of(outputs, args, incoming))
        assert all((gradient == 2).all() for gradient in incoming)
    torch.testing.assert_close(*found)


def test_second_derivatives_are_right(op, backend, device):
    found = []
    for name in (backend, "torch"):
        args = first_sample(op, device, dtype=torch.float64, gradients=True)
        with hybrid.use(name):
            squares = [out * out for out in results(op, op.call, args)]
        found.append(gradients_of(gradients_of(squares, args, create_graph=True), args))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_backend_outside_the_block(op, backend, device, reentrant):
    def gradients(wrap):
        args = first_sample(op, device, gradients=True)

        def function(*args):
            fresh = [value.clone() if position in op.written(args) else value for position, value in enumerate(args)]
            return sum((out * out).sum() for out in results(op, op.call, fresh))

        with hybrid.use(backend):
            loss = wrap(function, *args)
        if loss.requires_grad:
            loss.backward()
        return [loss] + [tensor.grad for tensor in tensors_in(args) if tensor.requires_grad]

    plain = gradients(lambda function, *args: function(*args))
    if len(plain) > 1 and plain[0].requires_grad:
        assert_same_bits(gradients(lambda *args: checkpoint(*args, use_reentrant=reentrant)), plain)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_compiles_as_one_graph(op, backend, device, with_gradients):
    torch.compiler.reset()

    def forced(*args):
        with hybrid.use(backend):
            return op(*args)

    def run(call):
        args = next(iter(op.samples(Make(device))))
        bound = op.bind(*args)
        for position, value in enumerate(bound):
            if is_differentiable(op, position, value):
                value.requires_grad_(with_gradients)
        return forward_and_backward(op, lambda *_: call(*args), bound)

    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    torch.testing.assert_close(run(torch.compile(forced, fullgraph=True, backend=compiler)), run(forced))


def test_threads_give_the_same_bits(op, backend, device):
    def run(_):
        with hybrid.use(backend):
            return results(op, op.call, first_sample(op, device))

    expected = run(0)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(run, range(4)):
            assert_same_bits(got, expected)


@pytest.mark.gpu
def test_autocast_gives_torchs_dtypes(op, backend, device):
    with torch.autocast("cuda", torch.bfloat16):
        check = [first_sample(op, device, dtype=torch.bfloat16, gradients=True) for _ in range(3)]
        with hybrid.use(backend):
            got = results(op, op.call, check[0])
        by_torch = results(op, op.call_reference, check[1])
    for triple in zip(got, by_torch, results(op, op.call_reference, widened(check[2])), strict=True):
        assert_accurate(*triple)
    assert [g.dtype for g in gradients_of(got, check[0])] == [g.dtype for g in gradients_of(by_torch, check[1])]


@pytest.mark.gpu
def test_a_captured_graph_sees_new_inputs_and_nothing_syncs(op, backend, device):
    forward_and_backward(op, op.call_reference, first_sample(op, device, gradients=True))  # cuBLAS cannot start in one
    for args in itertools.islice(samples(op, device, gradients=True), 5):
        if not next(tensors_in(args)).numel():
            continue
        hybrid.registry.forget_plans()  # planning must be legal under capture too
        graph = torch.cuda.CUDAGraph()
        with hybrid.use(backend), torch.cuda.graph(graph):
            outputs = results(op, op.call, args)
            captured = outputs + gradients_of(outputs, args, [torch.ones_like(o) for o in outputs if o.requires_grad])
        with torch.no_grad():
            for tensor in tensors_in(args):
                if tensor.is_floating_point() and 0 not in tensor.stride():
                    tensor.mul_(0.5)
        graph.replay()
        captured = [tensor.detach().clone() for tensor in captured]
        del outputs
        args = [
            v.detach().requires_grad_(v.requires_grad and v.is_leaf) if isinstance(v, torch.Tensor) else v for v in args
        ]
        with hybrid.use(backend):
            outputs = results(op, op.call, args)
        fresh = outputs + gradients_of(outputs, args, [torch.ones_like(o) for o in outputs if o.requires_grad])
        assert_same_bits(captured, fresh)


@pytest.mark.gpu
def test_runs_on_the_current_stream(op, backend, device):
    with hybrid.use(backend):
        expected = results(op, op.call, first_sample(op, device))
        args = first_sample(op, device)
        last = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()][-1]
        values = last.clone()
        last.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            last.copy_(values)
            got = results(op, op.call, args)
    torch.cuda.synchronize()
    assert_same_bits(got, expected)
