"""Leaving out the tokens that have no label, for a caller who will wait for the GPU to say which those are."""

from torch import Tensor

from hybrid.ops.common import is_traced
from hybrid.runtime.devices import is_capturing
from hybrid.runtime.tensors import tensor_obstacle


def labelled(rows: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows that have a label, their labels, and their indices.

    The indices are None if all rows stay, as they do where a trace or a capture must serve other labels too.
    """
    if is_traced() or tensor_obstacle(labels) or labels.is_meta or is_capturing(labels.device):
        return rows, labels, None
    kept = (labels.long() != ignore_index).nonzero()[:, 0]
    return (rows, labels, None) if len(kept) == len(labels) else (rows.index_select(0, kept), labels[kept], kept)


def spread(values: Tensor, kept: Tensor | None, tokens: int) -> Tensor:
    """The kept rows' values in their places, among zeros."""
    return values if kept is None else values.new_zeros(tokens).index_copy(0, kept, values)
