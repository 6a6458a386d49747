"""Where everything lies in a stream's state and in its workspace. The reference and the PTX both read this.

Each is one row of bytes a stream. Cell `i` of column `c` has the id `64 c + i`, and bit `i` of the column's mask.
"""

import functools
import math
from typing import NamedTuple

import torch

from hybrid.runtime.strides import round_up

PERMANENCE_ONE = 30_000  # the permanence 1.0
BOOST_ONE = 1024
CELL_STRIDE = 64
MOST_SLOTS = 1 << 24
# Growth strides. They exceed any number of winners, and so share no factor with it.
PRIMES = (1048583, 1299709, 1500007, 1999993, 2500009, 3000017, 3999971, 4999999)


class Spec(NamedTuple):
    """A configuration as the kernels see it. Permanences are integers."""

    input_bits: int  # 0: no spatial pooler
    columns: int
    active: int
    stimulus: int  # at least 1
    sp_connected: int
    sp_increment: int
    sp_decrement: int
    boost_strength: float
    cells: int  # 0: no temporal memory
    slots: int  # a multiple of 32, and at least 32 * active
    synapses: int  # a segment, at most 255
    cell_segments: int  # at most 255
    activation: int
    matching: int  # from 1 to activation
    new_synapses: int
    initial: int  # at least 1
    connected: int
    increment: int
    decrement: int
    punishment: int


class Field(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    fields: dict[str, Field]
    size: int

    def views(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """The fields of uint8 `rows`, each [streams, ...]."""
        return {
            name: rows[:, field.offset : field.offset + field.size].view(field.dtype).view(len(rows), *field.shape)
            for name, field in self.fields.items()
        }


def _lay_out(**declared: tuple[torch.dtype, *tuple[int, ...]]) -> Layout:
    fields, end = {}, 0
    for name, (dtype, *shape) in declared.items():
        fields[name] = Field(end, dtype, tuple(shape))
        end += round_up(fields[name].size, 128 if fields[name].size > 1024 else 16)
    return Layout(fields, round_up(end, 128))


@functools.cache
def state_layout(spec: Spec) -> Layout:
    pooled, remembered = spec.columns * (spec.input_bits > 0), spec.columns * (spec.cells > 0)
    slots, active = spec.slots * (spec.cells > 0), spec.active * (spec.cells > 0)
    synapses = round_up(spec.synapses, 32)
    return _lay_out(
        sp_permanences=(torch.int16, pooled, round_up(spec.input_bits, 8)),  # -1 outside the pool, and as padding
        # By input, a bit for each column. The last row stays 0, to pad lists of inputs.
        sp_connected=(torch.int32, spec.input_bits + 1, round_up(pooled, 32) // 32),
        active_duty=(torch.float32, pooled),
        overlap_duty=(torch.float32, pooled),
        boosts=(torch.int32, pooled),
        sources=(torch.int32, slots, synapses),  # presynaptic cells; -1 where empty, in free slots and as padding
        permanences=(torch.int16, slots, synapses),  # 0 where the source is -1
        owners=(torch.int32, slots),  # cells; -1 for a free slot
        stamps=(torch.int32, slots),  # the low 32 bits of tm_steps; freeing a slot leaves it
        segment_counts=(torch.uint8, remembered, CELL_STRIDE),
        # The last step's activity, by ascending column, padded with -1 and 0.
        last_columns=(torch.int32, active),
        active_cells=(torch.int64, active),
        winner_cells=(torch.int64, active),
        seed=(torch.int64,),  # from 0 to 2^32 - 1
        sp_steps=(torch.int64,),  # with learning on, as is tm_steps
        tm_steps=(torch.int64,),
        created=(torch.int64,),  # attempts at a new segment
        evictions=(torch.int64,),
        drops=(torch.int64,),
        used_slots=(torch.int32,),  # 1 + the highest that was ever taken
        least_duty=(torch.float32,),  # columns with a lower overlap duty are strengthened
    )


@functools.cache
def work_layout(spec: Spec) -> Layout:
    """What the stages of one step hand to each other. The kernels keep all before `matches` in shared memory."""
    remembered, slots = spec.columns * (spec.cells > 0), spec.slots * (spec.cells > 0)
    return _lay_out(
        # From sp_overlap.
        input_mask=(torch.int32, round_up(spec.input_bits, 32) // 32),
        overlaps=(torch.int32, round_up(spec.columns, 32)),  # boosted; 0 below the stimulus threshold, and as padding
        # From sp_topk.
        column_count=(torch.int32,),
        columns=(torch.int32, spec.active),  # ascending, padded with -1
        ranks=(torch.int16, spec.columns),  # each column's place among those, or -1
        # From tm_predict. The counts stay as they are for the step.
        previous_active=(torch.int64, 1 + remembered),  # masks by 1 + column, so that the source -1 finds a 0
        previous_winners=(torch.int64, 1 + remembered),
        winner_count=(torch.int32,),
        winners=(torch.int32, spec.active * spec.cells),  # the previous ones, ascending
        predicted=(torch.int64, spec.active),  # by rank: the cells with an active segment
        best=(torch.int32, spec.active),  # by rank: pot << 24 | 2^24 - 1 - slot of the best match, unsigned, or 0
        match_count=(torch.int32,),
        # From tm_anomaly and tm_learn.
        anomaly=(torch.float32,),
        growing_count=(torch.int32,),
        # Lists in no particular order.
        matches=(torch.int32, slots, 2),  # (pot << 24 | slot, conn); in inactive columns only with punishment
        growing=(torch.int32, slots),  # synapses wanted << 24 | slot
        candidates=(torch.int32, slots),  # the kernels' own scratch
    )
