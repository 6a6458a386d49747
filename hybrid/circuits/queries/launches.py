"""Launches of kernels_ptx/circuits/evaluate.ptx: a first try in plain numbers, and wide ones for the rows it lost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.circuits.layout import records_of
from hybrid.circuits.queries import shapes
from hybrid.circuits.queries.call import Call
from hybrid.circuits.queries.semirings import LARGEST, PAIRED, PLAIN, WIDE, Answer, Semiring
from hybrid.ptx import Kernel, driver
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import allocator, ceil_div

COUNTER_WORDS = 32  # each team counts its arrivals in a cache line of its own
LEAST_WORD_BYTES = 8
MOST_PLAIN_VARIABLES = 2048  # each may use up a bit of the exponent, so with more, a first try would mostly be lost
MOST_PAIRED_VARIABLES = 100
LEAST_PAIRED_TERMS = 2**15  # a smaller circuit would gain little by float32, and lose its range

PRECISIONS = {
    torch.float32: {"REAL": "f32", "REAL_BYTES": 4, "WIDEN": "cvt.f64.f32", "NARROW": "cvt.rn.f32.f64"},
    torch.float64: {"REAL": "f64", "REAL_BYTES": 8, "WIDEN": "mov.f64", "NARROW": "mov.f64"},
}


def first_semiring(call: Call) -> Semiring:
    """It does not depend on the rows, so that each has the same bits in any batch."""
    question, variables = call.question, call.true.shape[-1]
    if question.semiring is not WIDE or question.draws or not question.logs or variables > MOST_PLAIN_VARIABLES:
        return question.semiring
    suits_float32 = variables <= MOST_PAIRED_VARIABLES and len(call.terms) >= LEAST_PAIRED_TERMS
    return PAIRED if call.true.dtype == torch.float32 and suits_float32 else PLAIN


def _word_bytes(semiring: Semiring) -> int:
    return max(LEAST_WORD_BYTES, semiring.number_bytes)


def _extent(call: Call) -> tuple[int, int, int]:
    """The levels to run, their nodes, and the slots before the notes."""
    derivatives = call.question.needs_derivatives
    levels, nodes = (
        (len(call.levels) - 1, len(call.starts) - 1) if derivatives else (call.value_levels, call.value_nodes)
    )
    return levels, nodes, call.leaves + nodes + derivatives * call.roots


def job_of(call: Call, semiring: Semiring) -> shapes.Job:
    levels, nodes, slots = _extent(call)
    notes = slots if call.question.answer is Answer.MODELS else semiring.is_first_try
    return shapes.Job(
        words=ceil_div(call.true.shape[:-1].numel() * semiring.number_bytes, _word_bytes(semiring)),
        word_bytes=_word_bytes(semiring) * (slots + notes),
        levels=levels,
        nodes=nodes,
        terms=len(call.terms) * nodes // (len(call.starts) - 1),
        most_threads=semiring.threads,
        gpu=driver.active.info(driver.active.device_of(call.true)),
    )


def about_first_job(test: Callable[[shapes.Job], bool | str]) -> Callable[..., bool | str]:
    return lambda *args: test(job_of(call := Call(*args), first_semiring(call)))


def defines(semiring: Semiring, dtype: torch.dtype, in_shared: bool, record_bytes: int) -> dict[str, Any]:
    prefix, first_try = semiring.prefix, semiring.is_first_try
    return {
        **PRECISIONS[dtype],
        "SPACE": "shared" if in_shared else "global",
        "IN_SHARED": int(in_shared),
        "RECORD_BYTES": record_bytes,
        "THREADS": semiring.threads,
        "NUMBER_BYTES": semiring.number_bytes,
        "WORD_BYTES": _word_bytes(semiring),
        "EMPTY_SUM": "plain_empty_sum" if first_try else f"{prefix}_empty_sum",
        "ADD_PRODUCT": f"{prefix}_add_product",
        "FINISH_SUM": f"{prefix}_finish_sum",
        "PUT": f"{prefix}_put" if first_try else "store_word",
        "TAKE": f"{prefix}_take" if first_try else "load_word",
        "IS_FIRST_TRY": int(first_try),
        "IS_LARGEST": int(semiring is LARGEST),
        "CAN_CHOOSE": int(semiring in (WIDE, LARGEST)),
    }


class _Pass(NamedTuple):
    kernel: Kernel
    shape: shapes.Shape
    shared_bytes: int
    scratch_bytes: int
    sizes: tuple[int, ...]  # the kernel's parameters from `rows` on

    def prepare(self, device: int) -> Callable[..., None]:
        shape, kinds = self.shape, "o" * (len(self.kernel.parameters) - len(self.sizes))
        grid, in_teams = (shape.team_blocks, shape.teams), shape.team_blocks > 1
        return self.kernel.prepare(
            device, grid, shape.threads, self.shared_bytes, kinds, self.sizes, cooperative=in_teams
        )


def _pass(call: Call, semiring: Semiring, variant: str, record_bytes: int) -> _Pass:
    job, in_shared, device = job_of(call, semiring), variant == "shared", driver.active.device_of(call.true)
    module = shipped("circuits/evaluate.ptx", **defines(semiring, call.true.dtype, in_shared, record_bytes))
    kernel = module["circuit_evaluate"]
    shape = shapes.SHAPES[variant](job, lambda threads, shared: kernel.occupancy(threads, shared, device).blocks)
    levels, nodes, slots = _extent(call)
    pitch, tile_bytes = shape.tile_words * _word_bytes(semiring), shape.tile_words * job.word_bytes
    sizes = (
        *(call.true.shape[:-1].numel(), call.true.shape[-1], call.roots, call.value_levels, call.value_nodes),
        *(levels, nodes, int(call.question.answer), int(call.question.logs)),
        *(pitch // semiring.number_bytes, pitch, slots * pitch, tile_bytes),
    )
    return _Pass(kernel, shape, in_shared * tile_bytes, (not in_shared) * shape.teams * tile_bytes, sizes)


def plan(variant: str, *args: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    call = Call(*args)
    if call.records is None:
        return lambda *args: plan(variant, *(whole := (*args[:-2], *records_of(*args[2:5]))))(*whole)
    device, rows = call.true.device, call.true.shape[:-1].numel()
    new_totals = allocator(device, call.totals_shape, call.true.dtype)
    new_answers = allocator(device, call.answers_shape, call.answers_dtype)
    if not rows:
        return lambda *args: (new_totals(), new_answers())

    semiring, record_bytes = first_semiring(call), call.records[0].nbytes
    passes = [_pass(call, semiring, variant, record_bytes)]
    if semiring.is_first_try:
        outgrown = variant == "shared" and shapes.fits_shared(job_of(call, WIDE)) is not True
        passes.append(_pass(call, WIDE, "block" if outgrown else variant, record_bytes))
    scratch_bytes = max(each.scratch_bytes for each in passes)
    new_scratch, new_flags = (allocator(device, [size], torch.uint8) for size in (scratch_bytes, rows))
    counters_shape = len(passes), max(each.shape.teams for each in passes), COUNTER_WORDS
    cooperative = any(each.shape.team_blocks > 1 for each in passes)
    launches = [each.prepare(driver.active.device_of(call.true)) for each in passes]

    def launch(*args: Any) -> tuple[Tensor, Tensor]:
        true, false, levels, starts, terms, _, _, _, given, _, schedule, records = args
        totals, answers = new_totals(), new_answers()
        tensors = (
            *(true.contiguous(), false.contiguous(), None if given is None else given.contiguous()),
            *(levels, starts, terms, schedule, records, totals, answers),
            *(new_flags() if semiring.is_first_try else None, new_scratch() if scratch_bytes else None),
        )
        counters = levels.new_zeros(counters_shape).unbind() if cooperative else (None, None)
        for launch_pass, arrivals in zip(launches, counters, strict=False):
            launch_pass(*tensors, arrivals)
        return totals, answers

    return launch
