"""The contract of every op, driven by the ops' declarations.

Tests that take `call_path` run on the generated entry and on the plain one. The others are about the kernels, which
the two share; HYBRID_PLAIN=1 runs those on the plain path too.
"""

import copy
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.runtime.tensors import tensors_in
from tests.accuracy import assert_accurate, widened
from tests.ops.contract import (
    OPS,
    TENSOR_OPS,
    assert_same_bits,
    differentiable_sample,
    dtypes_of,
    gradients_of,
    is_differentiable,
    kernels,
    results,
    samples,
    unbound_samples,
)


def for_kernels_of(ops):
    return pytest.mark.parametrize(("op", "backend"), kernels(ops))


def takes_floats(op):
    stateful = op.module in ("htm", "anomaly")
    return not stateful and any(each.is_floating_point() for each in tensors_in(next(samples(op, "cpu"))))


DIFFERENTIABLE = [op for op in OPS if differentiable_sample(op, "cpu")]
STEPS = [op for op in OPS if op not in TENSOR_OPS]
every_kernel = for_kernels_of(OPS)


def first_sample(op, device, **options):
    return next(samples(op, device, **options))


def short_samples(op, device, count):
    """The first few. The interpreter is slow, so it gets two of a norm's widest rows, which have both kinds of edge."""
    for args in itertools.islice(samples(op, device), count):
        if device.type != "cuda" and op.name.endswith("_norm") and torch.is_tensor(x := args[0]) and x.numel() > 70_000:
            yield [value[:2] if torch.is_tensor(value) and value.shape == x.shape else value for value in args]
        else:
            yield args


def first_float(args):
    return next(tensor for tensor in tensors_in(args) if tensor.is_floating_point())


def forward_and_backward(op, run, args):
    outputs = results(op, run, args)
    return outputs + gradients_of(outputs, args)


def check_against_torch(op, backend, make_args, reference=None):
    for index, (ours, theirs, exact) in enumerate(zip(make_args(), make_args(), make_args(), strict=True)):
        with hybrid.use(backend):
            got = forward_and_backward(op, op.call, ours)
        by_torch = forward_and_backward(op, reference or op.call_reference, theirs)
        wide = forward_and_backward(op, op.call_reference, widened(exact)) if len(dtypes_of(op)) > 1 else by_torch
        for which, triple in enumerate(zip(got, by_torch, wide, strict=True)):
            try:
                assert_accurate(*triple, terms=next(tensors_in(ours)).numel())
            except AssertionError as error:
                error.add_note(f"sample {index}, result {which}")
                raise
        unwritten = [position for position in range(len(ours)) if position not in op.mutates]
        assert_same_bits(*(list(tensors_in([args[position] for position in unwritten])) for args in (ours, theirs)))


@pytest.mark.parametrize(
    ("op", "backend", "dtype"),
    [
        pytest.param(*kernel.values, dtype, id=f"{kernel.id}-{dtype}")
        for op in OPS
        for kernel in kernels([op])
        for dtype in dtypes_of(op)
    ],
)
def test_results_and_gradients_are_as_accurate_as_torch(op, backend, device, dtype):
    # The interpreter is slow, so it gets the widest rows in one dtype only, and other wide ones in one of 16 bits.
    largest = {torch.float32: math.inf, torch.float16: 30_000}.get(dtype, 70_000)

    def affordable():
        for args in samples(op, device, dtype, gradients=True):
            if device.type == "cuda" or next(tensors_in(args)).numel() < largest:
                yield args

    check_against_torch(op, backend, affordable)


@every_kernel
def test_repeated_calls_run_the_kernel_give_the_same_bits_and_count_their_writes(op, backend, device, call_path):
    def run():
        args = first_sample(op, device, gradients=True)
        versions = [[tensor._version for tensor in tensors_in([value])] for value in args]
        with hybrid.use(backend):
            found = forward_and_backward(op, op.call, args)
        for position, value in enumerate(args):
            for tensor, before in zip(tensors_in([value]), versions[position], strict=True):
                assert (tensor._version > before) == (position in op.mutates), op.parameters[position]
        return found

    hybrid.registry.forget_plans()
    check_against_torch(op, backend, lambda: [first_sample(op, device, gradients=True)])
    unrecorded = run()
    with hybrid.record() as calls:
        assert_same_bits(run(), unrecorded)
    assert list(calls.backends[op.name]) == [backend]


