"""Modules: kernels that are loaded together."""

from collections.abc import Sequence

import torch

from hybrid.ptx import driver
from hybrid.ptx import source as sources
from hybrid.ptx.diagnostics import JitLog, PtxError
from hybrid.ptx.image import Image
from hybrid.ptx.kernel import Kernel
from hybrid.ptx.launcher import DeviceLike, device_index
from hybrid.ptx.module_globals import Globals
from hybrid.ptx.nvrtc.program import Program
from hybrid.ptx.options import JitOptions
from hybrid.ptx.signature import Signature
from hybrid.ptx.source import Defines, PtxInput, Source


class Module:
    """Kernels that are loaded together. Make one with `load` or `compile_cuda`."""

    def __init__(self, content: Source | bytes | Program, options: JitOptions) -> None:
        self._image = Image(content, options)
        self._kernels: dict[str, Kernel] = {}  # by symbol, and by each name that was asked for

    @property
    def names(self) -> list[str]:
        """The kernels: by their C++ names if it came from `compile_cuda`, else by their symbols."""
        return list(self._image.contents.listed_kernels.values())

    @property
    def globals(self) -> Globals:
        """The module's variables as tensors, by name. Asking for one keeps the module loaded for good."""
        return Globals(self._image)

    @property
    def log(self) -> JitLog:
        """What NVRTC said, then the assembler on the current device, which is silent if the driver had it cached."""
        image = self._image
        if isinstance(image.content, Program) and not image.driver.device_count():
            return image.content.first.log
        return image.on(image.driver.current_device()).log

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
        """`name` is a symbol or a C++ name. `signature` lists the parameters' types, as in "f32, ptr, ptr, u32".

        A cubin needs it, and so does a fatbin without PTX. With `verify`, their sizes are checked against the driver's.
        """
        image = self._image
        binary = image.content if isinstance(image.content, bytes) else b""
        if signature is not None and not verify and f"\0{name}\0".encode() in binary:
            return Kernel(image, name, Signature.parse(signature), verify)  # Triton's cubins need not be listed
        symbol = self._symbol(name)
        listed = image.contents.listed_kernels.get(symbol, symbol)
        if signature is not None:
            return Kernel(image, listed, Signature.parse(signature), verify, symbol)
        if symbol not in self._kernels:
            if not (declared := image.contents.signature(symbol)):
                example = f'module.kernel("{name}", signature="f32, ptr, u32")'
                raise ValueError(f"{image.name} has no PTX to tell the parameters' types: use {example}")
            self._kernels[symbol] = Kernel(image, listed, declared, verify and bool(binary), symbol)
        return self._kernels.setdefault(name, self._kernels[symbol])

    def _symbol(self, name: str) -> str:
        image, names = self._image, self._image.contents.kernel_names
        symbols = names.matches(name)
        if len(symbols) == 1:
            return symbols[0]
        if symbols:
            raise KeyError(f"{image.name} has several kernels {name!r}; choose from {names.listing(symbols)}")
        if isinstance(image.content, bytes) and not names.titles:  # it could not be listed, so the driver decides
            return name
        if image.driver.device_count():
            self.load_on()  # a syntax error explains more than a missing name
        may_be_template = isinstance(image.content, Program) and ("<" in str(name) or not names.titles)
        advice = "; give the instances of templates in compile_cuda's names" if may_be_template else ""
        raise KeyError(f"{image.name} has no kernel {name!r}; it has {names.listing()}{advice}")

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels.get(name) or self.kernel(name)

    def __contains__(self, name: str) -> bool:
        return bool(self._image.contents.kernel_names.matches(name))

    def __repr__(self) -> str:
        return f"<Module {self._image.name}: {', '.join(self.names)}>"


def load(text_or_path: PtxInput, options: JitOptions | None = None, defines: Defines | None = None) -> Module:
    """A module from PTX text, the bytes of a cubin or a fatbin, or a file of any.

    It loads on a device at its first use there. If CUDA has started already, it loads on the current device at
    once, so that a PtxError points here.
    """
    if not isinstance(options, JitOptions | None):
        raise TypeError(f"options must be a hybrid.ptx.JitOptions, not {type(options).__name__}")
    content = sources.read(text_or_path, defines)
    if isinstance(content, Source) and content.version is None:
        raise PtxError(f"{content.name} is not PTX: it has no .version directive. CUDA C++ goes to compile_cuda")
    return load_if_started(Module(content, options or JitOptions()))


def load_if_started(module: Module) -> Module:
    started = torch.cuda.is_initialized() or driver.active.device_type != "cuda"
    return module.load_on() if started else module
