"""A ProbLog program of faults that spread between five services: from its file to answers, and with many cases."""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from problog import get_evaluatable
from problog.cnf_formula import CNF
from problog.logic import Term
from problog.program import PrologString

from bench.report import Table, announced
from hybrid import circuits

ROWS, ROUNDS = 10_000, 3
SAMPLES = {"sdd": 500, "ddnnf": 5}  # the rows that each of ProbLog's kinds of circuit is timed on
SERVICES = "abcde"
WIRES = ("ab", "ac", "bc", "bd", "be", "cd", "de")
OBSERVED = ("down(a)", "down(e)", "breaks(c)", "paged(d)")


def outage() -> str:
    wires = [pair for wire in WIRES for pair in (wire, wire[::-1])]
    return "\n".join(
        [
            *(f"0.3::breaks({service})." for service in SERVICES),
            *(f"0.2::spreads({source},{target})." for source, target in wires),
            "down(S) :- breaks(S).",
            "down(S) :- spreads(T,S), down(T).",
            "0.4::paged(S) :- down(S).",
            "evidence(down(b),true).",
            "query(paged(_)).\n",
        ]
    )


def timed(call: Callable[[], object], rounds: int = ROUNDS) -> float:
    """The median. Each call must end with its results on the host."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def loading(program: Path, cnf: Path, device: str) -> list[dict]:
    def answer() -> list[float]:
        return circuits.load_program(program).to(device).probabilities().tensor.tolist()

    def count() -> int:
        circuit = circuits.load(cnf).to(device)
        unit = torch.zeros(circuit.num_vars, dtype=torch.float64, device=device)
        return round(circuit.log_wmc(unit, unit).exp().item())

    rows = []
    for path, call in ((program, answer), (cnf, count)):
        rows.append(announced({"file": path.name, "first": timed(call, 1), "later": timed(call), "at most": 3}))
    if count() != 2**24:  # one model for each assignment of the 24 facts
        raise ValueError(f"{cnf.name} has {2**24} models, not {count()}")
    return rows


def random_cases() -> list[tuple[bool | None, ...]]:
    every = itertools.product((True, False, None), repeat=len(OBSERVED))
    return random.Random(0).choices(list(every), k=ROWS)


def problog_rows(text: str, cases: list[tuple[bool | None, ...]], compiler: str) -> tuple[float, list[dict]]:
    """The seconds for a row on a circuit that is compiled already, and the answers."""
    declared = "".join(f"evidence({name},none).\n" for name in OBSERVED)
    compiled = get_evaluatable(compiler).create_from(PrologString(text + declared))
    terms = [Term.from_string(name) for name in OBSERVED]
    rows = [{term: value for term, value in zip(terms, case, strict=True) if value is not None} for case in cases]
    start = time.perf_counter()
    answers = [compiled.evaluate(evidence=row | {Term.from_string("down(b)"): True}) for row in rows]
    return (time.perf_counter() - start) / len(cases), answers


def many_cases(path: Path, device: str) -> list[dict]:
    cases, program = random_cases(), circuits.load_program(path, observe=OBSERVED).to(device)
    codes = torch.tensor([[-1 if value is None else value for value in case] for case in cases], dtype=torch.int8)
    evidence = {name: column.contiguous() for name, column in zip(OBSERVED, codes.T, strict=True)}
    found = program.probabilities(evidence)
    seconds = timed(lambda: program.probabilities(evidence).tensor.cpu(), rounds=ROUNDS if device == "cpu" else 21)
    rows = []
    for compiler, sample in SAMPLES.items():
        each, answers = problog_rows(path.read_text(), cases[:sample], compiler)
        error = max(abs(found[str(name)][at].item() - p) for at, row in enumerate(answers) for name, p in row.items())
        if not error <= 1e-9:
            raise ValueError(f"an answer differs from ProbLog's by {error}")
        times = {
            "rows timed": sample,
            "ProbLog, s": each * ROWS,
            "hybrid, ms": seconds * 1e3,
            "speedup": each * ROWS / seconds,
        }
        rows.append(announced({"ProbLog's circuit": compiler, **times, "at least": 1000, "largest difference": error}))
    return rows


def run() -> list[Table]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)  # the context
    with tempfile.TemporaryDirectory() as folder:
        program, cnf = Path(folder, "outage.pl"), Path(folder, "outage.cnf")
        program.write_text(outage())
        cnf.write_text(CNF.create_from(PrologString(outage())).to_dimacs())
        return [
            Table(
                "From the file to answers, in seconds",
                loading(program, cnf, device),
                "After imports. Every load compiles; the first also loads the kernels. The CNF is ProbLog's own.",
            ),
            Table(
                f"{ROWS:,} rows of evidence",
                many_cases(program, device),
                f"Each row makes {', '.join(OBSERVED)} true, false or unknown. hybrid's time is from tensors on the "
                f"host to answers on the host, with validation. ProbLog evaluates its compiled circuit row by row: "
                "its time is that of the first rows, scaled up, and those rows' answers are compared.",
            ),
        ]
