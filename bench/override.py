"""Unchanged torch code with and without `hybrid.override_torch()`. TF32 is off, as it is by default.

An error is the largest difference from the same code in float64, over the largest value. Times are the wall clock's,
so they include the host. The two sides take turns.
"""

import contextlib
import copy
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hybrid
from bench.host_time import host_us
from bench.report import Table, announced
from hybrid.measure.inspection import relative_error
from hybrid.measure.timing import wall_ms
from hybrid.runtime.strides import dtype_name

SIDES = (contextlib.nullcontext, hybrid.override_torch)
DEVICE = "cuda"
LAYERS, WIDTH, HEADS, HIDDEN, BATCH, TOKENS = 6, 1024, 16, 4096, 32, 256
F32, BF16 = torch.float32, torch.bfloat16
# (what the user writes, the inputs' shapes, dtype, whether with backward, our op), at the thresholds and well above
TAKEN = [
    ("x @ y", [(2048, 1024), (1024, 1024)], F32, False, "gemm"),
    ("F.linear(x, y, z)", [(8192, 1024), (4096, 1024), (4096,)], F32, True, "gemm"),
    ("torch.mm(x, y, out=z)", [(4096, 512), (512, 4096), (4096, 4096)], F32, False, "gemm"),
    ("x.softmax(-1)", [(65536, 256)], F32, False, "softmax"),
    ("x.softmax(-1)", [(32768, 4096)], BF16, True, "softmax"),
    ("x.log_softmax(-1)", [(32768, 4096)], BF16, True, "log_softmax"),
    ("F.layer_norm(x, y.shape, y, z)", [(32768, 1024), (1024,), (1024,)], F32, False, "layer_norm"),
    ("F.layer_norm(x, y.shape, y, z)", [(131072, 1024), (1024,), (1024,)], F32, True, "layer_norm"),
    ("F.rms_norm(x, y.shape, y)", [(32768, 4096), (4096,)], BF16, True, "rms_norm"),
    ("x.logsumexp(-1)", [(256, 4096)], F32, False, "logsumexp"),
    ("x.logsumexp(-1)", [(32768, 4096)], F32, False, "logsumexp"),
    ("x.sum(-1)", [(1 << 22, 2)], F32, False, "sum"),
    ("x.sum(-1)", [(1 << 18, 32)], F32, False, "sum"),
    ("x.sum(-1)", [(1 << 24, 8)], BF16, False, "sum"),
    ("x.t().contiguous()", [(1 << 18, 32)], F32, False, "copy_"),
    ("x.t().contiguous()", [(16384, 8192)], BF16, False, "copy_"),
]
# On x and y of 32 x 32, and z of 32. The last is an op that is never taken.
DECLINED = ["x @ y", "F.linear(x, y, z)", "torch.mm(x, x, out=y)", "x.softmax(-1)", "x.log_softmax(-1)"]
DECLINED += ["F.layer_norm(x, z.shape, z, z)", "F.rms_norm(x, z.shape, z)", "x.logsumexp(-1)", "x.sum(-1)"]
DECLINED += ["x.t().contiguous()", "x.clone()", "x + y"]


def in_turns(measure: Callable[[], float], turns: int) -> list[float]:
    """The median without the override, and with it."""

    def on(side: Callable[[], contextlib.AbstractContextManager]) -> float:
        with side():
            return measure()

    return [*map(statistics.median, zip(*([*map(on, SIDES)] for _ in range(turns)), strict=True))]


