import math
import random

import pytest
import torch
from torch.testing import assert_close

from hybrid import circuits, weights
from hybrid.circuits import layout
from hybrid.circuits.queries import reference, shapes, validation
from tests.circuits.formulas import WRITERS, X1_OR_X2, as_d4, decisions, model_weights, random_models

EXACT = {"rtol": 1e-12, "atol": 1e-12}
RELATIVE = {"rtol": 1e-11, "atol": 0}


def table_of(probs, device="cpu", **options):
    return weights.build(len(probs), leaf_vars=list(range(1, len(probs) + 1)), leaf_probs=probs, **options).to(device)


def count(circuit):
    ones = torch.zeros(circuit.num_vars, dtype=torch.float64, device=circuit.device)
    return circuit.log_wmc(ones, ones).exp().item()


@pytest.mark.parametrize("write", WRITERS)
def test_random_formulas_agree_with_enumeration(write, load_text, on, monkeypatch):
    rng, device = random.Random(0), on
    for _ in range(30):
        monkeypatch.setattr(layout, "MOST_ABSENT", rng.choice([0, 9]))
        monkeypatch.setattr(layout, "MOST_TERMS", rng.choice([2, 16]))
        n = rng.randint(1, 7)
        found = random_models(rng, n)
        circuit = load_text(write(decisions(rng, found, n), n), n).to(device)
        tables = torch.randn(2, 8, n, dtype=torch.float64) * torch.tensor([0, 1, 1, 1, 1, 3, 30, 30])[:, None]
        tables[:, 2:][torch.rand(2, 6, n) < 0.15] = -math.inf
        models, each = model_weights(found, *tables)
        total = each.logsumexp(-1)
        possible = total.isfinite()
        shares = each.softmax(-1).nan_to_num(0)

        on_device = tables.to(device).requires_grad_()
        result = circuit.log_wmc(*on_device)
        assert_close(result.cpu(), total, **EXACT)
        (gradient,) = torch.autograd.grad(result.sum(), on_device)
        assert_close(gradient.cpu(), torch.stack([shares @ models.double(), shares @ (~models).double()]), **RELATIVE)

        best, assignment = (part.cpu() for part in circuit.mpe(*on_device))
        assert_close(best, each.amax(-1) if found else total, **EXACT)
        assert_close(torch.where(assignment, *tables).sum(-1)[possible], best[possible], **EXACT)
        assert all(tuple(row) in found for row in assignment[possible].tolist())
        assert not assignment[~possible].any()

        table = weights.WeightTable(*tables[:, possible].detach().to(device))
        marginals = circuit.marginals(table.log_true, table.log_false)
        assert_close(marginals.cpu(), shares[possible] @ models.double(), **RELATIVE)
        queries = torch.randint(-n, n + 1, (5, 1, 2))
        holds = ((models[:, queries.abs() - 1] == (queries > 0)) | (queries == 0)).all(-1)[..., 0]
        answers = circuit.probability(table, queries.to(device))
        assert_close(answers.cpu(), (shares[possible] @ holds.double()).T, **RELATIVE)


def test_gradcheck(load_text, on):
    rng, device = random.Random(3), on
    models = next(found for _ in range(100) if 5 < len(found := random_models(rng, 5)) < 20)
    circuit = load_text(as_d4(decisions(rng, models, 5), 5), 6).to(device)
    tables = [torch.randn(2, 6, dtype=torch.float64, device=device, requires_grad=True) for _ in "tf"]
    assert torch.autograd.gradcheck(circuit.log_wmc, tables)
    assert torch.autograd.gradcheck(lambda *both: circuit.mpe(*both)[0], tables)
    queries = [[[1, -6]], [[-2, 0]], [[3, 4]]]
    assert torch.autograd.gradcheck(lambda *both: circuit.probability(weights.WeightTable(*both), queries), tables)


@pytest.mark.parametrize(
    ("text", "models"),
    [(X1_OR_X2, 3), ("nnf 0 0 3", 8), ("nnf 1 0 3\nA 0", 8), ("nnf 1 0 4\nL -2", 8), ("nnf 1 0 3\nO 0 0", 0)],
)
def test_counts_are_over_every_variable(text, models, load_text, on):
    assert count(load_text(text).to(on)) == pytest.approx(models, abs=1e-12)


def test_no_variables(load_text, on):
    circuit, empty = load_text("t 1 0").to(on), torch.zeros(2, 0, device=on)
    assert circuit.log_wmc(empty, empty).tolist() == [0, 0]
    assert circuit.marginals(empty, empty).shape == circuit.mpe(empty, empty)[1].shape == (2, 0)


@pytest.mark.parametrize(("probs", "expected"), [([1, 0], [1, 0]), ([0, 1], [0, 1]), ([0, 0], [0, 0])])
def test_certain_probabilities_have_finite_gradients(probs, expected, load_text, on):
    p = torch.tensor(probs, dtype=torch.float64, requires_grad=True)
    table = table_of(p, on)
    result = load_text(X1_OR_X2).to(on).log_wmc(table.log_true, table.log_false)
    by_p, by_log_true = torch.autograd.grad(result, [p, table.log_true])
    assert result.item() == (0 if any(probs) else -math.inf)
    assert by_p.isfinite().all()
    assert by_log_true.tolist() == expected


def test_a_query_against_the_evidence_has_probability_zero(load_text, on):
    p = torch.tensor([0.3, 0.6, 0.5], dtype=torch.float64, requires_grad=True)
    answers = load_text(X1_OR_X2, 3).to(on).probability(table_of(p, on, evidence=[-1, 3]), [[1], [-3], [2]])
    assert answers.tolist() == [0, 0, 1]
    assert_close(torch.autograd.grad(answers.sum(), p)[0], torch.zeros_like(p), **EXACT)


