"""Plans and compiles training steps at the widths of real models, without a GPU. Prints a JSON line for each launch.

python -m tests.kernels.compile_widths ARCH DTYPE
"""

import json
import sys

import torch

import hybrid
from hybrid import ops
from hybrid.kernels import launch
from hybrid.ops.attention.declarations import flat_attention, flat_attention_backward
from hybrid.ops.low_rank.declarations import low_rank, low_rank_gradients_
from tests.kernels.compile_samples import compile_instead_of_running

# SmolLM2, GPT-2, Qwen, Gemma and Llama.
HIDDEN = [576, 768, 896, 1024, 1152, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 8192, 16384]
ODD = [1001, 5004, 8191, 20001]
VOCABULARIES = [50257, 151936]
ROWS = 64


def calls(dtype):
    """(op, width, arguments). Of each norm, the form that loads the most."""

    def make(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    for width in HIDDEN + ODD:
        yield ops.add_rms_norm, width, (make(ROWS, width), make(ROWS, width), (width,), make(width))
    for width in [768, 1024, 8192, *ODD]:
        yield ops.layer_norm, width, (make(ROWS, width), (width,), make(width), make(width))
    for width in VOCABULARIES:
        yield ops.cross_entropy, width, (make(ROWS, width), torch.zeros(ROWS, dtype=torch.int64))
    yield ops.softmax, 50257, (make(ROWS, 50257), 1)
    yield ops.softmax, 2048, (make(2048, ROWS), 0)
    yield ops.swiglu, 3072, (make(3072, 256).t(), make(256, 3072))
    for width in (64, 128, 256):
        q, k, spans = make(128, 4, width).detach(), make(128, 2, width).detach(), torch.zeros(5, 128, dtype=torch.int32)
        yield flat_attention, width, (q, k, k, spans, 1.0)
        yield flat_attention_backward, width, (q, k, k, spans, q, torch.empty(4, 128), q, 1.0)
    for rank in (48, 256) if dtype.itemsize == 2 else ():
        x, narrow, a, b = (make(*shape).detach() for shape in ((128, 512), (128, rank), (rank, 512), (512, rank)))
        yield low_rank, rank, (x, a, b, False)
        yield low_rank_gradients_, rank, (x, x, narrow, narrow, a, b)
    yield ops.gemm, 1024, (make(1024, 1024).detach(), make(1024, 1024).detach())


def main(arch, dtype):
    launched = []
    compile_instead_of_running(arch, lambda *compiled: None)
    launch._launch_by_triton = lambda compiled, *args: launched.append(compiled.metadata)
    for op, width, args in calls(dtype):
        with hybrid.use("triton"):
            out = op(*args)
        results = [each for each in (out if isinstance(out, tuple) else [out]) if getattr(each, "requires_grad", False)]
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])
        for kernel in launched:
            print(json.dumps({"op": op.name, "width": width, "kernel": kernel.name, "shared": kernel.shared}))
        launched.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
