"""Leaving out the tokens that have no label, for a caller who will wait for the GPU to say which those are."""

import torch
from torch import Tensor

from hybrid.runtime import private
from hybrid.runtime.tensors import tensor_obstacle


def labelled_rows(labels: Tensor, ignore_index: int) -> Tensor | None:
    """Their indices. None if that is all of them, or if a trace or a capture must serve other labels too."""
    if torch.compiler.is_compiling() or private.under_dispatch_mode() or private.jit_is_tracing():
        return None
    if tensor_obstacle(labels) or labels.is_meta or (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    kept = (labels.long() != ignore_index).nonzero()[:, 0]
    return None if len(kept) == len(labels) else kept


def spread(values: Tensor, kept: Tensor, tokens: int) -> Tensor:
    """The kept rows' values in their places, among zeros."""
    return values.new_zeros(tokens).index_copy(0, kept, values)
