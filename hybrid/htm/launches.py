"""Launches of the PTX in kernels_ptx/htm/, which is assembled for each configuration."""

import functools
import struct
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hybrid.htm.layout import PERMANENCE_ONE, PRIMES, Spec, state_layout, work_layout
from hybrid.ptx import Kernel, driver
from hybrid.ptx.driver import DeviceInfo
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import round_up

# (threads a block, blocks a multiprocessor). A stream alone wants many threads; many streams hide each other's waits.
ALONE, CROWDED = (1024, 1), (512, 2)

STAGE_ARGUMENTS = {
    "sp_overlap": "%state, %bits",
    "sp_topk": "",
    "sp_learn": "%state",
    "sp_duty": "%state",
    "sp_boost_fused": "%state",
    "tm_predict": "%state, %lists, %learn, %null",
    "tm_anomaly": "",
    "tm_activate": "%state",
    "tm_punish": "%state, %lists",
    "tm_learn": "%state, %lists",
    "tm_grow": "%state, %lists",
    "tm_reset": "%state",
}


def _float(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex().upper()


def _offsets(spec: Spec, threads: int, inputs: int) -> dict[str, int]:
    state, work = state_layout(spec), work_layout(spec)
    found = {f"S_{name.upper()}": field.offset for name, field in state.fields.items()}
    found |= {f"W_{name.upper()}": field.offset for name, field in work.fields.items()}
    # Stages run one at a time, so the pooler's scratch and the memory's overlap.
    common = {"PEAKS": 128, "INPUT_COUNT": 4, "CUT": 8, "CANDIDATE_COUNT": 4}
    pooler = {"HISTOGRAM": 1024, "MASKS": round_up(spec.columns, 32) // 4, "INPUTS": 4 * (inputs + 24)}
    memory = {"PICKS": 4 * threads, "SEGMENTS": round_up(spec.synapses, 32) * threads // 4}
    ends = []
    for scratch in (pooler, memory):
        end = found["W_MATCHES"]
        for name, size in (common | scratch).items():
            found[f"P_{name}"], end = end, end + round_up(size, 16)
        ends.append(end)
    return found | {
        "W_RANKS_END": found["W_PREVIOUS_ACTIVE"],
        "W_MATCH_COUNT_END": found["W_ANOMALY"],
        "W_ACTIVE_OF_COLUMN": found["W_PREVIOUS_ACTIVE"] + 8,
        "W_WINNERS_OF_COLUMN": found["W_PREVIOUS_WINNERS"] + 8,
        "P_HISTOGRAM_END": found["P_MASKS"],
        "STATE_BYTES": state.size,
        "WORK_BYTES": work.size,
        "SHARED_BYTES": max(ends),
    }


@functools.lru_cache(256)
def defines(spec: Spec, shape: tuple[int, int], inputs: int | None = None) -> dict[str, Any]:
    """`inputs` is how many one block serves, if not all."""
    threads, pitch, words = shape[0], round_up(spec.synapses, 32), round_up(spec.columns, 32) // 32
    return {
        **{name.upper(): value for name, value in spec._asdict().items()},
        **_offsets(spec, threads, spec.input_bits if inputs is None else inputs),
        "THREADS": threads,
        "BLOCKS_PER_SM": shape[1],
        "WARPS": threads // 32,
        "LAST_WARP_START": threads - 32,
        "HAS_POOLER": int(spec.input_bits > 0),
        "HAS_MEMORY": int(spec.cells > 0),
        "PADDED_INPUTS": round_up(spec.input_bits, 32),
        "PADDED_COLUMNS": 32 * words,
        "PADDED_ACTIVE": round_up(spec.active, 32),
        "COLUMN_WORDS": words,
        "ROW_BYTES": 4 * words,
        "POOL_VECTORS": max(1, round_up(spec.input_bits, 8) // 8),
        "SEGMENT_PITCH": pitch,
        "SEGMENT_FOURS": pitch // 4,
        "SLOT_GROUPS": max(1, spec.slots // 32),
        "EVERY_CELL": hex((1 << spec.cells) - 1),
        "BOOSTING": int(spec.boost_strength != 0),
        "BOOST_STRENGTH": _float(spec.boost_strength),
        "DENSITY": _float(spec.active / spec.columns),
        "PERMANENCE_ONE": PERMANENCE_ONE,
        "SP_BUMP": spec.sp_connected // 10,
        # Added to a pair of permanences, these set the top bit of each that is connected.
        "SP_CONNECTED_BIAS": hex((0x8000 - spec.sp_connected) * 0x10001),
        "CONNECTED_BIAS": hex((0x8000 - spec.connected) * 0x10001),
        "LOSS": -spec.decrement,
        "PUNISHMENT_LOSS": -spec.punishment,
        "TOTAL_LOSS": -PERMANENCE_ONE,
        "GROWTH_PRIMES": ", ".join(map(str, PRIMES)),
    }


def stage_defines(name: str) -> dict[str, Any]:
    arguments = STAGE_ARGUMENTS[name]
    found = {"STAGE_ENTRY": f"htm_{name}", "STAGE_CALL": f"{name}, ({arguments})" if arguments else name}
    # A reset has no workspace, so that it serves models of any size.
    return {**found, "W_MATCHES": 0, "SHARED_BYTES": 0} if name == "tm_reset" else found


def fits(spec: Spec, shared: int, gpu: DeviceInfo) -> bool | str:
    if shared > gpu.max_shared:
        return f"a stream needs {shared:,} bytes of shared memory, and a block has {gpu.max_shared:,}"
    return state_layout(spec).size < 1 << 31 or "a stream's state is 2 GiB or more"


def supports(name: str, state: Tensor, *args: Any) -> bool | str:
    spec = Spec(*args[-2])
    shared = 0 if name == "tm_reset" else defines(spec, ALONE)["SHARED_BYTES"]
    return fits(spec, shared, driver.active.info(driver.active.device_of(state)))


def _kernel(spec: tuple[Any, ...], shape: tuple[int, int], stage: str | None) -> tuple[Kernel, int]:
    values = defines(Spec(*spec), shape)
    if stage is None:
        return shipped("htm/fused_step.ptx", **values)["htm_fused_step"], values["SHARED_BYTES"]
    values = values | stage_defines(stage)
    return shipped("htm/stage.ptx", **values)[f"htm_{stage}"], values["SHARED_BYTES"]


def stage(name: str) -> Callable[..., Tensor]:
    def launch(state: Tensor, work: Tensor, bits: Any, live: Any, spec: tuple[Any, ...], learn: bool) -> Tensor:
        kernel, shared = _kernel(spec, CROWDED, name)
        kernel.launch(len(state), CROWDED[0], state, work, bits, live, int(learn), shared=shared)
        return state

    return launch


def plan_fused_step(
    state: Tensor, work: Tensor, bits: Any, lengths: Any, resets: Any, columns: Tensor, *rest: Any
) -> Callable[..., None]:
    (*_, spec, learn), (streams, steps, _), device = rest, columns.shape, driver.active.device_of(state)
    shape = CROWDED if streams > driver.active.info(device).multiprocessors else ALONE
    kernel, shared = _kernel(spec, shape, None)
    return kernel.prepare(device, streams, shape[0], shared, "o" * 10 + "nn", [steps, int(learn)])
