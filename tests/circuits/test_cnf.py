import gzip
import itertools
import json
import math
import random
import re

import pytest
import torch
from torch.testing import assert_close

from hybrid import circuits
from hybrid.circuits import graph, loading
from hybrid.circuits.formats.signed_weights import SignedWeights
from tests.circuits.test_loading import SAVED_AS, log_count

OR = "p cnf 2 1\n1 2 0\n"
FREE = "p cnf 2 0\n"  # needs no compiler process


def as_dimacs(clauses, num_vars):
    return f"p cnf {num_vars} {len(clauses)}\n" + "".join(" ".join(map(str, [*each, 0])) + "\n" for each in clauses)


def linear(table):
    if isinstance(table, SignedWeights):
        return torch.stack([table.true, table.false], -1).flatten().tolist()
    return torch.stack([table.log_true, table.log_false], -1).exp().flatten().tolist()


def test_random_formulas_have_the_models_of_their_clauses(load_text):
    rng = random.Random(0)
    rows = list(itertools.product((0, 1), repeat=7))
    assignments = torch.tensor(rows, dtype=torch.float64)
    for size in range(12):  # with repeated and opposite literals, units, and variables that never occur
        literals = [sign * v for v in rng.sample(range(1, 8), 5) for sign in (1, -1)]
        clauses = [rng.choices(literals, k=rng.randint(1, 4)) for _ in range(size)]
        circuit = load_text(as_dimacs(clauses, 7))
        holds = [all(any(row[abs(x) - 1] == (x > 0) for x in clause) for clause in clauses) for row in rows]
        assert circuit.log_wmc(assignments.log(), (1 - assignments).log()).exp().tolist() == holds
        assert circuit.weights is None


@pytest.mark.parametrize(
    ("source", "models"),
    [
        ("c---\ncomment\np cnf 3 2\n1\nc within\n2 0 -2\n3 0\n%\n0\n\n", 4),
        ("p cnf 2 2\n1 0\n0\n", 0),
        ("p cnf 1 2\n1 0\n-1 0\n", 0),
        ("p cnf 2 1\n1 -1 0\n", 4),
        ("p cnf 0 0\n", 1),
        ("c t pmc\nc p show 1 0\nc ind 2 0\n" + FREE, 4),
        ("c ind is short for independent\nc weights are below\n" + FREE, 4),
    ],
)
def test_unusual_formulas(source, models, load_text):
    assert math.exp(log_count(load_text(source))) == pytest.approx(models)


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_as_editors_save_them(saved, load_text):
    circuit = load_text(SAVED_AS[saved](FREE + "c p weight 1 2 0\nc p weight -1 3 0\nw 2 0.25\nw -2 0.75\n"))
    assert linear(circuit.weights) == pytest.approx([2, 3, 0.25, 0.75])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("c p weight 2 1/4 0\nc p weight -2 3e0", [1, 1, 0.25, 3]),
        ("c weights 1 0 .6 4.", [1, 0, 0.6, 4]),
        ("w 1 -1\nw 2 0.3", [1, 1, 0.3, 0.7]),
        ("w 1 1\nw 1 1.0", [1, 0, 0.5, 0.5]),
        ("c p weight 1 -0.5 0\nc p weight -1 2 0", [-0.5, 2, 1, 1]),
        ("c weights 1 -1 0 -1/4", [1, -1, 0, -0.25]),
        ("w 1 -1\nw -1 3", [-1, 3, 1, 1]),
        ("w 1 2 0\nw -1 5 0", [2, 5, 1, 1]),
    ],
)
def test_weight_dialects(lines, expected, load_text):
    assert linear(load_text(FREE + lines, 3).weights) == pytest.approx([*expected, 1, 1])


@pytest.mark.filterwarnings("ignore:.*has no weight")
def test_weights_beyond_float64(load_text):
    table = load_text(FREE + "w 1 1e-400\nw -1 1e400\nw 2 0.99999999999999999999").weights
    assert table.log_true.tolist() == pytest.approx([-400 * math.log(10), 0])
    assert table.log_false.tolist() == pytest.approx([400 * math.log(10), -20 * math.log(10)])


