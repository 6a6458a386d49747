"""Load, check and launch PTX and CUDA C++."""

from hybrid.ptx.assembler import check
from hybrid.ptx.compiling import check_cuda, compile_cuda
from hybrid.ptx.diagnostics import Diagnostic, JitLog, PtxError
from hybrid.ptx.driver import DriverError
from hybrid.ptx.kernel import Kernel
from hybrid.ptx.module import Module, load
from hybrid.ptx.options import JitOptions
from hybrid.ptx.targets import lowest_version

__all__ = [
    "Diagnostic",
    "DriverError",
    "JitLog",
    "JitOptions",
    "Kernel",
    "Module",
    "PtxError",
    "check",
    "check_cuda",
    "compile_cuda",
    "load",
    "lowest_version",
]
