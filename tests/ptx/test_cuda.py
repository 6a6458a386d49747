"""CUDA C++, compiled by the real NVRTC and then run."""

import importlib
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hybrid
from examples.launch_ptx import SAXPY
from hybrid import ptx
from hybrid.cli import reports
from hybrid.core import tuning_file, tuning_keys
from hybrid.ptx import driver
from hybrid.ptx.nvrtc import library
from tests.ptx.programs import stored_by, storing

pytestmark = pytest.mark.usefixtures("nvrtc")

KERNELS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
namespace math {
template <class T, unsigned N> __global__ void scale(T* x, T by) {
    x[threadIdx.x] = float(x[threadIdx.x]) * float(by) * N;
}
}
struct Line { double slope; float offset; };
extern "C" __global__ void line(Line line, const float* __restrict__ x, double* y, int shift, bool negate, size_t n) {
    if (threadIdx.x < n) y[threadIdx.x] = (negate ? -1 : 1) * (line.slope * x[threadIdx.x] + line.offset + shift);
}
__global__ void fill(int* x) { *x = 1; }
__global__ void fill(const float* x, void* y) { *(float*)y = *x; }
namespace { __global__ void hidden(long long* x) { *x = -2; } }
"""
SCALES = {
    torch.float32: "math::scale<float, 2>",
    torch.float16: "math::scale<half, 1 + 1>",
    torch.bfloat16: "math::scale<__nv_bfloat16,2>",
}


@pytest.fixture
def module(ptx_device):
    return ptx.compile_cuda(KERNELS, names=list(SCALES.values()))


def test_templates_run_in_each_dtype_and_refuse_the_others(module, ptx_device):
    for dtype, name in SCALES.items():
        x = torch.arange(8, dtype=dtype, device=ptx_device)
        for _ in range(2):
            module[name].launch(1, 8, x, 0.5 + _)
        with pytest.raises(TypeError, match=r"argument 0 \(.*\*\) takes b?float\d\d, not float64"):
            module[name].launch(1, 8, x.double(), 1.0)
        with pytest.raises(ValueError, match="cannot hold"):
            module[name].launch(1, 8, x, 1e39)
        assert x.tolist() == list(range(0, 24, 3))


def test_kernels_are_found_by_any_spelling_of_their_names(module, ptx_device):
    assert set(module.names) == {*SCALES.values(), "line", "fill(int*)", "fill(float const*, void*)", "hidden"}
    assert all(module[name].name == name for name in module.names)
    assert (
        module["math::scale<half, 1 + 1>"] is module["::math::scale< __half,2u >"] is module["math::scale<__half, 2>"]
    )
    assert module["fill(const float *, void *)"] is module["_Z4fillPKfPv"]
    assert "fill" in module and "scale" not in module and 3 not in module
    with pytest.raises(KeyError, match=r"several kernels 'fill'; choose from .*fill\(int\*\)"):
        module["fill"]
    with pytest.raises(KeyError, match=r"it has .*hidden.*compile_cuda's names"):
        module["math::scale<float, 3>"]
    out = torch.zeros(1, dtype=torch.int64, device=ptx_device)
    module["hidden"].launch(1, 1, out)
    assert out.item() == -2
    module.kernel("fill(int*)", "ptr").launch(1, 1, out.zero_())  # a signature lifts the check of dtypes
    assert out.item() == 1


def test_a_launch_is_checked_against_the_cxx_types_also_after_a_good_one(module, ptx_device):
    x = torch.randn(8, device=ptx_device)
    y = torch.empty_like(x, dtype=torch.float64)
    good = [struct.pack("df4x", 0.1, 2.5), x, y, -7, 1, 8]
    module["line"].launch(1, 8, *good)
    for position, value, message in [
        (1, y, r"\(float const\*\) takes float32, not float64"),
        (2, y.long(), "takes float64, not int64"),
        (3, 2**31, r"\(int\) cannot hold"),
        (3, 1.0, "takes an integer"),
        (5, y, "takes an integer, not Tensor"),
        (5, None, "takes an integer, not NoneType"),
        (0, b"short", r"\(Line\) takes 16 bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            module["line"].launch(1, 8, *good[:position], value, *good[position + 1 :])
    torch.testing.assert_close(y, -(0.1 * x.double() - 4.5), rtol=1e-14, atol=0)


def test_defines_and_flags(ptx_device):
    source = storing("TWICE(A) + ON * 100 + BARE * 1000 + (__cplusplus >= 202002) * 10000 + FLAG")
    defines = {"A": "1 + 2", "TWICE(x)": "2 * (x)", "ON": True, "BARE": None}
    module = ptx.compile_cuda(source, defines=defines, flags=["-std=c++20", "-D", "FLAG=20"])
    assert stored_by(module, ptx_device) == 11126


def test_flags_that_ptx_cannot_carry_reach_the_assembler(ptx_device, monkeypatch):
    source = """__global__ void k(volatile int* x) {
        int kept[48];
        _Pragma("unroll") for (int i = 0; i < 48; i++) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 48; i++) x[i] = kept[47 - i];
    }"""
    load = driver.active.load_module
    for _ in range(2):  # the second as from the driver's cache, with no log
        k = ptx.compile_cuda(source, flags=["--maxrregcount=24"])["k"]
        assert k.registers == 24 and k.spills > 0 and k.local > 0
        monkeypatch.setattr(driver.active, "load_module", lambda *arguments: (load(*arguments)[0], ""))
    log = ptx.check_cuda(source, flags=["-arch", "compute_80", "-Xptxas", "-maxrregcount=32"])
    assert "sm_80" in log.info and log.resources()["k"].registers == 32
    assert [item.kernel for item in log.warnings()] == ["k"]


def test_cuda_s_own_headers_beside_the_stand_ins_for_c_s(nvrtc, ptx_device):
    standard = "".join(f"#include <{name}>\n" for name in ("cstdint", "cmath", "float.h", "climits", "stdio.h"))
    checks = """
    static_assert(sizeof(std::int64_t) == 8 && INT64_MIN == -INT64_MAX - 1 && UINT32_MAX == ~0u, "");
    static_assert(UCHAR_MAX == 255 && SHRT_MIN == -32768, "");
    static_assert(INT_MAX == ~0u >> 1 && 1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1 && LONG_MIN < 0, "");"""
    source = storing("std::floor(M_PI + *out) + (INFINITY > FLT_MAX + *out) + isnan(NAN + *out)", standard + checks)
    assert stored_by(ptx.compile_cuda(source), ptx_device) == 5
    if not any((folder / "cuda/std/limits").exists() for folder in nvrtc.header_dirs):
        pytest.skip("needs CCCL")
    source = storing("cuda::std::numeric_limits<int16_t>::max()", standard + "#include <cuda/std/limits>")
    module = ptx.compile_cuda(source)
    assert stored_by(module, ptx_device) == 32767 and not module.log.warnings() and not module.globals


def test_errors_and_warnings_name_the_user_s_file_and_line(tmp_path):
    (tmp_path / "part.cuh").write_text(
        "template <class T> __device__ void use(T x) {\n    x.grow();  // caf\xe9\n}\n", "cp1252"
    )
    main = tmp_path / "main (1).cu"
    main.write_text('#include "part.cuh"\n__global__ void k(int* x) {\n    int idle;\n    use(*x);\n}\n')
    with pytest.raises(ptx.PtxError, match=r"part\.cuh:2: error(?s:.*)instantiation(?s:.*)x\.grow") as caught:
        ptx.compile_cuda(main)
    (error,), (warning,) = caught.value.log.errors(), caught.value.log.warnings()
    assert (error.file, error.line) == (str((tmp_path / "part.cuh").resolve()), 2) and str(caught.value).encode()
    assert (warning.file, warning.line, warning.source_line) == (str(main), 3, "    int idle;")


def test_a_warning_is_in_the_log_also_from_the_cache(compilations):
    for _ in range(2):
        (warning,) = ptx.compile_cuda(storing(1, "\n#warning mind this")).log.warnings()
        assert "mind this" in warning.message and (warning.file, warning.line) == ("<cuda>", 2)
    assert len(compilations) == 1


def test_the_assembler_s_errors_lead_back_to_the_cxx(ptx_device):
    source = '__device__ void odd() {\n    asm volatile("frob.u32;");\n}\n__global__ void k(int*) { odd(); }'
    for build in (lambda: ptx.compile_cuda(source).load_on(), lambda: ptx.check_cuda(source)):
        with pytest.raises(ptx.PtxError, match=r"<cuda>:2: error: .*frob.*\(in k\)\n    asm volatile"):
            build()
    with pytest.raises(ptx.PtxError, match="'k' uses too much shared data"):
        ptx.check_cuda(storing("(big[*out] = 1, big[3])", "__shared__ int big[99999];"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"names": ["missing<int>"]}, ptx.PtxError, r'<names>: error: identifier "missing"'),
        ({"names": [3]}, TypeError, "names must hold strings"),
        ({"flags": ["--frob"]}, ptx.PtxError, "--frob"),
        ({"flags": ["-I"]}, ValueError, "needs a value"),
        ({"flags": ["-arch=sm_80"], "options": ptx.JitOptions(target="sm_90")}, ValueError, "sm_90 in options"),
        ({"options": ["-O3"]}, TypeError, "go in flags"),
        ({"options": ptx.JitOptions(target="sm_30")}, ptx.PtxError, "does not compile for sm_30, only for"),
        ({"defines": {"A B": 1}}, ValueError, "not the name of a macro"),
        ({"defines": ["A"]}, TypeError, "defines must be a dict"),
        ({"include_dirs": ["no such"]}, ValueError, "no such is not a folder"),
        ({"source_or_path": "absent.cu"}, FileNotFoundError, "absent.cu"),
        ({"source_or_path": SAXPY}, ValueError, "is PTX; use hybrid.ptx.load"),
        ({"source_or_path": "int a;\n\0int b;"}, ValueError, ":2: a NUL"),
        ({"source_or_path": "#include <vector>"}, ptx.PtxError, ":1: error.*device code alone"),
        ({"source_or_path": "#include <cub/absent.cuh>"}, ptx.PtxError, r"hybrid-kernels\[cuda\]"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ptx.compile_cuda(**{"source_or_path": storing(1), **arguments})


def test_without_nvrtc_one_line_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(ptx.PtxError, match=r"^CUDA C\+\+ needs NVRTC: .*hybrid-kernels\[cuda\].*$"):
        library.nvrtc.__wrapped__()


@pytest.fixture
def loads(ptx_device, monkeypatch):
    """Whether each image that the driver is given is a cubin."""
    seen, load = [], driver.active.load_module

    def spy(device, image, options):
        seen.append(image.startswith(b"\x7fELF"))
        return load(device, image, options)

    monkeypatch.setattr(driver.active, "load_module", spy)
    return seen


@pytest.mark.parametrize("later_major", [0, 1])
def test_an_nvrtc_newer_than_the_driver(nvrtc, ptx_device, loads, monkeypatch, later_major):
    version, run = f".version {driver.active.info(0).ptx_version[0] + later_major}.99".encode(), nvrtc.run

    def newer(*arguments):
        output = run(*arguments)
        return (
            output
            if output.code[:4] == b"\x7fELF"
            else output._replace(code=re.sub(rb"\.version \S+", version, output.code))
        )

    monkeypatch.setattr(nvrtc, "run", newer)
    module = ptx.compile_cuda(storing("seven", "__device__ int seven = 7;"))
    assert stored_by(module, ptx_device) == 7 == module.globals["seven"].item()
    # The simulator refuses cubins, as a driver may.
    assert loads == ([False] if later_major else [True] if ptx_device.type == "cuda" else [True, False])
    assert loads[-1] or any("lowered .version" in item.message for item in module.log.diagnostics)


@pytest.mark.gpu
def test_the_assembler_s_own_flags_load_a_cubin(ptx_device, loads):
    module = ptx.compile_cuda(storing(3), flags=["-Xptxas", "-O1"])
    assert stored_by(module, ptx_device) == 3 and loads == [True] and module.log.resources()["k"].registers


def test_each_architecture_gets_its_own_build_of_the_same_text(nvrtc, ptx_device, tmp_path, monkeypatch):
    actual, file = driver.active.info(0), tmp_path / "k.cu"
    file.write_text(storing("__CUDA_ARCH__"))
    other = "#if __CUDA_ARCH__ == 750\n__global__ void k(int) {}\n#else\n__global__ void k(int) {}\n#endif"
    with monkeypatch.context() as patch:
        patch.setattr(driver.active, "info", lambda device: actual._replace(arch=75))
        patch.setattr("hybrid.ptx.compiling.load_if_started", lambda module: module)
        module = ptx.compile_cuda(file)
        unstable = ptx.compile_cuda(other.replace("__global__", 'extern "C" __global__').replace("int", "double", 1))
    file.write_text("changed since")
    assert stored_by(module, ptx_device) == 10 * max(arch for arch in nvrtc.archs if arch <= actual.arch)
    with pytest.raises(ptx.PtxError, match="k has other parameters on sm_"):
        unstable.load_on()
    monkeypatch.setenv("HYBRID_PTX_ARCH", "sm_80")
    assert stored_by(ptx.compile_cuda(storing("__CUDA_ARCH__")), ptx_device) == 800


def test_threads_compile_at_once(ptx_device):
    with ThreadPoolExecutor(4) as pool:
        modules = list(pool.map(lambda index: ptx.compile_cuda(storing(index % 2)), range(4)))
    assert [stored_by(module, ptx_device) for module in modules] == [0, 1, 0, 1]


@pytest.fixture
def example(ptx_device):
    sys.modules.pop("examples.cuda_op", None)  # its module belongs to the driver that was active at the import
    yield importlib.import_module("examples.cuda_op")
    hybrid.define_op("softsign", lambda x: x)


def test_a_cuda_kernel_is_a_backend_like_any_other(example, ptx_device, monkeypatch, capsys):
    op, x = example.softsign, torch.tensor([-3.0, 0.0, 1.0], device=ptx_device, requires_grad=True)
    for function in (op, torch.compile(op, fullgraph=True, backend="aot_eager")):
        with hybrid.use("cuda"):
            y = function(x)
        assert y.tolist() == [-0.75, 0, 0.5] and torch.autograd.grad(y.sum(), x)[0].tolist() == [1 / 16, 1, 1 / 4]
    with hybrid.record() as calls:
        assert op(x.bfloat16()).tolist() == [-0.75, 0, 0.5]
    assert "cuda" in str(calls) and hybrid.explain(op, x).backend == "cuda"
    assert [(row["op"], row["dtypes"]) for row in reports.kernels([], "cuda")] == [
        ("softsign", ["float32", "bfloat16"])
    ]
    assert hybrid.compare(op, torch.randn(300, device=ptx_device))["cuda"].error < 1e-6
    example.main()
    assert "softsign: cuda" in capsys.readouterr().out
    monkeypatch.setenv("HYBRID_BACKEND", "softsign=cuda")
    with pytest.raises(hybrid.BackendNotSupported, match=r"cannot run on cuda.*no kernel for torch\.float64"):
        op(x.double())


def test_tuning_measures_a_cuda_kernel_and_sees_its_edits(example, ptx_device, tmp_path, monkeypatch):
    monkeypatch.setenv(tuning_file.VARIABLE, str(tmp_path / "tuning.json"))
    x = torch.randn(300, device=ptx_device)
    assert hybrid.tune(example.softsign, x).measurements["cuda"].ms > 0
    assert hybrid.explain(example.softsign, x).reason == "chosen by tuning"
    before, text = tuning_keys.fingerprint(example.softsign), example.SOURCE.read_text()
    for edited, same in (("// a note\n" + text, True), (text.replace("1.0f", "2.0f"), False)):
        example.module = ptx.compile_cuda(edited, names=list(example.NAMES.values()))
        assert (tuning_keys.fingerprint(example.softsign) == before) == same
