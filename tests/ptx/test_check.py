"""Sources, versions and diagnostics: all without a GPU."""

import itertools
import re
import subprocess

import pytest
import torch

from examples.launch_ptx import SAXPY
from hybrid import ptx
from hybrid.anomaly.novelty import launches as novelty_launches
from hybrid.circuits.queries import launches as circuit_launches
from hybrid.circuits.queries.semirings import DUAL, LARGEST, PAIRED, PLAIN, WIDE
from hybrid.htm import Config, launches, teams
from hybrid.ptx import shipped
from hybrid.ptx.assembler import assemblers, fit
from hybrid.ptx.source import read
from hybrid.ptx.targets import Target
from tests.ptx.programs import kernel, spilling

ENTRY_FILES = [path for path in sorted(shipped.ROOT.rglob("*.ptx")) if re.search(r"^\.version", path.read_text(), re.M)]


def builds(path):
    """The sets of defines to assemble a file with."""
    if path.parent.name == "circuits":
        return [
            circuit_launches.defines(semiring, torch.float32 if semiring is PAIRED else torch.float64, *form)
            for semiring in (PLAIN, PAIRED, WIDE, DUAL, LARGEST)
            for form in ((False, 32), (True, 16))
        ]
    if path.parent.name == "novelty":
        return [novelty_launches.defines()]
    if path.parent.name != "htm":
        return [{}]
    spec = Config(input_bits=454, boost_strength=1.0, punishment=0.01).spec()
    if path.stem.endswith(("cluster_step", "grid_step")):
        form, in_shared = path.stem.split("_")[-2], not path.stem.startswith("large")
        return [teams.defines(form, spec, teams.Team(5, 3), in_shared)]
    if path.stem == "fused_step":
        return [launches.defines(spec, shape) for shape in (launches.ALONE, launches.CROWDED)]
    return [
        launches.defines(spec, launches.CROWDED) | launches.stage_defines(name) for name in launches.STAGE_ARGUMENTS
    ]


@pytest.mark.parametrize("path", ENTRY_FILES, ids=lambda path: path.stem)
def test_shipped_ptx_assembles_without_spills(path):
    own = Target.parse(read(path).target)
    archs = [arch for arch in ("sm_80", "sm_90", "sm_120") if Target.parse(arch) >= own]
    for arch, defines in itertools.product(archs, builds(path)):
        log = ptx.check(path, arch, defines=defines)
        assert log.resources() and not log.warnings()
        assert all(usage.spills == 0 for usage in log.resources().values())


def test_shipped_ptx_is_ascii():
    assert ENTRY_FILES and all(path.read_bytes().isascii() for path in shipped.ROOT.rglob("*.ptx"))


def test_an_error_shows_its_kernel_file_and_line_through_an_include(tmp_path):
    (tmp_path / "part.ptx").write_text("/* two\nlines */\n.func helper()\n{\n    frob.u32 a;  // oops\n}\n")
    (tmp_path / "main.ptx").write_text(kernel("mov.u32 a, nope;", before='#include "part.ptx"\n#include "part.ptx"'))
    with pytest.raises(ptx.PtxError, match=r"frob\.u32 a;  // oops") as caught:
        ptx.check(tmp_path / "main.ptx")
    places = {(item.kernel, item.file, item.line) for item in caught.value.log.errors() if item.line}
    assert ("helper", str(tmp_path / "part.ptx"), 5) in places and caught.value.log.has_errors


def test_defines_can_be_overridden():
    text = kernel("mov.KIND a, VALUE;", before="#define KIND u32\n#define VALUE 1")
    assert "mov.u32 a, 1;" in read(text).code and "mov.u32 a, 7;" in read(text, {"VALUE": 7}).code


def test_a_long_log_is_whole():
    with pytest.raises(ptx.PtxError, match=r"more in \.log") as caught:
        ptx.check(kernel("\n".join(f"mov.u32 a, missing{n};" for n in range(900))))
    assert "missing899" in caught.value.log.error


def test_spills_and_options():
    assert ptx.check(spilling()).resources()["k"].spills == 0
    log = ptx.check(spilling(), options=ptx.JitOptions(max_registers=24, line_info=True))
    assert log.resources()["k"].registers == 24 and log.resources()["k"].spills > 0
    assert [item.kernel for item in log.warnings()] == ["k"]
    with pytest.raises(ValueError, match="optimization_level"):
        ptx.JitOptions(optimization_level=9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "k.ptx").write_bytes(("// caf\xe9\n" + SAXPY).replace("\n", "\r\n").encode(encoding))
    assert list(ptx.check(str(tmp_path / "k.ptx")).resources()) == ["saxpy"]


