import csv
import gzip
import io
import json

import pytest

# var_1 is 0 only if var_0 is.
NETWORK = "BAYES 2 2 3 2  1 0  2 0 1  2 0.2 0.8  6 0.1 0.3 0.6 0 0.9 0.1"
CASES = "id,var_0,var_1\n=a,,2\nb,1,0\nc,,\n"


@pytest.fixture
def infer(hybrid_command, tmp_path):
    (tmp_path / "a.uai").write_text(NETWORK)

    def run(*arguments, cases=None):
        if cases is not None:
            (tmp_path / "cases.csv").write_bytes(cases.encode() if isinstance(cases, str) else cases)
            arguments += ("--cases", tmp_path / "cases.csv")
        return hybrid_command("infer", tmp_path / "a.uai", "--query", "var_0=0", *arguments)

    return run


def rows_of(text):
    return [
        [round(float(cell), 9) if cell[:1].isdigit() else cell for cell in row] for row in csv.reader(io.StringIO(text))
    ]


def test_a_table_and_json(infer):
    assert infer("--evidence", "var_1=2").out.split()[-2:] == ["var_0=0", "0.6"]
    assert json.loads(infer("--evidence", "var_1=2", "--json").out)["probabilities"] == pytest.approx({"var_0=0": 0.6})


@pytest.mark.parametrize(
    "cases",
    [
        CASES,
        CASES.replace("\n", "\r\n").encode("utf-8-sig"),
        CASES.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CASES.replace(",", ";").rstrip(),
        gzip.compress(CASES.replace(",", ", ").replace("\n", "\n\n").encode(), mtime=0),
    ],
    ids=["plain", "excel", "utf-16", "semicolons", "gzip"],
)
def test_an_impossible_case_does_not_lose_the_others(infer, cases):
    done = infer("--keep", "id", cases=cases)
    expected = [["id", "var_0=0", "problem"], ["'=a", 0.6, ""], ["b", "", "the evidence is impossible"], ["c", 0.2, ""]]
    assert not done.code and rows_of(done.out) == expected and "the evidence is impossible" in done.error


def test_a_bad_case_fails_the_command_but_the_rest_are_written(infer, tmp_path):
    done = infer("--json", "-o", tmp_path / "out", cases="var_1\n7\n\n2\n1,1\n\n")
    found = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [each["probabilities"] and round(each["probabilities"]["var_0=0"], 9) for each in found] == [
        None,
        0.2,
        0.6,
        None,
    ]
    assert done.code == 1 and "line 2: the evidence on var_1 is '7'" in done.error


@pytest.mark.parametrize(
    ("arguments", "cases", "cause"),
    [
        (["--evidence", "var_0=1", "--evidence", "var_1=0"], None, "the evidence is impossible"),
        (["--evidence", "var1=0"], None, "did you mean 'var_1'"),
        (["--evidence", "var_1=3"], None, "not one of 0, 1, 2"),
        ([], CASES, "needs --keep"),
        ([], "var_1,var_1\n1,1\n", "two columns"),
        (["--evidence", "var_1=0"], "var_1\n1\n", "names var_1 twice"),
        ([], "", "the file is empty"),
        ([], b"caf\xe9\n1\n", "--encoding"),
    ],
)
def test_bad_input_is_one_line(infer, arguments, cases, cause):
    done = infer(*arguments, cases=cases)
    assert done.code == 1 and cause in done.error and done.error.count("\n") == 1 and not done.out


def test_an_input_is_never_overwritten(infer, tmp_path):
    assert "would be overwritten" in infer("-o", tmp_path / "cases.csv", "--keep", "id", cases=CASES).error
    assert (tmp_path / "cases.csv").read_text() == CASES


def test_a_problog_program_with_cases_is_saved_and_answers_again(hybrid_command, tmp_path, monkeypatch):
    pytest.importorskip("problog")
    pytest.importorskip("pysdd")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pl").write_text("0.1::a. 0.2::b. 0.5::z. c(x,y) :- a. c(x,y) :- b, z. query(a). :- writenl(noise).")
    (tmp_path / "cases.csv").write_text("c(x, y),z\nTRUE,yes\n0,\n")
    first = hybrid_command("infer", "a.pl", "--cases", "cases.csv", "--save", "a.program")
    assert rows_of(first.out) == [["a", "problem"], [round(0.1 / 0.28, 9), ""], [0, ""]]
    monkeypatch.setattr("subprocess.Popen", None)
    assert hybrid_command("infer", "a.program", "--cases", "cases.csv").out == first.out
    done = hybrid_command("infer", "a.program", "--evidence", "c(x,y)", "--evidence", "\\+b", "--json")
    assert json.loads(done.out)["probabilities"] == pytest.approx({"a": 1})
