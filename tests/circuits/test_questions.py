"""Plain weights, samples, entropy, gradients of marginals and several roots, against enumeration."""

import itertools
import math
import pickle
import random

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from hybrid import circuits, weights
from hybrid.circuits import layout
from hybrid.circuits.graph import Graph
from hybrid.circuits.queries import launches
from tests.circuits.formulas import X1_OR_X2, as_d4, decisions, model_weights, random_models

CLOSE = {"rtol": 1e-10, "atol": 1e-12}


def of_models(roots, n, device):
    """A circuit with a root for each set of models."""
    graph = Graph(n)

    def literals(model):
        return [graph.literal(v if value else -v, 0) for v, value in enumerate(model, 1)]

    nodes = [graph.disjoin([literals(model) for model in sorted(models)], 0) for models in roots]
    return circuits.Circuit(layout.lay_out(graph, nodes)).to(device)


def some_models(rng, n):
    return next(found for _ in range(100) if len(found := random_models(rng, n)) > 1)


def gradient(result, tables, factors):
    return torch.autograd.grad((result * factors.to(result.device)).sum(), tables, retain_graph=True)[0].cpu()


def assert_same_function(found, expected, on_device, tables):
    assert_close(found.cpu(), expected, **CLOSE)
    factors = torch.randn(expected.shape, dtype=torch.float64)
    assert_close(gradient(found, on_device, factors), gradient(expected, tables, factors), **CLOSE)


def test_random_formulas_agree_with_enumeration(load_text, on, monkeypatch):
    rng = random.Random(1)
    for _ in range(12):
        monkeypatch.setattr(layout, "MOST_ABSENT", rng.choice([0, 9]))
        n = rng.randint(2, 6)
        found = some_models(rng, n)
        circuit = load_text(as_d4(decisions(rng, found, n), n), n).to(on)
        tables = (torch.randn(2, 4, n, dtype=torch.float64) * torch.tensor([0, 1, 1, 5])[:, None]).requires_grad_()
        on_device = tables.detach().to(on).requires_grad_()
        models, each = model_weights(found, *tables)
        shares = each.softmax(-1)
        assert_same_function(circuit.marginals(*on_device), shares @ models.double(), on_device, tables)
        assert_same_function(circuit.entropy(*on_device), -(shares * each.log_softmax(-1)).sum(-1), on_device, tables)
        plain = torch.where(models, tables[0, :, None], tables[1, :, None]).prod(-1).sum(-1)
        assert_same_function(circuit.wmc(*on_device), plain, on_device, tables)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_several_roots_answer_as_each_alone(dtype, on, monkeypatch):
    monkeypatch.setattr(launches, "LEAST_PAIRED_TERMS", 0)
    rng, n = random.Random(2), 5
    roots = [some_models(rng, n) for _ in range(3)]
    roots += [roots[0], list(itertools.product([False, True], repeat=n))]
    circuit = of_models(roots, n, on)
    tables = torch.randn(2, 2, 3, n, dtype=torch.float64) * torch.tensor([1, 3, 400])[:, None]
    tables = tables.to(dtype).double().requires_grad_()
    on_device = tables.detach().to(on, dtype).requires_grad_()
    enumerated = [model_weights(found, *tables.flatten(1, 2)) for found in roots]

    def check(found, answer):
        expected = torch.stack([answer(*each) for each in enumerated], 1).unflatten(0, (2, 3))
        close = CLOSE if dtype == torch.float64 else {"rtol": 1e-5, "atol": 1e-5}
        assert_close(found.cpu().double(), expected, **close)
        factors = torch.randn(expected.shape, dtype=torch.float64)
        assert_close(gradient(found, on_device, factors).double(), gradient(expected, tables, factors), **close)

    assert circuit.num_roots == 5
    check(circuit.log_wmc(*on_device), lambda models, each: each.logsumexp(-1))
    check(circuit.mpe(*on_device)[0], lambda models, each: each.amax(-1))
    check(circuit.marginals(*on_device), lambda models, each: each.softmax(-1) @ models.double())
    check(circuit.entropy(*on_device), lambda models, each: -(each.softmax(-1) * each.log_softmax(-1)).sum(-1))
    table = weights.WeightTable(*on_device)
    check(circuit.probability(table, [2]), lambda models, each: each.softmax(-1) @ models[:, 1].double())
    drawn = circuit.sample(*on_device, 3)
    assert drawn.shape == (3, 2, 3, 5, n)
    for root, found in enumerate(roots):
        assert set(map(tuple, drawn[..., root, :].reshape(-1, n).tolist())) <= set(found)


def test_an_impossible_root_passes_no_gradient(on):
    circuit = of_models([{(True, False)}, set(), {(False, False)}], 2, on)
    true = torch.tensor([-math.inf, 0.5], dtype=torch.float64, device=on, requires_grad=True)
    false = torch.zeros_like(true).requires_grad_()
    totals = circuit.log_wmc(true, false)
    assert totals.tolist() == [-math.inf, -math.inf, 0]
    found = torch.autograd.grad(totals, [true, false], true.new_tensor([math.nan, math.inf, -2]))
    assert [each.tolist() for each in found] == [[0, 0], [-2, -2]]
    with pytest.raises(weights.DataError, match="evidence for root 0 is impossible"):
        circuit.marginals(true, false)
    assert torch.autograd.gradcheck(circuit.wmc, [true.detach().exp().requires_grad_(), false])


