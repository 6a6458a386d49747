import functools
import math
import operator
import random

import pytest
import torch

from hybrid import circuits
from hybrid.circuits import variable
from hybrid.circuits.compiling import diagram
from tests.circuits.test_loading import log_count


def test_an_or_counts_each_model_once():
    either = variable(1) | variable(2)
    assert math.exp(log_count(either.compile())) == pytest.approx(3)
    assert math.exp(log_count(either.compile(num_vars=4))) == pytest.approx(12)


def test_random_formulas_match_their_truth_tables():
    rng = random.Random(0)
    rows = torch.cartesian_prod(*[torch.tensor([False, True])] * 5)
    for _ in range(150):
        parts = [(variable(v + 1), rows[:, v]) for v in range(5)]
        for _ in range(rng.randint(0, 16)):
            join = rng.choice([operator.and_, operator.or_, operator.xor])
            pair = rng.sample([rng.choice(parts[-3:]), rng.choice([*parts, (True, True), (False, False)])], 2)
            formula, truth = map(join, *pair)
            parts.append((~formula, ~truth) if rng.random() < 0.3 else (formula, truth))
        formula, truth = parts[-1]
        circuit = formula.compile(5)
        assert circuit.log_wmc(rows.double().log(), (~rows).double().log()).exp().tolist() == truth.tolist()
        assert math.exp(log_count(circuit)) == pytest.approx(truth.sum().item())


@pytest.mark.parametrize("step", [1, -1])
def test_a_formula_deeper_than_the_recursion_limit(step, monkeypatch):
    n = 1100
    monkeypatch.setattr(diagram, "MAX_STEPS", 30 * n)  # far below n^2 / 2
    parity = functools.reduce(operator.xor, map(variable, range(1, n + 1)[::step]))
    assert log_count(parity.compile()) == pytest.approx((n - 1) * math.log(2), rel=1e-12)


def test_shared_parts_are_compiled_once():
    formula = variable(1) | variable(2)
    for _ in range(2000):
        formula = formula & formula
    assert math.exp(log_count(formula.compile())) == pytest.approx(3)


def test_mistakes_are_named(monkeypatch):
    a, b = variable(1), variable(2)
    for mistake, error, cause in [
        (lambda: a or b, TypeError, "no truth value"),
        (lambda: a & (a == b), TypeError, "cannot be compared"),
        (lambda: a & (a != b), TypeError, "cannot be compared"),
        (lambda: a & 2, TypeError, "unsupported operand"),
        (lambda: variable(0), ValueError, "numbered from 1"),
        (lambda: variable(-1), ValueError, "numbered from 1"),
        (lambda: variable(1.0), TypeError, "must be an integer"),
        (lambda: b.compile(1), ValueError, "has variable 2, but num_vars is 1"),
    ]:
        with pytest.raises(error, match=cause):
            mistake()
    monkeypatch.setattr(diagram, "MAX_STEPS", 1)
    with pytest.raises(circuits.CircuitError, match="over 1 steps"):
        (a ^ b).compile()
