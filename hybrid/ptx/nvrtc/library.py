"""Every call into NVRTC, and where the headers of its release lie."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybrid.ptx.diagnostics import PtxError
from hybrid.ptx.targets import Version
from hybrid.runtime.messages import first_line

INSTALL = 'pip install "hybrid-kernels[cuda]"'
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")


class Output(NamedTuple):
    """`code` is PTX or a cubin, and empty after an error. `symbols` has the symbol of each name expression."""

    code: bytes
    log: str
    symbols: dict[str, str]


class Nvrtc:
    def __init__(self, bindings: Any, path: Path) -> None:
        self._api, self._path = bindings, path
        self.version: Version = tuple(self._check(bindings.nvrtcVersion()))  # type: ignore[assignment]
        self.archs: list[int] = list(self._check(bindings.nvrtcGetSupportedArchs())[0])
        status = path.stat()
        self.identity = f"{self.version} {path} {status.st_size} {status.st_mtime_ns}"  # the version has no patch level

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    @functools.cached_property
    def header_dirs(self) -> tuple[Path, ...]:
        """Of this library's toolkit or wheels. Another release's headers may not compile, so none are looked for."""
        major = self.version[0]
        wheels = _CUDA_12_WHEELS if major == 12 else (f"cu{major}",)
        roots = [self._path.parent.parent]
        if roots[0].parent.name == "nvidia":
            sites = [roots[0].parent.parent, *map(Path, sys.path)]
            roots += [site / "nvidia" / wheel for site in sites for wheel in wheels]
        folders = (root / name for root in roots for name in ("include", "include/cccl"))
        return tuple(dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder)))

    def _check(self, result: tuple[Any, ...]) -> list[Any]:
        status, *values = result
        if status:
            raise PtxError(f"NVRTC failed: {status.name}")
        return values

    def _fetch(self, program: Any, what: str) -> bytes:
        buffer = bytearray(self._check(getattr(self._api, f"nvrtcGet{what}Size")(program))[0])
        if buffer:
            self._check(getattr(self._api, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    def run(self, files: Mapping[str, str], flags: Sequence[str], names: Sequence[str], cubin: bool = False) -> Output:
        """Compiles the first of `files`, which may include the others by their names."""
        api, (name, *headers), (text, *header_texts) = self._api, map(_encode, files), map(_encode, files.values())
        # NVRTC's own cache starts the driver.
        arguments = list(map(_encode, [*flags, *(["--no-cache"] if self.version >= (12, 9) else [])]))
        expressions = {each: _encode(each) for each in names}
        (program,) = self._check(api.nvrtcCreateProgram(text, name, len(headers), header_texts, headers))
        try:
            for expression in expressions.values():
                self._check(api.nvrtcAddNameExpression(program, expression))
            (status,) = api.nvrtcCompileProgram(program, len(arguments), arguments)
            log = self._fetch(program, "ProgramLog").replace(b"\0", b"").decode(errors="replace")
            if status:
                return Output(b"", log or f"nvrtc: error: {status.name}", {})
            symbols = {
                each: self._check(api.nvrtcGetLoweredName(program, expression))[0].decode()
                for each, expression in expressions.items()
            }
            return Output(self._fetch(program, "CUBIN" if cubin else "PTX"), log, symbols)
        finally:
            api.nvrtcDestroyProgram(program)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@functools.cache
def nvrtc() -> Nvrtc:
    try:
        from cuda.bindings import nvrtc as bindings
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Nvrtc(bindings, Path(load_nvidia_dynamic_lib("nvrtc").abs_path).resolve())
    except (ImportError, RuntimeError, OSError) as error:
        raise PtxError(f"CUDA C++ needs NVRTC: {INSTALL} ({first_line(error)[:200]})") from None
