"""How a launch of circuit_evaluate divides its rows: a team of blocks takes a tile of them through every level."""

from collections.abc import Callable
from typing import NamedTuple

from hybrid.ptx.driver import DeviceInfo
from hybrid.runtime.strides import ceil_div, ceil_power_of_2

LEAST_TEAM_THREADS = 64  # of a block in a team. Small blocks spread a few rows' scattered loads over the whole GPU.
TILE_WORDS = 32  # a warp then shares one node
SCRATCH_BYTES = 256 << 20  # more only if one row needs it. Less would fit L2, but each tile pays for every barrier.
WIDE_LEVEL = 4096  # terms times rows for one multiprocessor, from which a team is worth its barriers
BUSY_LEVEL = 384  # nodes times rows, from which a level keeps a multiprocessor busy


class Job(NamedTuple):
    """Rows are counted in words, which is what a thread takes: one row, or two in float32."""

    words: int
    word_bytes: int  # of all slots
    levels: int
    nodes: int
    terms: int
    most_threads: int
    gpu: DeviceInfo


class Shape(NamedTuple):
    tile_words: int  # a power of two
    threads: int
    teams: int
    team_blocks: int = 1


Resident = Callable[[int, int], int]  # the blocks that run at once, by threads and shared bytes


def fits_shared(job: Job) -> bool | str:
    available = job.gpu.max_shared
    return job.word_bytes <= available or f"a row needs {job.word_bytes:,} bytes of shared memory, of {available:,}"


def fills_shared_tiles(job: Job) -> bool | str:
    wanted = ceil_div(job.words, job.gpu.multiprocessors)
    tile_words = _tile_words(job, wanted, job.gpu.max_shared)
    enough = 2 * tile_words > min(wanted, TILE_WORDS // 2) or tile_words * job.nodes >= BUSY_LEVEL * job.levels
    return enough or "shared memory holds too few of the rows at a time"


def is_narrow(job: Job) -> bool | str:
    work = job.terms // job.levels * max(1, job.words // job.gpu.multiprocessors)
    return work <= WIDE_LEVEL or "the circuit's levels are too wide for one block"


def _tile_words(job: Job, wanted: int, room: int) -> int:
    fitting = 1 << max(1, room // job.word_bytes).bit_length() - 1
    return min(ceil_power_of_2(wanted), TILE_WORDS, fitting)


def _useful_threads(job: Job, tile_words: int) -> int:
    # Four times the mean, since levels differ. A block has a thread for each row of its tile.
    return ceil_power_of_2(max(32, 2 * tile_words, ceil_div(4 * tile_words * job.nodes, job.levels)))


def _in_shared(job: Job, resident: Resident) -> Shape:
    tile_words = _tile_words(job, ceil_div(job.words, job.gpu.multiprocessors), job.gpu.max_shared)
    threads = min(job.most_threads, _useful_threads(job, tile_words))
    teams = min(resident(threads, tile_words * job.word_bytes), ceil_div(job.words, tile_words))
    return Shape(tile_words, threads, teams)


def _teams_with_scratch(job: Job, tile_words: int, resident: int) -> int:
    """The fewest that finish in as few rounds as the most could, which leaves each more blocks."""
    tiles, most = ceil_div(job.words, tile_words), min(resident, SCRATCH_BYTES // (tile_words * job.word_bytes))
    return ceil_div(tiles, ceil_div(tiles, max(1, most)))


def _in_blocks(job: Job, resident: Resident) -> Shape:
    multiprocessors = job.gpu.multiprocessors
    tile_words = _tile_words(job, ceil_div(job.words, multiprocessors), SCRATCH_BYTES // multiprocessors)
    threads = min(job.most_threads, _useful_threads(job, tile_words))
    return Shape(tile_words, threads, _teams_with_scratch(job, tile_words, resident(threads, 0)))


def _in_grid(job: Job, resident: Resident) -> Shape:
    tile_words = _tile_words(job, job.words, SCRATCH_BYTES)
    blocks = resident(job.most_threads, 0)  # no more, or the barrier would never open
    # Only half: neighbours in a level share a block, so large blocks would leave most levels to a few.
    teams, useful = _teams_with_scratch(job, tile_words, blocks), _useful_threads(job, tile_words) // 2
    team_blocks = min(blocks // teams, max(2, useful // LEAST_TEAM_THREADS))
    threads = min(job.most_threads, ceil_power_of_2(max(32, 2 * tile_words, ceil_div(useful, team_blocks))))
    return Shape(tile_words, threads, teams, team_blocks)


SHAPES = {"shared": _in_shared, "block": _in_blocks, "grid": _in_grid}
