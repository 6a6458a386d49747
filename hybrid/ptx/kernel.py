"""A kernel of a module, as users hold it."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.ptx import cxx_names
from hybrid.ptx.assembler import check_source
from hybrid.ptx.driver import FunctionInfo
from hybrid.ptx.entry import MAX_BLOCK, MAX_GRID, Dims, Entry, Occupancy, dim3
from hybrid.ptx.fast_launch import build_fast_launch, build_prepared_launch
from hybrid.ptx.image import Image
from hybrid.ptx.launcher import DeviceLike, LaunchShape, device_index, slots_format
from hybrid.ptx.signature import Signature
from hybrid.ptx.source import Source
from hybrid.ptx.targets import arch_override


class Kernel:
    """A kernel. It keeps its module loaded.

    `launch(grid, block, *args, shared=0, cluster=None, cooperative=False, device=None)` runs it on torch's current
    stream of the tensors' device, and raises beforehand if an argument or the shape is wrong.
    """

    launch: Callable[..., None]

    def __init__(self, image: Image, name: str, signature: Signature, verify: bool, symbol: str = "") -> None:
        self.name, self.parameters = name, signature.parameters
        self._entry = Entry(image, name, symbol or name, signature, verify)
        self.launch = build_fast_launch(self._entry)

    def _current(self) -> tuple[int, FunctionInfo]:
        return self._entry.on(self._entry.driver.current_device())

    @property
    def handle(self) -> int:
        """The CUfunction on the current device. Asking for it keeps the module loaded for good."""
        self._entry.image.pin()
        return self._current()[0]

    @property
    def registers(self) -> int:
        return self._current()[1].registers

    @property
    def shared(self) -> int:
        """Bytes of static shared memory a block."""
        return self._current()[1].shared

    @property
    def local(self) -> int:
        """Bytes of local memory a thread: spilled registers, and arrays that are indexed at run time."""
        return self._current()[1].local

    @property
    def spills(self) -> int:
        """Bytes of spill stores and loads. For a cubin or a fatbin, which has no log, all its local memory."""
        image, driver, local = self._entry.image, self._entry.driver, self.local
        if not local or isinstance(image.content, bytes):
            return local
        device = driver.current_device()
        reported, arch = image.on(device).log.resources(), driver.info(device).arch
        if self.name not in reported:  # the driver's cache keeps no log
            source = image.content if isinstance(image.content, Source) else image.content.build_for(arch).ptx
            target = image.options.target or arch_override() or source.target or ""
            reported = check_source(source, target if target[-1:] in "af" else f"sm_{arch}", image.options).resources()
        return reported[self.name].spills

    def occupancy(self, block: Dims, shared: int = 0, device: DeviceLike = None) -> Occupancy:
        """How many such blocks run at once."""
        index = device_index(self._entry.driver, device)
        return self._entry.occupancy(index, dim3("block", block, MAX_BLOCK, 1), shared)

    def resident_clusters(self, device: int, threads: int, shared: int, blocks: int) -> int:
        """How many clusters of that many blocks run at once."""
        entry = self._entry
        entry.frame(device, LaunchShape((threads, 1, 1), shared, (blocks, 1, 1)))
        return entry.driver.resident_clusters(device, entry.on(device)[0], threads, shared, blocks)

    def prepare(
        self, device: int, grid: Dims, block: Dims, shared: int, kinds: str, trailing: Sequence[Any], cluster: int = 1,
        cooperative: bool = False,
    ) -> Callable[..., None]:  # fmt: skip
        """A launch that is checked once, here, for callers that vouch for its arguments.

        It takes an argument for each of `kinds`: "t" a tensor, "o" a tensor or None, "s" a scalar, "n" one that it
        ignores. Those fill the leading parameters, and `trailing` the rest.
        """
        entry, split = self._entry, len(self.parameters) - len(trailing)
        group = (cluster, 1, 1) if cluster > 1 else None
        shape = LaunchShape(dim3("block", block, MAX_BLOCK, 1), shared, group, cooperative)
        head = (*dim3("grid", grid, MAX_GRID, 1), *shape.block, shared)
        fixed = struct.pack(f"<{slots_format(self.parameters[split:])}7I4x", *trailing, *head)
        pack = struct.Struct(f"<{slots_format(self.parameters[:split])}{len(fixed)}sQ").pack_into
        entry.image.pin()
        frame = entry.frame(device, shape)
        build, driver = build_prepared_launch(kinds), entry.driver
        return build(frame, pack, fixed, driver.current_stream, device, entry.finish, driver.address_of)

    def __repr__(self) -> str:
        return f"<Kernel {cxx_names.parse(self.name).qualified}({', '.join(map(str, self.parameters))})>"
