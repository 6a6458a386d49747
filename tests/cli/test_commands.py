import json
from pathlib import Path

import pytest
import torch

import hybrid
from examples.launch_ptx import SAXPY


def test_demo(hybrid_command):
    done = hybrid_command("demo", "--json")
    backends = {row["backend"] for row in json.loads(done.out)}
    assert done.code == 0 and backends == ({"triton", "ptx"} if torch.cuda.is_available() else {"torch"})


def test_info(hybrid_command):
    assert "torch" in json.loads(hybrid_command("info", "--json").out)["backends"]
    assert "cuda-bindings" in hybrid_command("info").out
    assert hybrid_command("--version").out == f"hybrid {hybrid.__version__}\n"


def test_list(hybrid_command):
    rows = json.loads(hybrid_command("list", "--backend", "ptx", "--json").out)
    assert "weights_fill_leaf" in [row["op"] for row in rows] and {row["backend"][:3] for row in rows} == {"ptx"}
    assert "bfloat16" in hybrid_command("list", "softmax").out


def test_the_docs_have_the_current_op_table(hybrid_command):
    assert hybrid_command("list", "--markdown").out in (Path(__file__).parents[2] / "docs/ops.md").read_text()


def test_bench_covers_every_op_that_declares_an_input(hybrid_command, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    rows = json.loads(hybrid_command("bench", "--mib", 0.1, "--json").out)
    assert {"sum", "weights_build"} <= {row["op"] for row in rows}
    assert all(row["skipped"] or (row["ms"] > 0 and row["error"] < 1e-5) for row in rows)


def test_check(hybrid_command, tmp_path):
    file = tmp_path / "[bold]k.ptx"
    file.write_text(SAXPY)
    assert "saxpy" in hybrid_command("check", file, "--arch", "sm_80").out
    file.write_text(SAXPY.replace("fma.rn", "fmx.rn"))
    done = hybrid_command("check", file)
    assert done.code == 1 and f"{file}:27: error" in done.error and "fmx.rn.f32 total" in done.error
    done = hybrid_command("check", file, "--json")
    assert done.code == 1 and json.loads(done.out)["diagnostics"][0]["kernel"] == "saxpy"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "absent.ptx"], "absent.ptx: No such file"),
        (["check", __file__, "--arch", "fast"], "not a GPU architecture"),
        (["bench", "softmx"], "unknown op 'softmx'"),
        (["bench", "--dtype", "int3"], "unknown dtype"),
        (["bench", "--mib", "-1"], "size"),
        (["list", "sum", "--markdown"], "whole table"),
        (["list", "--backend", "opencl"], "unknown backend"),
    ],
)
def test_bad_input_gets_one_line(hybrid_command, arguments, cause):
    done = hybrid_command(*arguments)
    assert done.code == 1 and cause in done.error and done.error.count("\n") == 1


def test_check_without_ptxas_gets_one_line(hybrid_command, tmp_path, monkeypatch):
    monkeypatch.setattr("hybrid.ptx.assembler.assemblers", list)
    (tmp_path / "k.ptx").write_text(SAXPY)
    done = hybrid_command("check", tmp_path / "k.ptx")
    assert done.code == 1 and "no ptxas found" in done.error and done.error.count("\n") == 1


def test_help_describes_each_command_in_full(hybrid_command):
    text = " ".join(hybrid_command("--help").out.split())
    assert "and list the strongest." in text and "in a file that loads quickly." in text
