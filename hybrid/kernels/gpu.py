"""The GPU that a planner fits its kernels to."""

import torch

from hybrid.ptx import driver
from hybrid.ptx.driver import DeviceInfo

H100 = DeviceInfo("H100", arch=90, multiprocessors=132, max_shared=227 << 10, ptx_version=(8, 7), l2_bytes=50 << 20)


def info(device: torch.device) -> DeviceInfo:
    """Triton's interpreter gets an H100's plans."""
    return driver.active.info(device.index) if device.type == "cuda" else H100
