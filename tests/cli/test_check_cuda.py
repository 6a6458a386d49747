import json

import pytest

from examples.launch_ptx import SAXPY
from tests.ptx.conftest import nvrtc  # noqa: F401

pytestmark = pytest.mark.usefixtures("nvrtc")

SOURCE = """#include <size.h>
template <class T> __global__ void pick(T* x) {
    T kept[SIZE * TIMES];
    for (int i = 0; i < x[0]; i++) kept[i] = x[i];
    x[0] = kept[(int)x[1]];
}
"""


def test_check_takes_cuda(hybrid_command, tmp_path):
    (file := tmp_path / "k.cu").write_text(SOURCE)
    (tmp_path / "size.h").write_text("#define SIZE 256")
    arguments = ["check", file, "-I", tmp_path, "--arch", "sm_80", "--flag=-std=c++17"]
    assert "--name" in hybrid_command(*arguments, "-DTIMES").out
    (row,) = json.loads(hybrid_command(*arguments, "-DTIMES=2", "--name", "pick<float>", "--json").out)["kernels"]
    assert (row["kernel"], row["local"], row["spills"]) == ("pick<float>", 2048, 0)
    arguments += ["--name", "pick<int>"]
    done = hybrid_command(*arguments)
    assert done.code == 1 and f'{file}:3: error: identifier "TIMES"' in done.error
    done = hybrid_command(*arguments, "--json")
    assert done.code == 1 and json.loads(done.out)["diagnostics"][0]["line"] == 3


def test_the_options_of_cuda_are_refused_for_ptx(hybrid_command, tmp_path):
    (tmp_path / "k.ptx").write_text(SAXPY)
    done = hybrid_command("check", tmp_path / "k.ptx", "--name", "k<int>")
    assert done.code == 1 and "are for CUDA C++" in done.error
