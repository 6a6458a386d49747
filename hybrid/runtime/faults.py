"""Bad data on the device: how a kernel records it, and when Python reads the record back and raises.

A trap would ruin the CUDA context, so a kernel writes NaN and notes the fault (kernels_ptx/common/fault.ptx).
"""

from collections.abc import Callable

import torch

from hybrid.runtime.devices import is_capturing

_NO_FAULT = 2**63 - 1
_POSITION_BITS = 56

Describe = Callable[[int], str]


class DataError(ValueError):
    """A tensor holds a value that the call cannot use."""


def should_validate(validate: bool | None, device: torch.device) -> bool:
    """`validate`, or its default: on in eager, off under torch.compile and CUDA graph capture."""
    if validate is None:
        return not torch.compiler.is_compiling() and not is_capturing(device)
    if not isinstance(validate, bool):
        raise TypeError(f"validate must be True, False or None, not {validate!r}")
    return validate


class FaultRecord:
    """The first fault of one call: that of the earliest check added, at its least position.

    That order does not depend on threads or on the backend, so the same input always gives the same error.
    Kernels take `word` and a check's number; torch code calls `flag`.
    """

    def __init__(self, device: torch.device, validate: bool) -> None:
        if validate and is_capturing(device):
            raise RuntimeError("validate=True reads from the GPU, which a CUDA graph cannot capture")
        self.word = torch.full((), _NO_FAULT, dtype=torch.int64, device=device)
        self._validate = validate
        self._checks: list[Describe] = []

    def add_checks(self, *checks: Describe) -> int:
        """Numbers these checks in order and returns the first number. Each turns a position into a message."""
        self._checks += checks
        return len(self._checks) - len(checks)

    def flag(self, check: int, bad: torch.Tensor) -> None:
        """Records the first true element of `bad`, in row-major order, without a host sync."""
        if bad.numel():
            found, position = bad.reshape(-1).max(0)
            key = torch.where(found, position + (check << _POSITION_BITS), _NO_FAULT)
            self.word = torch.minimum(self.word, key)

    def faulted(self) -> torch.Tensor:
        return self.word != _NO_FAULT

    def finish(self) -> None:
        """If the call validates, waits for the record and raises its fault."""
        if self._validate and (key := int(self.word)) != _NO_FAULT:
            check, position = divmod(key, 1 << _POSITION_BITS)
            raise DataError(self._checks[check](position))
