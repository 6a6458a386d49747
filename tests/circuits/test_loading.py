import gzip
import math
import random
import re

import pytest
import torch

from hybrid import circuits
from hybrid.circuits import graph, text
from tests.circuits.formulas import WRITERS, X1_OR_X2, decisions, random_models

D4 = "o 1 0\nt 2 0\n1 2 1 0\n1 2 -1 2 0\n"
SDD = "sdd 5\nL 7 0 1\nL 3 0 -1\nL 1 2 2\nT 9\nD 0 1 2 7 9 3 1\n"
VTREE = "vtree 5\nL 0 1\nL 2 2\nI 1 0 2\nL 4 3\nI 3 1 4\n"


def log_count(circuit):
    ones = torch.zeros(circuit.num_vars, dtype=torch.float64)
    return circuit.log_wmc(ones, ones).item()


SAVED_AS = {
    "gzip": lambda source: gzip.compress(source.encode()),
    "bom and crlf": lambda source: source.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda source: source.replace("\n", "\r"),
    "pasted from a page": lambda source: source.replace(" ", "\N{NO-BREAK SPACE}"),
    "utf-16": lambda source: source.encode("utf-16"),
    "tabs and blank lines": lambda source: source.replace(" ", "\t ").replace("\n", " \n\n "),
    "comments, no last newline": lambda source: "c caf\u00e9 my_file\n" + source.strip().replace("\n", "\nc\n"),
}


@pytest.mark.parametrize("source", [X1_OR_X2, D4, SDD])
@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_as_editors_save_them(source, saved, load_text):
    assert log_count(load_text(SAVED_AS[saved](source), 2)) == pytest.approx(math.log(3))


