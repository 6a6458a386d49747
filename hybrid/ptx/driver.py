"""Every call into the CUDA driver. Handles are integers, and a device is its index."""

import contextlib
import ctypes
import functools
import struct
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.ptx.options import JitOptions
from hybrid.ptx.targets import Version, newest_version
from hybrid.runtime import private

# The head of a CUlaunchConfig: grid, block, dynamic shared bytes, stream. The launcher rewrites it for each launch.
LAUNCH_HEAD = struct.Struct("<7I4xQ")
LAUNCH_CONFIG_BYTES = 56

_FIRST_LOG_BYTES = 1 << 16


class DriverError(RuntimeError):
    """A driver call failed. `log` holds the assembler's errors, if it was a load."""

    def __init__(self, name: str, detail: str = "", log: str = "") -> None:
        super().__init__(f"{name}: {detail}" if detail else name)
        self.name, self.log = name, log


class CannotLaunch(ValueError):
    """A kernel needs more than this device has. The dispatcher then tries the next one."""


class DeviceInfo(NamedTuple):
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    max_shared: int  # bytes a block, static and dynamic together
    ptx_version: Version
    l2_bytes: int


class FunctionInfo(NamedTuple):
    registers: int
    shared: int  # static bytes a block
    local: int  # bytes a thread
    max_threads: int


