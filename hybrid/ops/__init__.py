"""Tensor ops. Where torch has an op, ours has its name, signature, result and errors."""

from hybrid.ops.assign.declarations import axpy, copy_, fill_
from hybrid.ops.experts.declarations import experts
from hybrid.ops.glus.declarations import geglu, swiglu
from hybrid.ops.losses.cross_entropy import cross_entropy
from hybrid.ops.losses.linear_cross_entropy import linear_cross_entropy
from hybrid.ops.losses.linear_kl_div import linear_kl_div
from hybrid.ops.losses.linear_log_probs import linear_log_probs
from hybrid.ops.matmul.declarations import gemm
from hybrid.ops.norms.declarations import add_rms_norm, layer_norm, rms_norm
from hybrid.ops.reductions.declarations import amax, amin, argmax, logsumexp, mean, sum, var
from hybrid.ops.rotary.declarations import rope
from hybrid.ops.softmaxes.declarations import log_softmax, softmax

__all__ = [
    "add_rms_norm",
    "amax",
    "amin",
    "argmax",
    "axpy",
    "copy_",
    "cross_entropy",
    "experts",
    "fill_",
    "geglu",
    "gemm",
    "layer_norm",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_probs",
    "log_softmax",
    "logsumexp",
    "mean",
    "rms_norm",
    "rope",
    "softmax",
    "sum",
    "swiglu",
    "var",
]
