"""Cubins and fatbins: whether they are whole, and what is in them."""

import importlib.util
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_ELF_MAGIC, _FATBIN_MAGIC = b"\x7fELF", b"\x50\xed\x55\xba"
_ELF_HEADER = struct.Struct("<18xH12xQQ6xHHHH2x")  # its machine, and where the two tables lie that end a cubin
_CUDA_MACHINE = 190
_FATBIN_HEADER = struct.Struct("<6xHQ")  # the bytes of the header, and of what follows it
_FATBIN_PART = struct.Struct("<4xIQ")  # the same

_SECTION = re.compile(r"^Fatbin \w+ code:$", re.MULTILINE)
_KERNEL = re.compile(r"^STT_FUNC .* STO_ENTRY +(\S+)$", re.MULTILINE)
_VARIABLE = re.compile(r"^STT_(?:CUDA_)?OBJECT .* ([\w$]+)$", re.MULTILINE)


class Listing(NamedTuple):
    kernels: list[str]
    variables: list[str]
    ptx: str  # all that a fatbin holds


def kind_of(content: bytes) -> str | None:
    return {_ELF_MAGIC: "cubin", _FATBIN_MAGIC: "fatbin"}.get(content[:4])


def check_whole(binary: bytes, name: str) -> None:
    """The driver is given no length, so it would read past the end of a binary that was cut short."""

    def require(needed: int) -> None:
        if len(binary) < needed:
            raise ValueError(f"{name} is cut short: it has {len(binary)} bytes, and needs at least {needed}")

    if kind_of(binary) == "cubin":
        require(_ELF_HEADER.size)
        machine, segments_at, sections_at, segment, segments, section, sections = _ELF_HEADER.unpack_from(binary)
        if machine != _CUDA_MACHINE:
            raise ValueError(f"{name} is code for a CPU; build the kernels with nvcc's -cubin, -fatbin or -ptx")
        return require(max(segments_at + segments * segment, sections_at + sections * section))
    require(_FATBIN_HEADER.size)
    position, rest = _FATBIN_HEADER.unpack_from(binary)
    require(end := position + rest)
    while position + _FATBIN_PART.size <= end and (part := _FATBIN_PART.unpack_from(binary, position))[0]:
        position += sum(part)
    if position != end:
        raise ValueError(f"{name} is damaged: the sizes of its parts do not add up")


def tools(pattern: str) -> list[Path]:
    """Those of NVIDIA's programs in Triton's wheel, else the one on PATH."""
    spec = importlib.util.find_spec("triton")  # importing it is slow
    paths = list(Path(spec.origin).parent.glob(f"backends/nvidia/bin/{pattern}*")) if spec and spec.origin else []
    return paths or [Path(found) for found in [shutil.which(pattern)] if found]


def list_contents(binary: bytes) -> Listing:
    """Empty where there is no cuobjdump that reads it."""
    if not (found := tools("cuobjdump")):
        return Listing([], [], "")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"input.{kind_of(binary)}")).write_bytes(binary)
        symbols, texts = (
            subprocess.run([found[0], flag, path], capture_output=True, text=True, errors="replace").stdout
            for flag in ("--dump-elf-symbols", "--dump-ptx")
        )
    ptx = "".join(section[section.index(".version") :] for section in _SECTION.split(texts) if ".version" in section)
    return Listing(_KERNEL.findall(symbols), _VARIABLE.findall(symbols), ptx)
