"""Modules: kernels that are loaded together."""

from collections.abc import Sequence

import torch

from hybrid.ptx import driver
from hybrid.ptx import source as sources
from hybrid.ptx.diagnostics import JitLog
from hybrid.ptx.image import Image
from hybrid.ptx.kernel import Kernel
from hybrid.ptx.launcher import DeviceLike, device_index
from hybrid.ptx.options import JitOptions
from hybrid.ptx.signature import Signature, declared_signature, entries
from hybrid.ptx.source import Defines, PtxInput, Source


class Module:
    """Kernels that are loaded together. Make one with `load`."""

    def __init__(self, content: Source | bytes, options: JitOptions) -> None:
        self._image = Image(content, options)
        self._entries = entries(content.code) if isinstance(content, Source) else None
        self._kernels: dict[str, Kernel] = {}

    @property
    def names(self) -> list[str]:
        """The entries of PTX; empty for a cubin."""
        return list(self._entries or ())

    @property
    def log(self) -> JitLog:
        """The assembler's log on the current device. Empty if the driver had the module in its cache."""
        return self._image.on(self._image.driver.current_device()).log

    @property
    def handle(self) -> int:
        """The CUmodule on the current device. Asking for it keeps the module loaded for good."""
        self.pin()
        return self._image.on(self._image.driver.current_device()).handle

    def pin(self) -> "Module":
        """Keeps the module loaded until the process ends."""
        self._image.pin()
        return self

    def load_on(self, device: DeviceLike = None) -> "Module":
        """Loads now rather than at the first launch."""
        self._image.on(device_index(self._image.driver, device))
        return self

    def kernel(self, name: str, signature: str | Sequence[str] | None = None, *, verify: bool = True) -> Kernel:
        """`signature` lists the parameters' types, as in "f32, ptr, ptr, u32". A cubin needs it.

        With `verify`, their sizes are checked against the driver's.
        """
        if self._entries is not None and name not in self._entries:
            if self._image.driver.device_count():
                self.load_on()  # a syntax error explains more than a missing name
            raise KeyError(f"{self._image.name} has no kernel {name!r}; it has {', '.join(self._entries) or 'none'}")
        if signature is not None:
            return Kernel(self._image, name, Signature.parse(signature), verify)
        if self._entries is None:
            raise ValueError(f'a cubin has no types: use module.kernel("{name}", signature="f32, ptr, u32")')
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._image, name, declared_signature(*self._entries[name]), verify=False)
        return self._kernels[name]

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels.get(name) or self.kernel(name)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __repr__(self) -> str:
        return f"<Module {self._image.name}: {', '.join(self.names)}>"


def load(text_or_path: PtxInput, options: JitOptions | None = None, defines: Defines | None = None) -> Module:
    """A module from PTX text, a cubin's bytes, or a file of either.

    It loads on a device at its first use there. If CUDA has started already, it loads on the current device at
    once, so that a PtxError points here.
    """
    if not isinstance(options, JitOptions | None):
        raise TypeError(f"options must be a hybrid.ptx.JitOptions, not {type(options).__name__}")
    module = Module(sources.read(text_or_path, defines), options or JitOptions())
    started = torch.cuda.is_initialized() or driver.active.device_type != "cuda"
    return module.load_on() if started else module
