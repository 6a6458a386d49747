"""The common case of a launch, as straight-line code for one signature.

A loop over the parameters would cost as much as the launch itself. This code accepts only what is plainly right;
everything else, and so every error, goes to `Entry.launch`.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from hybrid.ptx.entry import MAX_GRID, Entry
from hybrid.ptx.signature import Parameter
from hybrid.runtime.generated import execute
from hybrid.runtime.tensors import LOW_ADDRESS, PLAIN_TENSORS

_TEMPLATE = """
def launch(grid, block, *args, shared=0, cluster=None, cooperative=False, device=None):
    try:
        [{names}] = args
        on = -2  # not -1, which is the CPU
{checks}
        if on < 0 or device is not None:
            raise Unusual
        if type(grid) is int:
            x, y, z = grid, 1, 1
        else:
            x, y, z = (*grid, 1, 1)[:3]
            if not (0 < y <= {1} and 0 < z <= {2} and 0 < len(grid) < 4):
                raise Unusual
        if not 0 < x <= {0}:
            raise Unusual
        frame, shape = checked[on, block, shared, cluster, cooperative, grid if cluster or cooperative else None]
        stream = current_stream(on)
        if stream and not image.pinned and driver.is_capturing(on, stream):
            image.pin()
        buffer, submit = frame.calls
        pack(buffer, 0, {names} x, y, z, shape[0], shape[1], shape[2], shared, stream)
    except (Unusual, LookupError, TypeError, ValueError, OverflowError, RuntimeError, StructError):
        submit = None
    if submit is None:
        return entry.launch(grid, block, args, shared, cluster, cooperative, device)
    result = submit()
    if result[0]:
        entry.finish(result)
"""

_ADDRESS = """
        if type({0}) in plain_tensors:
            here = device_of({0})
            if here != on:
                if on >= 0 or here < 0:
                    raise Unusual
                on = here
            if not {0}.is_contiguous(){1}:
                raise Unusual
            {0} = address_of({0})
            if {0} < low_address:
                raise Unusual
        elif {0} is None:
            {0} = 0
        elif type({0}) is not int:
            raise Unusual"""

_NUMBER = """
        if type({0}) is not {1}:
            raise Unusual"""

_PREPARED = """
def prepare(frame, pack, fixed, current_stream, device, finish, address_of):
    def launch({names}):
        buffer, submit = frame.calls
        pack(buffer, 0, {values}fixed, current_stream(device))
        result = submit()
        if result[0]:
            finish(result)
    return launch
"""


@functools.cache
def build_prepared_launch(kinds: str) -> Callable[..., Callable[..., None]]:
    """See `Kernel.prepare`."""
    spelled = {"t": "address_of(a{0}), ", "o": "0 if a{0} is None else address_of(a{0}), ", "s": "a{0}, ", "n": ""}
    names = ", ".join(f"a{index}" for index in range(len(kinds)))
    values = "".join(spelled[kind].format(index) for index, kind in enumerate(kinds))
    return execute(_PREPARED.format(names=names, values=values), "prepared launch", {})["prepare"]


class _UnusualError(Exception):
    pass


def _check(name: str, parameter: Parameter) -> str:
    if parameter.length is not None:
        return _NUMBER.format(name, f"bytes or len({name}) != {parameter.size}")
    if parameter.holds_address:
        return _ADDRESS.format(name, f" or {name}.dtype not in {parameter.dtypes}" if parameter.dtypes else "")
    # Packing checks the range.
    return _NUMBER.format(name, f"float and type({name}) is not int" if parameter.type[0] == "f" else "int")


def build_fast_launch(entry: Entry) -> Callable[..., None]:
    named = {f"a{position}": parameter for position, parameter in enumerate(entry.signature.parameters)}
    code = _TEMPLATE.format(
        *MAX_GRID,
        names="".join(f"{name}, " for name in named),
        checks="".join(_check(name, parameter) for name, parameter in named.items()),
    )
    scope: dict[str, Any] = {
        "torch": torch,
        "entry": entry,
        "pack": entry.pack,
        "checked": entry.checked,
        "image": entry.image,
        "driver": entry.driver,
        "device_of": entry.driver.device_of,
        "address_of": entry.driver.address_of,
        "current_stream": entry.driver.current_stream if entry.driver.device_count() else None,
        "plain_tensors": PLAIN_TENSORS,
        "low_address": LOW_ADDRESS,
        "Unusual": _UnusualError,
        "StructError": struct.error,
    }
    execute(code, "launch", scope)
    return scope.pop("launch")  # no cycle, so the module is released as soon as its kernels are
