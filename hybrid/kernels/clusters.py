"""A wide row in the registers of a cluster of programs, from sm_90 on. They swap statistics through shared memory.

Each has a mailbox: two barriers, and for each a slot of four float32 for every neighbour. Turns alternate between the
two. That is enough, since a program sends a turn's numbers only after all its warps have read those of the turn before.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from hybrid.core.dispatch import interpreting
from hybrid.kernels import gpu, rows
from hybrid.ptx.driver import CannotLaunch
from hybrid.runtime.strides import Operand

Planned = TypeVar("Planned")

MOST_PROGRAMS = 16

_OPEN = tl.constexpr("""{
    .shared .align 16 .b8 mailbox[528];
    .reg .u32 thread;
    .reg .pred first;
    mov.u32 $0, mailbox;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared.b64 [mailbox], 1;
    @first mbarrier.init.shared.b64 [mailbox+8], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed;
}""")

# Thread n sends to neighbour n. Operands: four received, four sent, the mailbox, the turn, and the slot to read.
_EXCHANGE = tl.constexpr("""{
    .reg .u32 thread, rank, count, side, phase, barrier, slots, at, their_barrier;
    .reg .pred p;
    mov.u32 thread, %tid.x;
    mov.u32 rank, %cluster_ctarank;
    mov.u32 count, %cluster_nctarank;
    and.b32 side, $9, 1;
    bfe.u32 phase, $9, 1, 1;
    mad.lo.u32 barrier, side, 8, $8;
    mad.lo.u32 slots, side, 256, $8;
    setp.eq.u32 p, thread, 0;
    mul.lo.u32 at, count, 16;
    @p mbarrier.arrive.expect_tx.shared.b64 _, [barrier], at;
    setp.lt.u32 p, thread, count;
    mad.lo.u32 at, rank, 16, slots;
    @p mapa.shared::cluster.u32 at, at, thread;
    @p mapa.shared::cluster.u32 their_barrier, barrier, thread;
    @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [at+16], {$4, $5, $6, $7}, [their_barrier];
WAIT:
    mbarrier.try_wait.parity.shared.b64 p, [barrier], phase;
    @!p bra WAIT;
    mad.lo.u32 at, $10, 16, slots;
    ld.shared.v4.f32 {$0, $1, $2, $3}, [at+16];
}""")


@triton.jit
def open_mailbox() -> tl.tensor:
    return tl.inline_asm_elementwise(_OPEN, "=r", [], tl.int32, False, 1)


@triton.jit
def await_mailboxes() -> None:
    """Once, before the first exchange."""
    tl.inline_asm_elementwise("barrier.cluster.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _scalar(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x + tl.zeros((1, 1), tl.float32), 1), 0)


@triton.jit
def exchange(mailbox: tl.tensor, turn: tl.tensor, own: tl.tuple, programs: int, LANES: tl.constexpr) -> tl.tuple:
    """For each of up to four reductions of the whole program, every program's, padded with 0. Turns count from 0."""
    lane, sent = tl.arange(0, LANES), [_scalar(each) for each in own] + (0.0, 0.0, 0.0)  # type: ignore[operator]
    operands = [sent[0], sent[1], sent[2], sent[3], mailbox, turn, tl.minimum(lane, programs - 1)]
    kinds: tl.constexpr = (tl.float32, tl.float32, tl.float32, tl.float32)
    received = tl.inline_asm_elementwise(_EXCHANGE, "=f,=f,=f,=f,f,f,f,f,r,r,r", operands, kinds, False, 1)
    return [tl.where(lane < programs, each, 0) for each in received[: len(own)]]


class Chunk(NamedTuple):
    """What one program of a cluster holds, for rows from `least_width` on."""

    least_width: int
    elements: int
    parts: int


def plan(
    device: torch.device, shape: Sequence[int], dim: int, operands: Mapping[str, Operand | None],
    chunks: Sequence[Chunk], attempt: Callable[[rows.Cover], Planned], narrow_edges: bool = False,
) -> Planned | None:  # fmt: skip
    """`attempt` with the last of the `chunks` that suits the width and the GPU, or None if no cluster does."""
    if interpreting() or gpu.info(device).arch < 90:
        return None
    for _, elements, parts in [chunk for chunk in reversed(chunks) if shape[dim] >= chunk.least_width]:
        budget = rows.Budget(parts, 0, elements, parts, narrow_edges=narrow_edges, clustered=True)
        cover = rows.cover(shape, dim, operands, budget)
        if cover.chunks <= MOST_PROGRAMS and not cover.across and cover.fixed["COMPUTE"] == tl.float32:
            with contextlib.suppress(CannotLaunch):
                return attempt(cover)
    return None
