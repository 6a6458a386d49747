import itertools
import math
import os
import random
import re
import signal
import subprocess
import sys

import pytest
import torch

from hybrid import circuits
from hybrid.circuits import graph
from hybrid.circuits.compiling import dsharp, process, sdd
from hybrid.circuits.compiling.simplifying import simplify
from tests.circuits.test_cnf import OR, as_dimacs
from tests.circuits.test_loading import log_count


def needs(*compilers):
    for compiler in compilers:
        if not {"pysdd": sdd, "dsharp": dsharp}[compiler].find():
            pytest.skip(f"{compiler} is not installed")


def random_clauses(rng, num_vars, count, sizes=(3,)):
    variables = range(1, num_vars + 1)
    return [[rng.choice((v, -v)) for v in rng.sample(variables, rng.choice(sizes))] for _ in range(count)]


HARD = as_dimacs(random_clauses(random.Random(0), 120, 300), 120)
WIDE = as_dimacs(random_clauses(random.Random(0), 44, 150), 44)


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "f.cnf").write_text(text)
        return circuits.load(tmp_path / "f.cnf", **options)

    return load


@pytest.fixture
def runs(monkeypatch):
    """The names of the compilers that have been started."""
    names = []
    for module in (sdd, dsharp):
        monkeypatch.setattr(module, "run", lambda name, *rest: names.append(name) or process.run(name, *rest))
    return names


def test_simplifying_keeps_every_model():
    rng, literals = random.Random(0), [sign * v for v in range(1, 6) for sign in (1, -1)]

    def models(clauses):
        rows = map(set, itertools.product(*[(v, -v) for v in range(1, 6)]))
        return [row for row in rows if all(row.intersection(clause) for clause in clauses)]

    for _ in range(1000):
        clauses = [rng.choices(literals, k=rng.randint(1, 4)) for _ in range(rng.randint(0, 10))]
        units, rest = simplify(clauses) or ([], [[]])
        assert models([[unit] for unit in units] + rest) == models(clauses)
        assert rest == [[]] or all(len({abs(x) for x in c} - set(map(abs, units))) == len(c) > 1 for c in rest)


def test_units_need_no_compiler(load, runs):
    n = 20_000
    assert log_count(load(as_dimacs([range(1, n + 1), *([-v] for v in range(1, n))], n))) == 0
    assert not runs


@pytest.mark.parametrize("compiler", ["pysdd", "dsharp"])
def test_signed_counts_agree_with_ganak(compiler, load):
    needs(compiler)
    pyganak, rng = pytest.importorskip("pyganak"), random.Random(1)
    for _ in range(10):
        n = rng.randint(4, 24)
        clauses = random_clauses(rng, n - 1, rng.randint(n, 3 * n), (2, 3, 3, 3)) + random_clauses(rng, n, n % 3, (1,))
        weights = {sign * v: rng.uniform(-1, 2) for v in range(1, n + 1) for sign in (1, -1)} | {1: -0.5}
        oracle = pyganak.WeightedCounter()
        oracle.new_vars(n)
        oracle.add_clauses(clauses)
        for literal, weight in weights.items():
            oracle.set_lit_weight(literal, weight)
        lines = "".join(f"c p weight {literal} {weight!r} 0\n" for literal, weight in weights.items())
        circuit = load(as_dimacs(clauses, n) + lines, compiler=compiler)
        assert circuit.wmc(circuit.weights.true, circuit.weights.false).item() == pytest.approx(oracle.count(), 1e-9)


def test_dsharp_on_a_formula_that_only_search_refutes(load):
    needs("dsharp")
    assert (
        log_count(load(as_dimacs(list(itertools.product((1, -1), (2, -2), (4, -4))), 4), compiler="dsharp"))
        == -math.inf
    )


def test_a_wide_formula_goes_to_dsharp_and_repeats(load, runs):
    needs("pysdd", "dsharp")
    load(OR)
    assert runs == ["PySDD"]
    first, second = load(WIDE), load(WIDE)
    assert runs[1:] == ["PySDD", "dsharp"] * 2 and torch.equal(first._layout.terms, second._layout.terms)


