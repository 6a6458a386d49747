import functools
import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hybrid import circuits, weights
from hybrid.circuits import categorical, categoricals, exactly_one, variable
from hybrid.circuits.compiling import paths


def truth_of(circuit, rows):
    return circuit.log_wmc(rows.double().log(), (~rows).double().log()).exp().round().bool()


def counts_of(circuit):
    zeros = torch.zeros(circuit.num_vars, dtype=torch.float64)
    return circuit.log_wmc(zeros, zeros).exp().round().tolist()


def random_parts(rng, rows):
    """A false formula of all categoricals, random ones with their truth tables, and that of the constraints."""
    sizes = rng.choice([(1, 2, 6), (3, 3, 3), (5, 1, 3), (2, 5, 2)])
    members = *categoricals(sizes[:2]), categorical(sizes[2], first=sum(sizes[:2]) + 2)
    parts = [(variable(v + 1), rows[:, v]) for v in range(10)]
    parts += [(each == value, rows[:, v - 1]) for each in members for value, v in enumerate(each.variables)]
    for _ in range(12):
        chosen = [rng.choice(parts[-4:]), *rng.sample(parts, 2)]
        if join := rng.choice([operator.and_, operator.or_, operator.xor, None]):
            formula, truth = map(join, *chosen[:2])
        else:
            formula, truth = exactly_one(each for each, _ in chosen), sum(each for _, each in chosen) == 1
        parts.append((~formula, ~truth) if rng.random() < 0.3 else (formula, truth))
    never = members[0].isin([]) | members[2].isin([])
    valid = torch.stack([rows[:, [v - 1 for v in each.variables]].sum(1) == 1 for each in members]).all(0)
    return never, parts[-4:], valid


def test_random_roots_and_queries_match_their_truth_tables():
    rng, rows = random.Random(0), torch.cartesian_prod(*[torch.tensor([False, True])] * 10)
    for _ in range(40):
        never, parts, valid = random_parts(rng, rows)
        circuit = circuits.compile([True, never, *(formula for formula, _ in parts)])
        expected = torch.stack([valid, valid & False, *(truth & valid for _, truth in parts)], 1)
        assert torch.equal(truth_of(circuit, rows), expected) and counts_of(circuit) == expected.sum(0).tolist()
        for formula, truth in parts:
            held = torch.zeros(len(rows))
            for query in formula.disjoint_queries():
                held += (rows[:, [abs(each) - 1 for each in query]] == torch.tensor(query).gt(0)).all(1)
            assert held.max() <= 1 and torch.equal(held.bool()[valid], truth[valid])


def test_the_199_sums_are_right_small_and_shallow():
    a, b, c, d = digits = categoricals([10] * 4)
    sums = [False] * 199
    for i, j, k, m in itertools.product(range(10), repeat=4):
        sums[10 * i + j + 10 * k + m] |= (a == i) & (b == j) & (c == k) & (d == m)
    circuit = circuits.compile(sums)
    assert circuit._layout.value_levels <= 8 and circuit._layout.value_nodes < 1000

    logits = torch.randn(3, 4, 10, dtype=torch.float64, requires_grad=True)
    table = circuits.table({digits: (p := logits.softmax(-1))})
    found = circuit.log_wmc(table.log_true, table.log_false)
    joint = torch.einsum("ni,nj,nk,nm->nijkm", *p.unbind(1)).flatten(1)
    expected = (
        joint.new_zeros(3, 199).index_add(1, (torch.arange(100)[:, None] + torch.arange(100)).flatten(), joint).log()
    )
    assert_close(found, expected)
    slopes = [torch.autograd.grad(each, logits, expected.detach(), retain_graph=True) for each in (found, expected)]
    assert_close(*slopes)


def test_the_constraint_survives_negation_and_covers_what_was_made_together():
    colour, _, size = categoricals([["red", "green", "blue"], 5, range(1, 5)])
    assert counts_of((colour != "red").compile()) == 2 * 5 * 4
    assert counts_of(circuits.compile([~size.isin([1, 2, 4]), variable(13), colour == size])) == [30, 60, 0]
    a, b = categoricals([3, 4])
    assert counts_of(circuits.compile([a == b, a != b, np.int64(1) == a, a == torch.tensor(1)])) == [3, 9, 4, 4]
    assert counts_of(pickle.loads(pickle.dumps((a == 1) | (b == 1))).compile()) == 6


