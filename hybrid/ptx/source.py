"""PTX text that remembers where each line came from: includes, defines and the header's directives."""

import dataclasses
import functools
import gzip
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hybrid.ptx import binaries
from hybrid.ptx.inlining import inline
from hybrid.ptx.relocating import shared_to_global
from hybrid.ptx.targets import Version, version_text

MAX_BYTES = 256 << 20

PtxInput = str | bytes | os.PathLike[str]
Defines = Mapping[str, object]

_COMMENT_OR_STRING = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_DIRECTIVE = re.compile(r'\s*#\s*(?:include\s+"(?P<path>[^"]+)"|define\s+(?P<name>\w+)(?P<value>\s.*|))\s*$')
_WORD = re.compile(r"(?<![\w%$])[A-Za-z_]\w*")
_VERSION = re.compile(r"\.version\s+((\d+)\.(\d+))")
_TARGET = re.compile(r"\.target\s+(sm_\d+[af]?)")
_CXX = re.compile(r"\b(?:__global__|__device__|__constant__)\b|\btemplate\s*<|#\s*include\s*<")


class Origin(NamedTuple):
    file: str
    line: int
    text: str


@dataclasses.dataclass(frozen=True)
class Source:
    """`code` is what the assembler reads: includes and defines resolved, comments blanked.

    `titles` has the C++ names of the kernels, if it was compiled from C++.
    """

    name: str
    code: str
    origins: tuple[Origin, ...]
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def origin(self, line: int) -> Origin | None:
        return self.origins[min(line, len(self.origins)) - 1] if line > 0 and self.origins else None

    @property
    def version(self) -> Version | None:
        match = _VERSION.search(self.code)
        return (int(match[2]), int(match[3])) if match else None

    @property
    def target(self) -> str | None:
        match = _TARGET.search(self.code)
        return match[1] if match else None

    def with_version(self, version: Version) -> "Source":
        return self._replace_first(_VERSION, version_text(version))

    def with_target(self, target: str) -> "Source":
        return self._replace_first(_TARGET, target)

    def _replace_first(self, directive: re.Pattern[str], value: str) -> "Source":
        match = directive.search(self.code)
        if not match:
            return self
        return dataclasses.replace(self, code=self.code[: match.start(1)] + value + self.code[match.end(1) :])


def read(text_or_path: PtxInput, defines: Defines | None = None) -> Source | bytes:
    """PTX as a Source, or a cubin or a fatbin as its bytes. `defines` win over the source's own."""
    content, path = read_input(text_or_path, "PTX text, a binary's bytes")
    if isinstance(content, bytes) and (kind := binaries.kind_of(content)):
        binaries.check_whole(content, str(path or f"<{kind}>"))
        return content
    if is_cuda(content, path):
        raise ValueError(f"{path or 'this'} is CUDA C++, not PTX; use hybrid.ptx.compile_cuda, or check_cuda")
    expander = _Expander({name: str(value) for name, value in (defines or {}).items()})
    expander.add(content, path)
    lines = inline(expander.lines) if expander.inlining else expander.lines
    return Source(str(path or "<ptx>"), "".join(f"{text}\n" for text, _ in lines), tuple(where for _, where in lines))


def read_input(text_or_path: PtxInput, expected: str) -> tuple[str | bytes, Path | None]:
    """The content, and the path if it came from a file."""
    path = _as_path(text_or_path)
    content = read_file(path) if path else text_or_path
    if not isinstance(content, str | bytes):
        raise TypeError(f"expected {expected} or a path, not {type(content).__name__}")
    return content, path


def is_ptx(text: str) -> bool:
    return bool(_VERSION.search(text) and _VERSION.search(_COMMENT_OR_STRING.sub("", text)))


def is_cuda(content: str | bytes, path: Path | None) -> bool:
    if isinstance(content, bytes) and binaries.kind_of(content):
        return False
    text = decode(content)
    if path and path.suffix.lower() in (".cu", ".cuh"):
        return not is_ptx(text)
    return not is_ptx(text) and bool(_CXX.search(re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", "", text)))


def _as_path(given: PtxInput) -> Path | None:
    if isinstance(given, os.PathLike):
        return Path(given)
    is_name = isinstance(given, str) and given.strip() and not re.search(r"[\n{;]|\.version\s|#include\b", given)
    return Path(str(given)) if is_name else None


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            content = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def decode(content: str | bytes) -> str:
    """Bytes that are not UTF-8 are kept as surrogates, since they may be part of a string in C++."""
    if isinstance(content, bytes):
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        content = content.decode("utf-16", "replace") if wide else content.decode(errors="surrogateescape")
    # NVRTC ends its output with a NUL, and DOS editors with a ^Z.
    return re.sub(r"\r\n?", "\n", content.removeprefix("\ufeff").rstrip("\0\x1a"))


def printable(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _blank_comment(name: str, match: re.Match[str]) -> str:
    if match[0].startswith("/*") and not match[0].endswith("*/", 2):  # it would hide every kernel after it
        line = match.string.count("\n", 0, match.start()) + 1
        raise ValueError(f"{name}:{line}: this /* comment is never closed")
    return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")


class _Expander:
    def __init__(self, overrides: dict[str, str]) -> None:
        self.overrides, self.defines = overrides, dict(overrides)
        self.included: set[Path] = set()
        self.lines: list[tuple[str, Origin]] = []
        self.inlining = False
        self.shared_base = ""

    def add(self, content: str | bytes, path: Path | None) -> None:
        name, text = str(path or "<ptx>"), printable(decode(content)).removesuffix("\n")
        if path:
            self.included.add(path.resolve())
        # ptxas refuses anything but ASCII even in comments, so it is not shown them.
        code = _COMMENT_OR_STRING.sub(functools.partial(_blank_comment, name), text).replace("\xa0", " ")
        for number, (line, original) in enumerate(zip(code.split("\n"), text.split("\n"), strict=True), 1):
            if "\0" in line:  # the driver would stop reading here
                raise ValueError(f"{name}:{number}: a NUL byte; this is neither PTX text, a cubin nor a fatbin")
            directive = _DIRECTIVE.match(line)
            if line.split() == ["#pragma", "inline"]:
                self.inlining = True
            elif line.split()[:-1] == ["#pragma", "shared_in_global"]:
                self.shared_base = line.split()[-1]
            elif not directive:
                line = self._substitute(line)
                line = shared_to_global(line, self.shared_base) if self.shared_base else line
                self.lines.append((line, Origin(name, number, original)))
            elif directive["path"]:
                self._include((path.parent if path else Path()) / directive["path"], f"{name}:{number}")
            elif directive["name"] not in self.overrides:
                self.defines[directive["name"]] = self._substitute(directive["value"].strip())

    def _include(self, path: Path, place: str) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{place}: cannot include {path}: no such file")
        if path.resolve() not in self.included:
            self.add(read_file(path), Path(os.path.normpath(path)))

    def _substitute(self, line: str) -> str:
        return _WORD.sub(lambda word: self.defines.get(word[0], word[0]), line) if self.defines else line