def test_a_program_that_defeats_pysdd(data_dir):
    needs("dsharp")
    assert math.exp(log_count(circuits.load(data_dir / "programs/outage.cnf"))) == pytest.approx(2**24, rel=1e-12)


@pytest.mark.parametrize(
    ("nnf", "cause"),
    [
        ("nnf 3 2 2\nL 1\nL -1\nA 2 0 1", "wrote a circuit that cannot be used (the circuit is not decomposable"),
        ("nnf 1 0 2\nL 1", "counted 3 models, but wrote a circuit with 2"),
        ("", "wrote an empty circuit"),
        (None, "wrote no circuit"),
    ],
)
def test_what_dsharp_writes_is_checked(nnf, cause, load, monkeypatch):
    needs("dsharp")

    def spoiled(name, command, job):
        said = process.run(name, command, job)
        (job.folder / "formula.nnf").unlink() if nnf is None else (job.folder / "formula.nnf").write_text(nnf)
        return said

    monkeypatch.setattr(dsharp, "run", spoiled)
    with pytest.raises(circuits.CircuitError, match=re.escape(f"f.cnf: dsharp {cause}")):
        load(OR, compiler="dsharp")


def test_pysdd_takes_over_when_dsharp_fails(load, runs, monkeypatch):
    needs("pysdd", "dsharp")
    source = as_dimacs(random_clauses(random.Random(0), 32, 100), 32)
    expected = log_count(load(source))
    monkeypatch.setattr(dsharp, "find", lambda: "/absent/dsharp")
    assert log_count(load(source)) == pytest.approx(expected)
    assert runs[2:] == ["PySDD", "dsharp", "PySDD"]


def test_one_extra_is_enough(load, runs, monkeypatch):
    needs("pysdd", "dsharp")
    for absent in ("pysdd", "problog"):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, absent, None)
            assert math.exp(log_count(load(OR))) == pytest.approx(3)
    assert runs == ["dsharp", "PySDD"]


def test_without_a_compiler(load, monkeypatch):
    for absent in ("pysdd", "problog"):
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(circuits.CircuitError, match=r"needs PySDD, of the 'sdd' extra .* or dsharp, of the 'problog'"):
        load(OR)


def test_a_compiler_that_runs_out_is_an_error(load, monkeypatch):
    needs("pysdd")
    with pytest.raises(circuits.CircuitError, match=r"PySDD did not finish in 0\.01 seconds"):
        load(HARD, max_seconds=0.01)
    if sys.platform == "linux":
        monkeypatch.setattr(process, "MAX_MEMORY", 512 * 2**20)
        with pytest.raises(circuits.CircuitError, match=r"f\.cnf: PySDD failed .* may use 0\.5 GiB"):
            load(HARD, compiler="pysdd")
    monkeypatch.setattr(graph, "MAX_SCOPE_BITS", 2)
    with pytest.raises(circuits.CircuitError, match=r"f\.cnf: PySDD wrote a circuit that .*too large"):
        load(OR)


def test_progress_is_shown_only_when_asked_and_on_a_terminal(load, capsys, monkeypatch):
    needs("pysdd")
    load(OR, progress=True)
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes any stream for a terminal
    monkeypatch.setenv("TERM", "xterm")
    load(OR)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(circuits.CircuitError):
        load(HARD, compiler="pysdd", max_seconds=0.3, progress=True)
    assert "PySDD: 0 of 0.3 s" in capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["pysdd", "dsharp"])
def test_ctrl_c_leaves_no_child_and_no_files(compiler, load, monkeypatch):
    needs(compiler)
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, command, cwd, **options):
            super().__init__(command, cwd=cwd, **options)
            started.append((self, cwd))

        def wait(self, timeout=None):
            if timeout:
                signal.raise_signal(signal.SIGINT)
            return super().wait(timeout)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            load(HARD, compiler=compiler)
    finally:
        signal.signal(signal.SIGINT, handler)
    [(child, folder)] = started
    assert child.returncode and not os.path.exists(folder)
