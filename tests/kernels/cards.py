"""GPUs to plan and compile for, by architecture."""

from hybrid.kernels.gpu import H100

CARDS = {
    80: H100._replace(name="A100", arch=80, multiprocessors=108, max_shared=163 << 10, l2_bytes=40 << 20),
    86: H100._replace(name="RTX 3060", arch=86, multiprocessors=28, max_shared=101_376, l2_bytes=3 << 20),
    89: H100._replace(name="RTX 4090", arch=89, multiprocessors=128, max_shared=101_376, l2_bytes=72 << 20),
    90: H100,
    120: H100._replace(name="RTX 5090", arch=120, multiprocessors=170, max_shared=101_376, l2_bytes=96 << 20),
}
