import math
import random

import pytest
import torch

import hybrid
from hybrid import circuits
from hybrid.circuits import CircuitError
from tests.programs.generated import problog_answers, random_program

pytestmark = pytest.mark.usefixtures("needs_problog")


@pytest.fixture(scope="module")
def random_programs(tmp_path_factory):
    """Ten in one file, with rows of evidence and ProbLog's answers to each by itself."""
    rng, texts, evidence, expected = random.Random(0), [], {}, {}
    for seed in range(10):
        text, atoms = random_program(seed)
        observed, rows = [atoms[0], *rng.sample(atoms[3:], 2)], []
        while len(rows) < 3:
            row = {atom: rng.choice([True, False, None]) for atom in observed}
            if answers := problog_answers(text, row):
                rows.append((row, answers))
        texts.append(text)
        evidence |= {atom: [row[atom] for row, _ in rows] for atom in observed}
        expected |= {name: [answers[name] for _, answers in rows] for name in rows[0][1]}
    path = tmp_path_factory.mktemp("random") / "random.pl"
    path.write_text("".join(texts))
    return circuits.load_program(path, observe=evidence), evidence, expected


def test_random_programs_agree_with_problog(random_programs, on):
    program, evidence, expected = random_programs
    answers = program.to(on).probabilities(evidence)
    assert answers.keys() == expected.keys()
    for name, values in expected.items():
        assert answers[name].tolist() == pytest.approx(values, abs=1e-9), name


def test_the_reference_program(data_dir):
    answers = circuits.load_program(data_dir / "programs" / "outage.pl").probabilities()
    expected = {"a": 0.21858699, "b": 0.4, "c": 0.23971675, "d": 0.23971675, "e": 0.21858699}
    assert dict(answers) == pytest.approx({f"paged({name})": p for name, p in expected.items()}, abs=1e-8)


def test_an_atom_that_was_not_foreseen_compiles_once_more(load, tmp_path, monkeypatch):
    program = load("0.1::a. 0.2::b. c :- a. c :- b. d(x) :- c. e(y). query(a).")
    (tmp_path / "program.pl").unlink()
    assert program.probabilities({"d( x )": True, "d(y)": False})["a"] == pytest.approx(0.1 / 0.28)
    with pytest.raises(ValueError, match=r"no atom 'd\(xx\)' \(did you mean 'd\(x\)'"):
        program.probabilities({"d(xx)": False})
    monkeypatch.setattr("subprocess.Popen", None)
    assert program.probabilities({"d(x)": [False, None], "b": False})["a"].tolist() == pytest.approx([0, 0.1])


def test_long_evidence_does_not_underflow(load):
    count = 60
    program = load(
        f"t(_)::cause. 1.0e-8::sign(I) :- between(1,{count},I), cause."
        f" 1.01e-8::sign(I) :- between(1,{count},I), \\+cause."
        " evidence(sign(_)). query(cause)."
    )
    with pytest.raises(ValueError, match="cause is learnable and has no probability yet"):
        program.probabilities()
    prior, odds = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), 1.01**count
    posterior = program.probabilities(probabilities={"cause": prior})["cause"]
    assert posterior.item() == pytest.approx(1 / (1 + odds), rel=1e-9)
    assert torch.autograd.grad(posterior, prior)[0].item() == pytest.approx(4 * odds / (1 + odds) ** 2, rel=1e-9)
    likelihood = program.log_likelihood(probabilities={"cause": 0.5}).item()
    assert likelihood == pytest.approx(count * math.log(1e-8) + math.log((1 + odds) / 2), rel=1e-12)


def test_a_program_without_chance_may_use_the_pure_libraries(load):
    names = ["aggregate", "apply", "assert", "collect", "control", "cut", "lists", "record", "scope", "string"]
    libraries = "".join(f":- use_module(library({name})).\n" for name in names)
    assert dict(load(libraries + "a. b :- \\+a. query(a). query(b).").probabilities()) == {"a": 1, "b": 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.5::a.\nb :- a c.", "at 2:"),
        ("1.5::a. query(a).", "the probability of a is 1.5"),
        ("0.6::a; 0.6::b. query(a). query(b).", "a and its alternatives sum to 1.2"),
        ("0.5::a. evidence(a, ture).", "the evidence on a is ture"),
    ],
)
def test_a_bad_program_is_refused_with_the_cause(load, text, cause):
    with pytest.raises(CircuitError, match=rf"program\.pl: .*{cause}"):
        load(text)


def test_grounding_that_never_ends_is_stopped(load):
    with pytest.raises(CircuitError, match=r"grounding did not finish in 0\.5 seconds"):
        load("n(X) :- Y is X + 1, n(Y). query(n(0)).", max_seconds=0.5)


HELPER = """
from problog.extern import problog_export
open(__file__ + ".ran", "w").close()

@problog_export("-float")
def chance():
    return 0.25
"""


@pytest.mark.parametrize(
    "text",
    [
        ":- use_module('helper.py').",
        ":- use_module(helper, [chance/1]).",
        ":- [other].",
        ":- use_module(library(db)).",
        ":- use_module(library('{folder}/helper')).",
        "a :- G =.. [use_module, helper], try_call(G). query(a).",
        "b :- consult(other). a :- subquery(b, _). query(a).",
    ],
)
def test_loading_other_files_is_refused(load, tmp_path, text):
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / "other.pl").write_text("c.")
    with pytest.raises(CircuitError, match=r"the program loads .*(helper|other|db).*allow_python"):
        load(text.format(folder=tmp_path))
    assert not (tmp_path / "helper.py.ran").exists()


def test_the_caller_can_allow_python(load, tmp_path):
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / "other.pl").write_text(":- use_module('helper.py'). P::a :- chance(P).")
    assert load(":- consult(other). query(a).", allow_python=True).probabilities()["a"] == pytest.approx(0.25)
    assert (tmp_path / "helper.py.ran").exists()


def test_a_missing_extra_is_named(load, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(CircuitError, match="the 'problog' extra"):
        load("a.")
    with pytest.raises(CircuitError, match="the 'pgmpy' extra"):
        load("network a {}", "a.bif")


def test_the_weights_and_the_circuit_run_our_kernels(alarm, ptx_device):
    program = alarm.to(ptx_device)
    with hybrid.use("ptx"), hybrid.record() as calls:
        program.probabilities({"alarm": [True, False]}, {"quake": 0.5})
    assert calls["weights_build"] == 1 and calls["circuit_evaluate"] == 1 and "torch" not in str(calls)


def test_digits_are_learnt_from_two_digit_sums():
    pytest.importorskip("sklearn")
    from examples import two_digit_sums

    assert two_digit_sums.run(seed=0, epochs=6) >= 0.85
