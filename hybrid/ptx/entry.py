"""A kernel on each device, and the checks before its launch."""

import math
import numbers
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hybrid.ptx.driver import LAUNCH_HEAD, CannotLaunch, DriverError, FunctionInfo
from hybrid.ptx.image import Image
from hybrid.ptx.launcher import DeviceLike, Frame, LaunchShape, device_index, is_dense, slots_format
from hybrid.ptx.signature import Dim3, Signature
from hybrid.runtime.strides import dtype_name
from hybrid.runtime.tensors import lacks_memory

Dims = int | Sequence[int]

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
_PORTABLE_CLUSTER, _MAX_CLUSTER = 8, 16
_DEFAULT_SHARED = 48 * 1024
_MOST_FRAMES = 256


class Occupancy(NamedTuple):
    blocks_per_multiprocessor: int
    blocks: int  # on the whole device: the largest cooperative grid
    fraction: float  # of a multiprocessor's threads


def dim3(name: str, given: Dims, limits: Dim3, lowest: int) -> Dim3:
    sizes = [*given] if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError(f"{name} must be an integer or one to three integers, not {given!r}")
    x, y, z = map(int, [*sizes, 1, 1][:3])  # type: ignore[arg-type]
    for axis, size, limit in zip("xyz", (x, y, z), limits, strict=True):
        if not lowest <= size <= limit:
            raise ValueError(f"{name}.{axis} must be from {lowest} to {limit}, not {size}")
    return x, y, z


