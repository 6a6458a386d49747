"""The functions that pickles of version 1 name as their modules' forwards. The first call patches the module anew."""

from typing import Any

import torch
from torch import nn

from hybrid.models import installing
from hybrid.models.patching import patch


class Rebound:
    def __init__(self, owner: type) -> None:
        pass


def layer_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and installing.patch_of(module) is None:
        patch(module)
    return installing.forward(module, *args, **kwargs)


def attention_forward(leading: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return layer_forward(module, *args, **kwargs)


norm_forward = mlp_forward = layer_forward
causal_lm_forward = attention_forward


def _replicate(module: nn.Module) -> nn.Module:
    patch(module)
    return getattr(module, installing.REPLICATE)()
