"""The shape of kernels that need a whole row before they can write any of it, such as softmax.

A row is read once and stays in registers. One that is too wide for that is cut into chunks, which the programs of a
cluster hold: see clusters.py. Where there is none, two programs visit each chunk. The first posts its statistics on a
board in global memory, and the second, launched a little later, reads the row's statistics and finds the chunk still in
the L2 cache. (Holding a chunk while waiting at the board reaches only half the memory's rate.)

A tile is a tuple of equal parts, so that it fits any width closely. Rows of odd width start at odd addresses, where
accesses would be scalar. If all operands have one pitch, the parts cover the aligned middle of each row, and one more
part takes its two edges; the operands then have None for strides.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels import gpu
from hybrid.kernels.launch import Constants, Example, Launch, prepare
from hybrid.kernels.numeric import INTERPRETING, Steps, add_up, convert, index_type, offsets
from hybrid.runtime.strides import Operand, ceil_div, ceil_power_of_2, fastest_first, walk

LAST_USE = tl.constexpr("evict_first")  # at a second visit, to leave the cache to the chunks still waiting
VECTOR = tl.constexpr(8)  # elements that the middle of a row aligns to
MOST_CHUNKS = 2048
# Between a chunk's two visits: more than is in flight at once, unless that is not well within the L2 cache.
LAG_BYTES = 14 << 20
LAG_SHARE_OF_L2 = 0.3


class Shape(NamedTuple):
    """The matrix that a kernel sees."""

    rows: int
    width: int
    sizes: tuple[int, ...]  # of the rows' Walk
    pitch: int  # with edges; else 0


class Part(NamedTuple):
    """A part of a tile. Added to a pointer before `lane`, a start lets a vector's scalar accesses share one address."""

    row: tl.tensor
    column: tl.tensor
    exists: tl.tensor
    start_column: tl.tensor  # column - lane
    start_offset: tl.tensor  # where that lies in memory, with edges
    lane: tl.tensor
    head: tl.tensor  # the row's elements before its aligned middle
    first: tl.tensor  # start_column - head


