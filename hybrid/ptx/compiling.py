"""CUDA C++, as a module or as a log."""

import os
from collections.abc import Mapping, Sequence

from hybrid.ptx import driver
from hybrid.ptx.assembler import DEFAULT_ARCH
from hybrid.ptx.diagnostics import JitLog
from hybrid.ptx.module import Module, load_if_started
from hybrid.ptx.nvrtc.job import describe_job
from hybrid.ptx.nvrtc.program import Program
from hybrid.ptx.options import JitOptions
from hybrid.ptx.source import Defines, PtxInput
from hybrid.ptx.targets import Target


def compile_cuda(
    source_or_path: PtxInput,
    options: JitOptions | None = None,
    defines: Defines | None = None,
    *,
    names: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    flags: Sequence[str] = (),
) -> Module:
    """A module from CUDA C++ text or a file of it, compiled by NVRTC and cached on disk. Raises PtxError.

    `names` are the templates to instantiate, as in "scale<float, 4>". `headers` gives the text of includes by their
    names, and `flags` go to NVRTC. The target is `options.target`, else that of each GPU that runs the module.
    """
    job = describe_job(source_or_path, options, defines, names, headers, include_dirs, flags)
    active = driver.active
    by_device = active.device_count() and not job.options.target
    arch = active.info(active.current_device()).arch if by_device else Target.parse(DEFAULT_ARCH).number
    return load_if_started(Module(Program(job, arch), job.options))


def check_cuda(
    source_or_path: PtxInput,
    options: JitOptions | None = None,
    defines: Defines | None = None,
    *,
    names: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    flags: Sequence[str] = (),
) -> JitLog:
    """Compiles and assembles as `compile_cuda` would, without a GPU. Returns the log, or raises PtxError.

    The target is `options.target`, then `HYBRID_PTX_ARCH`, then sm_90.
    """
    job = describe_job(source_or_path, options, defines, names, headers, include_dirs, flags)
    program = Program(job, Target.parse(DEFAULT_ARCH).number)
    return program.first.log + program.assemble(program.first)[1]
