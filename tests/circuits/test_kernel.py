"""The op behind every question: which form runs, and the contract of an op."""

import functools
import math
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import circuits, weights
from hybrid.circuits.queries import launches, reference, semirings, shapes
from hybrid.circuits.queries.gradient import circuit_gradient
from hybrid.circuits.queries.ops import circuit_evaluate
from hybrid.core import planning
from hybrid.core.samples import Make
from hybrid.core.tracing import flatten
from tests.ops.contract import assert_same_bits


def test_the_forms_give_the_same_bits_for_a_row_in_any_batch(ptx_device):
    circuit = circuits.exactly_one(300).to(ptx_device)
    for dtype in (torch.float32, torch.float64):
        tables = Make(ptx_device, dtype)(2, 19, 300)
        for question in ("flows", "best"):
            found = []
            for variant, rows in (("shared", 19), ("block", 5), ("grid", 19), ("grid", 1)):
                with hybrid.use(f"ptx:{variant}"):
                    total, flows = circuit_evaluate(*circuit._arguments(*tables[:, -rows:], question))
                found.append([total[-1], flows[:, -1]])
            for other in found[1:]:
                assert_same_bits(other, found[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("variant", ["shared", "block", "grid"])
def test_rows_that_plain_numbers_lose_are_done_again(dtype, variant, ptx_device, monkeypatch):
    monkeypatch.setattr(launches, "LEAST_PAIRED_TERMS", 0)
    circuit = circuits.exactly_one(20).to(ptx_device)
    sizes = torch.tensor([1, 10, 1, 60, 300, 1, 1e4, 1e7, 1], device=ptx_device)[:, None].repeat(9, 1)
    true, false = (Make(ptx_device, dtype)(2, 81, 20) * sizes).clamp_max(sizes / 2)
    true[:, 0] = -math.inf
    first = launches.first_semiring(reference.Call(*circuit._arguments(true, false)))
    assert first is (semirings.PAIRED if dtype == torch.float32 else semirings.PLAIN)
    with hybrid.use(f"ptx:{variant}"):
        total, flows = circuit_evaluate(*circuit._arguments(true, false))
        alone = [circuit_evaluate(*circuit._arguments(true[row], false[row])) for row in (0, 3, 6)]
    odds = true.double() - false.double()
    assert_close(total, (false.double().sum(1) + odds.logsumexp(1)).to(dtype))
    small = torch.finfo(dtype).tiny
    assert_close(flows[0], odds.softmax(1).to(dtype), rtol=1e-5 if dtype == torch.float32 else 1e-11, atol=small)
    for row, found in zip((0, 3, 6), alone, strict=True):
        assert_same_bits(list(found), [total[row], flows[:, row]])


@pytest.mark.parametrize(("choices", "slot_type"), [(9000, torch.int16), (12000, torch.int32)], ids=["16", "32"])
def test_slots_beyond_15_bits(choices, slot_type, ptx_device, monkeypatch):
    monkeypatch.setattr(launches, "MOST_PLAIN_VARIABLES", choices)
    circuit = circuits.exactly_one(choices).to(ptx_device)
    assert circuit._layout.records.dtype == slot_type
    # The first row suits plain numbers, and the second does not.
    true = Make(ptx_device, torch.float64)(2, choices) / 9 + torch.tensor([[0], [-2000]], device=ptx_device)
    for variant in ("block", "grid"):
        with hybrid.use(f"ptx:{variant}"):
            assert_close(circuit.marginals(true, torch.zeros_like(true)), true.softmax(1), rtol=1e-11, atol=0)


def test_the_op_still_takes_the_first_releases_arguments(on):
    circuit, tables = circuits.exactly_one(9).to(on), Make(on)(2, 3, 9)
    arguments = circuit._arguments(*tables)
    assert_same_bits(list(circuit_evaluate(*arguments[:8])), list(circuit_evaluate(*arguments)))


def test_ties_give_one_model_and_the_same_as_the_reference(on):
    circuit, equal = circuits.exactly_one(70).to(on), torch.zeros(70, device=on)
    assignment = circuit.mpe(equal, equal)[1]
    with hybrid.use("torch"):
        assert assignment.sum() == 1 and torch.equal(assignment, circuit.mpe(equal, equal)[1])


def test_teams_share_the_multiprocessors_evenly_when_scratch_is_short():
    job = shapes.Job(1024, word_bytes=356 << 10, levels=39, nodes=45_552, terms=176_952, most_threads=1024, gpu=None)
    assert shapes.SHAPES["grid"](job, lambda *launch: 132) == (32, 1024, 16, 8)  # not 22 teams of 6


def test_one_row_of_a_wide_circuit_is_spread_over_the_gpu():
    job = shapes.Job(1, word_bytes=2 << 20, levels=39, nodes=238_579, terms=1_250_584, most_threads=1024, gpu=None)
    assert shapes.SHAPES["grid"](job, lambda *launch: 132) == (1, 128, 1, 132)


def test_the_form_follows_the_size(ptx_device):
    def chosen(choices, rows):
        tables = torch.zeros(rows, choices, device=ptx_device)
        return hybrid.explain(
            circuit_evaluate, *circuits.exactly_one(choices).to(ptx_device)._arguments(tables, tables)
        )

    assert chosen(10, 1000).variant == "shared"
    assert chosen(1500, 2000).variant == "shared"  # one row at a time, but its levels are wide
    chain = functools.reduce(operator.xor, map(circuits.variable, range(1, 2001))).compile().to(ptx_device)
    few_fit = hybrid.explain(circuit_evaluate, *chain._arguments(*torch.zeros(2, 2000, 2000, device=ptx_device)))
    assert few_fit.variant != "shared" and "too few of the rows" in few_fit.rejected["ptx:shared"]
    narrow, wide = chosen(4000, 1), chosen(4000, 2000)
    assert narrow.variant == "block" and "bytes of shared memory" in narrow.rejected["ptx:shared"]
    assert wide.variant == "grid" and "too wide" in wide.rejected["ptx:block"]
    with hybrid.use("ptx:block"):
        assert chosen(4000, 2000).variant == "block"


@pytest.mark.parametrize(("backend", "dynamic"), [("ptx", False), ("ptx", True), ("auto", False)])
def test_one_graph_forward_and_backward(backend, dynamic, ptx_device):
    torch.compiler.reset()
    circuit = circuits.exactly_one(5).to(ptx_device)
    loss = hybrid.nn.SemanticLoss(circuit)
    query = torch.tensor([2], device=ptx_device)

    def step(logits):
        with hybrid.use(circuit_evaluate=backend):
            asked = circuit.probability(weights.WeightTable(logits, -logits), query)
            totals = circuit.log_wmc(logits, logits) + circuit.mpe(logits, -logits)[0]
            return loss(logits) + (asked + totals).sum(), circuit.marginals(logits, -logits)

    compiler = "inductor" if ptx_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=compiler)
    logits = torch.randn(3, 5, device=ptx_device, requires_grad=True)
    got, expected = compiled(logits), step(logits)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out[0], logits) for out in (got, expected)))
    assert_close(*(torch.autograd.grad(run(logits)[1].square().sum(), logits) for run in (compiled, step)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradients_kernel_gives_the_bits_of_its_reference(dtype, ptx_device):
    make = Make(ptx_device, dtype)
    extreme = torch.tensor([torch.inf, torch.nan, 0], dtype=dtype, device=ptx_device)
    others = [(make(2, 3, 8).relu(), extreme), (make(2, 3, 2, 5), make().expand(3, 2)), (make(2, 0, 4), make(0))]
    for args in [*circuit_gradient.samples(make), *others]:
        with hybrid.use("ptx"):
            assert_same_bits([circuit_gradient(*args)], [circuit_gradient.reference(*args)])


@pytest.mark.parametrize(("backend", "expected"), [("torch", "torch"), ("ptx:block", "ptx"), ("auto", "ptx")])
def test_the_backward_pass_keeps_the_backend(backend, expected, ptx_device, monkeypatch):
    logits, seen = torch.randn(3, 5, device=ptx_device, requires_grad=True), []
    with hybrid.use(backend):
        total = circuits.exactly_one(5).to(ptx_device).log_wmc(logits, -logits)
    plan_of = planning.plan_of
    monkeypatch.setattr(
        planning,
        "plan_of",
        lambda op, entry, *args, **options: seen.append(entry.backend) or plan_of(op, entry, *args, **options),
    )
    hybrid.registry.forget_plans()
    total.sum().backward()
    assert seen == [expected]


def test_a_gradient_survives_another_threads_compiling_and_can_be_changed(ptx_device, monkeypatch):
    logits = torch.randn(5, device=ptx_device, requires_grad=True)
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(torch.compiler, "is_compiling", lambda: True)
        total = circuits.exactly_one(5).to(ptx_device).log_wmc(logits, torch.zeros_like(logits))
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(total, logits, retain_graph=True, create_graph=create_graph)
        assert_close(gradient.mul_(2), 2 * logits.softmax(0))


def test_validation_sees_each_call_in_any_mode(ptx_device):
    circuit, good = circuits.exactly_one(5).to(ptx_device), torch.zeros(5, device=ptx_device)

    def alternate():  # in a new thread, which has read nothing back yet
        for mode in (torch.inference_mode, torch.enable_grad):
            with mode():
                assert circuit.log_wmc(good, good).isfinite()
                with pytest.raises(weights.DataError):
                    circuit.log_wmc(good, good / 0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(alternate).result()


def test_opcheck(ptx_device):
    lists, form = flatten(next(circuit_evaluate.samples(Make(ptx_device))), ())
    arguments = lists["tensors"], lists["integers"], lists["reals"], form, "ptx"
    assert set(torch.library.opcheck(circuit_evaluate.operator, arguments).values()) == {"SUCCESS"}


def test_checkpoints_autocast_and_threads_give_the_same_bits(ptx_device):
    loss = hybrid.nn.SemanticLoss(circuits.exactly_one(9))
    logits = torch.randn(4, 9, device=ptx_device, requires_grad=True)

    def run(call):
        with hybrid.use("ptx"):
            out = call(logits)
        return [out, *torch.autograd.grad(out, logits)]

    expected = run(loss)
    assert_same_bits(run(lambda x: checkpoint(loss, x, use_reentrant=False)), expected)
    assert_same_bits(run(torch.autocast(ptx_device.type, torch.bfloat16)(loss)), expected)
    with ThreadPoolExecutor(2) as pool:
        for got in pool.map(run, [loss] * 2):
            assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["shared", "block", "grid"])
def test_a_graph_replays_on_new_weights(variant, device):
    loss = hybrid.nn.SemanticLoss(circuits.exactly_one(300).to(device))
    logits, graph = torch.randn(33, 300, device=device, requires_grad=True), torch.cuda.CUDAGraph()

    def step(leaf):
        with hybrid.use(f"ptx:{variant}"):
            out = loss(leaf)
        return [out.detach(), *torch.autograd.grad(out, leaf)]

    with torch.cuda.graph(graph):
        captured = step(logits)
    for _ in range(2):
        logits.detach().normal_()
        graph.replay()
        assert_same_bits(captured, step(logits.detach().requires_grad_()))
