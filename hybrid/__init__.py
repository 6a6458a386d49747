"""GPU kernels for PyTorch in Triton and PTX, behind one dispatcher."""

from hybrid import circuits, emit, htm, moved, nn, ops, optim, ptx, weights
from hybrid.core import registry
from hybrid.core.choice import use
from hybrid.core.dispatch import BackendNotSupported
from hybrid.core.op import define_op
from hybrid.core.recording import record
from hybrid.core.registry import KernelId, KernelNotFound
from hybrid.fusion.decorator import elementwise, fuse
from hybrid.measure.inspection import compare, explain
from hybrid.measure.tuning import tune
from hybrid.models.patching import patch, unpatch
from hybrid.overriding.switch import override_torch
from hybrid.runtime.version import VERSION
from hybrid.trainers.patching import patch_trainer

__version__ = VERSION
moved.install()

__all__ = [
    "BackendNotSupported",
    "KernelId",
    "KernelNotFound",
    "circuits",
    "compare",
    "define_op",
    "elementwise",
    "emit",
    "explain",
    "fuse",
    "htm",
    "nn",
    "ops",
    "optim",
    "override_torch",
    "patch",
    "patch_trainer",
    "ptx",
    "record",
    "registry",
    "tune",
    "unpatch",
    "use",
    "weights",
]