# How far 0 * NaN spreads in attention's gradient depends on the tiles, in torch too. See test_attention.py.
@for_kernels_of(op for op in OPS if takes_floats(op) and op.name != "flat_attention_backward")
@pytest.mark.parametrize("special", [float("nan"), float("inf"), float("-inf")])
def test_nan_and_infinities_come_out_as_in_torch(op, backend, device, special, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its gelu(inf) is NaN, unlike torch's own

    def poisoned():
        # The interpreter is slow, so there the infinities skip some samples, and between them cover all.
        some = list(short_samples(op, device, 7))
        skips = device.type != "cuda" and special == special and len(some) > 1
        for args in some[int(special < 0) :: 2] if skips else some:
            first = first_float(args)
            if first.numel() > 2:
                for share in (0.3, 0.95):
                    first[tuple(int(size * share) for size in first.shape)] = special
                yield args

    def on_the_cpu(*args):
        out = op.call_reference(*(value.cpu() if torch.is_tensor(value) else value for value in args))
        return tuple(each.to(device) for each in tensors_in([out]))

    # On a GPU, torch's rms_norm spreads an infinity differently for aligned and for odd widths.
    check_against_torch(op, backend, poisoned, on_the_cpu if op.name.endswith("rms_norm") else None)


@for_kernels_of(op for op in OPS if op.module not in ("htm", "anomaly", "weights"))  # these have one width of offset
def test_64_bit_offsets_give_the_same_bits(op, backend, device, monkeypatch):
    def run_some():
        hybrid.registry.forget_plans()
        with hybrid.use(backend):
            return [out for args in short_samples(op, device, 5) for out in results(op, op.call, args)]

    narrow = run_some()
    monkeypatch.setattr("hybrid.runtime.strides.INT32_LIMIT", 0)
    wide = run_some()
    hybrid.registry.forget_plans()
    assert_same_bits(wide, narrow)


@for_kernels_of(DIFFERENTIABLE)
def test_incoming_gradients_may_have_stride_0_and_stay_unchanged(op, backend, device):
    found = []
    for expand in (True, False):
        args = differentiable_sample(op, device)
        with hybrid.use(backend):
            outputs = [out for out in results(op, op.call, args) if out.requires_grad]
        incoming = [out.new_full((), 2).expand(out.shape) if expand else torch.full_like(out, 2) for out in outputs]
        found.append(gradients_of(outputs, args, incoming))
        assert all((gradient == 2).all() for gradient in incoming)
    assert found[0]
    torch.testing.assert_close(*found)


@for_kernels_of(DIFFERENTIABLE)
def test_second_derivatives_are_right(op, backend, device, call_path):
    found = []
    for name in (backend, "torch"):
        args = differentiable_sample(op, device, torch.float64)
        with hybrid.use(name):
            squares = [out * out for out in results(op, op.call, args)]
        found.append(gradients_of(gradients_of(squares, args, create_graph=True), args))
    assert any(gradient.any() for gradient in found[0])
    torch.testing.assert_close(*found)


@for_kernels_of(op for op in TENSOR_OPS if op not in DIFFERENTIABLE)
def test_a_result_without_a_derivative_is_a_constant_to_autograd(op, backend, device, call_path):
    args = first_sample(op, device, dtype=torch.float64, gradients=True)
    with hybrid.use(backend):
        outputs = results(op, op.call, args)
    assert not any(out.requires_grad for out in outputs)
    x, factor = first_float(args), sum(out.sum() for out in outputs)
    (slope,) = torch.autograd.grad((x * x).sum() * factor, x, create_graph=True)
    expected = sum(out.sum() for out in results(op, op.call_reference, args))
    assert expected != 0 and (torch.autograd.grad(slope.sum(), x)[0] == 2 * expected).all()


@every_kernel
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_backend_outside_the_block(op, backend, device, reentrant, call_path):
    def gradients(wrap):
        args = differentiable_sample(op, device) or first_sample(op, device)
        scale = torch.ones((), device=device, requires_grad=True)  # so that every op has something to recompute for

        def function(scale, *args):
            fresh = [copy.deepcopy(value) if at in op.mutates else value for at, value in enumerate(args)]
            outputs = [out.float() if out.itemsize == 1 else out for out in results(op, op.call, fresh)]
            return sum((out * scale).nan_to_num(0, 0, 0).square().sum() for out in outputs)

        with hybrid.use(backend):
            loss = wrap(function, scale, *args)
        loss.backward()
        return [loss, scale.grad] + [tensor.grad for tensor in tensors_in(args) if tensor.requires_grad]

    hybrid.registry.forget_plans()  # the forward pass then plans, and its recomputation does not
    with hybrid.record() as twice:
        recomputed = gradients(lambda *args: checkpoint(*args, use_reentrant=reentrant))
    with hybrid.record() as once:
        assert_same_bits(recomputed, gradients(lambda function, *args: function(*args)))
    assert twice.backends[op.name] == {backend: once[op.name] + 1}


@pytest.mark.parametrize(
    ("op", "backend", "with_gradients", "call_path"),
    [
        pytest.param(*kernel.values, gradients, path, id=f"{kernel.id}-{gradients}-{path}")
        for op in OPS
        for kernel in kernels([op])
        for gradients, path in [(False, "fast"), (True, "fast"), (op in DIFFERENTIABLE, "plain")]
        if op in TENSOR_OPS or op in DIFFERENTIABLE or not gradients
    ],
    indirect=["call_path"],
)
def test_compiles_as_one_graph(op, backend, device, with_gradients, call_path):
    torch.compiler.reset()

    def forced(*args):
        with hybrid.use(backend):
            return op(*args)

    def run(call):
        args = next(unbound_samples(op, device))
        bound = op.bind(*args)
        for position, value in enumerate(bound):
            if is_differentiable(op, position, value):
                value.requires_grad_(with_gradients)
        return forward_and_backward(op, lambda *_: call(*args), bound)

    # Inductor takes seconds. It sees the same graph on both paths, and the features' tests give it their steps.
    compiler = "inductor" if device.type == "cuda" and op in TENSOR_OPS and call_path == "fast" else "aot_eager"
    compiled = run(torch.compile(forced, fullgraph=True, backend=compiler))
    torch.testing.assert_close(compiled, run(forced), equal_nan=op.module == "anomaly")  # its NaN means no score


@every_kernel
def test_threads_give_the_same_bits(op, backend, device, call_path):
    def run(_):
        with hybrid.use(backend):
            return results(op, op.call, first_sample(op, device))

    expected, threads = run(0), 4 if device.type == "cuda" else 2
    # The bits of torch's own products on the CPU depend on its number of threads, which a new thread does not inherit.
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
        for got in pool.map(run, range(threads)):
            assert_same_bits(got, expected)


@every_kernel
def test_freed_storage_is_an_error_that_names_the_argument(op, backend, device, call_path):
    args = first_sample(op, device)
    position, tensor = next((at, tensor) for at, value in enumerate(args) for tensor in tensors_in([value]))
    with hybrid.use(backend):
        op.call(*args)
        tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=f"storage of {op.parameters[position]} was freed"):
            op.call(*args)


