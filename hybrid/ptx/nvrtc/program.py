"""A job, compiled for each architecture that needs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.ptx import cxx_names
from hybrid.ptx import source as sources
from hybrid.ptx.contents import Contents
from hybrid.ptx.diagnostics import JitLog, PtxError
from hybrid.ptx.nvrtc import cache, log
from hybrid.ptx.nvrtc.job import Job
from hybrid.ptx.nvrtc.library import Output, nvrtc
from hybrid.ptx.signature import entries
from hybrid.ptx.source import Source
from hybrid.ptx.targets import Target

# The symbol of this template's instance spells out the type that it was given.
_TYPE_PROBE = "\n\ntemplate <class T> __global__ void hybrid_type_of() {}\n"
_PROBED_TYPE = re.compile(r"void hybrid_type_of<(.*?) ?>\(\)")
_LINE_INFO = re.compile(r"^\s*\.(?:loc|file)\b.*\n", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    """`log` has what the compiler said, and `symbols` the symbol of each of the job's names."""

    target: Target
    ptx: Source
    log: JitLog
    symbols: dict[str, str]


class Program:
    """It compiles at once for a device of architecture `arch`. The sources are never read again."""

    def __init__(self, job: Job, arch: int) -> None:
        self.job, self.name = job, job.sources.name
        self._lines = log.UserLines(job.sources.texts)
        self._inputs = cache.digest([nvrtc().identity, job.sources.files, job.sources.library_state()])
        self.first = self._compile(self._target_for(arch))
        self._builds = {self.first.target: self.first}
        self.contents = Contents(self.first.ptx.code, expressions=self.first.symbols, cxx_types=self._probe_types())

    @property
    def code(self) -> str:
        """What it does, wherever its files lie and however they are laid out."""
        return _LINE_INFO.sub("", self.first.ptx.code) + " ".join(self.job.ptxas_flags)

    def build_for(self, arch: int) -> Build:
        target = self._target_for(arch)
        if target not in self._builds:
            build = self._compile(target)
            ours, theirs = Contents(self.first.ptx.code), Contents(build.ptx.code)
            for symbol, name in self.contents.listed_kernels.items():
                if theirs.signature(symbol) not in (None, ours.signature(symbol)):
                    raise PtxError(f"{self.name}: {name} has other parameters on {target} than on {self.first.target}")
            self._builds[target] = build
        return self._builds[target]

    def assemble(self, build: Build) -> tuple[bytes, JitLog]:
        """A cubin from NVRTC's own assembler, and the assembler's log."""
        options = self.job.options
        wanted = {
            "--ptxas-options=--verbose": True,
            "--ptxas-options=--warn-on-spills": True,
            f"--ptxas-options=--opt-level={options.optimization_level}": options.optimization_level is not None,
            f"--maxrregcount={options.max_registers}": options.max_registers,
        }
        flags = [f"--gpu-architecture={build.target}", *filter(wanted.get, wanted), *self.job.ptxas_flags]
        output = self._run(flags, self.job.names, cubin=True)
        assembled = JitLog.parse(log.assembler_part(output.log), build.ptx)
        if not output.code:
            summary = f"{self.name} does not assemble for {build.target}"
            raise PtxError(summary, build.log + assembled) if assembled.has_errors else self._failure(summary, output)
        return output.code, assembled

    def _target_for(self, arch: int) -> Target:
        archs, chosen = nvrtc().archs, self.job.options.target
        if chosen and Target.parse(chosen).number in archs:
            return Target.parse(chosen)
        if not chosen and arch >= min(archs):  # the driver takes PTX of an earlier architecture
            return Target(max(known for known in archs if known <= arch))
        known = ", ".join(f"sm_{number}" for number in archs)
        raise PtxError(f"{nvrtc()} does not compile for {chosen or Target(arch)}, only for {known}")

    def _compile(self, target: Target) -> Build:
        output = self._run([_as_ptx(target)], self.job.names)
        if not output.code.strip(b"\0"):
            raise self._failure(f"{self.name} does not compile for {target}", output)
        ptx = sources.read(output.code)
        assert isinstance(ptx, Source)
        titles = cxx_names.Names(entries(ptx.code), output.symbols).titles
        ptx = log.traced_back(ptx, self.name, self._lines, titles)
        return Build(target, ptx, log.parse(output.log, self._lines), output.symbols)

    def _failure(self, summary: str, output: Output) -> PtxError:
        parsed = log.parse(output.log, self._lines)
        said = output.log.strip() or "with these flags NVRTC makes no PTX"
        return PtxError(summary, parsed) if parsed.has_errors else PtxError(f"{summary}: {said}")

    def _probe_types(self) -> dict[str, str]:
        """By symbol, the C++ types of the variables and of the kernels that are extern "C"."""
        plain = Contents(self.first.ptx.code, expressions=self.first.symbols)
        names = {symbol: symbol for symbol in plain.listed_kernels if not symbol.startswith("_Z")}
        # Without the parentheses, NVRTC refuses the type of a __managed__ variable.
        names |= {symbol: f"({name})" for symbol, name in plain.variable_names.titles.items() if "(" not in name}
        probes = {f"hybrid_type_of<decltype({name})>": symbol for symbol, name in names.items()}
        while probes:
            output = self._run([_as_ptx(self.first.target)], list(probes), appended=_TYPE_PROBE)
            if output.code:
                found = {
                    probes[text]: _PROBED_TYPE.fullmatch(cxx_names.demangle(output.symbols[text])) for text in probes
                }
                return {symbol: match[1] for symbol, match in found.items() if match}
            # Some cannot be named from the end of the file, such as an extern "C" kernel in a namespace.
            refused = {item.source_line for item in log.parse(output.log, self._lines).errors()} & set(probes)
            probes = {text: symbol for text, symbol in probes.items() if refused and text not in refused}
        return {}

    def _run(self, flags: Sequence[str], names: Sequence[str], cubin: bool = False, appended: str = "") -> Output:
        flags = [*flags, *self.job.flags]
        key = cache.digest([self._inputs, flags, names, cubin, appended])
        if self.job.cacheable and (stored := cache.read(key)):
            return stored
        files = self.job.sources.files
        output = nvrtc().run(files | {self.name: files[self.name] + appended}, flags, names, cubin)
        # A refused probe is a result too; any other failure may be a passing one.
        if self.job.cacheable and (output.code or (appended and log.NAMES_FILE in output.log)):
            cache.write(key, output)
        return output


def _as_ptx(target: Target) -> str:
    return f"--gpu-architecture=compute_{target.number}{target.suffix}"
