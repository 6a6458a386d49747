"""A user's own layers through `fuse`: both passes beside the memory's floor, and the first call.

The floor is the time to move each input, result and gradient once at the copy rate. Each result and gradient is checked
against float64 before it is timed. The first call includes its backward pass, in a fresh process with no caches.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import hybrid
from bench.elementwise import in_a_fresh_process
from bench.report import Table, announced
from hybrid.measure import timing
from hybrid.measure.inspection import relative_error


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def ada_ln(x: Tensor, modulation: Tensor) -> Tensor:
    shift, scale = modulation.chunk(2, dim=-1)
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


LAYERS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "RMSNorm": (rms_norm, [(16384, 4096), (4096,)]),
    "adaLN": (ada_ln, [(64, 1024, 1152), (64, 2304)]),
    "GEGLU": (geglu, [(16384, 8192)]),
}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def arguments(name: str, dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in LAYERS[name][1]]


def both_passes(function: Callable[..., Tensor], args: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    out = function(*args)
    return out.detach(), *torch.autograd.grad(out, args, grad)


def first_call_ms(name: str) -> tuple[float, float]:
    function, args = LAYERS[name][0], arguments(name, torch.bfloat16)
    grad = torch.randn_like(function(*args))
    both_passes(function, args, grad)  # starts autograd's thread, and leaves the memory with the allocator
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = hybrid.fuse(function)(*args)
    torch.cuda.synchronize()
    middle = time.perf_counter()
    torch.autograd.grad(out, args, grad)
    torch.cuda.synchronize()
    return (middle - start) * 1e3, (time.perf_counter() - start) * 1e3


def measure(name: str, dtype: torch.dtype, copy_rate: float) -> dict[str, object]:
    function, args = LAYERS[name][0], arguments(name, dtype)
    fused, grad = hybrid.fuse(function), torch.randn_like(function(*args))
    exact = both_passes(function, [each.detach().double().requires_grad_() for each in args], grad.double())
    for found, expected in zip(both_passes(fused, args, grad), exact, strict=True):
        assert relative_error(found, expected) < TOLERANCES[dtype]
    floor = (3 * sum(each.nbytes for each in args) + 2 * grad.nbytes) / copy_rate / 1e6
    ours, eager = (timing.device_ms(lambda f=f: both_passes(f, args, grad)) for f in (fused, function))
    row = {"layer": name, "shape": " x ".join(map(str, args[0].shape)), "dtype": str(dtype).removeprefix("torch.")}
    forward = timing.device_ms(lambda: fused(*args))
    return row | {"forward": forward, "both": ours, "over the floor": ours / floor, "eager": eager}


def run() -> list[Table]:
    copy_rate = timing.copy_rate()
    with hybrid.use("ptx"):
        rows = [announced(measure(name, dtype, copy_rate)) for name in LAYERS for dtype in TOLERANCES]
    firsts = []
    for name in LAYERS:
        forward, both = map(
            statistics.median, zip(*(in_a_fresh_process("bench.fusion", name) for _ in range(2)), strict=True)
        )
        firsts.append(announced({"layer": name, "forward": forward, "with the backward pass": both}))
    return [Table("GPU ms", rows, f"Copy rate: {copy_rate:.0f} GB/s."), Table("First call in bfloat16, ms", firsts)]


if __name__ == "__main__":
    print(*first_call_ms(sys.argv[1]))