def test_a_weight_for_one_literal_only_is_a_warning(load_text):
    with pytest.warns(UserWarning, match="line 2: literal 1 has no weight"):
        assert linear(load_text(FREE + "c p weight -1 0.2 0").weights) == pytest.approx([0.8, 0.2, 1, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("p cnf 3 1\nw 1 0.3\n1 2 0", 0.65),
        ("p wcnf 2 1\nw 1 0.4 0\n1 2 0", 1.8),
        ("p wcnf 2 1\nw -1 7\n1 2 0", 9),
        ("p wcnf 2 1\nw 1 -1 0\n1 2 0", -1),
        (OR + "c p weight 1 -0.5 0\nc p weight -1 2 0", 1),
        (OR + "c MUST MULTIPLY BY 256 0", 768),
        ("c MUST MULTIPLY BY 2**10\n" + FREE, 4096),
        ("p cnf 0 0\nc p show 0\nc p optshow 0\nc MUST MULTIPLY BY 7 0", 7),
        (FREE + "c MUST MULTIPLY BY 0 0", 0),
        ("p cnf 2 1\n2 0\nc p show 1 0\nc p optshow 1 2 0\nc MUST MULTIPLY BY 4 0", 8),
        (FREE + "c weights 1 2 3 4\nc MUST MULTIPLY BY -1/7 0", -3),
        (FREE + "c denom 10\nc MUST MULTIPLY BY 3", 1.2),
        (FREE + "c red 1 -1 0\nc denom is short for denominator\nc p cnf 9 0", 4),
        ("c MUST MULTIPLY BY 5\nnnf 1 0 1\nL 1", 5),
    ],
)
def test_a_file_counts_as_in_the_tool_that_wrote_it(source, expected, load_text):
    circuit = load_text(source).to("cpu")
    weights = torch.tensor(linear(circuit.weights) if circuit.weights else [1] * 2 * circuit.num_vars).double()
    true, false = weights.view(-1, 2).T
    assert circuit.wmc(true, false).item() == pytest.approx(expected)
    if expected >= 0 and (weights >= 0).all():
        assert circuit.log_wmc(true.log(), false.log()).exp().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("source", "doubt"),
    [
        (FREE + "w 1 0.4 0", "literal -1 has no weight; each such literal gets 1, as under 'p wcnf'"),
        (FREE + "w -1 0.4", "literal 1 has no weight; each such literal gets 1 minus"),
        (FREE + "c t mc\nc weights 1 2 3 4", "asks for a count without weights"),
        (FREE + "c p exist 1 0", "'c p exist 1 0' is ignored"),
        (FREE + "c o must multiply by 4", "is ignored"),
        ("nnf 1 0 1\nL 1\nc p weight 1 0.5 0", "is ignored"),
    ],
)
def test_what_tools_read_differently_is_a_warning(source, doubt, load_text):
    with pytest.warns(UserWarning, match=re.escape(doubt)):
        load_text(source)


def test_a_multiplier_changes_only_counts(load_text):
    circuit, ones = load_text(FREE + "c MUST MULTIPLY BY 2**5000"), torch.ones(2, dtype=torch.float64)
    assert log_count(circuit) == pytest.approx(5002 * math.log(2), rel=1e-14)
    assert circuit.marginals(ones, ones).tolist() == pytest.approx([0.5, 0.5])
    with pytest.raises(ValueError, match="outside float64: use log_wmc"):
        circuit.wmc(ones, ones)
    with pytest.raises(ValueError, match="has no log: use wmc"):
        log_count(load_text(FREE + "c MUST MULTIPLY BY -2"))


def test_negative_weights_never_pass_for_logs(load_text):
    circuit = load_text(FREE + "c weights -1 2 3 4")
    assert circuit.weights.to(torch.float32).true.dtype == torch.float32
    for use in (lambda: circuit.weights.log_true, lambda: circuit.probability(circuit.weights, [1])):
        with pytest.raises(ValueError, match=r"negative.*use circuit\.wmc"):
            use()


