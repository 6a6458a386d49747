"""The arguments of `compile_cuda`, checked and in one form."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hybrid.ptx import binaries
from hybrid.ptx import source as sources
from hybrid.ptx.nvrtc.includes import Sources
from hybrid.ptx.nvrtc.library import nvrtc
from hybrid.ptx.options import JitOptions
from hybrid.ptx.source import Defines, PtxInput
from hybrid.ptx.targets import arch_override

# The flags whose values we must know: they name files, or NVRTC would drop them from its PTX in silence.
_LONG_FORMS = {
    "-I": "--include-path", "-include": "--pre-include", "-arch": "--gpu-architecture", "-Xptxas": "--ptxas-options",
    "-maxrregcount": "--maxrregcount", "-D": "--define-macro", "-U": "--undefine-macro",
}  # fmt: skip
_SWITCHES = {"-G": "debug", "--device-debug": "debug", "-lineinfo": "line_info", "--generate-line-info": "line_info"}
_WITH_VALUE = re.compile(rf"({'|'.join([*_LONG_FORMS, *_LONG_FORMS.values()])})\s*=?\s*(.*)", re.DOTALL)
_READS_OTHER_FILES = re.compile(r"@|--?(?:[\w-]*pch|options-file|optf|use-bundled)")
_MACRO = re.compile(r"[A-Za-z_]\w*(?:\([\w\s,.]*\))?")


@dataclass(frozen=True)
class Job:
    sources: Sources
    options: JitOptions
    names: tuple[str, ...]
    flags: tuple[str, ...]
    ptxas_flags: tuple[str, ...]

    @property
    def cacheable(self) -> bool:
        flags = (*self.flags, *(flag.partition("=")[2] for flag in self.ptxas_flags))
        return self.sources.complete and not any(map(_READS_OTHER_FILES.match, flags))


def describe_job(
    source_or_path: PtxInput,
    options: JitOptions | None,
    defines: Defines | None,
    names: Sequence[str],
    headers: Mapping[str, str] | None,
    include_dirs: Sequence[str | os.PathLike[str]],
    flags: Sequence[str],
) -> Job:
    if not isinstance(options, JitOptions | None):
        raise TypeError(f"options must be a hybrid.ptx.JitOptions, not {type(options).__name__}; NVRTC's go in flags")
    for name, mapping in (("defines", defines), ("headers", headers)):
        if not isinstance(mapping, Mapping | None):
            raise TypeError(f"{name} must be a dict, not {type(mapping).__name__}")
    _checked_list("headers", [each for pair in (headers or {}).items() for each in pair], str)
    values, others = _sort_flags(_checked_list("flags", flags, str))
    options = _with_flags(options or JitOptions(), values, others)
    folders = [*_checked_list("include_dirs", include_dirs, str | os.PathLike), *values["--include-path"]]
    if missing := [folder for folder in folders if not os.path.isdir(folder)]:
        raise ValueError(f"include_dirs: {missing[0]} is not a folder")
    resolved = [Path(folder).resolve() for folder in folders]
    read = Sources(*_read(source_or_path), headers or {}, resolved, nvrtc().header_dirs, values["--pre-include"])
    all_flags = (
        "--device-as-default-execution-space",  # else any helper without __device__ is an error, used or not
        *(_define(name, value) for name, value in (defines or {}).items()),
        *(flag for flag in others if flag not in _SWITCHES),
        *(f"--pre-include={name}" for name in read.included_first),
        *(f"--include-path={folder}" for folder in read.search_dirs),
        # The lines also lead from an error of the assembler back to the C++.
        "--device-debug" if options.debug else "--generate-line-info",
    )
    ptxas_flags = tuple(f"--ptxas-options={value}" for value in values["--ptxas-options"])
    return Job(read, options, tuple(dict.fromkeys(_checked_list("names", names, str))), all_flags, ptxas_flags)


def _checked_list(name: str, given: Any, kind: Any) -> list[Any]:
    items = [given] if isinstance(given, kind) else list(given)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must hold strings, not {type(item).__name__}")
        if "\0" in str(item):
            raise ValueError(f"{name}: a NUL in {str(item)[:40]!r}")
    return items


def _read(source_or_path: PtxInput) -> tuple[str, Path | None]:
    content, path = sources.read_input(source_or_path, "CUDA C++")
    is_binary = isinstance(content, bytes) and binaries.kind_of(content)
    text = "" if is_binary else sources.decode(content)
    if is_binary or sources.is_ptx(text):
        raise ValueError(f"{path or 'this'} is {f'a {is_binary}' if is_binary else 'PTX'}; use hybrid.ptx.load")
    return text, path


def _sort_flags(flags: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of the flags in _LONG_FORMS, and the other flags."""
    values: dict[str, list[str]] = {name: [] for name in _LONG_FORMS.values()}
    others, remaining = [], map(str.strip, flags)
    for flag in remaining:
        if not (match := _WITH_VALUE.fullmatch(flag)):
            others.append(flag)
            continue
        name, value = _LONG_FORMS.get(match[1], match[1]), match[2] or next(remaining, "")
        if not value:
            raise ValueError(f"flags: {flag} needs a value")
        if name.endswith("define-macro"):  # their order matters
            others.append(f"{name}={value}")
        else:
            values[name].append(value)
    return values, others


def _with_flags(options: JitOptions, values: Mapping[str, list[str]], others: list[str]) -> JitOptions:
    changes: dict[str, Any] = {_SWITCHES[flag]: True for flag in others if flag in _SWITCHES}
    for arch in values["--gpu-architecture"]:
        changes["target"] = arch.replace("compute_", "sm_")
    for count in values["--maxrregcount"]:
        changes["max_registers"] = int(count) if count.isdecimal() else count
    for name in ("target", "max_registers"):
        if name in changes and getattr(options, name) not in (None, changes[name]):
            raise ValueError(f"{name} is {getattr(options, name)} in options, and {changes[name]} in flags")
    return replace(options, **{"target": options.target or arch_override(), **changes})


def _define(name: str, value: object) -> str:
    text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not isinstance(name, str) or not _MACRO.fullmatch(name):
        raise ValueError(f"defines: {name!r} is not the name of a macro")
    if re.search(r"[\0\r\n]", text):
        raise ValueError(f"defines: the value of {name} must be one line")
    return f"--define-macro={name}={text}"
