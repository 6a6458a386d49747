"""From NVRTC's log and its PTX back to the user's files and lines."""

import codecs
import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from hybrid.ptx.diagnostics import Diagnostic, JitLog, Severity
from hybrid.ptx.nvrtc.library import INSTALL
from hybrid.ptx.nvrtc.standard_headers import STANDARD_HEADERS
from hybrid.ptx.source import Origin, Source, printable

NAMES_FILE = "__nv_name_map"  # where NVRTC puts the name expressions

_HEAD = re.compile(
    r"(?:(?P<file>\S.*?)\((?P<line>\d+)\): |[\w -]+: )?(?:catastrophic |internal |[Cc]ommand-line )?"
    r"(?P<severity>(?i:error|warning|remark|note))(?: #[\w-]+)? ?: (?P<message>.*)"
)
_SUMMARY = re.compile(r"Remark: The warnings can be|\d+ (?:catastrophic )?errors? |Compilation (?:terminated|aborted)")
# CCCL defines some of the macros of our stand-ins again, to the same values.
_REDEFINES_OURS = re.compile(rf'warning #47-D.* of "?(?:{"|".join(map(re.escape, STANDARD_HEADERS))})"?\)')
_SEVERITIES: dict[str, Severity] = {"error": "error", "warning": "warning", "remark": "info", "note": "info"}
_CARET = re.compile(r"\s*\^\s*")
_INSTANTIATED_AT = re.compile(r'at line (\d+) of "?(.+?)"?$', re.MULTILINE)
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"')
_CUDA_HEADER = re.compile(r"(?:cuda|cub|thrust|nv|crt|cooperative_groups)[/_.]|mma\.h")
_HOST_HEADER = re.compile(r"[a-z_]+$|(?:torch|ATen|c10|pybind11)/")

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"((?:\\.|[^"\\\n])*)"', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")


class UserLines:
    """The user's files, by the names that NVRTC knows them by."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._split = functools.cache(lambda name: printable(texts[name]).split("\n"))

    def name_of(self, path: str) -> str:
        """In PTX, NVRTC puts the working directory before a name that is not absolute."""
        if path in self._texts:
            return path
        return max((name for name in self._texts if path.endswith(f"/{name}")), key=len, default=path)

    def origin(self, file: str, line: int) -> Origin | None:
        if file not in self._texts or not 0 < line <= len(self._split(file)):
            return None
        return Origin(file, line, self._split(file)[line - 1])


def parse(text: str, lines: UserLines) -> JitLog:
    """The compiler's part of a log, without the assembler's."""
    blocks: list[list[str]] = []
    for line in filter(str.strip, text.split("\n")):
        if blocks and line[0].isspace():
            blocks[-1].append(line)
        else:
            blocks.append([line])
    found = [
        (_diagnostic(block, lines), "\n".join(block))
        for block in blocks
        if not (_SUMMARY.match(block[0]) or block[0].startswith("ptxas") or _REDEFINES_OURS.search(block[0]))
    ]
    info, error = ("\n".join(raw for item, raw in found if (item.severity == "error") == bad) for bad in (False, True))
    return JitLog(tuple(item for item, _ in found), info, error)


def assembler_part(text: str) -> str:
    return "\n".join(line for line in map(str.strip, text.split("\n")) if line.startswith("ptxas"))


def _diagnostic(block: list[str], lines: UserLines) -> Diagnostic:
    head, rest = _HEAD.match(block[0]), block[1:]
    if not head:
        return Diagnostic("info", "\n".join(block))
    caret = next((index for index, line in enumerate(rest) if index and _CARET.fullmatch(line)), None)
    shown = None if caret is None else rest[caret - 1].strip()
    notes = rest if caret is None else rest[: caret - 1] + rest[caret + 1 :]
    message = "\n    ".join([head["message"] + _advice(head["message"]), *map(str.strip, notes)])
    severity, file, line = _SEVERITIES[head["severity"].lower()], head["file"], int(head["line"] or 0)
    if file == NAMES_FILE:
        return Diagnostic(severity, message, None, "<names>", None, shown and shown.partition("nv_mangled_name ")[2])
    if origin := lines.origin(file, line):
        return Diagnostic(severity, message, None, *origin)
    for number, name in _INSTANTIATED_AT.findall(message):  # in a template of CUDA's: the user's line that led there
        if origin := lines.origin(name, int(number)):
            return Diagnostic(severity, f"in {file}:{line}: {message}", None, *origin)
    return Diagnostic(severity, message, None, file, line or None, shown)


def _advice(message: str) -> str:
    if not (missing := _MISSING_HEADER.search(message)):
        return ""
    if _CUDA_HEADER.match(missing[1]):
        return f"; CUDA's headers come with {INSTALL}, or name a toolkit's in include_dirs"
    if _HOST_HEADER.match(missing[1]):
        return "; NVRTC compiles device code alone, and has <cuda/std/...> in place of C++'s library"
    return "; put it beside the source, in include_dirs or in headers"


def traced_back(ptx: Source, name: str, lines: UserLines, titles: Mapping[str, str]) -> Source:
    """`ptx`, with the line of C++ that each line came from. Code inlined from CUDA's headers has its caller's."""
    files = {number: lines.name_of(_unescaped(path)) for number, path in _FILE.findall(ptx.code)}
    known: dict[tuple[str, ...], Origin] = {}
    origins, nowhere = [], Origin(name, 0, "")
    current = nowhere
    for line in ptx.code.split("\n"):
        if place := _LOCATION.match(line):
            own = lines.origin(files.get(place[1], ""), int(place[2]))
            current = known[place.groups()[:3]] = own or known.get(place.groups()[3:], current)
        elif ".entry" in line or ".func" in line:
            current = nowhere
        origins.append(current)
    return replace(ptx, name=name, origins=tuple(origins), titles=titles)


def _unescaped(path: str) -> str:
    return codecs.decode(path, "unicode_escape").encode("latin-1", "replace").decode(errors="surrogateescape")
