"""Small questions about devices: which one a command runs on, and graph capture."""

import torch


def chosen_device(flag: str | None) -> str:
    """That of `--device`; by default the GPU, if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if flag is not None and flag not in usable:
        raise ValueError(f"there is no device {flag!r} here; --device takes {' or '.join(usable)}")
    return flag or usable[0]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
