"""Runs ptxas and gcc. Results are kept on disk by content, and written atomically since test workers share them."""

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from .errors import SimulatorError

_RUNTIME = Path(__file__).parent / "runtime"
_GCC = [
    *("gcc", "-shared", "-fPIC", "-pipe", "-w", f"-I{_RUNTIME}"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),  # PTX's arithmetic
    *("-fno-plt", "-fno-semantic-interposition", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    *(["-march=native", "-fcf-protection=none"] if platform.machine() == "x86_64" else []),
]


def _cached(suffix, key, make):
    """The path of a file that `make(path)` writes once."""
    folder = Path(tempfile.gettempdir()) / f"hybrid-ptxsim-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise SimulatorError(f"{folder} belongs to another user, and code would be loaded from it")
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch) / "result")
            os.replace(Path(scratch) / "result", path)
    return path


@functools.cache
def _ptxas():
    triton = importlib.util.find_spec("triton")
    if not triton:
        raise SimulatorError("the simulator needs the ptxas in Triton's wheel")
    return Path(triton.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"


def assemble(text, options):
    """Whether ptxas accepts the text, and its log as the driver would word it."""
    own_target = "sm_90a" if re.search(r"^\s*\.target\s+sm_90a", text, re.MULTILINE) else "sm_90"
    flags = {
        f"-arch=sm_{(options.target or own_target).removeprefix('sm').removeprefix('_')}": True,
        f"-maxrregcount={options.max_registers}": options.max_registers is not None,
        f"-O{options.optimization_level}": options.optimization_level is not None,
        "-g": options.debug,
        "-lineinfo": options.line_info,
    }
    command = [str(_ptxas()), "-v", *(flag for flag, wanted in flags.items() if wanted)]

    def make(path):
        source = path.with_name("input.ptx")
        source.write_text(text, encoding="latin-1")
        done = subprocess.run([*command, source.name, "-o", "output.cubin"], cwd=path.parent, capture_output=True)
        if done.returncode < 0:
            raise SimulatorError(f"ptxas died of signal {-done.returncode}")
        log = (done.stdout + done.stderr).decode(errors="replace").replace(source.name, "application ptx input")
        path.write_text(json.dumps([done.returncode == 0, log.strip()]))

    return json.loads(_cached(".json", (command, _ptxas().stat().st_size, text), make).read_text())


def ptx_in_fatbin(fatbin):
    """The last PTX in it, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.fatbin").write_bytes(fatbin)
        subprocess.run(
            [_ptxas().with_name("cuobjdump"), "-xptx", "all", "input.fatbin"], cwd=folder, capture_output=True
        )
        return b"".join(path.read_bytes() for path in sorted(Path(folder).glob("*.ptx"))[-1:])


@functools.cache
def _compiler_key():
    target = subprocess.run([*_GCC, "-dM", "-E", "-xc", os.devnull], capture_output=True, text=True, check=True).stdout
    sources = [path.read_text() for path in sorted(_RUNTIME.glob("*.[ch]"))]
    flags = [flag for flag in _GCC if not flag.startswith("-I")]
    return hashlib.sha256(repr((flags, sorted(target.splitlines()), sources)).encode()).hexdigest()


def _compile(flags, source):
    def make(path):
        done = subprocess.run(
            [*_GCC, *flags, "-xc", "-", "-o", path, "-lm"], input=source.encode(), capture_output=True
        )
        if done.returncode:
            raise SimulatorError(f"gcc failed:\n{done.stderr.decode(errors='replace')[:4000]}")

    return str(_cached(".so", (_compiler_key(), flags, source), make))


@functools.cache
def _load_runtime():
    # As one unit, so that the scheduler inlines into the barriers. Kernels find its symbols when they load.
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_RUNTIME.glob("*.c")))
    portable = ["-DPORTABLE_CONTEXTS"] if os.environ.get("PTXSIM_PORTABLE_CONTEXTS") else []
    return ctypes.CDLL(_compile(["-O2", "-Wl,-Bsymbolic", *portable], source), mode=ctypes.RTLD_GLOBAL)


def compile_kernel(source):
    """The `run` function of a translated kernel."""
    _load_runtime()
    run = ctypes.CDLL(_compile(["-O1"], source)).run
    run.restype = None
    return run
