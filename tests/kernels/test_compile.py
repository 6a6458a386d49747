import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hybrid
from tests.kernels.cards import CARDS

# Ops that differ only in a formula are spread over the builds, to keep this quick.
BUILDS = [
    (90, "bfloat16", ["fill_", "copy_", "sum", "argmax", "softmax", "rms_norm", "swiglu", "rope", "gemm"]),
    (90, "float32", ["amin", "logsumexp", "cross_entropy", "layer_norm", "gemm"]),
    (
        80,
        "float32",
        ["axpy", "mean", "log_softmax", "geglu", "linear_cross_entropy", "linear_log_probs", "linear_kl_div"],
    ),
    (80, "float64", ["amax", "var", "add_rms_norm", "gemm", "experts"]),
]


def run_compiler(program, *arguments):
    command = [sys.executable, "-m", f"tests.kernels.{program}", *map(str, arguments)]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_op_is_in_a_build():
    assert {op for *_, ops in BUILDS for op in ops} == {e.id.op for e in hybrid.registry.list("ops", backend="triton")}


FLAT_STACK = [f"{op}{way}" for op in ("flat_attention", "rope_heads") for way in ("", "_backward")]
FLAT_STACK += ["joined_glu_backward", "seeded_dropout", "low_rank", "low_rank_gradients_"]
FLAT_STACK += ["experts", "fp8_rows", "fp8_norm", "fp8_columns"]


@pytest.mark.parametrize(("arch", "dtype", "ops"), [*BUILDS, (90, "bfloat16", FLAT_STACK)])
def test_kernels_compile_and_suit_our_launcher(arch, dtype, ops):
    kernels = run_compiler("compile_samples", arch, dtype, *ops)
    assert all(kernel["packable"] and not kernel["float_atomics"] for kernel in kernels)
    assert all(kernel["fits"] and not kernel["tf32"] for kernel in kernels)
    assert any(kernel["wide_loads"] for kernel in kernels)
    # A copy of the exchange, as another layout would make, would leave a cluster waiting for ever.
    assert max(kernel["exchanges"] for kernel in kernels) == ("softmax" in ops)
    if "gemm" in ops:
        split = dtype == "float32"
        (product,) = [kernel for kernel in kernels if kernel["kernel"] == ("gemm_planes" if split else "gemm")]
        assert product["tensor_cores"] and product["async_copies"]
        assert product["adds_in_loop"] == split  # folded into the dots, the running sum would be truncated


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_fits_the_shared_memory_of_sm_86(dtype):
    launches = run_compiler("compile_widths", 86, dtype)
    assert [launch for launch in launches if launch["shared"] > CARDS[86].max_shared] == []
    trained = {(launch["op"], launch["width"]) for launch in launches if launch["kernel"] == "norm_backward"}
    assert trained == {(launch["op"], launch["width"]) for launch in launches if launch["op"].endswith("_norm")}
    assert trained >= {("add_rms_norm", 896), ("add_rms_norm", 1024), ("layer_norm", 5004)}