def test_a_version_is_lowered_where_the_code_allows_it(monkeypatch):
    assert "lowered .version 99.9" in ptx.check(SAXPY.replace("7.0", "99.9")).diagnostics[0].message
    hopper = ".version 8.0\n.target sm_90\n.address_size 64\n"
    with pytest.raises(ptx.PtxError, match=r"sm_90 needs PTX 7\.8, and this driver reads PTX up to 7\.4"):
        fit(read(kernel("", header=hopper)), None, (7, 4), "this driver")
    monkeypatch.setenv("HYBRID_PTX_VERSION", "7.8")
    with pytest.raises(ptx.PtxError, match="the code needs the newer version"):
        ptx.check(kernel(".reg .pred one;\nelect.sync a|one, -1;", header=hopper))


def test_the_architecture_can_be_overridden(monkeypatch):
    monkeypatch.setenv("HYBRID_PTX_ARCH", "sm_89")
    assert "for 'sm_89'" in ptx.check(SAXPY).info
    monkeypatch.setenv("HYBRID_PTX_ARCH", "hopper")
    with pytest.raises(ValueError, match="HYBRID_PTX_ARCH"):
        ptx.check(SAXPY)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120", "sm_121"])
def test_lowest_versions_agree_with_ptxas(arch):
    major, minor = ptx.lowest_version(arch)
    if (major, minor) > assemblers()[-1][0]:
        pytest.skip("this ptxas is too old")
    assert ptx.check(kernel("", header=f".version {major}.{minor}\n.target {arch}\n.address_size 64\n"), arch).info
    below = f"{major}.{minor - 1}" if minor else {7: "6.5", 8: "7.8"}[major]
    with pytest.raises(ptx.PtxError, match="does not support"):
        ptx.check(kernel("", header=f".version {below}\n.target {arch}\n.address_size 64\n"), arch)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ptxas error : 'scale', line 10; error : bad text", ("error", "scale", None, 10, "bad text")),
        ("ptxas application ptx input, line 3; fatal   : a: b", ("fatal", None, "application ptx input", 3, "a: b")),
        ("ptxas my, file.ptx, line 2; warning : slow", ("warning", None, "my, file.ptx", 2, "slow")),
        ("ptxas error   : Entry function 'f' is big", ("error", "f", None, None, "Entry function 'f' is big")),
    ],
)
def test_forms_of_log_lines(line, expected):
    (item,) = ptx.JitLog.parse(line).diagnostics
    assert (item.severity, item.kernel, item.file, item.line, item.message) == expected


def test_real_logs(data_dir):
    logs = {}
    for section in (data_dir / "ptxas-logs.txt").read_text().split("### ")[1:]:
        title, _, text = section.partition("\n")
        if "minimum" not in title:
            log = logs[title.split(":")[0]] = ptx.JitLog.parse(text)
            assert log.has_errors == bool(re.search("rc 255|CUDA_ERROR", title)), title
            assert [item.line for item in log.diagnostics if item.line] == list(
                map(int, re.findall(r"line (\d+)", text))
            )
            assert not any(item.message.startswith("ptxas") for item in log.diagnostics)
    assert logs["spill"].resources()["k"].spills == 840 and logs["ok_verbose"].resources()["k"].shared == 128
    assert list(logs["two_kernels"].resources()) == ["k2", "k"]
    assert logs["driver JIT (driver 580, H200), good"].resources()["add"].registers == 12


def test_a_cubin_that_is_cut_short_never_reaches_the_driver(tmp_path):
    (tmp_path / "k.ptx").write_text(SAXPY)
    for _, ptxas in assemblers():
        subprocess.run([ptxas, "-arch=sm_80", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
        cubin = (tmp_path / "k.cubin").read_bytes()
        assert read(cubin) == cubin
        for length in (10, len(cubin) // 2, len(cubin) - 1):
            with pytest.raises(ValueError, match="cut short"):
                ptx.load(cubin[:length])


@pytest.mark.parametrize("comment", ["/* open", "/*/"])
def test_a_comment_that_is_never_closed_is_refused(comment):
    with pytest.raises(ValueError, match=r":4: this /\* comment is never closed"):
        ptx.check(kernel("", before=comment))


def test_mistaken_options_are_named():
    with pytest.raises(ptx.PtxError, match=r"has \.target sm_80, so it does not assemble for sm_75"):
        ptx.check(SAXPY, "sm_75")
    with pytest.raises(TypeError, match="JitOptions, not dict"):
        ptx.load(SAXPY, {"max_registers": 32})
