"""Makes the override take small calls: on the GPU if there is one, else on the CPU with Triton's interpreter."""

import contextlib
import sys

import pytest
import torch

import hybrid
from hybrid.overriding import switch
from hybrid.overriding.thresholds import THRESHOLDS, Threshold


def _fused_rms_norm(x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scales = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scales * (1 if weight is None else weight)).to(x.dtype).contiguous(), scales.contiguous()


@contextlib.contextmanager
def _fused_rms_norm_on_the_cpu():
    """torch has these two kernels only for GPUs. The gradient is its own decomposition."""
    from torch._decomp import decomposition_table

    backward = decomposition_table[torch.ops.aten._fused_rms_norm_backward.default]
    library = torch._C._dispatch_library("IMPL", "aten", "")  # unlisted, as a kernel in C++ is
    library.impl("_fused_rms_norm", torch.DispatchKey.CPU, _fused_rms_norm)
    library.impl("_fused_rms_norm_backward", torch.DispatchKey.CPU, backward)
    try:
        yield
    finally:
        library.reset()


@contextlib.contextmanager
def on_this_machine():
    """With the real thresholds."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            patch.setattr(switch, "DISPATCH_KEY", "CPU")
            stack.enter_context(_fused_rms_norm_on_the_cpu())
        yield patch


@contextlib.contextmanager
def lowered():
    with on_this_machine() as patch:
        patch.setenv("HYBRID_BACKEND", "triton")  # unlike hybrid.use, this reaches the backward pass
        for name in THRESHOLDS:
            patch.setitem(THRESHOLDS, name, Threshold(1, range(1, sys.maxsize)))
        hybrid.registry.forget_plans()
        try:
            yield
        finally:
            hybrid.registry.forget_plans()
