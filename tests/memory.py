"""Running out of memory at each of a call's allocations in turn."""

import itertools

import torch
from torch.overrides import TorchFunctionMode

from hybrid.runtime.tensors import tensors_in


def _storages(values):
    storages = [tensor.untyped_storage() for tensor in tensors_in(values)]
    return {storage.data_ptr() for storage in storages if storage.nbytes()}


class Scarce(TorchFunctionMode):
    """Allows so many calls that return new memory on `device`, and fails all later ones."""

    def __init__(self, allowed, device):
        super().__init__()
        self.allowed, self.device = allowed, device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        made = [tensor for tensor in tensors_in([out]) if tensor.device.type == self.device]
        if function.__name__ != "__get__" and _storages(made) - _storages([args, list((kwargs or {}).values())]):
            self.allowed -= 1
            if self.allowed < 0:
                raise torch.OutOfMemoryError("out of memory")
        return out


def retried(call, check_unchanged, every=1):
    """The result of `call` once it has enough memory. `check_unchanged` runs after each failure."""
    for allowed in itertools.count(0, every):
        try:
            with Scarce(allowed, "cuda" if torch.cuda.is_available() else "cpu"):
                out = call()
        except torch.OutOfMemoryError:
            check_unchanged()
        else:
            assert allowed, "the call never ran out of memory"
            return out
