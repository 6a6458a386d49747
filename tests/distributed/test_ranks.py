"""Real processes. They are slow to start, so each test starts one set, and the checks are in the modules beside it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import typer

from hybrid.anomaly.files.sharding import own_device
from hybrid.cli import app
from tests.distributed.detect_runs import assert_same_files, detect, write_series

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton, fork and the loopback interface lo")


def python(*arguments, cwd, **variables):
    """The standard output of a command that succeeds. If it hangs, its ranks end with it."""
    local = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment = {**os.environ, **local, "PYTHONPATH": str(HERE.parents[1]), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True, **pipes) as process:
        try:
            out, error = process.communicate(timeout=600)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, out + error
    return out


def passed_checks(folder, device, ranks, **variables):
    pytest.importorskip("transformers", reason="needs transformers")
    out = python("-m", "tests.distributed.worker", folder, device, ranks, cwd=folder, **variables)
    return Counter(re.findall(r"passed (check_\w+)", out))


def checks_of(*modules):
    return [name for module in modules for name in re.findall(r"def (check_\w+)", (HERE / module).read_text())]


def test_two_processes_on_gloo(tmp_path):
    expected = dict.fromkeys(checks_of("optimizer_checks.py", "model_checks.py", "detect_checks.py"), 2)
    expected["check_a_rank_that_vanishes_ends_all"] = 1
    assert passed_checks(tmp_path, "cpu", 2, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="") == expected


@pytest.mark.gpu
def test_one_process_on_nccl(tmp_path):
    expected = dict.fromkeys(checks_of("optimizer_checks.py", "model_checks.py"), 1)
    assert passed_checks(tmp_path, "cuda", 1, TRITON_INTERPRET="0") == expected


def test_torchrun_resumes_one_process_and_leaves_the_same_bytes(tmp_path):
    """On a machine with GPUs, both the ranks and the one process use them."""
    alone, together = tmp_path / "alone", tmp_path / "together"
    arguments = ["in", "-o", "out", "--state", "state", "--probation", "6", "--threshold", "0.01", "--json"]
    write_series(alone, "a.csv", 9, 2)
    write_series(alone, "gone.csv", 4)
    assert detect(alone, *arguments)[0] == 0 and not torch.distributed.is_initialized()
    (alone / "in/gone.csv").unlink()
    write_series(alone, "a.csv", 20, 2)
    write_series(alone, "bb.csv", 3)
    shutil.copytree(alone, together)

    arguments += ["--plot", "plot.svg"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--rdzv-conf", "is_host=1"]
    out = python(*torchrun, *meeting, "-m", "hybrid", "detect", *arguments, cwd=together)
    assert detect(alone, *arguments)[:2] == (0, out) and json.loads(out)["anomalies"]
    assert_same_files(together, alone)


def test_torchrun_passes_on_every_flag():
    """Its parser refuses a flag, even after the command, if that starts two of its own."""
    from torch.distributed.run import parse_args

    flags = [flag for option in typer.main.get_command(app).commands["detect"].params for flag in option.opts]
    arguments = ["detect", *flags, "--help", "--range", "-1", "1"]
    assert "--state" in flags and parse_args(["-m", "hybrid", *arguments]).training_script_args == arguments


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [(4, None, "cuda:3"), (2, "cuda", "cuda:1"), (4, "cuda:0", "cuda:0"), (4, "cpu", "cpu"), (0, None, "cpu")],
)
def test_a_rank_takes_its_own_gpu(monkeypatch, gpus, asked, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert own_device(asked) == torch.device(expected)
