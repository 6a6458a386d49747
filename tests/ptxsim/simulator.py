"""The driver's interface, with an sm_90 device's limits."""

import enum
import functools
import itertools
import math
import random
import re
import threading

import torch

from hybrid.ptx.driver import LAUNCH_CONFIG_BYTES, LAUNCH_HEAD, DeviceInfo, Driver, DriverError, FunctionInfo

from .launch import Executable
from .layout import ModuleData
from .parse import parse
from .toolchain import assemble, ptx_in_fatbin

_DEVICE = DeviceInfo(
    "PTX simulator", arch=90, multiprocessors=4, max_shared=227 * 1024, ptx_version=(8, 7), l2_bytes=50 << 20
)
_DEFAULT_SHARED = 48 * 1024
_RESERVED_SHARED = 1024  # a block
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_HANDLES = itertools.count(0x1000)  # unique over all simulators, so that a stale handle is never a valid one


class Status(enum.IntEnum):
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE = 720
    CUDA_ERROR_INVALID_CLUSTER_SIZE = 912


def _padded(shape):
    return (*shape, 1, 1)[:3]


class _Module:
    def __init__(self, text, log):
        self.syntax, self.log = parse(text), log
        self.data = ModuleData(self.syntax)
        self.kernels = {}  # name -> handle


