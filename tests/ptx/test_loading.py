"""What `load` and `check` make of things other than clean PTX, and what the assembler's log must not hide."""

import shutil
import struct
import subprocess
import sys

import pytest
import torch

from examples.launch_ptx import SAXPY
from hybrid import ptx
from hybrid.ptx import binaries, driver
from hybrid.ptx.assembler import assemblers
from tests.ptx.programs import kernel, storing

MANGLED = kernel("ld.global.u32 a, [_ZN2ns4fiveE];\nst.global.u32 [p], a;", before=".global .s32 _ZN2ns4fiveE = 5;")
MANGLED = MANGLED.replace(" k(", " _ZN2ns4fillIiLi4EEEvPT_(")
NAME = "ns::fill<int, 4>"


def fatbin_of(text):
    """One part: plain PTX 7.0 for sm_80, as NVIDIA's fatbinary would write it."""
    code = text.encode() + bytes(8 - len(text) % 8)
    part = struct.pack("<HHIQIIHHIIIQQQ", 1, 257, 80, len(code), 0, 64, 0, 7, 80, 0, 0, 17, 0, 0)
    part += struct.pack("<II8x", 72, 0) + code
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(part)) + part


def assembled(text, arch, folder):
    (folder / "k.ptx").write_text(text)
    subprocess.run(
        [assemblers()[-1 if arch >= 100 else 0][1], f"-arch=sm_{arch}", "k.ptx", "-o", "k.cubin"],
        cwd=folder,
        check=True,
    )
    return folder / "k.cubin"


@pytest.mark.parametrize("form", [str, fatbin_of])
def test_ptx_and_fatbins_run_by_their_cxx_names(form, ptx_device):
    module, out = ptx.load(form(MANGLED)), torch.zeros(1, dtype=torch.int32, device=ptx_device)
    assert module.names == ["_ZN2ns4fillIiLi4EEEvPT_"] and module[NAME] is module[module.names[0]]
    module[NAME].launch(1, 1, out)
    assert out.item() == 5 == module.globals["ns::five"].item()
    with pytest.raises(TypeError, match="takes 1 arguments"):
        module[NAME].launch(1, 1)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_compressed_fatbin_from_nvcc(tmp_path):
    (tmp_path / "k.cu").write_text(storing("n", "__device__ int n = 3;"))
    subprocess.run(["nvcc", "-fatbin", "-arch=sm_80", "k.cu"], cwd=tmp_path, check=True)
    module = ptx.Module((tmp_path / "k.fatbin").read_bytes(), ptx.JitOptions())
    assert [parameter.size for parameter in module["k"].parameters] == [8] and list(module.globals) == ["n"]


def test_a_cubin_lists_its_names_but_needs_a_signature(tmp_path):
    module = ptx.Module(assembled(MANGLED, 80, tmp_path).read_bytes(), ptx.JitOptions())
    assert NAME in module and list(module.globals) == ["ns::five"] and module.kernel(NAME, "ptr").parameters
    with pytest.raises(ValueError, match="signature"):
        module[NAME]


@pytest.mark.gpu
def test_a_cubin_runs_by_its_cxx_names(ptx_device, tmp_path):
    module = ptx.load(assembled(MANGLED, driver.active.info(0).arch, tmp_path))
    out = torch.zeros(1, dtype=torch.int32, device=ptx_device)
    module.globals["ns::five"].view(torch.int32).fill_(6)
    module.kernel(NAME, "ptr").launch(1, 1, out)
    assert out.item() == 6


def test_without_cuobjdump_a_fatbin_runs_by_symbol_and_signature(ptx_device, monkeypatch):
    monkeypatch.setattr(binaries, "tools", lambda name: [])
    x = torch.ones(4, device=ptx_device)
    ptx.load(fatbin_of(SAXPY)).kernel("saxpy", "f32, ptr, ptr, u32").launch(1, 4, 2.0, x, x, 4)
    assert x.eq(3).all()


def test_a_binary_that_is_not_whole_or_not_for_a_gpu_never_reaches_the_driver():
    whole = fatbin_of(SAXPY)
    for length in (4, 20, len(whole) - 1):
        with pytest.raises(ValueError, match="<fatbin> is cut short"):
            ptx.load(whole[:length])
    for size in (0, 2**40):
        with pytest.raises(ValueError, match="damaged"):
            ptx.load(whole[:20] + struct.pack("<IQ", bool(size) * 80, size) + whole[32:])
    with pytest.raises(ValueError, match="a fatbin, which is built already"):
        ptx.check(whole)
    with open(sys.executable, "rb") as program, pytest.raises(ValueError, match="code for a CPU"):
        ptx.load(program.read(4096))


@pytest.mark.parametrize("use", [ptx.load, ptx.check])
def test_cuda_cxx_is_sent_to_compile_cuda(use, tmp_path):
    (tmp_path / "k.cu").write_text("KERNEL(k) {}")
    for given in (storing(1), storing(1, '// .version 7.0\n#include "absent.h"').encode("utf-16"), tmp_path / "k.cu"):
        with pytest.raises(ValueError, match=r"is CUDA C\+\+.*compile_cuda"):
            use(given)
    assert use("// from __global__ void saxpy\n" + SAXPY)


@pytest.mark.parametrize("text", ["", "def kernel():\n    pass\n"])
def test_other_text_is_no_module_either(text):
    with pytest.raises(ptx.PtxError, match=r"not PTX: it has no \.version"):
        ptx.load(text)


def test_a_loss_of_speed_is_a_warning():
    body = """.reg .f32 d<4>;
    ld.global.u64 wide, [p];
    ld.global.v4.f32 {d0, d1, d2, d3}, [p];
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, wide, wide, 1, 1, 1, 0, 0;
    st.global.f32 [p+16], d0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, wide, wide, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.v4.f32 [p], {d0, d1, d2, d3};"""
    log = ptx.check(kernel(body, header=".version 8.0\n.target sm_90a\n.address_size 64\n"))
    assert any("serialized" in item.message and item.kernel == "k" for item in log.warnings()), log.info


def test_a_stack_frame_shows_as_local_memory(ptx_device):
    body = """.local .align 4 .b8 frame[2048];
    mov.u64 wide, frame;
    ld.global.u32 a, [p];
    mad.wide.u32 wide, a, 4, wide;
    st.local.u32 [wide], a;
    ld.local.u32 b, [frame+8];
    st.global.u32 [p], b;"""
    usage, k = ptx.check(kernel(body)).resources()["k"], ptx.load(kernel(body))["k"]
    assert (usage.local, usage.spills) == (2048, 0) == (k.local, k.spills)
