"""Compiles the Triton kernels behind the ops' samples, without a GPU, and prints one JSON line for each.

    python -m tests.kernels.compile_samples ARCH DTYPE [OP ...]

It is a program because one process cannot both interpret and compile.
"""

import itertools
import json
import re
import sys

import torch

import hybrid
from hybrid.core import dispatch
from hybrid.core.op import ops_by_name
from hybrid.kernels import gpu, launch
from tests.kernels.cards import CARDS
from tests.ops.contract import gradients_of, results, samples


def compile_instead_of_running(arch, report):
    seen = {}

    def compiled_for(device, kernel, classes, warps, max_registers):
        if (key := (kernel.fn, classes, warps)) not in seen:
            seen[key] = launch.compile_for(arch, kernel, classes, warps, max_registers)
            report(seen[key], classes)
        return seen[key], None

    launch._compiled_for = compiled_for
    launch._launch_by_triton = lambda *args: None
    launch._at_once = lambda *args: 0
    dispatch._device_obstacle = lambda *args: None
    gpu.info = lambda device: CARDS[arch]


def describe(compiled, classes):
    text = compiled.asm["ptx"]
    facts = {
        "kernel": compiled.metadata.name,
        "packable": launch.packable_types(compiled, classes) is not None,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v(4\.b32|2\.b64)", text)),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.(f|bf)\d\d", text)),
        "fits": compiled.metadata.shared <= CARDS[compiled.metadata.target.arch].max_shared,
        "exchanges": text.count("st.async"),
        "tf32": ".tf32" in text,
        "tensor_cores": bool(re.search(r"\b(wgmma|mma\.sync)", text)),
        "async_copies": bool(re.search(r"cp\.async\.cg.*0x10", text)),
        "adds_in_loop": bool(re.search(r"(?s)scf\.for.*arith\.addf.*scf\.yield %\w+, ", compiled.asm["ttgir"])),
    }
    print(json.dumps(facts), flush=True)


def calls(op, dtype):
    if op.name == "gemm":  # its samples would compile dozens of kernels, and none with the largest tiles
        return [op.bind(*torch.empty(2, 256, 256, dtype=dtype))]
    return samples(op, "cpu", dtype, gradients=True)


if __name__ == "__main__":
    compile_instead_of_running(int(sys.argv[1]), describe)
    for op in map(ops_by_name.get, sys.argv[3:]):
        # Every second sample, to keep this quick. On a GPU, the contract tests compile them all.
        for args in itertools.islice(calls(op, getattr(torch, sys.argv[2])), 0, None, 2):
            with hybrid.use("triton"):
                gradients_of(results(op, op.call, args), args)
