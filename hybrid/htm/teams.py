"""The forms of the fused step that spread a stream over a team of blocks. kernels_ptx/htm/team.ptx has the design."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.htm import launches
from hybrid.htm.layout import Spec, state_layout
from hybrid.ptx import driver
from hybrid.ptx.driver import DeviceInfo
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import round_up

# The work that is worth a block of its own.
POOLER_SYNAPSES = 2**21
MEMORY_SLOTS = 2**14

MOST_BLOCKS = {"cluster": 8, "grid": 32}  # larger clusters are not portable
SHAPE = (768, 1)  # as in launches.py; with 1,024 threads the registers would spill
WARP_SLOTS = 128
COUNTER_WORDS = 4 * 32


class Team(NamedTuple):
    poolers: int
    memories: int

    @property
    def blocks(self) -> int:
        return self.poolers + self.memories


def _pooler_inputs(spec: Spec, poolers: int) -> int:
    return round_up(math.ceil(spec.input_bits / max(poolers, 1)), 32)


def team_for(form: str, spec: Spec, streams: int, gpu: DeviceInfo) -> Team:
    """A block for each half, and then the stream's share of the GPU, each block to the half that is busiest."""
    poolers, memories = int(spec.input_bits > 0), int(spec.cells > 0)
    pooling, remembering = spec.input_bits * spec.columns / POOLER_SYNAPSES, memories * spec.slots / MEMORY_SLOTS
    while poolers + memories < min(MOST_BLOCKS[form], gpu.multiprocessors // max(streams, 1)):
        loads = pooling / max(poolers, 1) * (32 * poolers < spec.input_bits), remembering / max(memories, 1)
        if max(loads) <= 1:
            break
        poolers, memories = (poolers + 1, memories) if loads[0] >= loads[1] else (poolers, memories + 1)
    # Inputs are split in whole words, which may leave none for the last poolers.
    return Team(poolers and math.ceil(spec.input_bits / _pooler_inputs(spec, poolers)), memories)


def defines(form: str, spec: Spec, team: Team, in_shared: bool = True) -> dict[str, Any]:
    inputs, state = _pooler_inputs(spec, team.poolers), state_layout(spec)
    found = launches.defines(spec, SHAPE, inputs).copy()
    letter = round_up(max(2 * found["PADDED_COLUMNS"] * (team.poolers > 0), 16 * spec.active), 16)
    if form == "cluster":
        found |= {"P_COUNTERS": found["SHARED_BYTES"], "P_MAILBOX": found["SHARED_BYTES"] + 16}
        found["SHARED_BYTES"] = found["P_MAILBOX"] + 2 * letter

    # A block's scratch: its workspace unless that is in shared memory, its copy of RECENT, then its duties or lists.
    recent = 0 if in_shared else round_up(found["SHARED_BYTES"], 128)
    rest = recent + round_up(state.size - found["S_LAST_COLUMNS"], 128)
    slots = WARP_SLOTS * math.ceil(spec.slots / WARP_SLOTS / max(team.memories, 1))
    pooler_bytes, memory_bytes = rest + round_up(found["S_SOURCES"] - found["S_ACTIVE_DUTY"], 128), rest + 16 * slots
    mailboxes = team.poolers * pooler_bytes + team.memories * memory_bytes
    return found | {
        "POOLERS": team.poolers,
        "MEMORIES": team.memories,
        "TEAM_BLOCKS": team.blocks,
        "LAST_MEMBER": team.blocks - 1,
        "POOLER_INPUTS": inputs,
        "SLOT_THREADS": team.memories * SHAPE[0],
        "BARRIER_SCOPE": "cluster" if form == "cluster" else "gpu",
        "BARRIER_SPACE": "shared::cluster" if form == "cluster" else "global",
        "LETTER_BYTES": letter,
        "MAILBOX_BYTES": 2 * letter,
        "B_RECENT_ORIGIN": recent - found["S_LAST_COLUMNS"],
        "B_DUTIES_ORIGIN": rest - found["S_ACTIVE_DUTY"],
        "W_MATCHES": rest,
        "W_GROWING": rest + 8 * slots,
        "W_CANDIDATES": rest + 12 * slots,
        "POOLER_BYTES": pooler_bytes,
        "MEMORY_BYTES": memory_bytes,
        "TEAM_MEMORIES": team.poolers * pooler_bytes,
        "TEAM_MAILBOXES": mailboxes,
        "TEAM_BYTES": round_up(mailboxes + (form == "grid") * team.blocks * 2 * letter, 128),
    }


def _call(form: str, state: Tensor, *args: Any) -> tuple[Spec, Team, DeviceInfo]:
    spec, gpu = Spec(*args[-2]), driver.active.info(driver.active.device_of(state))
    return spec, team_for(form, spec, len(state), gpu), gpu


def supports(form: str, *args: Any) -> bool | str:
    spec, team, gpu = _call(form, *args)
    if gpu.multiprocessors < 2:
        return "the pooler and the memory need a multiprocessor each"
    return launches.fits(spec, defines(form, spec, team)["SHARED_BYTES"] if form == "cluster" else 0, gpu)


def suits_one_block(*args: Any) -> bool | str:
    """Even a team of two is faster, since the pooler then runs beside the memory."""
    _, team, gpu = _call("grid", *args)
    return team.blocks == 1 or len(args[0]) * team.blocks > gpu.multiprocessors or "it would leave the GPU idle"


def suits_a_cluster(*args: Any) -> bool | str:
    """It is as fast as a grid of the same size. But large clusters do not pack well, and some might have to wait."""
    (_, cluster, gpu), grid = _call("cluster", *args), _call("grid", *args)[1]
    if grid.blocks > cluster.blocks:
        return f"a stream can use {grid.blocks} blocks, and a cluster has {cluster.blocks}"
    packs = cluster.blocks <= 2 or 2 * len(args[0]) * cluster.blocks <= gpu.multiprocessors
    return packs or "so many clusters of that size may not run at once"


def plan(form: str, *args: Any) -> Callable[..., Any]:
    (spec, team, gpu), state, threads = _call(form, *args), args[0], SHAPE[0]
    in_shared = defines(form, spec, team)["SHARED_BYTES"] <= gpu.max_shared
    values = defines(form, spec, team, in_shared)
    kernel = shipped(f"htm/{form}_step.ptx" if in_shared else "htm/large_grid_step.ptx", **values)["htm_team_step"]
    shared, teams = values["SHARED_BYTES"] * in_shared, len(state)
    if form == "grid":  # every block must be resident, or a barrier would never open
        resident = kernel.occupancy(threads, shared, driver.active.device_of(state)).blocks
        teams = max(1, min(teams, resident // team.blocks))  # if not even one fits, the launch says so
    shape = {"cluster": team.blocks} if form == "cluster" else {"cooperative": True}

    def launch(state: Tensor, work: Tensor, bits: Any, lengths: Any, resets: Any, columns: Tensor, *rest: Any) -> None:
        *outputs, _, learn = rest
        counters = state.new_zeros(teams, COUNTER_WORDS, dtype=torch.int32) if form == "grid" else None
        own = state, state.new_empty(teams, values["TEAM_BYTES"]), counters, len(state)
        given = bits, lengths, resets, columns, *outputs, columns.shape[1], int(learn)
        kernel.launch(teams * team.blocks, threads, *own, *given, shared=shared, **shape)

    return launch
