import json
import math
import re

import pytest

from hybrid.circuits.count_report import exp_text

X1_OR_X2 = "nnf 5 4 2\nL 1\nL -1\nL 2\nA 2 1 2\nO 1 2 0 3\n"


@pytest.fixture
def count(hybrid_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments="", circuit=X1_OR_X2, weights=None):
        (tmp_path / "[b]circuit").write_text(circuit)
        if weights is not None:
            (tmp_path / "weights").write_text(weights)
            arguments += " --weights weights"
        return hybrid_command("count", *arguments.split(), "[b]circuit")

    return run


def rows(done):
    assert done.code == 0, done.error
    return dict(cells for line in done.out.splitlines() if len(cells := re.split(r"\s{2,}", line.strip())) == 2)


def test_a_table_for_people(count):
    assert rows(count()).items() >= {"variables": "2", "weights": "all 1", "count": "3"}.items()
    shown = rows(count("--evidence -1 --query 2 -3 --marginals --mpe", "p cnf 3 1\nw 1 -1\nw 2 -1\nw 3 0.25\n1 2 0"))
    expected = {"weights": "[b]circuit", "count": "1", "heaviest model": "-1 2 -3", "2 -3": "0.75", "3": "0.25"}
    assert shown.items() >= {**expected, "probability of the evidence": "0.3333333333"}.items()


@pytest.mark.parametrize(
    "weights",
    [
        "w 1 0.2\nw 2 0.4",
        "c weights 0.2 0.8 0.4 0.6",
        "c p weight 1 0.2 0\nc p weight -1 0.8 0\nc p weight 2 0.4 0\nc p weight -2 0.6 0",
        "p cnf 2 1\nw 1 0.2\nw 2 0.4\n1 2 0",
    ],
)
def test_json_with_each_dialect(weights, count):
    report = json.loads(count("--query -1 --query 1 2 --marginals --mpe --json", weights=weights).out)
    assert report["count"] == "0.52" and report["log_count"] == pytest.approx(math.log(0.52))
    assert [row["probability"] for row in report["queries"]] == pytest.approx([0.32 / 0.52, 0.08 / 0.52])
    assert report["marginals"] == pytest.approx([0.2 / 0.52, 0.4 / 0.52])
    assert report["mpe"]["literals"] == [-1, 2] and report["mpe"]["weight"] == "0.32"


@pytest.mark.parametrize("typed", [" -1 -3", " -1,-3", " -1, -3", "=-1 -3", " -1 --evidence \N{MINUS SIGN}3"])
def test_ways_to_type_literals(typed, count):
    assert rows(count(f"--num-vars 3 --evidence{typed}")).items() >= {"evidence": "-1 -3", "count": "1"}.items()


def test_counts_beyond_float64(count):
    digits = str(3 * 2**4998)
    mantissa, exponent = rows(count("--num-vars 5000"))["count"].split("e+")
    assert int(exponent) == len(digits) - 1 and float(mantissa) == pytest.approx(int(digits[:15]) / 1e14, rel=1e-9)
    assert rows(count(weights="c weights 1e-400 0 2e-400 0"))["count"] == "2e-800"
    assert [exp_text(math.log(x)) for x in (1, 1200, 9876543210, 1e-3)] == ["1", "1200", "9876543210", "0.001"]


def test_a_count_of_zero_is_an_answer(count):
    assert rows(count("--evidence -1 -2"))["count"] == "0"
    assert json.loads(count("--evidence 1 --json", "p cnf 1 1\n0").out)["log_count"] == "-inf"


def test_a_doubt_is_a_note(count):
    done = count(weights="c p weight 1 0.25 0")
    assert rows(done)["count"] == "1.25" and done.error.startswith("note: weights, line 1: literal -1 has no weight")
    assert "declares 1 variables, but the circuit has 2" in count(weights="p cnf 1 0\nw 1 0.25").error


def test_a_multiplier_is_applied_once(count):
    formula = "p cnf 2 1\n1 0\nc MUST MULTIPLY BY 256 0"
    shown = rows(count("--query 2 --evidence 1", formula))
    assert shown.items() >= {"count": "512", "multiplier": "256", "2": "0.5"}.items()
    assert rows(count("", formula, weights=formula))["count"] == "512"
    assert rows(count("", formula, weights="c weights 1 1 2 3"))["count"] == "1280"
    assert rows(count(weights=formula))["count"] == "768"
    assert rows(count("", "p cnf 0 0\nc MUST MULTIPLY BY -1e999"))["count"] == "-1e+999"


def test_negative_weights(count):
    assert rows(count(weights="c weights -0.5 2 1 1")).items() >= {"count": "1", "log count": "0"}.items()
    report = json.loads(count("--evidence 1 --json", weights="c weights -0.75 2 1 1").out)
    assert (report["count"], report["log_count"], report["evidence_probability"]) == ("-1.5", None, None)
    cancelled = count(weights="c weights -1 2 1 1")
    assert rows(cancelled)["count"] == "0" and "terms cancel: without the signs the count is 4," in cancelled.error
    impossible = count("--evidence -1 -2", weights="c weights -1 2 1 1")
    assert rows(impossible)["count"] == "0" and not impossible.error


@pytest.mark.parametrize(
    ("arguments", "files", "cause"),
    [
        ("--marginals", {"weights": "c weights -1 3 1 1"}, "negative, so there are no probabilities"),
        ("", {"weights": "c weights -1e300 1 1e300 1"}, "outside float64 (without the signs it is 1e+600)"),
        ("", {"weights": "c weights -1e-300 0 1e-300 0"}, "outside float64 (without the signs it is 1e-600)"),
        ("--compiler d4", {}, "compiler must be 'pysdd' or 'dsharp'"),
        ("--max-seconds nan", {}, "max_seconds must be above 0"),
        ("--root 2", {}, "or a number from 1 to 1"),
        ("--evidence x", {}, "--evidence takes variables from 1"),
        ("--query 0", {}, "--query takes variables from 1"),
        ("--query 1 -3", {}, "--query names variable 3, but the circuit has 2"),
        ("--evidence 1 -1", {}, "both 1 and -1"),
        ("--evidence -1 -2 --marginals", {}, "the evidence leaves no model"),
        ("--mpe", {"circuit": "p cnf 1 1\n0"}, "the formula has no model"),
        ("--device tpu", {}, "no device 'tpu'"),
        ("--num-vars -1", {}, "num_vars must be from 0"),
        ("--weights absent", {}, "absent: No such file"),
        ("", {"circuit": "p cnf 2147483647 0"}, "over the limit"),
        ("", {"circuit": "p cnf 1 1\n2 0"}, "circuit, line 2: literal 2"),
        ("", {"weights": ""}, "weights: the file has no"),
        ("", {"weights": "1,0.5"}, "weights, line 1: expected 'c p weight"),
        ("", {"weights": "w 3 0.5"}, "weights, line 1: literal 3 is out of range"),
        ("", {"weights": "p cnf 3 0\nw 1 0.5"}, "declares 3 variables, but the circuit has 2"),
        ("", {"weights": "c p show 1 0\nw 1 0.5"}, "projected counting"),
    ],
)
def test_bad_input_gets_one_line(arguments, files, cause, count):
    done = count(arguments, **files)
    assert done.code == 1 and not done.out and cause in done.error and done.error.count("\n") == 1