class _Kernel:
    def __init__(self, module, entry):
        self.module, self.entry = module, entry
        section = module.log.partition(f"Compiling entry function '{entry.name}'")[2].partition("Compiling entry")[0]

        def reported(pattern):
            return int(match[1]) if (match := re.search(pattern, section)) else 0

        registers = reported(r"Used (\d+) registers")
        # Each quarter of the register file holds whole warps, whose threads get registers in eights.
        self.resident_warps = min(64, 4 * (512 // (-(-max(registers, 1) // 8) * 8)))
        bound = math.prod(entry.attributes.get("maxntid") or entry.attributes.get("reqntid") or [1024])
        local = reported(r"(\d+) bytes cumulative stack") or reported(r"(\d+) bytes stack frame")
        self.info = FunctionInfo(registers, reported(r"(\d+) bytes smem"), local, min(bound, 32 * self.resident_warps))
        self.max_dynamic_shared = _DEFAULT_SHARED - self.info.shared
        self.max_cluster = 8

    @functools.cached_property
    def executable(self):
        return Executable(self.module.syntax, self.module.data, self.entry)

    def resident_blocks(self, threads, shared):
        if threads > self.info.max_threads or shared > self.max_dynamic_shared:
            return 0
        by_shared = (_DEVICE.max_shared + _RESERVED_SHARED) // (self.info.shared + shared + _RESERVED_SHARED)
        return min(32, self.resident_warps // -(-threads // 32), by_shared)

    def refusal(self, grid, block, shared, cluster, cooperative):
        """The status with which a GPU would refuse this launch, if any."""
        attributes, threads = self.entry.attributes, math.prod(block)
        in_range = all(1 <= size <= most for size, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True))
        as_declared = block == _padded(attributes.get("reqntid", block))
        if not in_range or not as_declared or threads > math.prod(attributes.get("maxntid", [1024])):
            return Status.CUDA_ERROR_INVALID_VALUE
        if shared > self.max_dynamic_shared:
            return Status.CUDA_ERROR_INVALID_VALUE
        if threads > self.info.max_threads:
            return Status.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
        if cooperative and math.prod(grid) > _DEVICE.multiprocessors * self.resident_blocks(threads, shared):
            return Status.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
        if cluster is None:
            return Status.CUDA_ERROR_INVALID_CLUSTER_SIZE if "explicitcluster" in attributes else None
        most = min((self.max_cluster, *attributes.get("maxclusterrank", ())))
        fits = 1 <= math.prod(cluster) <= most and not any(g % c for g, c in zip(grid, cluster, strict=True))
        if not fits or cluster != _padded(attributes.get("reqnctapercluster", cluster)):
            return Status.CUDA_ERROR_INVALID_CLUSTER_SIZE
        return None


class _Extents(threading.local):
    def __init__(self):
        self.pending = []


class Simulator(Driver):
    """Runs kernels on CPU tensors, synchronously. The same `seed` and launches give the same thread order.

    A launch fails as an endless loop once its threads have taken `max_loops` backward branches between them.
    """

    device_type = "cpu"

    def __init__(self, seed=0, max_loops=4 * 10**9):
        super().__init__()
        self.stream, self.capturing = 0, False
        self.launches, self.max_loops = 0, max_loops
        self._random = random.Random(seed)
        self._modules, self._kernels = {}, {}
        self._extents = _Extents()
        self._lock = threading.RLock()  # reentrant: a finaliser may unload a module at any allocation

    @property
    def loaded(self):
        return set(self._modules)

    def device_of(self, tensor):
        return 0 if tensor.is_cpu else -1

    def address_of(self, tensor):
        """Also opens the tensor's bytes to this thread's next launch."""
        address = tensor.data_ptr()
        if tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self._extents.pending.append((address, (last + 1) * tensor.element_size()))
        return address

    def current_stream(self, device):
        return self.stream

    def is_capturing(self, device, stream):
        return self.capturing

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def check(self, result):
        status, *values = result
        if status:
            raise DriverError(status.name, "the simulated device refuses the launch")
        return values[0] if len(values) == 1 else values

    def info(self, device):
        if device != 0:
            raise DriverError("CUDA_ERROR_INVALID_DEVICE", f"there is no device {device}")
        return _DEVICE

    def load_module(self, device, image, options):
        if image.startswith(b"\x50\xed\x55\xba"):
            image = ptx_in_fatbin(image)
        if not image or image.startswith(b"\x7fELF"):
            raise DriverError("CUDA_ERROR_NO_BINARY_FOR_GPU", "the simulator runs PTX, not cubins")
        text = image.decode("latin-1")
        accepted, log = assemble(text, options)
        if not accepted:
            name = "UNSUPPORTED_PTX_VERSION" if "Unsupported .version" in log else "INVALID_PTX"
            raise DriverError(f"CUDA_ERROR_{name}", "a PTX JIT compilation failed", log)
        handle = next(_HANDLES)
        self._modules[handle] = _Module(text, log)
        return handle, log

    def unload_module(self, device, module):
        with self._lock:
            for handle in _look_up(self._modules, module).kernels.values():
                del self._kernels[handle]
            self._modules.pop(module).data.poison()

    def get_function(self, device, module, name):
        with self._lock:
            loaded = _look_up(self._modules, module)
            entry = loaded.syntax.functions.get(name)
            if not entry or not entry.is_entry:
                raise DriverError("CUDA_ERROR_NOT_FOUND", "named symbol not found")
            if name not in loaded.kernels:
                loaded.kernels[name] = next(_HANDLES)
                self._kernels[loaded.kernels[name]] = _Kernel(loaded, entry)
            return loaded.kernels[name]

    def variable_bytes(self, device, module, name):
        memory = _look_up(self._modules, module).data.memory_of(name)
        if memory is None:
            raise DriverError("CUDA_ERROR_NOT_FOUND", "named symbol not found")
        return torch.from_numpy(memory)

    def function_info(self, device, function):
        return _look_up(self._kernels, function).info

    def parameter_sizes(self, device, function):
        return [parameter.size for parameter in _look_up(self._kernels, function).entry.parameters]

    def allow_shared(self, device, function, size):
        kernel = _look_up(self._kernels, function)
        if not 0 <= size <= _DEVICE.max_shared - kernel.info.shared:
            raise DriverError("CUDA_ERROR_INVALID_VALUE", f"{size} bytes of dynamic shared memory do not fit")
        kernel.max_dynamic_shared = size

    def allow_large_clusters(self, device, function):
        _look_up(self._kernels, function).max_cluster = 16

    def resident_clusters(self, device, function, threads, shared, blocks):
        return _DEVICE.multiprocessors * self.resident_blocks(device, function, threads, shared) // blocks

    def resident_blocks(self, device, function, threads, shared):
        return _look_up(self._kernels, function).resident_blocks(threads, shared)

    def bind(self, device, function, buffer, offsets, cluster, cooperative):
        spans = list(zip(offsets, self.parameter_sizes(device, function), strict=True))
        return functools.partial(self._launch, function, buffer, spans, cluster, cooperative)

    def _launch(self, function, buffer, spans, cluster, cooperative):
        extents, self._extents.pending = self._extents.pending, []
        kernel = self._kernels.get(function)
        if not kernel:
            return (Status.CUDA_ERROR_INVALID_HANDLE,)
        head = LAUNCH_HEAD.unpack_from(buffer, len(buffer) - LAUNCH_CONFIG_BYTES)
        grid, block, shared = head[:3], head[3:6], head[6]
        cluster = cluster or kernel.entry.attributes.get("reqnctapercluster")
        cluster = cluster and _padded(cluster)
        if status := kernel.refusal(grid, block, shared, cluster, cooperative):
            return (status,)
        with self._lock:
            self.launches += 1
            seed = self._random.getrandbits(64)
        kernel.executable.run(
            [buffer[offset : offset + size] for offset, size in spans],
            extents,
            grid=grid,
            block=block,
            cluster=cluster or (1, 1, 1),
            explicit_cluster=cluster is not None,
            cooperative=cooperative,
            static_shared=kernel.info.shared,
            dynamic_shared=shared,
            multiprocessors=_DEVICE.multiprocessors,
            seed=seed,
            max_loops=self.max_loops,
        )
        return (0,)


def _look_up(table, handle):
    if handle not in table:
        raise DriverError("CUDA_ERROR_INVALID_HANDLE", "invalid resource handle")
    return table[handle]
