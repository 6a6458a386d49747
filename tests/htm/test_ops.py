"""The ops' declarations and checks, and the modules under torch.compile and CUDA graphs."""

import copy

import pytest
import torch

import hybrid
from hybrid.core.op import ops_by_name
from hybrid.core.tracing import flatten
from hybrid.htm import HTM, SpatialPooler, TemporalMemory, ops, reference
from tests.htm.cases import SMALL, assert_same_outputs, assert_same_state, sequences
from tests.ops.contract import samples

OPS = [ops_by_name[name] for name in (*reference.STAGES, "htm_fused_step", "predictor_steps")]
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


@pytest.fixture(params=["torch", "ptx"])
def on(request):
    """The device of a forced backend."""
    place = request.getfixturevalue("ptx_device") if request.param == "ptx" else torch.device("cpu")
    with hybrid.use(request.param):
        yield place


def test_fourteen_ops_are_registered_with_kernels():
    kernels = [(entry.id.op, entry.label) for entry in hybrid.registry.list("htm", backend="ptx")]
    assert len(OPS) == 14
    forms = [
        (op, f"ptx:{form}") for op in ("htm_fused_step", "tm_reset") for form in ("block", "cluster", "grid", "staged")
    ]
    assert sorted(kernels) == sorted([(name, "ptx") for name in (*reference.STAGES, "predictor_steps")] + forms)


@every_op
def test_the_kernel_is_chosen_and_leaves_the_state_that_the_reference_does(op, ptx_device):
    for ours, theirs in zip(samples(op, ptx_device), samples(op, ptx_device), strict=True):
        assert hybrid.explain(op, *ours).kernel.label in ("ptx", "ptx:block", "ptx:cluster", "ptx:grid")
        assert torch.equal(op(*ours), op.reference(*theirs))


@every_op
def test_opcheck(op, device):
    args = next(samples(op, device))
    lists, form = flatten(args, op.written(args))
    # A kernel leaves its workspace unspecified, and opcheck compares it between runs.
    report = torch.library.opcheck(op.in_place_operator, (*lists.values(), form, "torch"))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", [ops.sp_overlap, ops.htm_fused_step], ids=lambda op: op.name)
def test_every_tensor_is_held_against_the_spec(op, on):
    *_, args = samples(op, on)
    for position, (name, tensor) in enumerate(zip(op.parameters, args, strict=True)):
        if torch.is_tensor(tensor):
            strided = torch.stack([tensor, tensor], -1)[..., 0]
            for bad in (tensor.double(), tensor[..., :-1].contiguous(), strided):
                with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                    op(*args[:position], bad, *args[position + 1 :])
    misaligned = args[0].new_zeros(args[0].numel() + 1)[1:].view_as(args[0])
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        op(misaligned, *args[1:])


def program(models, bits, lengths, resets):
    whole, pooler, memory = models
    whole.reset([1])
    halves = memory(pooler(bits, lengths=lengths), lengths=lengths, resets=resets)
    return whole(bits, lengths=lengths, resets=resets, cells=True, predictions=True), halves


def three_models(device):
    return [kind(SMALL, 2, [1, 2], device) for kind in (HTM, SpatialPooler, TemporalMemory)]


def arguments(steps, device):
    bits = sequences(2, steps, SMALL.input_bits, seed=steps).to(device)
    return bits, torch.tensor([steps, 5], device=device), bits[:, :, :2].all(2)


def assert_same_run(got, models, expected, other_models):
    for pair in zip(got, expected, strict=True):
        assert_same_outputs(*pair)
    for pair in zip(models, other_models, strict=True):
        assert_same_state(*pair)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_modules_compile_as_one_graph(device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic, backend=backend)
    ours, theirs = three_models(device), three_models("cpu")
    for steps in (12, 9 if dynamic else 12):
        got = compiled(ours, *arguments(steps, device))
        assert_same_run(got, ours, program(theirs, *arguments(steps, "cpu")), theirs)


def test_compiled_code_runs_the_forced_backend_and_marks_bad_lengths(on):
    torch.compiler.reset()
    model, (bits, lengths, _) = HTM(SMALL, 2, device=on), arguments(8, on)
    expected = copy.deepcopy(model)(bits).anomaly
    anomaly = torch.compile(model, fullgraph=True, backend="aot_eager")(
        bits, lengths=lengths * lengths.new([1, 2])
    ).anomaly
    assert torch.equal(anomaly[0], expected[0])
    assert anomaly[1].isnan().all()


@pytest.mark.gpu
def test_a_graph_replays_on_new_data(device):
    def run(models, *args):
        whole, pooler, memory = models
        whole.reset(args[2][:, 0])
        return whole(args[0], True, *args[1:], cells=True, predictions=True), memory(pooler(args[0]), True, *args[1:])

    ours, theirs, given = three_models(device), three_models("cpu"), arguments(12, device)
    run(three_models(device), *given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = run(ours, *given)
    for length in (7, 12):
        given[0].copy_(given[0].roll(1, 2))
        given[1][1] = length
        graph.replay()
        assert_same_run(got, ours, run(theirs, *(tensor.cpu() for tensor in given)), theirs)


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_gpu(device):
    model, (bits, lengths, resets) = HTM(SMALL, 2, device=device), arguments(12, device)
    expected = HTM(SMALL, 2)(*(bits.cpu(), True, lengths.cpu(), resets.cpu()))
    other = copy.deepcopy(model)
    copy.deepcopy(model)(bits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.reset([0])
        outputs = model(bits, True, [12, 5], resets), other(bits, True, lengths, resets, validate=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for output in outputs:
        assert_same_outputs(output, expected)
