"""Where variables lie in their state spaces."""

import numpy as np

from .errors import SimulatorError
from .syntax import Name

SPACES = ("global", "shared", "local", "const", "param")  # in the order of sim.h
_GAP = 64  # bytes that nobody owns before each variable, so that an overrun faults


def window(space):
    """The generic address of a space's byte 0, as in sim.h."""
    return 0 if space == "global" else SPACES.index(space) << 56 | 0x80000000


class Layout:
    def __init__(self):
        self.offsets = {}
        self.size = 0

    def place(self, variable):
        if variable not in self.offsets:
            self.offsets[variable] = self.next_offset(variable.align)
            self.size = self.offsets[variable] + variable.size
        return self.offsets[variable]

    def next_offset(self, align):
        """An odd multiple of `align`: code that counts on more alignment than it declares must fault."""
        return ((self.size + _GAP) // align + 1 | 1) * align

    def room(self, *more_extents):
        """For each byte, how many bytes may be accessed from it (at most 255)."""
        extents = [(offset, variable.size) for variable, offset in self.offsets.items()] + list(more_extents)
        room = np.zeros(max((offset + size for offset, size in extents), default=0), np.uint8)
        for offset, size in extents:
            room[offset : offset + size] = np.arange(size, 0, -1).clip(max=255)
        return room


def _declared(items):
    for item in items:
        if isinstance(item, list):
            yield from _declared(item)
        elif getattr(item, "space", None) in ("global", "const"):
            yield item


class ModuleData:
    """The .global and .const variables of one loaded module. They keep their values between launches."""

    def __init__(self, module):
        variables = list(_declared([module.variables, *(function.body for function in module.functions.values())]))
        self.layouts = {"global": Layout(), "const": Layout()}
        for variable in variables:
            self.layouts[variable.space].place(variable)
        self.bytes = {space: _aligned_zeros(layout.size) for space, layout in self.layouts.items()}
        self.const_room = self.layouts["const"].room()
        self.global_base = self.bytes["global"].ctypes.data
        self.extents = [(self.global_base + at, each.size) for each, at in self.layouts["global"].offsets.items()]
        self._by_name = {variable.name: variable for variable in variables}
        for variable in variables:
            self._initialise(variable)

    def memory_of(self, name):
        if variable := self._by_name.get(name):
            return self.bytes[variable.space][self.layouts[variable.space].offsets[variable] :][: variable.size]
        return None

    def poison(self):
        """After an unload, so that a tensor which still views a variable shows it."""
        for memory in self.bytes.values():
            memory.fill(0xFA)

    def _initialise(self, variable):
        start, size = self.layouts[variable.space].offsets[variable], variable.type.size
        memory = memoryview(self.bytes[variable.space])
        for index, value in variable.initial.items():
            bits = self._address(value) if isinstance(value, Name) else value.bits_as(variable.type)
            memory[start + index * size : start + (index + 1) * size] = bits.to_bytes(size, "little")

    def _address(self, name):
        if name.name not in self._by_name:
            raise SimulatorError(f"unsupported PTX: the address of {name.name} in an initialiser")
        target = self._by_name[name.name]
        base = self.global_base if target.space == "global" else window("const") * name.generic
        return base + self.layouts[target.space].offsets[target] + name.offset


def _aligned_zeros(size, align=4096):
    block = np.zeros(size + align, np.uint8)
    return block[-block.ctypes.data % align :][:size]
