"""Small questions about devices: which one a command runs on, graph capture, and reading a value back."""

import threading
from collections.abc import Callable

import torch

from hybrid.runtime import private


def chosen_device(flag: str | None) -> str:
    """That of `--device`; by default the GPU, if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if flag is not None and flag not in usable:
        raise ValueError(f"there is no device {flag!r} here; --device takes {' or '.join(usable)}")
    return flag or usable[0]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Mailboxes(threading.local):
    def __init__(self) -> None:
        self.by_kind: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Event]] = {}


_mailboxes = _Mailboxes()  # making a pinned number and an event takes longer than using them


def start_reading(value: torch.Tensor) -> Callable[[], float]:
    """`value.item`, except that it does not wait for work that is queued later. A thread reads one at a time."""
    traced = torch.compiler.is_compiling() or private.under_transform()
    if traced or type(value) is not torch.Tensor or not value.is_cuda:
        return value.item
    kind = value.get_device(), value.dtype
    if kind not in _mailboxes.by_kind:
        with torch.inference_mode(False):
            pinned = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
        _mailboxes.by_kind[kind] = pinned, torch.Event(value.device)
    on_host, copied = _mailboxes.by_kind[kind]
    on_host.copy_(value, non_blocking=True)
    copied.record(torch.accelerator.current_stream(kind[0]))

    def finish() -> float:
        copied.synchronize()
        return on_host.item()

    return finish