@for_kernels_of(STEPS)
def test_autocast_leaves_a_features_steps_alone(op, backend, device):
    plain, cast = first_sample(op, device), first_sample(op, device)
    with hybrid.use(backend):
        expected = results(op, op.call, plain)
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(results(op, op.call, cast), expected)


@pytest.mark.gpu
@for_kernels_of(TENSOR_OPS)
def test_autocast_gives_torchs_dtypes(op, backend, device, call_path):
    with torch.autocast("cuda", torch.bfloat16):
        check = [first_sample(op, device, dtype=torch.bfloat16, gradients=True) for _ in range(3)]
        with hybrid.use(backend):
            got = results(op, op.call, check[0])
        by_torch = results(op, op.call_reference, check[1])
    for triple in zip(got, by_torch, results(op, op.call_reference, widened(check[2])), strict=True):
        assert_accurate(*triple)
    assert [g.dtype for g in gradients_of(got, check[0])] == [g.dtype for g in gradients_of(by_torch, check[1])]


@pytest.mark.gpu
@for_kernels_of(TENSOR_OPS)
def test_a_captured_graph_sees_new_inputs_and_nothing_syncs(op, backend, device, call_path):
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
@for_kernels_of(STEPS)
def test_a_captured_step_replays_on_new_inputs_and_nothing_syncs(op, backend, device, call_path):
    args, graph = first_sample(op, device), torch.cuda.CUDAGraph()
    with hybrid.use(backend):
        op.call(*first_sample(op, device))  # cuBLAS cannot start in a graph
        with torch.cuda.graph(graph):
            captured = results(op, op.call, args)
        for tensor in tensors_in(args):
            if tensor.is_floating_point() and tensor.itemsize > 1:
                tensor.mul_(0.5)
        fresh = copy.deepcopy(args)
        graph.replay()
        assert_same_bits(captured, results(op, op.call, fresh))


@pytest.mark.gpu
@every_kernel
def test_runs_on_the_current_stream(op, backend, device, call_path):
    with hybrid.use(backend):
        expected = results(op, op.call, first_sample(op, device))
        args = first_sample(op, device)
        tensors = list(tensors_in(args))
        late = [tensor for tensor in tensors if tensor.is_floating_point()][-1] if op in TENSOR_OPS else tensors[0]
        values = late.clone()
        late.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            late.copy_(values)
            got = results(op, op.call, args)
    torch.cuda.synchronize()
    assert_same_bits(got, expected)
