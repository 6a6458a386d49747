"""How a tensor lies in memory. The kernels walk it in order, so they want each tensor to lie as its parameter."""

from torch import Tensor

from hybrid.runtime.tensors import lacks_memory


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides if it has no gaps or overlaps; else such strides, in the same order."""
    if tensor.is_contiguous():
        return tensor.stride()
    strides, length = [0] * tensor.dim(), 1
    for dim in sorted(range(tensor.dim()), key=tensor.stride):
        strides[dim], length = length, length * tensor.shape[dim]
    return tuple(strides)


def lies_as(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    own = tensor.stride()
    return own == strides or all(size == 1 or a == b for size, a, b in zip(tensor.shape, own, strides, strict=True))


def check_memory(tensor: Tensor) -> None:
    if lacks_memory(tensor):
        raise RuntimeError("the storage of a parameter, its gradient or its state has been freed")


def restrided(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    check_memory(tensor)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
