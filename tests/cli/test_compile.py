import json

import pytest

from tests.circuits.test_saved import SAMPLE

FORMULA = "p cnf 2 1\n1 0\nw 1 0.25 0\nc MUST MULTIPLY BY 10 0\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.cnf").write_text(FORMULA)
    (tmp_path / "b.cnf").write_text(FORMULA)
    return tmp_path


def test_count_reads_what_compile_writes(hybrid_command):
    done = hybrid_command("compile", "a.cnf", "out")
    assert done.code == 0 and "out" in done.out and done.error.startswith("note: a.cnf, line 3")
    assert json.loads(hybrid_command("count", "out", "--json").out)["count"] == "5"
    assert json.loads(hybrid_command("compile", "a.cnf", "out", "--num-vars", 3, "--json").out)["file"] == "out"
    assert json.loads(hybrid_command("count", "out", "--json").out)["count"] == "10"


def test_infer_reads_a_compiled_program(hybrid_command, folder):
    pytest.importorskip("problog")
    (folder / "a.pl").write_text("0.2::rain. 0.5::hose. wet :- rain. wet :- hose. query(wet).")
    assert hybrid_command("compile", "a.pl", "out", "--query", "rain", "--observe", "wet").code == 0
    assert "compiled already" in hybrid_command("compile", "out", "out").error
    answers = json.loads(hybrid_command("infer", "out", "--evidence", "wet", "--json").out)
    assert answers["probabilities"] == {"rain": pytest.approx(1 / 3)}
    assert "probabilities and names are left out" in hybrid_command("count", "out").error
    assert "are for formulas" in hybrid_command("compile", "a.pl", "out", "--num-vars", 3).error


def test_count_on_several_roots(hybrid_command):
    roots = json.loads(hybrid_command("count", SAMPLE, "--json").out)["roots"]
    assert {row["root"]: row["count"] for row in roots} == {"wet": "1.25", "never": "0", "[b]dry": "2", "always": "2"}
    assert "[b]dry" in hybrid_command("count", SAMPLE).out
    for root in ("wet", 1):
        questions = "--query", 1, "--query", -2, "--marginals", "--mpe"
        report = json.loads(hybrid_command("count", SAMPLE, "--root", root, *questions, "--json").out)
        assert (report["root"], report["count"], report["mpe"]["weight"]) == ("wet", "1.25", "0.375")
        assert [row["probability"] for row in report["queries"]] == pytest.approx([0.4, 0.2])
        assert report["marginals"] == pytest.approx([0.4, 0.8, 0, 0.5])
    assert "rain" in hybrid_command("count", SAMPLE, "--root", "wet", "--marginals").out
    assert "choose one with --root" in hybrid_command("count", SAMPLE, "--mpe").error
    assert "has no model" in hybrid_command("count", SAMPLE, "--mpe", "--root", "never").error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent out", "absent: No such file"),
        ("a.cnf b.cnf", "b.cnf exists and is not a saved circuit"),
        ("a.cnf a.cnf", "a.cnf exists and is not a saved circuit"),
        ("a.cnf out --allow-python", "are for programs"),
        ("a.cnf .", "it is a folder"),
        ("a.cnf absent/out", "its folder does not exist"),
        ("a.cnf out --num-vars 1", "num_vars is 1"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(arguments, cause, hybrid_command, folder):
    done = hybrid_command("compile", *arguments.split())
    assert done.code == 1 and cause in done.error and done.error.count("\n") == 1
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.cnf": FORMULA, "b.cnf": FORMULA}