def test_negative_weights_and_the_slope_at_zero(load_text, on):
    circuit = load_text(X1_OR_X2).to(on)
    ones = torch.ones(2, dtype=torch.float64, device=on)
    assert circuit.wmc(ones, ones).item() == 3
    assert circuit.wmc(ones.new_tensor([-0.5, 1]), ones.new_tensor([2, 1])).item() == 1
    for start, slopes in (([0, 0.4], [0.6, 1]), ([1, 0.4], [0.6, 0])):
        p = ones.new_tensor(start).requires_grad_()
        assert torch.autograd.grad(circuit.wmc(p, 1 - p), p)[0].tolist() == pytest.approx(slopes, abs=1e-15)


def test_only_the_result_of_plain_weights_can_overflow(load_text, on):
    circuit = load_text("nnf 5 4 4\nL 1\nL 2\nL 3\nL 4\nA 4 0 1 2 3").to(on)
    for order in set(itertools.permutations([1e300, 1e300, 1e-300, 1e-300])):
        true = torch.tensor(order, dtype=torch.float64, device=on)
        assert circuit.wmc(true, true).item() == pytest.approx(1, rel=1e-15)
    with pytest.raises(weights.DataError, match=r"overflows torch\.float64: use log_wmc"):
        circuit.wmc(true.clamp_min(1), true)
    with pytest.raises(weights.DataError, match=r"^false\[0\] is -inf, but a weight must be finite$"):
        circuit.wmc(true, torch.full_like(true, -math.inf))


def test_second_derivatives_are_right_or_raise(load_text, on):
    circuit = load_text(X1_OR_X2, 3).to(on)
    tables = [torch.randn(3, dtype=torch.float64, device=on, requires_grad=True) for _ in "tf"]
    assert torch.autograd.gradgradcheck(circuit.log_wmc, tables)
    for question in (circuit.marginals, circuit.wmc, of_models([{(True,) * 3}], 3, on).log_wmc):
        first = torch.autograd.grad(question(*tables).sum(), tables, create_graph=True)[0]
        with pytest.raises(NotImplementedError, match="no second derivative"):
            (first + tables[0]).sum().backward()


def test_entropy_with_evidence(load_text, on):
    circuit = load_text(X1_OR_X2).to(on)
    p = torch.tensor([0.3, 0.6], dtype=torch.float64, requires_grad=True)
    table = weights.build(2, [1, 2], p, evidence=[[1, 0], [-1, 0], [-1, -2]]).to(on)
    found = circuit.entropy(table.log_true, table.log_false, validate=False)
    assert found[:2].tolist() == pytest.approx([-0.6 * math.log(0.6) - 0.4 * math.log(0.4), 0], abs=1e-15)
    assert found[2].isnan()
    assert torch.autograd.grad(found[:2].sum(), p)[0].tolist() == pytest.approx([0, math.log(0.4 / 0.6)], abs=1e-14)
    with pytest.raises(weights.DataError, match=r"row \[2\] is impossible"):
        circuit.entropy(table.log_true, table.log_false)


def test_samples_follow_the_weights(load_text, on, monkeypatch):
    monkeypatch.setattr(layout, "MOST_ABSENT", 0)
    rng, n, draws = random.Random(5), 5, 4000
    found = next(found for _ in range(100) if 17 < len(found := random_models(rng, n)) < 30)
    tables = torch.randn(2, 2, n + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 3 - 900
    deep = load_text(as_d4(decisions(rng, found, n), n), n + 1).to(on)
    found = [(*model, free) for model in found for free in (False, True)]
    models, each = model_weights(found, *tables)
    flat = of_models([found], n + 1, on)  # its root is a sum of more terms than one node takes
    for circuit in (flat, deep):
        drawn = circuit.sample(*tables.to(on), draws, generator=torch.Generator().manual_seed(0))
        matches = (drawn.cpu().view(draws, 2, 1, n + 1) == models).all(-1)
        assert matches.any(-1).all()
        for counts, shares in zip(matches.sum(0), each.softmax(-1), strict=True):
            assert chisquare(counts, shares * draws).pvalue > 1e-3
        last = drawn.cpu().view(draws, 2, n + 1)[..., -1].double()
        neighbours = torch.stack([last[:-64, 0], last[1:-63, 0], last[64:, 0], last[:-64, 1]])
        assert (neighbours.corrcoef() - torch.eye(4)).abs().max() < 4 / math.sqrt(draws)


def test_samples_repeat_with_the_seed_and_obey_evidence(load_text, on):
    circuit, table = load_text(X1_OR_X2, 9).to(on), weights.build(9, evidence=[[-1, 3], [-1, -2]]).to(on, torch.float32)

    def draw(n, seed):
        torch.manual_seed(seed)
        return circuit.sample(table.log_true, table.log_false, n, validate=False)

    assert torch.equal(draw(70, 0), draw(70, 0)) and not torch.equal(draw(70, 0), draw(70, 1))
    assert draw(70, 0)[:, 0, :3].unique(dim=0).tolist() == [[False, True, True]]
    assert not draw(70, 0)[:, 1].any() and draw(0, 0).shape == (0, 2, 9)
    with pytest.raises(weights.DataError, match=r"row \[1\] is impossible"):
        circuit.sample(table.log_true, table.log_false, 1)
    with pytest.raises(ValueError, match="n must be"):
        circuit.sample(table.log_true, table.log_false, -1)


def test_a_pickle_keeps_roots_and_names_and_refuses_a_later_version():
    circuit = of_models([{(True, False)}, {(False, False)}], 2, "cpu")
    circuit.names, circuit.root_names = ["a", "b"], ["f", "g"]
    loaded, tables = pickle.loads(pickle.dumps(circuit)).to("cpu"), torch.rand(2, 2)
    assert (loaded.names, loaded.root_names) == (["a", "b"], ["f", "g"])
    assert torch.equal(loaded.wmc(*tables), circuit.wmc(*tables))
    with pytest.raises(circuits.CircuitError, match="newer hybrid"):
        loaded._layout.__setstate__({"version": 3})
