import math

import numpy as np
import pytest
import torch

from hybrid.circuits import CircuitError
from tests.programs.generated import as_bif, as_uai, pgmpy_answers, pgmpy_network, random_network

SPRINKLER = """network "lawn" { property "note = a variable } here" ; }
variable rain { type discrete [ 2 ] { True, False }; } // the first state is the true one
variable level { type discrete [ 3 ] { 1, 2, >=3 }; property position = (1, 2) ; }
/* probability ( rain ) { table 0.5, 0.5; } */
probability ( rain ) { table 0.2, 0.8; }\t
probability ( level | rain ) {
  (False) 0.7, 0.2, 0.1;
  (True) 0.1, 0.3, 0.6;
}"""
PAIR = "BAYES 2 2 3 2  1 0  2 0 1  2 0.2 0.8  6 0.1 0.3 6e-1 0.7 0.2 0.1"


@pytest.fixture
def readwrite():
    return pytest.importorskip("pgmpy.readwrite")


def assert_agrees(program, factors, rows):
    answers = program.probabilities({name: [row.get(name) for row in rows] for name in rows[-1]})
    for index, row in enumerate(rows):
        expected = pgmpy_answers(factors, row)
        assert {name: answers[name][index].item() for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_agree_with_pgmpy(load, readwrite, on, seed):
    network = random_network(seed)
    factors = [table.to_factor() for table in pgmpy_network(*network).cpds]
    text, name = (as_uai(*network), "a.uai") if seed == 1 else (as_bif(*network), "a.bif")
    program = load(text, name, learn_tables=seed == 2).to(on)
    assert_agrees(program, factors, [{}, {"var_6": 0}, {"var_6": 0, "var_3": 1}])


def test_a_markov_network_agrees_with_pgmpy(load, readwrite, on):
    sizes, families = random_network(4, size=4)
    families.append(([0, 1, 2, 3], np.ones([*sizes, 2]) / 2))  # pgmpy loses a variable without neighbours
    sizes.append(2)
    text = as_uai(sizes, [(parents, np.ceil(7 * table)) for parents, table in families], "MARKOV")
    program, model = load(text, "a.uai").to(on), readwrite.UAIReader(string=text).get_model()
    assert_agrees(program, model.factors, [{}, {"var_4": 0}])
    assert program.log_likelihood({"var_4": 0}).exp().item() == pytest.approx(program.probabilities()["var_4=0"].item())


def test_uai_as_pgmpy_writes_it(load, readwrite):
    written = str(readwrite.UAIWriter(pgmpy_network(*random_network(0))))
    found, expected = (load(text, "a.uai").probabilities().tensor for text in (written, as_uai(*random_network(0))))
    torch.testing.assert_close(found.sort()[0], expected.sort()[0])  # it numbers the variables anew


@pytest.mark.usefixtures("readwrite")
def test_states_go_by_their_names(load):
    program = load(SPRINKLER, "no suffix")
    assert program.states == {"rain": ["True", "False"], "level": ["1", "2", ">=3"]}
    for rain in ([True, False], ["TRUE", "no"], torch.tensor([True, False]), torch.tensor([0, 1])):
        assert program.probabilities({"rain": rain})["level=>=3"].tolist() == pytest.approx([0.6, 0.1])
    for level in ([1, ">=3", None], ["1.0", ">=3", math.nan]):
        assert program.probabilities({"level": level})["rain=True"].tolist() == pytest.approx([1 / 29, 0.6, 0.2])
    assert program.probabilities({"level=1": False})["rain=True"] == pytest.approx(0.18 / 0.42)
    with pytest.raises(ValueError, match=r"level is 0\.0, not one of 1, 2, >=3"):
        program.probabilities({"level": 0})
    with pytest.raises(ValueError, match="did you mean 'rain'"):
        program.probabilities({"Rain": True})


def test_a_networks_tables_can_be_learnt(load):
    program, prior = load(PAIR, "a.uai", learn_tables=True, queries=["var_0"]), ("var_0=0", "var_0=1")
    assert program.queries == [*prior] and program.facts["var_1=2|var_0=0"] == pytest.approx(0.6)
    p = torch.tensor(0.0, dtype=torch.float64, requires_grad=True)
    posterior = program.probabilities({"var_1": 2}, {prior: torch.stack([p, 1 - p])})["var_0=0"]
    assert torch.autograd.grad(posterior, p)[0] == pytest.approx(6)
    with pytest.raises(ValueError, match=r"sum to 1\.1, not 1"):
        program.probabilities(probabilities={"var_0=0": 0.3})


def test_a_long_chain_has_a_small_circuit(load):
    step, length = np.array([[0.9, 0.1], [0.2, 0.8]]), 400
    program = load(as_uai([2] * length, [([], step[0]), *(([at], step) for at in range(length - 1))]), "a.uai")
    assert program.probabilities()[f"var_{length - 1}=0"] == pytest.approx(2 / 3, abs=1e-12)
    assert program._model.circuit._layout.value_nodes < 60 * length


def test_a_dense_network_is_refused_at_once(load):
    pairs = [f"2 {a} {b}" for a in range(30) for b in range(a)]
    with pytest.raises(CircuitError, match="too dense"):
        load(" ".join(["MARKOV 30", "2 " * 30, str(len(pairs)), *pairs, "4 1 2 2 1 " * len(pairs)]), "a.uai")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PAIR[:-4], "ends before the end of table 1"),
        (PAIR + " 7", "'7' follows the last table"),
        (PAIR.replace("0.8", "0.9"), "var_0 sum to 1.1"),
        (PAIR.replace("0.2 0.8", "-0.2 1.2"), "none negative"),
        (PAIR.replace("2 0 1", "2 0 2"), "variables from 0 to 1"),
        ("BAYES 2 2 2 2 2 1 0 2 0 1" + " 4 .5 .5 .5 .5" * 2, "has a cycle"),
        (SPRINKLER[:-2], "expected a whole"),
        (SPRINKLER.replace("(True) 0.1, 0.3, 0.6;", ""), r"level\|rain=True sum to 0"),
        (SPRINKLER.replace("(True)", "default"), "default row"),
        (SPRINKLER.replace("(True)", "(Ture)"), "misspelt"),
        (SPRINKLER.replace("(True)", "(False) 0.2, 0.2, 0.6; (True)"), "a row twice"),
        (SPRINKLER.replace("probability ( rain ) { table 0.2, 0.8; }", ""), "rain has 0 tables"),
        (SPRINKLER.replace("0.2, 0.8", "__import__('os').getpid()"), "pgmpy cannot read|rain"),
    ],
)
def test_a_bad_network_is_refused_with_the_cause(load, text, cause):
    if text.startswith("network"):
        pytest.importorskip("pgmpy")
    with pytest.raises(CircuitError, match=cause):
        load(text, "network")
