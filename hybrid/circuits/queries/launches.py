"""Launches of kernels_ptx/circuits/evaluate.ptx. A team of blocks takes a tile of rows through every level."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.circuits.products import FIRST_LITERAL
from hybrid.ptx import Kernel, driver
from hybrid.ptx.driver import DeviceInfo
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2

QUESTIONS = ("count", "flows", "best")
SLOT_BYTES = 8
MOST_THREADS = 1024
LEAST_TEAM_THREADS = 64  # of a block in a team. Small blocks spread a few rows' scattered loads over the whole GPU.
TILE_ROWS = 32  # a warp then shares one node
SCRATCH_BYTES = 256 << 20  # more only if one row needs it. Less would fit L2, but each tile pays for every barrier.
COUNTER_WORDS = 32  # each team counts its arrivals in a cache line of its own
WIDE_LEVEL = 4096  # terms times rows for one multiprocessor, from which a team is worth its barriers

PRECISIONS = {
    torch.float32: {"REAL": "f32", "REAL_BYTES": 4, "WIDEN": "cvt.f64.f32", "NARROW": "cvt.rn.f32.f64"},
    torch.float64: {"REAL": "f64", "REAL_BYTES": 8, "WIDEN": "mov.f64", "NARROW": "mov.f64"},
}


class Job(NamedTuple):
    rows: int
    row_bytes: int  # of slots
    levels: int
    nodes: int
    terms: int
    gpu: DeviceInfo


class Shape(NamedTuple):
    tile_rows: int  # a power of two
    threads: int
    teams: int
    team_blocks: int = 1


Resident = Callable[[int, int, int], int]  # the blocks that run at once, by tile rows, threads and shared bytes


def _job(log_true: Tensor, log_false: Tensor, levels: Tensor, starts: Tensor, terms: Tensor, *rest: Any) -> Job:
    value_levels, value_nodes, question = rest
    flows, all_nodes = question == "flows", len(starts) - 1
    nodes = all_nodes if flows else value_nodes
    slots = FIRST_LITERAL + 2 * log_true.shape[-1] + nodes
    return Job(
        rows=log_true.shape[:-1].numel(),
        row_bytes=SLOT_BYTES * slots * (2 if question == "best" else 1),  # the best model marks the slots that it uses
        levels=len(levels) - 1 if flows else value_levels,
        nodes=nodes,
        terms=len(terms) * nodes // all_nodes,
        gpu=driver.active.info(driver.active.device_of(log_true)),
    )


def fits_shared(*args: Any) -> bool | str:
    job = _job(*args)
    available = job.gpu.max_shared
    return job.row_bytes <= available or f"a row needs {job.row_bytes:,} bytes of shared memory, of {available:,}"


def fills_shared_tiles(*args: Any) -> bool | str:
    job = _job(*args)
    wanted = ceil_div(job.rows, job.gpu.multiprocessors)
    enough = 2 * _tile_rows(job, wanted, job.gpu.max_shared) > min(wanted, TILE_ROWS // 2)
    return enough or "shared memory holds too few of the rows at a time"


def is_narrow(*args: Any) -> bool | str:
    job = _job(*args)
    work = job.terms // job.levels * max(1, job.rows // job.gpu.multiprocessors)
    return work <= WIDE_LEVEL or "the circuit's levels are too wide for one block"


def _tile_rows(job: Job, wanted: int, room: int) -> int:
    fitting = 1 << max(1, room // job.row_bytes).bit_length() - 1
    return min(ceil_power_of_2(wanted), TILE_ROWS, fitting)


def _useful_threads(job: Job, tile_rows: int) -> int:
    # Four times the mean, since levels differ.
    return ceil_power_of_2(max(32, ceil_div(4 * tile_rows * job.nodes, job.levels)))


def _in_shared(job: Job, resident: Resident) -> Shape:
    tile_rows = _tile_rows(job, ceil_div(job.rows, job.gpu.multiprocessors), job.gpu.max_shared)
    threads = min(MOST_THREADS, _useful_threads(job, tile_rows))
    teams = min(resident(tile_rows, threads, tile_rows * job.row_bytes), ceil_div(job.rows, tile_rows))
    return Shape(tile_rows, threads, teams)


def _teams_with_scratch(job: Job, tile_rows: int, resident: int) -> int:
    """The fewest that finish in as few rounds as the most could, which leaves each more blocks."""
    tiles, most = ceil_div(job.rows, tile_rows), min(resident, SCRATCH_BYTES // (tile_rows * job.row_bytes))
    return ceil_div(tiles, ceil_div(tiles, max(1, most)))


def _in_blocks(job: Job, resident: Resident) -> Shape:
    tile_rows = _tile_rows(job, ceil_div(job.rows, job.gpu.multiprocessors), SCRATCH_BYTES // job.gpu.multiprocessors)
    threads = min(MOST_THREADS, _useful_threads(job, tile_rows))
    return Shape(tile_rows, threads, _teams_with_scratch(job, tile_rows, resident(tile_rows, threads, 0)))


def _in_grid(job: Job, resident: Resident) -> Shape:
    tile_rows = _tile_rows(job, job.rows, SCRATCH_BYTES)
    blocks = resident(tile_rows, MOST_THREADS, 0)  # no more, or the barrier would never open
    # Only half: neighbours in a level share a block, so large blocks would leave most levels to a few.
    teams, useful = _teams_with_scratch(job, tile_rows, blocks), _useful_threads(job, tile_rows) // 2
    team_blocks = min(blocks // teams, max(2, useful // LEAST_TEAM_THREADS))
    threads = min(MOST_THREADS, ceil_power_of_2(max(32, ceil_div(useful, team_blocks))))
    return Shape(tile_rows, threads, teams, team_blocks)


SHAPES = {"shared": _in_shared, "block": _in_blocks, "grid": _in_grid}


def defines(dtype: torch.dtype, in_shared: bool, tile_rows: int) -> dict[str, Any]:
    real = PRECISIONS[dtype]
    space = {"SPACE": "shared" if in_shared else "global", "IN_SHARED": int(in_shared)}
    tile = {"TILE_ROWS": tile_rows, "PITCH": tile_rows * SLOT_BYTES}
    return {**real, **space, **tile, "RATIO": f"{real['REAL']}_ratio", "LOG": f"{real['REAL']}_log"}


def plan(variant: str, *args: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    example, *_, value_nodes, question = args
    job = _job(*args)
    total_shape, flows_shape = example.shape[:-1], (0 if question == "count" else 2, *example.shape)
    new_total, new_flows = (allocator(example.device, shape, example.dtype) for shape in (total_shape, flows_shape))
    if not job.rows:
        return lambda *args: (new_total(), new_flows())
    in_shared = variant == "shared"

    def kernel_for(tile_rows: int) -> Kernel:
        return shipped("circuits/evaluate.ptx", **defines(example.dtype, in_shared, tile_rows))["circuit_evaluate"]

    def resident(tile_rows: int, threads: int, shared: int) -> int:
        return kernel_for(tile_rows).occupancy(threads, shared, driver.active.device_of(example)).blocks

    tile_rows, threads, teams, team_blocks = SHAPES[variant](job, resident)
    kernel, tile_bytes = kernel_for(tile_rows), tile_rows * job.row_bytes
    sizes = job.rows, example.shape[-1], job.levels, value_nodes, QUESTIONS.index(question), tile_bytes, team_blocks
    new_scratch = allocator(example.device, [teams * tile_bytes], torch.uint8)

    def launch(log_true: Tensor, log_false: Tensor, levels: Tensor, starts: Tensor, terms: Tensor, *rest: Any) -> Any:
        total, flows, scratch = new_total(), new_flows(), None if in_shared else new_scratch()
        arrivals = levels.new_zeros(teams, COUNTER_WORDS) if team_blocks > 1 else None
        kernel.launch(
            teams * team_blocks,
            threads,
            *(log_true.contiguous(), log_false.contiguous(), levels, starts, terms),
            *(total, flows if flows_shape[0] else None, scratch, arrivals, *sizes),
            shared=tile_bytes if in_shared else 0,
            cooperative=team_blocks > 1,
        )
        return total, flows

    return launch
