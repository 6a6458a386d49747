"""Inputs for an op's declared samples and benchmark."""

from typing import Any

import torch


class Make:
    """`make(*shape)` gives seeded random tensors of one dtype on one device."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype = torch.float32, seed: int = 0) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Normal around 0.5: sums of it do not cancel, so their relative error means something."""
        tensor = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return tensor.normal_(0.5, generator=self.generator)

    def integers(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, device=self.device, generator=self.generator)

    def rows(self, total_bytes: int, width: int = 4096) -> torch.Tensor:
        """A matrix of about `total_bytes`."""
        return self(max(1, total_bytes // (width * self.dtype.itemsize)), width)


def total_bytes(*values: Any) -> int:
    return sum(value.numel() * value.element_size() for value in values if isinstance(value, torch.Tensor))
