"""Which tensors a kernel can take."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from hybrid.runtime import private
from hybrid.runtime.strides import extent

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# The address of a view of freed memory is just its offset. No offset is this large, and most real addresses are larger.
LOW_ADDRESS = 1 << 38


def tensors_in(args: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in args:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def tensor_obstacle(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in PLAIN_TENSORS:
        return f"{type(tensor).__name__} is a tensor subclass"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "kernels take only strided tensors"
    if not private.has_memory(tensor):
        return "kernels do not run under torch.func transforms"
    if tensor.is_neg() or tensor.is_conj() or private.is_lazy_zero(tensor):
        return "a tensor is a lazy view (negated, conjugated or zero)"
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return "kernels have no forward-mode derivative"
    return None


def lacks_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage was freed or cut short, as FSDP does between uses of a weight."""
    needed = extent(tensor.shape, tensor.stride())
    return needed > 0 and tensor.untyped_storage().nbytes() < (tensor.storage_offset() + needed) * tensor.itemsize
