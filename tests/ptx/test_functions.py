"""A `.func` takes what it uses as parameters, and inlining keeps the meaning of a call."""

import shutil

import pytest
import torch

from hybrid import ptx
from hybrid.ptx import shipped, source
from tests.ptx.programs import kernel
from tests.ptx.test_check import ENTRY_FILES, builds


@pytest.fixture
def as_written(monkeypatch):
    """Leaves each function in its own scope, where ptxas refuses a caller's registers, parameters and labels."""
    monkeypatch.setattr(source, "inline", lambda lines: lines)
    monkeypatch.setattr(source, "shared_to_global", lambda line, base: line)


def assemble(path):
    return ptx.check(path, defines=builds(path)[0], options=ptx.JitOptions(optimization_level=0))


@pytest.mark.parametrize("path", ENTRY_FILES, ids=lambda path: path.stem)
def test_shipped_functions_use_nothing_of_their_callers(path, as_written):
    assert assemble(path).resources()


@pytest.mark.parametrize("reach", ["mov.u64 %at, %scratch;", "ld.param.u64 %at, [starts];"])
def test_a_function_that_reaches_out_is_named(reach, as_written, tmp_path):
    file = shutil.copytree(shipped.ROOT, tmp_path / "kernels") / "circuits" / "slot.ptx"
    lines = file.read_text().splitlines()
    index = next(index for index, line in enumerate(lines) if "mad.wide" in line)
    file.write_text("\n".join([*lines[:index], reach, *lines[index:]]))
    with pytest.raises(ptx.PtxError, match=rf"slot\.ptx:{index + 1}: error: Unknown symbol"):
        assemble(file.with_name("evaluate.ptx"))


def run(functions, body, device):
    out = torch.zeros(2, dtype=torch.int32, device=device)
    ptx.load(kernel(f"{body}\nst.global.v2.u32 [p], {{a, b}};", before=functions))["k"].launch(1, 1, out)
    return out.tolist()


CHANGES_ITS_PARAMETERS = """
.func (.reg .u32 sum) add_up(.reg .u32 a, .reg .u32 b)
{
    add.u32 a, a, 10;
    add.u32 b, b, 100;
    add.u32 sum, a, b;
    ret;
}
"""


@pytest.mark.parametrize("pragma", ["", "#pragma inline"])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("call (a), add_up, (a, b);", [113, 2]),
        ("call (b), add_up, (a, b);", [1, 113]),
        ("call (a), add_up, (a, a);", [112, 2]),
        ("call (b), add_up, (b, b);", [1, 114]),
        ("call (a), add_up, (b, a);", [113, 2]),
        (".reg .pred no;\nsetp.eq.u32 no, a, b;\n@no call (a), add_up, (a, b);", [1, 2]),
    ],
)
def test_a_call_changes_only_its_results(call, expected, pragma, ptx_device):
    assert run(pragma + CHANGES_ITS_PARAMETERS, f"mov.u32 a, 1;\nmov.u32 b, 2;\n{call}", ptx_device) == expected


def test_an_untyped_parameter_is_free_of_its_arguments_type():
    function = "#pragma inline\n.func (.reg .b32 twice) double(.reg .b32 a)\n{\nadd.f32 twice, a, a;\nret;\n}"
    assert ptx.check(kernel("call (a), double, (a);", before=function)).resources()


def test_a_users_inlined_function_may_still_use_its_callers_registers(ptx_device):
    function = "#pragma inline\n.func bump()\n{\nadd.u32 b, a, 1;\nret;\n}"
    assert run(function, "mov.u32 a, 4;\ncall bump;", ptx_device) == [4, 5]
