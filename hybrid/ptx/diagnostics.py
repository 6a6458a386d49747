"""The assembler's log, as diagnostics."""

import bisect
import re
from dataclasses import dataclass
from typing import Literal, cast

from hybrid.ptx.signature import function_starts
from hybrid.ptx.source import Source

Severity = Literal["info", "warning", "error", "fatal"]

_SEVERITY = r"(?P<severity>info|warning|error|fatal)\s*:\s*(?P<message>.*)"
_FORMS = (
    re.compile(rf"ptxas\S* \w+\s*: '(?P<kernel>[^']+)', line (?P<line>\d+); {_SEVERITY}"),
    re.compile(rf"(?:ptxas\S*\s+)?{_SEVERITY}"),
    re.compile(rf"ptxas\S* (?P<file>.+?), line (?P<line>\d+); {_SEVERITY}"),
)
_CONTINUATION = re.compile(r"(?:ptxas\s+\.)?\s+(\S.*)")
_KERNEL_IN_MESSAGE = re.compile(r"(?:[Ff]unction|register limit \d+ for) '([^']+)'|Function properties for (\S+)")
_LINE_IN_MESSAGE = re.compile(r"\b(?:on|around) line (\d+)")
_ABOUT_LAST_KERNEL = ("Used ", "Compile time")
# ptxas gives these as mere information: wgmma serialized, setmaxnreg ignored, a wait injected.
_SLOWS_THE_KERNEL = re.compile(r"Potential Performance Loss|^\(C75\d\d\)")
_SYMBOL = re.compile(r"\b_Z\w+")
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    message: str
    kernel: str | None = None
    file: str | None = None
    line: int | None = None
    source_line: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        is_named = not self.kernel or re.search(rf"(?<!\w){re.escape(self.kernel)}(?!\w)", self.message)
        kernel = "" if is_named else f" (in {self.kernel})"
        head = f"{place}{': ' if place else ''}{self.severity}: {self.message}{kernel}"
        return f"{head}\n    {self.source_line.strip()}" if self.source_line else head


@dataclass(frozen=True)
class Resources:
    """What the assembler reported for one kernel. All but `registers` are bytes.

    `spills` counts stores plus loads. `local` is a thread's stack: spilled registers, and arrays indexed at run time.
    """

    registers: int
    shared: int
    spills: int
    local: int = 0


@dataclass(frozen=True)
class JitLog:
    """`info` and `error` are the assembler's own text, whole."""

    diagnostics: tuple[Diagnostic, ...] = ()
    info: str = ""
    error: str = ""

    @classmethod
    def parse(cls, text: str, source: Source | None = None) -> "JitLog":
        """With the `source` that was assembled, diagnostics name the real file, line and kernel."""
        records = _records(text)
        starts = function_starts(source.code) if source and any(record.get("line") for record in records) else []
        diagnostics: list[Diagnostic] = []
        last_kernel = None
        for record in records:
            message, file, source_line = record["message"], record.get("file"), None
            named = _KERNEL_IN_MESSAGE.search(message)
            kernel = record.get("kernel") or (named and (named[1] or named[2]))
            if message.startswith("Compiling entry"):
                last_kernel = kernel
            elif message.startswith(_ABOUT_LAST_KERNEL):
                kernel = last_kernel
            line = int(record["line"]) if record.get("line") else None
            if source and line and (origin := source.origin(line)):
                before = bisect.bisect_right(starts, line, key=lambda start: start[0])
                kernel = kernel or (starts[before - 1][1] if before else None)
                message = message.replace(file, origin.file) if file else message
                file, line, source_line = origin.file, origin.line or None, origin.text
            if source and source.titles:
                kernel = source.titles.get(kernel or "", kernel)
                message = _SYMBOL.sub(lambda symbol: source.titles.get(symbol[0], symbol[0]), message)
            severity = cast(Severity, record["severity"])
            if severity == "info" and _SLOWS_THE_KERNEL.search(message):
                severity = "warning"
            diagnostics.append(Diagnostic(severity, message, kernel or None, file, line, source_line))
        info, error = (
            "\n".join(record["raw"] for record in records if record["severity"] in kinds)
            for kinds in (("info", "warning"), ("error", "fatal"))
        )
        return cls(tuple(diagnostics), info, error)

    def __add__(self, later: "JitLog") -> "JitLog":
        info, error = ("\n".join(filter(None, pair)) for pair in ((self.info, later.info), (self.error, later.error)))
        return JitLog(self.diagnostics + later.diagnostics, info, error)

    def errors(self) -> list[Diagnostic]:
        return [item for item in self.diagnostics if item.severity in ("error", "fatal")]

    def warnings(self) -> list[Diagnostic]:
        return [item for item in self.diagnostics if item.severity == "warning"]

    @property
    def has_errors(self) -> bool:
        return bool(self.errors())

    def resources(self) -> dict[str, Resources]:
        """By kernel. Spills in the functions that a kernel calls count as its own."""
        found: dict[str, list[str]] = {}
        messages: list[str] = []
        for item in self.diagnostics:
            if item.kernel and item.message.startswith("Compiling entry"):
                messages = found[item.kernel] = []
            elif item.severity == "info":
                messages.append(item.message)

        return {kernel: _resources("\n".join(lines)) for kernel, lines in found.items()}


def _resources(report: str) -> Resources:
    def counts(unit: str) -> list[int]:
        return [int(count) for count in re.findall(rf"(\d+) {unit}", report)]

    local = max(counts("bytes (?:stack frame|cumulative stack)"), default=0)
    return Resources(sum(counts("registers")), sum(counts("bytes smem")), sum(counts("bytes spill")), local)


def _records(text: str) -> list[dict[str, str]]:
    records: list[dict[str, str]] = []
    for raw in filter(str.strip, text.splitlines()):
        if match := next(filter(None, (form.match(raw) for form in _FORMS)), None):
            record = {**match.groupdict(), "raw": raw}
            if "line" not in record and (line := _LINE_IN_MESSAGE.search(raw)):
                record["line"] = line[1]
            records.append(record)
        elif records and (more := _CONTINUATION.match(raw)):
            records[-1]["message"] += f": {more[1]}"
            records[-1]["raw"] += f"\n{raw}"
        else:
            records.append({"severity": "info", "message": raw.strip(), "raw": raw})
    return records


class PtxError(RuntimeError):
    """Code did not compile, assemble or load. `log` has every diagnostic."""

    def __init__(self, summary: str, log: JitLog | None = None) -> None:
        self.log = log or JitLog((Diagnostic("fatal", summary),), error=summary)
        causes = [item for item in log.errors() if "assembly aborted" not in item.message] if log else []
        more = [f"... and {len(causes) - _MOST_SHOWN} more in .log"] if len(causes) > _MOST_SHOWN else []
        super().__init__("\n".join([summary, *map(str, causes[:_MOST_SHOWN]), *more]))
