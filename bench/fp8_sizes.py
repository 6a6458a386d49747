"""From which sizes FP8 pays: the time of a forward and a backward pass in bf16, over that in FP8.

The stack has four Llama layers whose MLP is four times their width, in samples of 512 tokens, and is timed by the wall
clock. Its weights are quantized for each pass, as in a step without accumulation. `FP8Linear` is one square layer, and
its figure is the GPU's time alone.
"""

import functools
from typing import Any

import torch

import hybrid
from bench.report import Table, announced
from bench.workloads import Workload, build_model
from hybrid.measure.timing import device_ms, wall_ms

WIDTHS, TOKENS, LENGTH = (1024, 2048, 4096), (512, 2048, 8192), 512


def stack_ms(width: int, **options: bool) -> list[float]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 128}
    config = {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 8, "vocab_size": 16, **sizes}
    backbone = build_model(Workload(config, "dense", 1, LENGTH, False, ()), "cuda").model
    assert not hybrid.patch(backbone, **options).left

    def step(x: torch.Tensor) -> None:
        backbone(inputs_embeds=x).last_hidden_state.backward(x)
        backbone.zero_grad()

    inputs = [torch.randn(tokens // LENGTH, LENGTH, width, device="cuda", dtype=torch.bfloat16) for tokens in TOKENS]
    with hybrid.record() as calls:
        step(inputs[0])
    assert bool(calls["fp8_product"]) == options["fp8"] and calls["flat_attention"], calls
    return [wall_ms(functools.partial(step, x)) for x in inputs]


def linear_ms(width: int, fp8: bool) -> list[float]:
    layer = (hybrid.nn.FP8Linear if fp8 else torch.nn.Linear)(width, width, False, "cuda", torch.bfloat16)
    inputs = [torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True) for tokens in TOKENS]
    return [device_ms(lambda x=x: torch.autograd.grad(layer(x), [x, layer.weight], x)) for x in inputs]


def gains(measure: Any, widths: tuple[int, ...]) -> list[dict[str, Any]]:
    rows = []
    for width in widths:
        pairs = zip(TOKENS, measure(width, fp8=False), measure(width, fp8=True), strict=True)
        rows.append({"width": width, **{f"{tokens:,} tokens": plain / ours for tokens, plain, ours in pairs}})
    return rows


def run() -> list[Table]:
    return [
        announced(Table("The flat stack", gains(stack_ms, WIDTHS))),
        announced(Table("The flat stack, from graphs", gains(functools.partial(stack_ms, graphs=True), WIDTHS))),
        announced(Table("`FP8Linear`", gains(linear_ms, (*WIDTHS, 8192)))),
    ]
