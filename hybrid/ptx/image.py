"""PTX or a cubin, loaded on each device when first needed."""

import collections
import threading
import weakref
from typing import NamedTuple

from hybrid.ptx import driver
from hybrid.ptx.assembler import fit
from hybrid.ptx.diagnostics import JitLog, PtxError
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

    def __init__(self, content: Source | bytes, options: JitOptions) -> None:
        self.content, self.options = content, options
        self.name = content.name if isinstance(content, Source) else "<cubin>"
        self.driver = driver.active
        self.pinned = False
        self._loaded: dict[int, Loaded] = {}
        self._lock = threading.Lock()
        self._retire = weakref.finalize(self, _retired.extend, self._loaded.values())
        self._retire.atexit = False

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
        info = self.driver.info(device)
        summary = f"{self.name} does not load on {info.name} (sm_{info.arch})"
        if isinstance(self.content, bytes):
            try:
                handle, text = self.driver.load_module(device, self.content, self.options)
            except driver.DriverError as error:
                raise PtxError(f"{summary}: {error}") from None
            return Loaded(self.driver, device, handle, JitLog.parse(text))
        fitted = fit(self.content, self.options.target, info.ptx_version, "this driver")
        try:
            handle, text = self.driver.load_module(device, fitted.source.code.encode(), self.options)
        except driver.DriverError as error:
            raise fitted.failure(f"{summary} [{error.name}]", error.log) from None
        return Loaded(self.driver, device, handle, fitted.log(text))


def _unload_retired(active: driver.Driver, device: int) -> None:
    if not _retired or active.is_capturing(device, active.current_stream(device)):
        return
    while True:
        try:
            loaded = _retired.popleft()
        except IndexError:
            return
        loaded.driver.unload_module(loaded.device, loaded.handle)