class Entry:
    """A kernel on each device, and its fully checked launch."""

    def __init__(self, image: Image, name: str, symbol: str, signature: Signature, verify: bool) -> None:
        self.image, self.name, self.signature, self._symbol, self._verify = image, name, signature, symbol, verify
        self.driver = image.driver
        self.pack = struct.Struct("<" + slots_format(signature.parameters) + LAUNCH_HEAD.format[1:]).pack_into
        # Launch shapes that passed the checks, as the caller spelled them: (frame, block).
        self.checked: dict[tuple[Any, ...], tuple[Frame, tuple[int, ...]]] = {}
        self._frames: dict[tuple[int, Dim3 | None, bool], Frame] = {}
        self._functions: dict[int, tuple[int, FunctionInfo]] = {}
        self._allowed_shared: dict[int, int] = {}
        self._lock = threading.RLock()

    def on(self, device: int) -> tuple[int, FunctionInfo]:
        with self._lock:
            if device not in self._functions:
                try:
                    function = self.driver.get_function(device, self.image.on(device).handle, self._symbol)
                except DriverError as error:
                    if error.name != "CUDA_ERROR_NOT_FOUND":
                        raise
                    raise KeyError(f"{self.image.name} has no kernel {self.name!r}") from None
                if self._verify:
                    self._verify_signature(device, function)
                self._functions[device] = function, self.driver.function_info(device, function)
            return self._functions[device]

    def _verify_signature(self, device: int, function: int) -> None:
        given = [parameter.size for parameter in self.signature.parameters]
        actual = self.driver.parameter_sizes(device, function)
        if actual is not None and actual != given:
            raise ValueError(f"{self.name}: the signature has parameters of {given} bytes, the kernel of {actual}")

    def allow_shared(self, device: int, shared: int) -> None:
        if not isinstance(shared, numbers.Integral):
            raise TypeError(f"shared must be a number of bytes, not {shared!r}")
        function, info = self.on(device)
        available = self.driver.info(device).max_shared - info.shared
        if not 0 <= shared <= available:
            error = ValueError if shared < 0 else CannotLaunch
            raise error(f"{self.name}: shared must be from 0 to {available} bytes on this device, not {shared}")
        with self._lock:
            if shared > self._allowed_shared.get(device, _DEFAULT_SHARED - info.shared):
                self.driver.allow_shared(device, function, shared)
                self._allowed_shared[device] = shared

    def frame(self, device: int, shape: LaunchShape) -> Frame:
        """Checks a launch shape against the kernel and the device."""
        function, info = self.on(device)
        required = self.signature.required_block
        if required and shape.block != required:
            raise ValueError(f"{self.name} requires block {required}, not {shape.block}")
        if math.prod(shape.block) > info.max_threads:
            raise CannotLaunch(f"{self.name} allows {info.max_threads} threads a block, not {math.prod(shape.block)}")
        self.allow_shared(device, shape.shared)
        if shape.cluster:
            if (arch := self.driver.info(device).arch) < 90:
                raise CannotLaunch(f"a cluster needs sm_90 or later, and this device is sm_{arch}")
            if math.prod(shape.cluster) > _MAX_CLUSTER:
                raise ValueError(f"a cluster has at most {_MAX_CLUSTER} blocks, not {math.prod(shape.cluster)}")
            if math.prod(shape.cluster) > _PORTABLE_CLUSTER:
                self.driver.allow_large_clusters(device, function)
        key = device, shape.cluster, shape.cooperative
        if key not in self._frames:
            self._frames[key] = Frame(self.driver, device, function, self.signature.parameters, shape)
        return self._frames[key]

    def occupancy(self, device: int, block: Dim3, shared: int) -> Occupancy:
        self.allow_shared(device, shared)
        threads, info = math.prod(block), self.driver.info(device)
        blocks = self.driver.resident_blocks(device, self.on(device)[0], threads, shared)
        most_threads = {75: 1024, 80: 2048, 90: 2048, 100: 2048, 103: 2048}.get(info.arch, 1536)
        return Occupancy(blocks, blocks * info.multiprocessors, blocks * -(-threads // 32) * 32 / most_threads)

    def launch(
        self,
        grid: Dims,
        block: Dims,
        args: Sequence[Any],
        shared: int,
        cluster: Dims | None,
        cooperative: bool,
        device: DeviceLike,
    ) -> None:
        values, index = self._convert(args, device)
        blocks = dim3("grid", grid, MAX_GRID, 0)
        group = None if cluster is None else dim3("cluster", cluster, (_MAX_CLUSTER,) * 3, 1)
        shape = LaunchShape(dim3("block", block, MAX_BLOCK, 1), shared, group, bool(cooperative))
        frame = self.frame(index, shape)
        if group and any(size % part for size, part in zip(blocks, group, strict=True)):
            raise ValueError(f"grid {blocks} is not a multiple of cluster {group}")
        if cooperative and math.prod(blocks) > (most := self.occupancy(index, shape.block, shared).blocks):
            raise CannotLaunch(f"a cooperative grid of {self.name} has at most {most} blocks, not {math.prod(blocks)}")
        if 0 in blocks:
            return
        if not isinstance(block, list) and not isinstance(cluster, list):
            if len(self.checked) >= _MOST_FRAMES:
                self.checked.clear()
            whole_grid = (grid if not isinstance(grid, list) else blocks) if group or cooperative else None
            self.checked[index, block, shared, cluster, cooperative, whole_grid] = frame, shape.block

        stream = self.driver.current_stream(index)
        if self.driver.is_capturing(index, stream):
            self.image.pin()
        buffer, submit = frame.calls
        self.pack(buffer, 0, *values, *blocks, *shape.block, shared, stream)
        self.finish(submit())

    def finish(self, result: tuple[Any, ...]) -> None:
        if result[0]:
            try:
                self.driver.check(result)
            except DriverError as error:
                error.add_note(f"while launching {self.name}")
                raise

    def _convert(self, args: Sequence[Any], device: DeviceLike) -> tuple[list[Any], int]:
        parameters = self.signature.parameters
        if len(args) != len(parameters):
            expected = ", ".join(map(str, parameters))
            raise TypeError(f"{self.name} takes {len(parameters)} arguments ({expected}), not {len(args)}")
        index = None if device is None else device_index(self.driver, device)
        values: list[Any] = []
        for position, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
            try:
                if isinstance(value, torch.Tensor) and parameter.holds_address:
                    index = self._check_tensor(value, index)
                    if parameter.dtypes and value.dtype not in parameter.dtypes:
                        raise TypeError(f"takes {dtype_name(parameter.dtypes[0])}, not {dtype_name(value.dtype)}")
                    values.append(self.driver.address_of(value))
                else:
                    values.append(parameter.convert(value))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self.name}: argument {position} ({parameter}) {error}") from None
        return values, self.driver.current_device() if index is None else index

    def _check_tensor(self, tensor: torch.Tensor, device: int | None) -> int:
        if tensor.device.type != self.driver.device_type or self.driver.device_of(tensor) < 0:
            raise ValueError(f"is a tensor on {tensor.device}; it must be on a CUDA device")
        if not is_dense(tensor):
            raise ValueError("is not dense in memory; pass tensor.contiguous()")
        if tensor.numel() and (not tensor.data_ptr() or lacks_memory(tensor)):
            raise ValueError(f"is a {type(tensor).__name__} with no memory of its own")
        index = self.driver.device_of(tensor)
        if device not in (None, index):
            raise ValueError(f"is on {tensor.device}, but the launch is on cuda:{device}")
        return index
