"""Modules with torch's constructors and state dicts, and `patch`, which speeds up a model that already exists."""

from hybrid.nn.htm_layer import HTMLayer
from hybrid.nn.modules import CrossEntropyLoss, FP8Linear, LayerNorm, RMSNorm
from hybrid.nn.semantic_loss import SemanticLoss

# hybrid/moved.py supplies PatchReport and patch.
__all__ = ["CrossEntropyLoss", "FP8Linear", "HTMLayer", "LayerNorm", "PatchReport", "RMSNorm", "SemanticLoss", "patch"]