@pytest.mark.parametrize("small", [5e-9, 1e-30])
def test_small_marginals_survive_in_float32(small, load_text, on):
    # x2, or neither: x1 can be true only on the branch that does not mention it.
    circuit = load_text("nnf 5 4 2\nL 2\nL -2\nL -1\nA 2 1 2\nO 2 2 0 3").to(on)
    table = table_of([0.5, small], on, dtype=torch.float32)
    marginals = circuit.marginals(table.log_true, table.log_false)
    assert_close(marginals.cpu(), torch.tensor([small, 2 * small]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("observations", [60, 2000, 5000])
def test_unlikely_evidence_is_not_impossible(observations, load_text, on):
    n = observations + 2
    table = table_of([0.51] * n, on, evidence=list(range(3, n + 1)))
    circuit, either = load_text(X1_OR_X2, n).to(on), 1 - 0.49**2
    assert circuit.probability(table, [1]).item() == pytest.approx(0.51 / either, rel=1e-11)
    expected = math.log(either) + observations * math.log(0.51)
    assert circuit.log_wmc(table.log_true, table.log_false).item() == pytest.approx(expected, rel=1e-12)


def test_a_repeated_query_variable_leaves_the_table_alone(load_text):
    table = table_of([0.5, 0.5])
    assert load_text(X1_OR_X2).probability(table, [1, 1]).item() == pytest.approx(2 / 3)
    assert load_text(X1_OR_X2).probability(table, [1, -1]).item() == 0
    assert torch.equal(table.log_true, table_of([0.5, 0.5]).log_true)
    assert torch.equal(table.log_false, table_of([0.5, 0.5]).log_false)


def test_impossible_evidence_is_an_error(load_text, on, either_check):
    circuit, table = load_text(X1_OR_X2).to(on), table_of([0.5, 0.5], on, evidence=[[1, 0], [-1, -2]])
    with pytest.raises(weights.DataError, match=r"evidence in row \[1\] is impossible"):
        circuit.probability(table, [1])
    with pytest.raises(weights.DataError, match="impossible"):
        circuit.marginals(table.log_true, table.log_false)
    assert circuit.probability(table, [1], validate=False).isnan().tolist() == [False, True]
    assert circuit.marginals(table.log_true, table.log_false, validate=False).isnan().sum(1).tolist() == [0, 2]


@pytest.fixture(params=[validation.LONG_CALL_TERMS, 0], ids=["short", "long"])
def either_check(request, monkeypatch):
    monkeypatch.setattr(validation, "LONG_CALL_TERMS", request.param)


@pytest.mark.parametrize("weight", [-1, math.inf, math.nan])
@pytest.mark.parametrize(("text", "column"), [("L 1", 0), ("L 1", 2), ("O 0 0", 1)])
def test_bad_weights_are_refused(weight, text, column, load_text, on, either_check):
    circuit, (true, false) = load_text(f"nnf 1 0 3\n{text}").to(on), torch.ones(2, 2, 3, device=on)
    false[1, column] = weight
    for method in (circuit.log_wmc, circuit.marginals, circuit.mpe):
        with pytest.raises(weights.DataError, match=rf"log_false\[1, {column}\] is .* not negative"):
            method(true.log(), false.log())
    assert circuit.log_wmc(true.log(), false.log(), validate=False).isnan().tolist() == [False, True]


def test_large_logs_are_refused_only_if_their_sum_overflows(load_text, on, either_check):
    circuit, logs = load_text(X1_OR_X2).to(on), torch.tensor([1e308, 0], dtype=torch.float64, device=on)
    assert circuit.log_wmc(logs, logs) == 1e308
    with pytest.raises(weights.DataError, match="too large"):
        circuit.log_wmc(logs[[0, 0]], logs[[0, 0]])


def test_bad_arguments_are_named(load_text):
    circuit, good = load_text(X1_OR_X2), torch.zeros(2)
    with pytest.raises(ValueError, match="has 3 variables, but the circuit has 2"):
        circuit.log_wmc(torch.zeros(3), torch.zeros(3))
    with pytest.raises(ValueError, match="the circuit is on meta"):
        circuit.to("meta").log_wmc(good, good)
    with pytest.raises(TypeError, match="log_true must be"):
        circuit.mpe(good.half(), good.half())
    with pytest.raises(TypeError, match="must be a WeightTable"):
        circuit.probability(good, [1])
    with pytest.raises(weights.DataError, match="literals"):
        circuit.probability(table_of([0.5, 0.5]), [3])


@pytest.mark.parametrize("batch", [(), (0,), (3, 0), (2, 5), (701,)])
def test_any_batch_in_chunks(batch, monkeypatch, on):
    monkeypatch.setattr(reference, "CHUNK_VALUES", 100)
    monkeypatch.setattr(shapes, "SCRATCH_BYTES", 1000)
    device = on
    circuit = circuits.exactly_one(3).to(device)
    true = torch.randn(3, *batch, device=device).movedim(0, -1).requires_grad_()
    false = torch.zeros((), device=device).expand_as(true)
    total = circuit.log_wmc(true, false)
    assert_close(total, true.logsumexp(-1))
    assert_close(torch.autograd.grad(total.sum(), true)[0], true.softmax(-1))
    assert_close(circuit.marginals(true, false), true.softmax(-1))
    assert_close(circuit.mpe(true, false)[0], true.amax(-1))


@pytest.mark.parametrize("n", [0, 1, 2, 7, 1000])
def test_exactly_one(n, on):
    assert count(circuits.exactly_one(n).to(on)) == pytest.approx(n, rel=1e-12)


def test_exactly_one_states_its_limit():
    with pytest.raises(ValueError, match="at most 32768"):
        circuits.exactly_one(2**15 + 1)