def test_depth_is_logarithmic_in_forced_literals_values_and_categoricals():
    run = functools.reduce(operator.and_, [~variable(v) for v in range(1, 1001)]).compile()
    wide, many = (categorical(1000) != 7).compile(), (categoricals([2] * 500)[123] == 1).compile()
    assert [counts_of(run), counts_of(wide), math.log2(counts_of(many))] == [1, 999, pytest.approx(499)]
    assert max(each._layout.value_levels for each in (run, wide, many)) <= 13


def test_a_table_broadcasts_and_has_finite_gradients_at_0(device):
    die, rain = categorical(3, first=2), variable(1)
    p = torch.tensor([[0.0, 0.25, 0.75], [0.5, 0.5, 0.0]], device=device, requires_grad=True)
    table = circuits.table({die: p, rain: 0.2})
    assert table.log_true.dtype == torch.float32
    circuit = (rain | (die == 1)).compile().to(device)
    found = circuit.log_wmc(table.log_true, table.log_false).exp()
    assert_close(found, 0.2 + 0.8 * p[:, 1])
    assert torch.autograd.grad(found.sum(), p)[0].isfinite().all()


def test_a_formula_as_a_query():
    a, b, c = dice = categoricals([6] * 3)
    circuit, table = (a != b).compile(), circuits.table({dice: [[1 / 6] * 6] * 3})
    any_six = (a == 5) | (b == 5) | (c == 5)
    assert len(any_six.disjoint_queries()) == 3
    for query, expected in [(any_six, 1 - 20 / 30 * 5 / 6), (a == b, 0), (a.isin(range(6)), 1), (c.isin([]), 0)]:
        assert circuit.probability(table, query).item() == pytest.approx(expected)
    table = weights.build(3, [1, 2, 3], [0.5, 0.2, 0.5], evidence=[-3])
    assert exactly_one(3).probability(table, variable(2) | variable(3)).item() == pytest.approx(0.2)


def test_a_query_of_too_many_cases_is_refused(monkeypatch):
    with pytest.raises(circuits.CircuitError, match="over 16384 cases"):
        functools.reduce(operator.xor, map(variable, range(1, 60))).disjoint_queries()
    monkeypatch.setattr(paths, "MAX_LITERALS", 99)
    with pytest.raises(circuits.CircuitError, match="over 99 literals"):
        functools.reduce(operator.or_, map(variable, range(1, 11))).disjoint_queries()


def test_mistakes_are_named():
    a, b = categoricals([3, 4])
    for mistake, error, cause in [
        (lambda: a == 3, ValueError, r"3 is not a value of Categorical\(range\(0, 3\), first=1\)"),
        (lambda: a == 1 & b == 2, TypeError, "unsupported operand"),
        (lambda: a or b, TypeError, "no truth value"),
        (lambda: ((a == 0) & (categorical(3) == 0)).compile(), ValueError, "two categoricals share variable 1"),
        (lambda: (a == 0).compile(3), ValueError, "has variable 7, but num_vars is 3"),
        (lambda: categorical(0), ValueError, "from 1 to 32768 values, not 0"),
        (lambda: categorical(10**9), ValueError, "from 1 to 32768 values"),
        (lambda: categorical(2.0), TypeError, "must be an integer"),
        (lambda: categorical(["x", "x"]), ValueError, "must differ"),
        (lambda: categorical({"x", "y"}), TypeError, "no order"),
        (lambda: categorical(2, first=0), ValueError, "numbered from 1"),
        (lambda: categoricals(4), TypeError, "an item for each"),
        (lambda: circuits.table({a: [0.5, 0.5]}), ValueError, r"shape \[..., 3\], not \[2\]"),
        (lambda: circuits.table({(a, b): torch.ones(2, 3)}), ValueError, "one size"),
        (lambda: circuits.table({a: [2.0, -1.0, 0.0]}), weights.DataError, "is 2.0"),
        (lambda: circuits.table({a: [1, 0, 0], variable(2): 0.5}), weights.DataError, "twice"),
        (lambda: circuits.table({a == 1: 0.5}), TypeError, "a key must be"),
        (lambda: circuits.table(torch.ones(3)), TypeError, "must be a dict"),
    ]:
        with pytest.raises(error, match=cause):
            mistake()
