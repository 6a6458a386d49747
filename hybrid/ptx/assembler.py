"""Fitting PTX to an assembler, and running ptxas without a GPU."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid.ptx import binaries
from hybrid.ptx import source as sources
from hybrid.ptx.diagnostics import Diagnostic, JitLog, PtxError
from hybrid.ptx.options import JitOptions
from hybrid.ptx.source import Defines, PtxInput, Source
from hybrid.ptx.targets import (
    Target,
    Version,
    arch_override,
    lowest_version,
    newest_version,
    version_override,
    version_text,
)

DEFAULT_ARCH = "sm_90"


@dataclass(frozen=True)
class Fitted:
    """A source with the header that one assembler needs. `lowered` says so, if its version had to come down."""

    source: Source
    lowered: str | None

    def log(self, text: str) -> JitLog:
        log = JitLog.parse(text, self.source)
        if not self.lowered:
            return log
        return replace(log, diagnostics=(Diagnostic("info", self.lowered, file=self.source.name), *log.diagnostics))

    def failure(self, summary: str, text: str) -> PtxError:
        log = self.log(text)
        if self.lowered and any(re.search("PTX|version", item.message) for item in log.errors()):
            summary += f": {self.lowered}, but the code needs the newer version"
        return PtxError(summary, log) if log.has_errors else PtxError(f"{summary}\n{text}".strip())


def fit(source: Source, target: str | None, newest: Version, assembler: str) -> Fitted:
    """Applies the overrides of `.target` and `.version`, and lowers a version that `assembler` cannot read."""
    declared, forced = source.version, version_override()
    if declared is None:
        return Fitted(source, None)  # the assembler's own message is the best one
    if target := target or arch_override():
        source = source.with_target(str(Target.parse(target)))
        declared = max(declared, lowest_version(target))
    version = forced or min(declared, newest)
    if version >= declared:
        return Fitted(source.with_version(version), None)
    limit = "HYBRID_PTX_VERSION asks for" if forced else f"{assembler} reads PTX up to"
    cause = f"{limit} {version_text(version)}"
    try:
        needed = lowest_version(source.target or "")
    except ValueError:
        needed = version  # a target that we do not know is for the assembler to judge
    if needed > version:
        raise PtxError(f"{source.name}: .target {source.target} needs PTX {version_text(needed)}, and {cause}")
    return Fitted(source.with_version(version), f"lowered .version {version_text(declared)} because {cause}")


@functools.cache
def assemblers() -> list[tuple[Version, Path]]:
    """Each ptxas in Triton's wheel (else the one on PATH) with the newest PTX that it reads, oldest first."""
    found = []
    for path in binaries.tools("ptxas"):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if release := re.search(r"release (\d+)\.(\d+)", banner):
            found.append((newest_version((int(release[1]), int(release[2]))), path))
    return sorted(found)


def check(
    text_or_path: PtxInput, arch: str | None = None, options: JitOptions | None = None, defines: Defines | None = None
) -> JitLog:
    """Assembles PTX for `arch` without a GPU. Returns the log, or raises PtxError.

    `arch` defaults to `options.target`, then `HYBRID_PTX_ARCH`, then sm_90 or the source's own target if higher.
    """
    source = sources.read(text_or_path, defines)
    if isinstance(source, bytes):
        raise ValueError(f"this is a {binaries.kind_of(source)}, which is built already; check takes PTX")
    return check_source(source, arch, options or JitOptions())


def check_source(source: Source, arch: str | None, options: JitOptions) -> JitLog:
    own = source.target if source.target and Target.parse(source.target) > Target.parse(DEFAULT_ARCH) else None
    chosen = str(Target.parse(arch or options.target or arch_override() or own or DEFAULT_ARCH))
    if not assemblers():
        raise PtxError("no ptxas found: install triton, whose wheel has one, or put ptxas on PATH")
    # The oldest that is new enough, since newer ones drop old architectures.
    needed = max(lowest_version(chosen), source.version or (0, 0))
    newest, ptxas = next((pair for pair in assemblers() if pair[0] >= needed), assemblers()[-1])
    if lowest_version(chosen) > newest:
        needs = version_text(lowest_version(chosen))
        raise PtxError(f"{chosen} needs PTX {needs}, and this ptxas reads PTX up to {version_text(newest)}")

    fitted = fit(source, options.target, newest, "this ptxas")
    if fitted.source.target and Target.parse(fitted.source.target).number > Target.parse(chosen).number:
        raise PtxError(f"{source.name} has .target {fitted.source.target}, so it does not assemble for {chosen}")
    flags = {
        f"--maxrregcount={options.max_registers}": options.max_registers,
        f"--opt-level={options.optimization_level}": options.optimization_level is not None,
        "--device-debug": options.debug,
        "--generate-line-info": options.line_info,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.ptx").write_text(fitted.source.code, encoding="utf-8")
        command = [str(ptxas), f"-arch={chosen}", "-v", "--warn-on-spills", "input.ptx", "-o", "output.cubin"]
        command += [flag for flag, wanted in flags.items() if wanted]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise fitted.failure(f"{source.name} does not assemble for {chosen}", done.stdout + done.stderr)
    return fitted.log(done.stdout + done.stderr)