class Driver:
    """The real driver, in torch's (primary) contexts. The tests' simulator subclasses it."""

    device_type = "cuda"
    # Unbound C methods, because they run for every tensor of every launch.
    device_of: Callable[[torch.Tensor], int] = staticmethod(torch.Tensor.get_device)  # negative: not ours
    address_of: Callable[[torch.Tensor], int] = staticmethod(torch.Tensor.data_ptr)

    def __init__(self) -> None:
        self._contexts: dict[int, Any] = {}

    @functools.cached_property
    def _cu(self) -> Any:
        if not self.device_count():
            raise DriverError("no CUDA device", "torch sees no GPU (hybrid.ptx.check works without one)")
        from cuda.bindings import driver

        torch.cuda.init()
        return driver

    @functools.cached_property
    def current_stream(self) -> Callable[[int], int]:
        return private.current_stream

    def device_count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() and not torch.version.hip else 0

    def current_device(self) -> int:
        return torch.cuda.current_device() if self.device_count() else 0

    def check(self, result: tuple[Any, ...]) -> Any:
        """Unwraps cuda-bindings' (status, value) results."""
        status, *values = result
        if status:
            raise DriverError(status.name, self._cu.cuGetErrorString(status)[1].decode())
        return values[0] if len(values) == 1 else values

    def _context(self, device: int) -> Any:
        if device not in self._contexts:
            cu = self._cu
            self._contexts[device] = self.check(cu.cuDevicePrimaryCtxRetain(self.check(cu.cuDeviceGet(device))))
        return self._contexts[device]

    @contextlib.contextmanager
    def _on(self, device: int) -> Iterator[Any]:
        """The device's context, with calls allowed that would otherwise spoil a graph capture."""
        cu = self._cu
        self.check(cu.cuCtxPushCurrent(self._context(device)))
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = self.check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield cu
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def info(self, device: int) -> DeviceInfo:
        cuda = self.check(self._cu.cuDriverGetVersion())
        card = torch.cuda.get_device_properties(device)
        return DeviceInfo(
            card.name,
            card.major * 10 + card.minor,
            card.multi_processor_count,
            card.shared_memory_per_block_optin,  # type: ignore[attr-defined]  # missing from torch's stubs
            newest_version((cuda // 1000, cuda % 1000 // 10)),
            card.L2_cache_size,
        )

    def load_module(self, device: int, image: bytes, options: JitOptions) -> tuple[int, str]:
        """Loads PTX text, a cubin or a fatbin. Returns the handle and the assembler's log."""
        size = _FIRST_LOG_BYTES
        with self._on(device) as cu:
            while True:
                info, error = bytearray(size), bytearray(size)
                settings = _jit_settings(options, info, error)
                keys = [getattr(cu.CUjit_option, f"CU_JIT_{key}") for key in settings]
                status, module = cu.cuModuleLoadDataEx(image + b"\0", len(keys), keys, list(settings.values()))
                logs = [log.partition(b"\0")[0] for log in (info, error)]
                # The driver cuts a log without saying so. Only a failed load can be repeated for the rest:
                # a good one would come from the driver's cache, with no log at all.
                if not status or max(map(len, logs)) < size - 1024:
                    break
                size *= 8
        log = "\n".join(text.decode(errors="replace") for text in logs if text)
        if status:
            raise DriverError(status.name, cu.cuGetErrorString(status)[1].decode(), log)
        return int(module), log

    def unload_module(self, device: int, module: int) -> None:
        with self._on(device) as cu:
            self.check(cu.cuModuleUnload(module))

    def get_function(self, device: int, module: int, name: str) -> int:
        with self._on(device) as cu:
            return int(self.check(cu.cuModuleGetFunction(module, name.encode())))

    def variable_bytes(self, device: int, module: int, name: str) -> torch.Tensor:
        """A module's variable, as a tensor that does not own its memory."""
        with self._on(device) as cu:
            address, size = self.check(cu.cuModuleGetGlobal(module, name.encode()))
        layout = {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "strides": None, "version": 2}
        memory = types.SimpleNamespace(__cuda_array_interface__=layout)
        tensor = torch.as_tensor(memory, device=torch.device("cuda", device))
        if tensor.data_ptr() != int(address):  # writes to a copy would be lost in silence
            raise DriverError("CUDA_ERROR_NOT_SUPPORTED", f"torch cannot view the memory of {name} on cuda:{device}")
        return tensor

    def function_info(self, device: int, function: int) -> FunctionInfo:
        names = ("NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
        with self._on(device) as cu:
            keys = [getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}") for name in names]
            return FunctionInfo(*(self.check(cu.cuFuncGetAttribute(key, function)) for key in keys))

    def parameter_sizes(self, device: int, function: int) -> list[int] | None:
        """The bytes of each parameter, or None where the driver cannot tell (before CUDA 12.4)."""
        with self._on(device) as cu:
            if self.check(cu.cuDriverGetVersion()) < 12040:
                return None
            sizes: list[int] = []
            while not (result := cu.cuFuncGetParamInfo(function, len(sizes)))[0]:
                sizes.append(result[2])
            return sizes

    def allow_shared(self, device: int, function: int, size: int) -> None:
        """Raises the function's limit of dynamic shared memory."""
        self._set_attribute(device, function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", size)

    def resident_clusters(self, device: int, function: int, threads: int, shared: int, blocks: int) -> int:
        """On the whole device. It is 0 if one of that many blocks does not fit."""
        buffer = ctypes.create_string_buffer(LAUNCH_CONFIG_BYTES)
        LAUNCH_HEAD.pack_into(buffer, 0, blocks, 1, 1, threads, 1, 1, shared, 0)
        config, _attributes = _launch_config(self._cu, buffer, (blocks, 1, 1), False)
        with self._on(device) as cu:
            status, clusters = cu.cuOccupancyMaxActiveClusters(function, config)
        return 0 if status else int(clusters)

    def allow_large_clusters(self, device: int, function: int) -> None:
        """Permits clusters of more than 8 blocks."""
        self._set_attribute(device, function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def _set_attribute(self, device: int, function: int, name: str, value: int) -> None:
        with self._on(device) as cu:
            key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            self.check(cu.cuFuncSetAttribute(function, key, value))

    def resident_blocks(self, device: int, function: int, threads: int, shared: int) -> int:
        """How many blocks fit on one multiprocessor."""
        with self._on(device) as cu:
            return self.check(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))

    def is_capturing(self, device: int, stream: int) -> bool:
        if not stream:  # the default stream cannot be captured
            return False
        status, state = self._cu.cuStreamIsCapturing(stream)
        return bool(status or state)  # in doubt, yes: the caller then only keeps a module loaded

    def bind(
        self,
        device: int,
        function: int,
        buffer: ctypes.Array[ctypes.c_char],
        offsets: Sequence[int],
        cluster: tuple[int, int, int] | None,
        cooperative: bool,
    ) -> Callable[[], tuple[Any, ...]]:
        """A call, for this thread alone, that launches whatever `buffer` then holds, and returns `(status,)`.

        The parameters lie at `offsets`, and the last LAUNCH_CONFIG_BYTES begin with a LAUNCH_HEAD.
        """
        cu, base = self._cu, ctypes.addressof(buffer)
        pointers = (ctypes.c_void_p * (len(offsets) + 1))(*(base + offset for offset in offsets))
        config, attributes = _launch_config(cu, buffer, cluster, cooperative)
        launch = functools.partial(cu.cuLaunchKernelEx, config, cu.CUfunction(function), ctypes.addressof(pointers), 0)
        launch.memory = (buffer, pointers, attributes)  # type: ignore[attr-defined]  # the driver holds bare addresses

        context = self._context(device)
        if self.device_count() > 1:
            return functools.partial(self._launch_in, context, launch)
        if not int(self.check(cu.cuCtxGetCurrent())):  # a new thread has none
            self.check(cu.cuCtxSetCurrent(context))
        return launch

    def _launch_in(self, context: Any, launch: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        self.check(self._cu.cuCtxPushCurrent(context))
        try:
            return launch()
        finally:
            self._cu.cuCtxPopCurrent()


def _jit_settings(options: JitOptions, info: bytearray, error: bytearray) -> dict[str, Any]:
    settings = {
        "INFO_LOG_BUFFER": info,
        "INFO_LOG_BUFFER_SIZE_BYTES": len(info),
        "ERROR_LOG_BUFFER": error,
        "ERROR_LOG_BUFFER_SIZE_BYTES": len(error),
        "LOG_VERBOSE": 1,
        "MAX_REGISTERS": options.max_registers,
        "OPTIMIZATION_LEVEL": options.optimization_level,
        "GENERATE_DEBUG_INFO": 1 if options.debug else None,
        "GENERATE_LINE_INFO": 1 if options.line_info else None,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _launch_config(
    cu: Any, buffer: ctypes.Array[ctypes.c_char], cluster: tuple[int, int, int] | None, cooperative: bool
) -> tuple[Any, Any]:
    """The configuration that ends `buffer`, and its attributes, which must outlive its use."""
    start, (attributes, count) = len(buffer) - LAUNCH_CONFIG_BYTES, _launch_attributes(cu, cluster, cooperative)
    struct.pack_into("<QI", buffer, start + LAUNCH_HEAD.size, ctypes.addressof(attributes), count)
    return cu.CUlaunchConfig(_ptr=ctypes.addressof(buffer) + start), attributes


def _launch_attributes(
    cu: Any, cluster: tuple[int, int, int] | None, cooperative: bool
) -> tuple[ctypes.Array[ctypes.c_char], int]:
    ids, attribute = cu.CUlaunchAttributeID, struct.Struct("<I4x3I52x")  # CUlaunchAttribute
    packed = [attribute.pack(ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1, 0, 0)] if cooperative else []
    if cluster:
        packed.append(attribute.pack(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, *cluster))
    return ctypes.create_string_buffer(b"".join(packed), 2 * attribute.size), len(packed)


active = Driver()  # read as `driver.active`, so that the tests can put the simulator here
