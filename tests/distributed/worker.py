"""`python -m tests.distributed.worker FOLDER DEVICE RANKS` runs every check on every rank, and prints those passed.

Imports take longer than the checks, so the ranks are forked from one process that has done them.
"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, multiprocessing

import hybrid
from tests.distributed import detect_checks, model_checks, optimizer_checks
from tests.interpreter import accept_new_numpy, speed_up


def checks_in(module):
    return [check for name, check in vars(module).items() if name.startswith("check_")]


def run(checks, *args):
    for check in checks:
        torch.manual_seed(0)
        check(*args)
        sys.stdout.write(f"passed {check.__name__}\n")
        sys.stdout.flush()


def work(rank, folder, kind, size):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    store = distributed.FileStore(str(folder / "store"), size)
    distributed.init_process_group(
        "nccl" if kind == "cuda" else "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=3)
    )
    with hybrid.use("triton"):
        run(checks_in(optimizer_checks) + checks_in(model_checks), device)
    distributed.barrier()
    distributed.destroy_process_group()
    if size > 1:
        run(checks_in(detect_checks), detect_checks.Launcher(folder, store, rank, size))


if __name__ == "__main__":
    folder, kind, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    accept_new_numpy()
    if kind == "cpu":
        speed_up()
    if size == 1:
        work(0, folder, kind, size)
    else:
        multiprocessing.start_processes(
            work, (folder, kind, size), size, start_method="fork" if kind == "cpu" else "spawn"
        )
