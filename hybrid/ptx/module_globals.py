"""A module's variables, as tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hybrid.ptx.driver import DriverError
from hybrid.ptx.image import Image
from hybrid.ptx.launcher import DeviceLike, device_index
from hybrid.ptx.variables import BYTES


class Globals(Mapping[str, torch.Tensor]):
    """Each tensor is the variable's own memory on the current device. Assigning to a name copies into it."""

    def __init__(self, image: Image, device: int | None = None) -> None:
        self._image, self._device = image, device

    def on(self, device: DeviceLike) -> "Globals":
        """Those of another device. Each device has variables of its own."""
        return Globals(self._image, device_index(self._image.driver, device))

    def __getitem__(self, name: str) -> torch.Tensor:
        image, contents = self._image, self._image.contents
        symbol, *others = contents.variable_names.matches(name) or [name]
        if others:
            raise KeyError(f"{name!r} may be any of {contents.variable_names.listing([symbol, *others])}")
        device = image.driver.current_device() if self._device is None else self._device
        try:
            memory = image.driver.variable_bytes(device, image.on(device).handle, str(symbol))
        except DriverError as error:
            if error.name != "CUDA_ERROR_NOT_FOUND":
                raise
            raise KeyError(f"{image.name} has no global {name!r}; it has {contents.variable_names.listing()}") from None
        image.pin()  # queued work and graphs may use the memory after the last tensor is gone
        return contents.variables.get(symbol, BYTES).view(memory)

    def __setitem__(self, name: str, value: Any) -> None:
        variable = self[name]
        given = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value, device="cpu")
        if not torch.can_cast(given.dtype, variable.dtype):
            raise TypeError(f"{name} is {variable.dtype}, and cannot take {given.dtype}; write to a view of it")
        if given.dim() and given.shape != variable.shape:
            raise ValueError(f"{name} has shape {tuple(variable.shape)}, not {tuple(given.shape)}")
        # Python's numbers are converted again, so that a double keeps its digits and an overflow raises.
        variable.copy_(given if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=variable.dtype))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._image.contents.variable_names.matches(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._image.contents.variable_names.titles.values())

    def __len__(self) -> int:
        return len(self._image.contents.variables)

    def __repr__(self) -> str:
        return f"<globals of {self._image.name}: {self._image.contents.variable_names.listing()}>"
