"""`ops.gemm` on its Triton kernels beside cuBLAS, on standard normal matrices. Times are the GPU's.

The error is the largest difference from cuBLAS's float64 product, over that product's largest value. So in float64 it
shows only that the two agree. TF32 is off. The two take turns, since the GPU's clock falls as it warms up.
"""

import functools
import statistics

import torch

import hybrid
from bench.report import Table
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error
from hybrid.measure.timing import device_ms
from hybrid.runtime.strides import dtype_name

# (batch, m, k, n, whether b is transposed)
CASES = [
    (1, 4096, 4096, 4096, False),
    (1, 4096, 4096, 4096, True),
    (1, 1024, 1024, 1024, False),
    (1, 8192, 8192, 8192, False),
    (1, 4095, 4097, 4093, False),
    (1, 16, 4096, 4096, True),
    (64, 512, 512, 512, False),
]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TURNS = 3


def measure(make: Make, batch: int, m: int, k: int, n: int, transposed: bool) -> dict:
    a, b = make(batch, m, k) - 0.5, (make(batch, n, k).mT if transposed else make(batch, k, n)) - 0.5
    exact = a.double() @ b.double()
    with hybrid.use("triton"):
        error, cublas_error = relative_error(ops.gemm(a, b), exact), relative_error(a @ b, exact)
        assert error <= max(4 * cublas_error, 1e-13), (make.dtype, batch, m, k, n, error, cublas_error)
        calls = [functools.partial(function, a, b) for function in (ops.gemm, torch.matmul)]
        ours, cublas = map(statistics.median, zip(*([*map(device_ms, calls)] for _ in range(TURNS)), strict=True))
    work = 2 * batch * m * k * n / 1e9
    return {
        "batch": batch,
        "m x k x n": f"{m}x{k}x{n}",
        "b": "transposed" if transposed else "",
        "TFLOP/s": work / ours,
        "cuBLAS TFLOP/s": work / cublas,
        "speed-up": cublas / ours,
        "error": error,
        "cuBLAS error": None if make.dtype == torch.float64 else cublas_error,
    }


def run() -> list[Table]:
    assert torch.get_float32_matmul_precision() == "highest", "cuBLAS would use TF32"
    return [Table(dtype_name(dtype), [measure(Make("cuda", dtype), *case) for case in CASES]) for dtype in DTYPES]