@triton.jit
def place(tile_row: tl.tensor, chunk: tl.tensor, shape: Shape, TILE: tl.constexpr) -> tl.tuple:
    """A tile: a tuple of Parts."""
    rows, width, pitch = shape.rows, shape.width, shape.pitch
    row, lane = tile_row * TILE.rows + tl.arange(0, TILE.rows), tl.arange(0, TILE.columns)[None, :]
    real, parts = (row < rows)[:, None], ()
    if TILE.edges:
        start = ((row * pitch + VECTOR - 1) // VECTOR * VECTOR)[:, None]
        head = start - (row * pitch)[:, None]
        middle = (width - head) // VECTOR * VECTOR
    else:
        start, head, middle = 0, 0, width
    for part in tl.static_range(TILE.parts):
        first = (chunk * TILE.parts + part) * TILE.columns
        column, exists = head + first + lane, real & (first + lane < middle)
        parts += (Part(row, column, exists, head + first, start + first, lane, head, first),)
    if TILE.edges:  # the vector before the middle, and the one after it
        lane = tl.arange(0, TILE.edge_lanes)[None, :]
        first = tl.where(lane < VECTOR, 0, middle) - VECTOR
        column = head + first + lane
        exists = real & (chunk == 0) & (lane < 2 * VECTOR) & (column >= 0) & (column < width)
        parts += (Part(row, column, exists, head + first, start + first, lane, head, first),)
    # In Triton 3.6, += drops the fields' names.
    return [Part(*part) for part in parts]  # type: ignore[var-annotated]


@triton.jit
def lowered(tile: tl.tuple, tile_rows: tl.tensor, shape: Shape, TILE: tl.constexpr) -> tl.tuple:
    """The tile that many further down, whose rows must align as these do. A loop then works out the columns once."""
    down = tile_rows * TILE.rows
    ahead = down * shape.pitch // VECTOR * VECTOR
    return [
        Part(
            part.row + down,
            part.column,
            part.exists & (part.row + down < shape.rows)[:, None],
            part.start_column,
            part.start_offset + ahead,
            part.lane,
            part.head,
            part.first,
        )
        for part in tile
    ]


@triton.jit
def _addresses(base: tl.tensor, strides: Steps, shape: Shape, part: Part) -> tl.tensor:
    if strides is None:
        at = base + part.start_offset + part.lane
    else:
        at = base + offsets(part.row, shape.sizes, strides.rows)[:, None] + part.column * strides.column
    return at


@triton.jit
def load(
    base: tl.tensor,
    strides: Steps,
    shape: Shape,
    tile: tl.tuple,
    OTHER: tl.constexpr,
    COMPUTE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    return [
        convert(tl.load(_addresses(base, strides, shape, part), part.exists, OTHER, eviction_policy=EVICT), COMPUTE)
        for part in tile
    ]


@triton.jit
def fetch_edges(base: tl.tensor, shape: Shape, tile: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """For `load_middle`. Triton pipelines no loads this narrow, so a loop fetches them a turn ahead by itself.

    The edges of several rows would take too many registers for that.
    """
    if TILE.edges and TILE.rows == 1:
        edges = tl.load(_addresses(base, None, shape, tile[TILE.parts]), tile[TILE.parts].exists, 0)
    else:
        edges = 0
    return edges


@triton.jit
def load_middle(
    base: tl.tensor,
    edges: tl.tensor,
    strides: Steps,
    shape: Shape,
    tile: tl.tuple,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The whole tile, given its `edges`."""
    if TILE.edges and TILE.rows == 1:
        values = load(base, strides, shape, tile[: TILE.parts], 0, COMPUTE, "")
        values += (convert(edges, COMPUTE),)
    else:
        values = load(base, strides, shape, tile, 0, COMPUTE, "")
    return values


@triton.jit
def store(base: tl.tensor, strides: Steps, shape: Shape, tile: tl.tuple, values: tl.tuple, EVICT: tl.constexpr) -> None:
    for part in tl.static_range(len(tile)):
        at, value = _addresses(base, strides, shape, tile[part]), convert(values[part], base.dtype.element_ty)
        tl.store(at, value, tile[part].exists, eviction_policy=EVICT)


@triton.jit
def row_sum(values: tl.tuple) -> tl.tensor:
    return tl.sum(add_up(values), 1, keep_dims=True)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> tl.tuple:
    return a + other_a, b + other_b


@triton.jit
def _add_fours(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor, g: tl.tensor, h: tl.tensor
) -> tl.tuple:
    return a + e, b + f, c + g, d + h


@triton.jit
def _along_rows(terms: tl.tuple) -> tl.tuple:
    if INTERPRETING or len(terms) == 1:  # it runs other reductions than its own an element at a time
        totals = [tl.sum(each, 1) for each in terms]
    elif len(terms) == 2:
        totals = tl.reduce(terms, 1, _add_pairs)
    else:
        totals = tl.reduce(terms, 1, _add_fours)
    if terms[0].shape[0] == 1:  # a scalar has no layout, which Triton would convert, or impose on the edges
        found = [tl.sum(each, 0) for each in totals]
    else:
        found = [each[:, None] for each in totals]
    return found


@triton.jit
def row_sums(tiles: tl.tuple) -> tl.tuple:
    """Of one, two or four tiles, behind one set of barriers. A tile of one row gives a scalar."""
    last: tl.constexpr = len(tiles[0]) - 1
    if tiles[0][last].shape[1] == tiles[0][0].shape[1]:
        totals = _along_rows([add_up(each) for each in tiles])
    else:  # narrow edges
        middles = _along_rows([add_up(each[:last]) for each in tiles])
        totals = sums(middles, _along_rows([each[last] for each in tiles]))
    return totals


@triton.jit
def row_max(values: tl.tuple) -> tl.tensor:
    peak = values[0]
    for part in tl.static_range(1, len(values)):
        peak = tl.maximum(peak, values[part])
    return tl.max(peak, 1, keep_dims=True)


@triton.jit
def sums(these: tl.tuple, those: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(these)):
        found += (these[part] + those[part],)
    return found


@triton.jit
def products(these: tl.tuple, those: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(these)):
        found += (these[part] * those[part],)
    return found


@triton.jit
def visit(shape: Shape, chunks: int, lag: int, INDEX: tl.constexpr) -> tl.tuple:
    """(row, chunk, whether this is the chunk's first visit) for this program, of two for each chunk.

    A second visit depends only on programs with lower ids, which the GPU starts first.
    """
    program, total = tl.program_id(0).to(INDEX), shape.rows * chunks
    taking_turns = (program >= lag) & (program < 2 * total - lag)
    first = (program < lag) | (taking_turns & ((program - lag) % 2 == 1))
    turn = (program - lag) // 2 + tl.where(first, lag, 0)
    index = tl.where(taking_turns, turn, tl.where(first, program, program - total))
    return index // chunks, index % chunks, first


@triton.jit
def post(board: tl.tensor, row: tl.tensor, chunk: tl.tensor, chunks: int, statistics: tl.tuple) -> None:
    """Puts a chunk's statistics, each of one element, on the board. A word is -1 until then."""
    for which in tl.static_range(len(statistics)):
        value = tl.reshape(tl.broadcast_to(statistics[which], (1, 1)), (1,))
        bits = tl.where(value == value, value, float("nan")).to(board.dtype.element_ty, bitcast=True)
        tl.store(board + (row * len(statistics) + which) * chunks + chunk + tl.arange(0, 1), bits, cache_modifier=".cg")


@triton.jit
def look(board: tl.tensor, row: tl.tensor, chunks: int, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The row's words as they are now, padded with 0. Looking before the chunk is loaded hides the delay."""
    chunk, words = tl.arange(0, TILE.chunks), ()
    for which in tl.static_range(COUNT):
        words += (tl.load(board + (row * COUNT + which) * chunks + chunk, chunk < chunks, 0, volatile=True),)
    return words


@triton.jit
def wait(
    words: tl.tuple, board: tl.tensor, row: tl.tensor, chunks: int, COMPUTE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Each statistic for all the row's chunks. Up to 32 chunks, each warp waits by itself, with no barrier."""
    while tl.max(add_up([(word == -1).to(tl.int32) for word in words]), 0) > 0:
        words = look(board, row, chunks, len(words), TILE)
    return [word.to(COMPUTE, bitcast=True) for word in words]


class Budget(NamedTuple):
    """What fits in registers, given what a kernel keeps of each element. A thread takes one vector of each part."""

    parts: int
    widest: int  # a whole row in one program
    chunk: int
    chunk_parts: int
    fewest_warps: int = 2  # narrow rows share a program
    narrow_edges: bool = False  # in a tile of one row, the edges' part has 16 lanes. Only `row_sums` takes that.
    clustered: bool = False  # the chunks of a row run as one cluster


class Cover(NamedTuple):
    """How a kernel of this shape covers its operands. `fixed` has the arguments that all such kernels take."""

    tiles: int  # down the rows
    chunks: int  # along each
    warps: int
    fixed: dict[str, Any]
    across: bool  # neighbouring rows, not columns, are neighbours in memory
    chunk_bytes: int

    @property
    def tile(self) -> Constants:
        return self.fixed["TILE"]

    @property
    def shape(self) -> Shape:
        return self.fixed["shape"]

    @property
    def cluster(self) -> int:
        """The programs that hold a row's chunks at the same time."""
        return self.chunks if self.tile.clustered.value else 1


@functools.cache
def _with_fields(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("ByOperand", names)  # type: ignore[misc]


def cover(shape: Sequence[int], dim: int, operands: Mapping[str, Operand | None], budget: Budget) -> Cover:
    """The first operand's layout sets the order of the rows. The kernel finds each one's Steps as `strides.<name>`."""
    present = [operand for operand in operands.values() if operand]
    strides = [(operand or present[0]).strides for operand in operands.values()]
    width, double = shape[dim], any(operand.dtype == torch.float64 for operand in present)
    rows = walk(shape, strides, fastest_first(strides[0], [other for other in range(len(shape)) if other != dim]))
    steps = [Steps(each[dim] if width > 1 else 1, down) for each, down in zip(strides, rows.strides, strict=True)]

    pitch = steps[0].rows[0]
    aligned = all(isinstance(o.example, torch.dtype) or o.example.data_ptr() % 16 == 0 for o in present)
    edges = aligned and width > 64 and width % 8 != 0 and all(step == Steps(1, (pitch,)) for step in steps)
    lanes, vector = width // 8 * 8 if edges else width, 4 if double else 8
    across = any(step.column > 1 and step.rows[0] == 1 for step in steps)
    height = min(ceil_power_of_2(rows.length), 32 // present[0].dtype.itemsize) if across else 1  # a whole sector
    if lanes * height <= budget.widest * vector // 8:
        chunks, columns = 1, max(ceil_power_of_2(ceil_div(lanes, budget.parts)), min(ceil_power_of_2(lanes), 32))
        height = max(height, min(ceil_power_of_2(rows.length), budget.fewest_warps * 32 * vector // columns))
    else:
        columns = budget.chunk // budget.chunk_parts * vector // 8 // height
        chunks = ceil_div(lanes, columns * budget.chunk_parts)
    warps, parts = min(32, max(1, height * columns // (32 * vector))), ceil_div(lanes, chunks * columns)
    # More than a warp's worth of words on the board are spread over all threads, which then branch together.
    watched = 32 if chunks <= 32 else max(ceil_power_of_2(chunks), 32 * warps)
    watched = ceil_power_of_2(chunks) if budget.clustered else watched
    edge_lanes = 2 * VECTOR.value if budget.narrow_edges and height == 1 else columns
    fixed = {
        "strides": _with_fields(tuple(operands))(*([None] * len(steps) if edges else steps)),
        "shape": Shape(rows.length, width, rows.divisors, pitch if edges else 0),
        "chunks": chunks,
        "COMPUTE": tl.float64 if double else tl.float32,
        "INDEX": index_type(shape, strides),
        "TILE": Constants(
            rows=height,
            columns=columns,
            parts=parts,
            edges=edges,
            edge_lanes=edge_lanes,
            chunks=watched,
            clustered=budget.clustered,
        ),
    }
    chunk_bytes = columns * parts * sum(o.dtype.itemsize for o in present if isinstance(o.example, Tensor))
    return Cover(ceil_div(rows.length, height), chunks, warps, fixed, across, chunk_bytes)


def _board(
    device: torch.device, cover: Cover, statistics: int
) -> tuple[torch.dtype | None, Callable[[], Tensor | None]]:
    """The dtype of a board, and how to make a blank one; None where a row is held whole."""
    if cover.chunks == cover.cluster:
        return None, type(None)
    dtype = torch.int64 if cover.fixed["COMPUTE"] == tl.float64 else torch.int32
    return dtype, functools.partial(
        torch.full, (cover.tiles * cover.chunks * statistics,), -1, dtype=dtype, device=device
    )


def can_visit(cover: Cover) -> bool:
    return cover.chunks == 1 or (not cover.across and cover.chunks <= MOST_CHUNKS)


def prepare_visits(
    kernel: Any, device: torch.device, cover: Cover, examples: Sequence[Example], statistics: int, **fixed: Any
) -> Launch:
    """The launch of a kernel whose first parameter is the board, which this supplies."""
    board_type, new_board = _board(device, cover, statistics)
    total = cover.tiles * cover.chunks
    lag_bytes = min(LAG_BYTES, int(LAG_SHARE_OF_L2 * gpu.info(device).l2_bytes))
    lag = min(total, max(cover.chunks, lag_bytes // cover.chunk_bytes)) if board_type else 0
    programs = 2 * total if board_type else total
    fixed |= {"warps": cover.warps, "cluster": cover.cluster, "lag": lag, **cover.fixed}
    launch = prepare(kernel, device, programs, [board_type, *examples], **fixed)
    return (lambda *args: launch(new_board(), *args)) if board_type else functools.partial(launch, None)