def errors(results: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [relative_error(got.detach(), wanted.detach()) for got, wanted in zip(results, exact, strict=True)]


def _encoder_step(model: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    if not model.training:
        with torch.no_grad():
            return [model(x)]
    out = model(x)
    return [out, *torch.autograd.grad(out, list(model.parameters()), grad)]


def _distance(results: list[Tensor], exact: list[Tensor]) -> float:
    """In the 2-norm, over all the tensors together."""
    squares = [((a.double() - b).square().sum(), b.square().sum()) for a, b in zip(results, exact, strict=True)]
    off, size = map(sum, zip(*squares, strict=True))
    return (off / size).sqrt().item()


def encoder() -> Iterator[dict]:
    with torch.device(DEVICE):
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout=0.0, batch_first=True)
        model, (x, grad) = nn.TransformerEncoder(layer, LAYERS), torch.randn(2, BATCH, TOKENS, WIDTH)
    for mode, training in (("forward and backward", True), ("eval, on torch's fast path", False)):
        model.train(training)
        exact = _encoder_step(copy.deepcopy(model).double(), x.double(), grad.double())
        by_torch = _encoder_step(model, x, grad)
        with hybrid.override_torch(), hybrid.record() as calls:
            ours = _encoder_step(model, x, grad)
        torch_ms, our_ms = in_turns(lambda: wall_ms(lambda: _encoder_step(model, x, grad), DEVICE), turns=2)
        row = {"mode": mode, "torch ms": torch_ms, "ms": our_ms, "speed-up": torch_ms / our_ms}
        for side, results in (("error", ours), ("torch's error", by_torch)):
            row[side] = errors(results[:1], exact[:1])[0]
            row[f"{side} of the gradients"] = _distance(results[1:], exact[1:]) if training else None
        yield announced({**row, "taken": ", ".join(f"{op} {count}" for op, count in calls.items())})


def _function(code: str) -> Callable[..., Tensor]:
    return eval(f"lambda x, y=None, z=None: {code}", {"torch": torch, "F": F})


def taken(code: str, shapes: list[tuple[int, ...]], dtype: torch.dtype, backward: bool, op: str) -> dict:
    function = _function(code)
    inputs = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=backward) for shape in shapes]
    grad = torch.randn_like(function(*inputs))

    def call(inputs: list[Tensor] = inputs, grad: Tensor = grad) -> list[Tensor]:
        out = function(*inputs)
        return [out, *torch.autograd.grad(out, inputs, grad)] if backward else [out]

    exact = call([each.detach().double().requires_grad_(backward) for each in inputs], grad.double())
    torchs_error = max(errors(call(), exact))
    with hybrid.override_torch(), hybrid.record() as calls:
        error = max(errors(call(), exact))
    assert error <= max(2 * torchs_error, 2 * torch.finfo(dtype).eps), (code, error, torchs_error)
    torch_ms, our_ms = in_turns(lambda: wall_ms(call, DEVICE), turns=3)
    return {
        "code": f"`{code}`",
        "x": "x".join(map(str, shapes[0])),
        "dtype": dtype_name(dtype),
        "backward": "yes" if backward else "",
        "served by": op if calls[op] else "torch",
        "torch ms": torch_ms,
        "ms": our_ms,
        "speed-up": torch_ms / our_ms,
        "error": error,
        "torch's error": torchs_error,
    }


def declined(code: str) -> dict:
    function, (x, y), z = _function(code), torch.randn(2, 32, 32, device=DEVICE), torch.randn(32, device=DEVICE)
    with hybrid.override_torch(), hybrid.record() as calls:
        function(x, y, z)
    assert not calls, code
    torch_us, our_us = in_turns(lambda: host_us(lambda: function(x, y, z)), turns=7)
    return {"code": f"`{code}`", "torch us": torch_us, "us": our_us, "added": our_us - torch_us, "x": our_us / torch_us}


def run() -> list[Table]:
    assert torch.get_float32_matmul_precision() == "highest", "cuBLAS would use TF32"
    torch.manual_seed(0)
    model = f"{LAYERS} layers, {WIDTH} wide, {HEADS} heads, an MLP of {HIDDEN} and no dropout, on {BATCH} x {TOKENS}."
    gradients = "The gradients' error is in the 2-norm, over all parameters. The target is 1.5x with no more error."
    small = "The host's time on 32 x 32 floats. The target is at most 1.5x. `x + y` is never taken."
    return [
        Table("A float32 nn.TransformerEncoder", list(encoder()), f"{model} {gradients}"),
        Table("Calls that it takes", [announced(taken(*case)) for case in TAKEN]),
        Table("Calls that it declines", [announced(declined(code)) for code in DECLINED], small),
    ]
