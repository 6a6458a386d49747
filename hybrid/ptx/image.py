"""PTX, a binary or CUDA C++, loaded on each device when first needed."""

import collections
import functools
import threading
import weakref
from typing import NamedTuple

from hybrid.ptx import binaries, driver
from hybrid.ptx.assembler import fit
from hybrid.ptx.contents import Contents
from hybrid.ptx.diagnostics import JitLog, PtxError
from hybrid.ptx.nvrtc.program import Program
from hybrid.ptx.options import JitOptions
from hybrid.ptx.source import Source


class Loaded(NamedTuple):
    driver: driver.Driver
    device: int
    handle: int
    log: JitLog


# Modules that nobody holds any more. The garbage collector may run anywhere, also inside a graph capture,
# so they wait here for the next load outside one.
_retired: collections.deque[Loaded] = collections.deque()


class Image:
    """The part of a module that its kernels hold. It does not refer back to them, so it dies with the last."""

    def __init__(self, content: Source | bytes | Program, options: JitOptions) -> None:
        self.content, self.options = content, options
        self.name = f"<{binaries.kind_of(content)}>" if isinstance(content, bytes) else content.name
        self.driver = driver.active
        self.pinned = False
        self._loaded: dict[int, Loaded] = {}
        self._lock = threading.Lock()
        self._retire = weakref.finalize(self, _retired.extend, self._loaded.values())
        self._retire.atexit = False

    @functools.cached_property
    def contents(self) -> Contents:
        if isinstance(self.content, bytes):
            listing = binaries.list_contents(self.content)
            return Contents(listing.ptx, listing.kernels, listing.variables)
        return Contents(self.content.code) if isinstance(self.content, Source) else self.content.contents

    def pin(self) -> None:
        """Keeps the code loaded for good: a graph, or a holder of its handle, may run it at any later time."""
        self.pinned = True
        self._retire.detach()

    def on(self, device: int) -> Loaded:
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = self._load(device)
                _unload_retired(self.driver, device)
            return self._loaded[device]

    def _load(self, device: int) -> Loaded:
        if isinstance(self.content, Program):
            handle, log = self._load_program(device, self.content)
        elif isinstance(self.content, Source):
            handle, log = self._load_ptx(device, self.content)
        else:
            handle, log = self._load_binary(device, self.content)
        return Loaded(self.driver, device, handle, log)

    def _refusal(self, device: int) -> str:
        info = self.driver.info(device)
        return f"{self.name} does not load on {info.name} (sm_{info.arch})"

    def _load_binary(self, device: int, binary: bytes) -> tuple[int, JitLog]:
        try:
            handle, text = self.driver.load_module(device, binary, self.options)
        except driver.DriverError as error:
            raise PtxError(f"{self._refusal(device)}: {error}\n{error.log}".strip()) from None
        return handle, JitLog.parse(text)

    def _load_ptx(self, device: int, source: Source) -> tuple[int, JitLog]:
        fitted = fit(source, self.options.target, self.driver.info(device).ptx_version, "this driver")
        try:
            handle, text = self.driver.load_module(device, fitted.source.code.encode(), self.options)
        except driver.DriverError as error:
            raise fitted.failure(f"{self._refusal(device)} [{error.name}]", error.log) from None
        return handle, fitted.log(text)

    def _load_program(self, device: int, program: Program) -> tuple[int, JitLog]:
        info = self.driver.info(device)
        build = program.build_for(info.arch)
        version = build.ptx.version or info.ptx_version
        # A driver reads no PTX of a later release, but it runs the cubins of all that share its major version.
        too_new = version > info.ptx_version and version[0] == info.ptx_version[0]
        if too_new or program.job.ptxas_flags:
            cubin, log = program.assemble(build)
            try:
                return self._load_binary(device, cubin)[0], build.log + log
            except PtxError:
                if program.job.ptxas_flags:  # the driver's assembler would not heed them
                    raise
        handle, log = self._load_ptx(device, build.ptx)
        return handle, build.log + log


def _unload_retired(active: driver.Driver, device: int) -> None:
    if not _retired or active.is_capturing(device, active.current_stream(device)):
        return
    while True:
        try:
            loaded = _retired.popleft()
        except IndexError:
            return
        loaded.driver.unload_module(loaded.device, loaded.handle)
