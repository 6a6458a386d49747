"""Which linear layers `patch` gives FP8 products, and their forward."""

from typing import Any

from torch import Tensor, nn

from hybrid.models.recognition.findings import own_class
from hybrid.models.single.decoder import only_input
from hybrid.models.single.sharded import has_plain_shards
from hybrid.ops.fp8 import products
from hybrid.ops.fp8.linear import fp8_linear
from hybrid.ops.fp8.steps import DTYPES
from hybrid.runtime.tensors import PLAIN_TENSORS

_SENSITIVE = {"gate", "router", "score", "classifier"}  # these decide, and are too narrow to gain


def is_candidate(name: str, module: nn.Module) -> bool:
    """Any linear layer but an adapter's."""
    parts = name.split(".")
    return own_class(module) is nn.Linear and not any(part.startswith("lora_") for part in parts)


def obstacle(name: str, linear: Any) -> str | None:
    if name.removesuffix(".base_layer").rpartition(".")[2] in _SENSITIVE and linear.out_features < linear.in_features:
        return "a router or a classifier does not run in FP8"
    if linear.weight.dtype not in DTYPES or not has_plain_shards(linear.weight):
        return f"FP8 does not take its {linear.weight.dtype} or quantized weight"
    return products.size_obstacle(linear.out_features, linear.in_features)


def fp8_forward(found: Any, linear: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """A step of generation has one token a sample, and would spend its time on quantizing the weights."""
    x, weight = only_input(args, kwargs), linear.weight
    plain = type(x) in PLAIN_TENSORS and type(weight) in PLAIN_TENSORS and not x.is_nested and not x.is_meta
    if not plain or weight.dtype not in DTYPES or (x.dim() == 3 and x.shape[1] == 1):
        return nn.Linear.forward(linear, x)
    return fp8_linear(x, weight, linear.bias, linear)