@pytest.mark.parametrize(
    ("source", "line", "cause"),
    [
        ("p cnf 2", 1, "expected 'p cnf variables clauses'"),
        ("p wcnf 2 1\n5 1 0", 2, "MaxSAT"),
        ("p wcnf 2 1\n2 1 0", 1, "MaxSAT"),
        ("p wcnf 2 1 9\n2 1 0", 1, "MaxSAT"),
        ("p pcnf 2 0 1\nvp 1 0", 1, "expected 'p cnf"),
        (OR + "c MUST MULTIPLY BY", 3, "expected 'c MUST MULTIPLY BY number 0'"),
        (OR + "c MUST MULTIPLY BY 1 + 2i 0", 3, "expected 'c MUST MULTIPLY BY number 0'"),
        (OR + "c MUST MULTIPLY BY 3**2", 3, "a finite weight"),
        (OR + "c MUST MULTIPLY BY 2\nc MUST MULTIPLY BY 2", 4, "line 3 already gave a factor"),
        (OR + "c denom 0", 3, "a finite weight"),
        ("p cnf 99999999999 0", 1, "variable count must be"),
        ("p cnf 2 99999999999\n1 0", 1, "declares 99999999999 clauses, but the file has 1"),
        (OR + "0", 1, "declares 1 clauses, but the file has 2"),
        ("p cnf 2 1\n1 2", 2, "does not end in 0"),
        ("p cnf 2 1\n1 -3 0", 2, "literal -3 is out of range"),
        ("p cnf 2 1\nx1 2 0", 2, "expected integers"),
        (OR + OR, 3, "expected integers"),
        (OR + "%\n1 0", 4, "after the '%'"),
        (OR + "c p show 1 0", 3, "projected counting (on 1 of 2 variables)"),
        (OR + "c p show 1 0\nc p optshow 1 2 0\nc weights 1 2 3 4", 3, "projected counting"),
        (OR + "c p show 0", 3, "projected counting"),
        ("c ind 1 1 3 0\n" + OR, 1, "projected counting"),
        ("c t pwmc\n" + OR, 1, "projected counting"),
        (OR + "c p weight 1 -0.5 0", 3, "-0.5 is not a probability"),
        (OR + "c p weight 1 nan 0", 3, "a finite weight"),
        (OR + "c p weight 1 0,5 0", 3, "a finite weight"),
        (OR + "c p weight 1 1/0 0", 3, "a finite weight"),
        (OR + "c p weight 1", 3, "expected 'c p weight literal weight 0'"),
        (OR + "c p weight 0 1 0", 3, "literal 0 is out of range"),
        (OR + "c p weight -3 1 0", 3, "literal -3 is out of range"),
        (OR + "c weights NaN 1 1 1", 3, "a finite weight"),
        (OR + "c weights 1 -1 1e-400 1", 3, "outside float64"),
        (OR + "c weights 1 1 1", 3, "two weights a variable"),
        (OR + "c weights 1 1", 3, "covers 1 variables, but there are 2"),
        (OR + "w 1 inf", 3, "a finite weight"),
        (OR + "w 1 -0.5", 3, "not a probability"),
        (OR + "w 1 1.5", 3, "not a probability"),
        (OR + "w 1 0.5\nw 1 0.6", 4, "line 3 gave it 0.5"),
        ("p cnf 2147483647 0\nw 1 0.5", 2, "over the limit of 4194304"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(source, line, cause, load_text):
    with pytest.raises(circuits.CircuitError, match=rf"circuit\.txt, line {line}: .*{re.escape(cause)}"):
        load_text(source)


def test_variable_counts(load_text):
    assert load_text(gzip.compress(b"p cnf 2147483647 1\n5 -2147483647 0")).num_vars == 2**31 - 1
    with pytest.raises(circuits.CircuitError, match="declares 2 variables, but num_vars is 1"):
        load_text(OR, 1)


@pytest.mark.filterwarnings("ignore:.*(has no weight|is ignored)")
def test_a_mutated_file_is_refused_or_read_whole(load_text, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        loading, "compile_cnf", lambda clauses, n, *_: compiled.append(clauses) or (graph.Graph(n), graph.TRUE)
    )
    rng = random.Random(2)
    junk = ["", "0", "-1", "4", "9" * 30, "9" * 5000, "\n", "%", "w", "nan", "1e999999", "1/0", "\0", "\u0663", "show"]
    weights = ["c p weight 1 0.5 0\nc p weight -1 2 0\n", "c weights 1 2 3 4 5 6\n", "w 1 0.5\nw 2 -1\n"]
    for _ in range(1000):
        words = re.split(r"(\s)", "p cnf 3 2\n" + rng.choice(weights) + "1 -2 0\n2 3 0\n")
        for _ in range(rng.randint(1, 2)):
            words[rng.randrange(len(words))] = rng.choice(junk if rng.random() < 0.5 else words)
        source = "".join(words[: rng.choice([None, None, rng.randrange(len(words))])])
        try:
            circuit = load_text(source)
        except circuits.CircuitError as error:
            assert "circuit.txt" in str(error) and "\n" not in str(error)
            continue
        body = [line for line in source.split("%\n")[0].splitlines() if re.match(r"\s*[-\d]", line)]
        assert [x for clause in compiled[-1] for x in (*clause, 0)] == [int(x) for x in " ".join(body).split()]
        if (table := circuit.weights) and not isinstance(table, SignedWeights):
            assert (
                table.num_vars == circuit.num_vars and (torch.cat([table.log_true, table.log_false]) < math.inf).all()
            )
    assert 50 < len(compiled) < 950


def check_reference_file(path, problem):
    v = torch.arange(1, problem["vars"] + 1, dtype=torch.float64)
    true = ((37 * v) % 101 + 1) / 102
    sets = {"prob": (true, 1 - true), "unnorm": (true, ((53 * v) % 103 + 1) / 64), "unit": (v / v, v / v)}
    sets = {name: torch.stack(pair).log() for name, pair in sets.items()}
    circuit = circuits.load(path)
    if ".weighted." in path.name:
        sets["native"] = torch.stack([circuit.weights.log_true, circuit.weights.log_false])
    tables = torch.stack(list(sets.values()), 1)
    for method in ("log_wmc", "marginals"):
        expected = v.new_tensor([problem["expected"][name][method] for name in sets])
        assert_close({path.name: getattr(circuit, method)(*tables)}, {path.name: expected}, rtol=0, atol=1e-9)


def test_reference_files(data_dir):
    problems = json.loads((data_dir / "circuits/expected.json").read_text())["problems"]
    checked = 0
    for name, problem in problems.items():
        files = [file for file in problem["other_files"] if ".cnf" in file]
        if files and name not in ("rand3_v40_c80", "rand3_v55_c110", "hmm1000"):  # seconds each
            check_reference_file(data_dir / "circuits" / files[-1], problem)
            checked += 1
    assert checked
