import functools
import operator
import pickle
import random
import re
from pathlib import Path

import pytest
import torch

from hybrid import circuits
from hybrid.circuits import exactly_one, variable
from tests.circuits.test_categories import counts_of, truth_of


@pytest.fixture
def manager():
    return pytest.importorskip("pysdd.sdd").SddManager(var_count=6)


def test_lists_mappings_and_single_items():
    a, b = variable(1), variable(2)
    named = circuits.compile({"either": a | b, 7: a & b, "always": True, "never": False})
    assert named.root_names == ["either", "7", "always", "never"] and counts_of(named) == [3, 1, 4, 0]
    assert counts_of(circuits.compile(each for each in [a])) == [1] and counts_of(circuits.compile(a, 3)) == 4
    assert counts_of(circuits.compile(True)) == 1 and counts_of(circuits.compile([False, True], 2)) == [0, 4]


def test_roots_share_their_nodes():
    parity = functools.reduce(operator.xor, map(variable, range(1, 41)))
    both = circuits.compile([parity, ~parity, parity])
    assert counts_of(both) == [2**39] * 3 and both._layout.value_nodes <= parity.compile()._layout.value_nodes + 4


def test_pysdds_nodes_and_circuits_give_what_formulas_give(manager):
    rng, rows = random.Random(0), torch.cartesian_prod(*[torch.tensor([False, True])] * 6)
    parts = [
        (manager.true(), True),
        (manager.false(), False),
        *((manager.literal(v), variable(v)) for v in range(1, 7)),
    ]
    for _ in range(40):
        node, formula = map(rng.choice([operator.and_, operator.or_]), rng.choice(parts[2:]), rng.choice(parts))
        parts.append((~node, ~formula))
    nodes, formulas = zip(*parts, strict=True)
    expected, compiled = truth_of(circuits.compile(formulas), rows), circuits.compile(nodes)
    assert counts_of(compiled) == [node.global_model_count() for node in nodes]
    assert torch.equal(truth_of(compiled, rows), expected)
    assert torch.equal(truth_of(circuits.compile([circuits.compile(node) for node in nodes]), rows), expected)


def test_nodes_of_two_managers_beside_formulas_and_categoricals(manager):
    other = type(manager)(var_count=2)
    nodes = [manager.literal(1) | manager.literal(2), other.literal(1) & other.literal(2)]
    assert counts_of(circuits.compile([nodes[0], variable(7), nodes[1]])) == [96, 64, 32]
    assert counts_of(circuits.compile([nodes[0], circuits.categorical(3) == 0, nodes[1]])) == [16, 8, 0]
    with pytest.raises(circuits.CircuitError, match="out of range"):
        circuits.compile(nodes, 1)


def test_an_sdd_deeper_than_the_recursion_limit(manager):
    from pysdd.sdd import Vtree

    deep = type(manager).from_vtree(Vtree(var_count=1100, vtree_type="right"))
    node = functools.reduce(operator.and_, map(deep.literal, range(1100, 0, -1)))
    assert counts_of(circuits.compile(node)) == 1


def test_exactly_one_is_a_circuit_and_composes():
    one, first = exactly_one(3), variable(1)
    assert isinstance(one, circuits.Circuit) and counts_of(one) == 3
    formulas = [one & first, first & one, ~one, one ^ exactly_one(2), True & pickle.loads(pickle.dumps(one))]
    assert counts_of(circuits.compile([*formulas, one.to("cpu") | first, one])) == [1, 1, 5, 3, 3, 6, 3]
    nested = exactly_one([exactly_one([first, variable(2)]), variable(3)])
    assert counts_of(circuits.compile([exactly_one([]), exactly_one([first, first, True]), nested])) == [0, 4, 4]


def test_a_choice_that_every_root_requires_is_shallow():
    circuit = circuits.compile([exactly_one(1000) & ~variable(1), variable(1001) & exactly_one(1000)])
    assert counts_of(circuit) == [1998, 1000] and circuit._layout.value_levels <= 13


def test_choices_that_overlap_or_are_not_required_match_their_truth_tables():
    rng, rows = random.Random(0), torch.cartesian_prod(*[torch.tensor([False, True])] * 7)

    def choice():
        columns = rng.choice([[0, 1, 2], [2, 1, 0], [2, 3], [3, 4, 5, 6], [6], [0, 2], [4, 4, 5]])
        return exactly_one(variable(each + 1) for each in columns), rows[:, columns].sum(1) == 1

    for _ in range(60):
        shared, joins = tuple(map(operator.and_, choice(), choice())), [operator.and_, operator.and_, operator.xor]
        formulas, truths = zip(*(map(rng.choice(joins), shared, choice()) for _ in range(2)), strict=True)
        assert torch.equal(truth_of(circuits.compile(formulas, 7), rows), torch.stack(truths, 1))


def test_a_circuit_that_omits_most_variables_joins_a_formula():
    sparse = (variable(2) ^ variable(9000)).compile()
    assert (sparse & variable(2)).disjoint_queries() == [[2, -9000]]


def test_mistakes_are_named():
    a = variable(1)
    for mistake, error, cause in [
        (lambda: circuits.compile([]), ValueError, "is empty"),
        (lambda: circuits.compile({}), ValueError, "is empty"),
        (lambda: circuits.compile([a, 1]), TypeError, "root 1 must be a Formula, .* not int"),
        (lambda: circuits.compile("model.cnf"), TypeError, "not str"),
        (lambda: circuits.compile({a}), TypeError, "no order"),
        (lambda: circuits.compile({1: a, "1": a}), ValueError, "a name of its own"),
        (lambda: circuits.compile([a], 0), ValueError, "has variable 1, but num_vars is 0"),
        (lambda: a & circuits.compile([a, a]), ValueError, "list of roots"),
        (lambda: exactly_one([1, 2]), TypeError, "formulas such as variable"),
    ]:
        with pytest.raises(error, match=cause):
            mistake()


def test_the_examples_in_the_docs_run():
    pytest.importorskip("pysdd")
    names = {}
    for example in re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/formulas.md").read_text()):
        exec(example, names)
    assert names["loss"].isfinite()