@pytest.mark.parametrize(
    ("source", "line", "cause"),
    [
        ("nnf 1 1", 1, "expected 'nnf nodes edges vars'"),
        ("nnf 1 1 99999999999", 1, "variable count must be"),
        ("nnf 1 1 3", 1, "declares 3 variables, but num_vars is 2"),
        ("nnf 1 1 2\nL 3", 2, "literal 3 is out of range"),
        ("nnf 1 1 2\n\nL 0", 3, "literal 0 is out of range"),
        ("nnf 1 1 2\nL 0_1", 2, "plain integers"),
        ("nnf 1 1 2\nL 1.5", 2, "expected integers"),
        ("nnf 2 1 2\nL", 2, "expected 'L literal'"),
        ("nnf 2 1 2\nL 1\nA 1 1", 3, "child 1 of node 1 is not an earlier node"),
        ("nnf 2 1 2\nL 1\nA 1 -1", 3, "child -1"),
        ("nnf 2 1 2\nL 1\nA 99999999999 0", 3, "declares 99999999999 children, but the line has 1"),
        ("nnf 3 2 2\nL 2\nL -2\nA 2 0 1", 4, "not decomposable: children of an AND share variable 2"),
        ("nnf 3 2 2\nL 1\nL 2\nO 0 2 0 1", 4, "not deterministic"),
        ("nnf 2 2 2\nL 1\nO 0 2 0 0", 3, "not deterministic"),
        ("nnf 3 2 2\nL 1\nA 0\nO 0 2 0 1", 4, "not deterministic"),
        ("nnf 3 2 2\nA 0\nO 0 2 0 0", 3, "not deterministic"),
        ("o 1 2 0", 1, "proof mode"),
        ("o 2 0", 1, "root, node 1, is not defined"),
        ("o 1 0\nt 1 0", 2, "defined twice"),
        ("o 1 0\nt 2 0", 1, "cut short"),
        ("o 1 0\nt 2 0\n1 2 1", 3, "expected 'o|a|t|f id 0'"),
        ("o 1 0\nt 2 0\n1 2 -3 0", 3, "literal -3 is out of range"),
        ("o 1 0\n1 5 0", 2, "node 5 is not defined"),
        ("o 1 0\n6 1 0", 2, "node 6 is not defined"),
        ("o 1 0\nt 2 0\n2 1 0", 3, "is a constant"),
        ("o 1 0\na 2 0\n1 2 0\n2 1 0", 4, "from 2 to 1 closes a cycle"),
        ("o 1 0\nt 2 0\n1 2 1 1 0", 1, "not decomposable"),
        ("sdd 0", 1, "expected 'sdd count'"),
        ("sdd 99999999999\nT 0", 2, "declares 99999999999 nodes, but the file has 1"),
        ("sdd 2\nT 0\nF 0", 3, "defined twice"),
        ("sdd 2\nT 0\nD 1 0 1 0 1", 3, "child 1 is not an earlier node"),
        ("sdd 2\nT 0\nD 1 0 1 0", 3, "need 2 ids"),
        (b"\x89PNG\x00\xff", 1, "expected an 'nnf', 'sdd' or 'p cnf' header"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(source, line, cause, load_text):
    with pytest.raises(circuits.CircuitError, match=rf"circuit\.txt, line {line}: .*{re.escape(cause)}"):
        load_text(source, 2)


def test_empty_and_damaged_files(load_text):
    with pytest.raises(circuits.CircuitError, match="is empty"):
        load_text("c nothing\n")
    with pytest.raises(circuits.CircuitError, match="damaged or cut short"):
        load_text(gzip.compress(D4.encode())[:-6])


def test_fewer_nodes_than_the_header_declares_is_a_warning(load_text):
    with pytest.warns(UserWarning, match="declares 99999999999 nodes, but the file has 1; it may be cut short"):
        assert log_count(load_text("nnf 99999999999 0 2\nL 1")) == pytest.approx(math.log(2))


def test_limits_are_stated(load_text, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(circuits.CircuitError, match="limit of 1000 bytes"):
        load_text(gzip.compress(b" " * 1001))
    monkeypatch.setattr(graph, "MAX_SCOPE_BITS", 5)
    with pytest.raises(circuits.CircuitError, match="too large"):
        load_text(D4)


@pytest.mark.parametrize("piece", [b"1 ", b"\n", b"1 0\n"])
def test_text_made_to_fill_the_memory_is_refused(piece, load_text, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2**16)
    with pytest.raises(circuits.CircuitError, match="gzip data grows over 200 times"):
        load_text(gzip.compress(b"p cnf 1 1\n" + piece * 2**20))
    with pytest.raises(circuits.CircuitError, match="line 2: the line is over the limit of 65536 bytes"):
        load_text(b"p cnf 1 1\n" + b"1 " * 2**16)


def test_an_overlap_that_uniform_samples_would_miss(load_text):
    shared = " ".join(map(str, range(3, 200)))
    with pytest.raises(circuits.CircuitError, match="not deterministic"):
        load_text(f"o 1 0\nt 2 0\n1 2 1 {shared} 0\n1 2 2 {shared} 0")


def test_variable_counts(load_text, tmp_path):
    assert load_text(D4).num_vars == 2
    assert load_text(D4, 5).num_vars == load_text(X1_OR_X2, 5).num_vars == 5
    assert load_text("nnf 1 99999999999 2147483647\nL 2147483647").num_vars == 2**31 - 1
    with pytest.raises(ValueError, match="num_vars must be from 0"):
        load_text(D4, -1)
    with pytest.raises(circuits.CircuitError, match=r"put a\.b\.vtree beside it, or pass num_vars"):
        load_text(SDD, name="a.b.sdd.gz")
    (tmp_path / "a.b.vtree").write_text(VTREE)
    assert log_count(load_text(SDD, name="a.b.sdd.gz")) == pytest.approx(math.log(6))
    with pytest.raises(circuits.CircuitError, match="declares 3 variables, but num_vars is 2"):
        load_text(SDD, 2, name="a.b.sdd")


@pytest.mark.parametrize("vtree", ["", VTREE[:-8], VTREE.replace("L 4 3", "L 4 2"), VTREE.replace("L 4 3", "L 4")])
def test_a_bad_vtree_is_named(vtree, load_text, tmp_path):
    (tmp_path / "circuit.vtree").write_text(vtree)
    with pytest.raises(circuits.CircuitError, match=r"circuit\.vtree, line \d"):
        load_text(SDD)


def test_a_clause_deeper_than_the_recursion_limit(load_text):
    n = 1200
    nodes = [f"o {v} 0" for v in range(1, n + 1)] + [f"f {n + 1} 0", f"t {n + 2} 0"]
    arcs = [f"{v} {n + 2} {v} 0\n{v} {v + 1} {-v} 0" for v in range(1, n + 1)]
    assert log_count(load_text("\n".join(nodes + arcs))) == pytest.approx(math.log(2**n - 1), rel=1e-12)


@pytest.mark.filterwarnings("ignore:.*may be cut short")
@pytest.mark.parametrize("write", WRITERS)
def test_a_mutated_file_is_refused_or_counts_consistently(write, load_text):
    rng = random.Random(1)
    junk = ["", "0", "1", "-1", "2", "3", "-4", "9" * 30, "9" * 5000, "\n", "x", "A", "O", "o", "D", "\0", "1e3"]
    assignments = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 4)
    refused = 0
    for _ in range(400):
        words = re.split(r"(\s)", write(decisions(rng, random_models(rng, 4), 4), 4))
        for _ in range(rng.randint(1, 2)):
            words[rng.randrange(len(words))] = rng.choice(junk if rng.random() < 0.5 else words)
        try:
            circuit = load_text("".join(words[: rng.choice([None, None, rng.randrange(len(words))])]), 4)
        except circuits.CircuitError as error:
            assert "circuit.txt" in str(error)
            refused += 1
            continue
        # In a circuit that counts correctly, no assignment counts more than once.
        each = circuit.log_wmc(assignments.log(), (1 - assignments).log()).exp()
        assert set(each.tolist()) <= {0, 1}
        assert math.exp(log_count(circuit)) == pytest.approx(each.sum().item())
    assert 0 < refused < 400
