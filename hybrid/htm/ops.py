"""The twelve stages and the fused step, as ops.

`state` and `work` are uint8 [streams, bytes], laid out by layout.py, and `spec` is a Spec as a plain tuple. The ops
check shapes and trust contents: the modules see to those.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hybrid.core import choice as choices
from hybrid.core.op import Op, define_op, ops_by_name
from hybrid.htm import launches, reference, samples, staged, teams
from hybrid.htm.layout import Spec
from hybrid.htm.op_checks import check_fused_step, check_stage


def _declare_stage(name: str) -> Op:
    def in_numpy(
        state: Tensor, work: Tensor, bits: Tensor | None, live: Tensor | None, spec: tuple[Any, ...], learn: bool
    ) -> Tensor:
        """One stage of one step, for the `live` streams or all. Only sp_overlap takes `bits`."""
        check_stage(name, state, work, bits, live, spec, learn)
        reference.run_stage(name, state, work, bits, live, Spec(*spec), learn)
        return state

    op = define_op(
        name,
        in_numpy,
        module="htm",
        mutates=("state", "work"),
        scratch=("work",),
        check=functools.partial(check_stage, name),
        samples=functools.partial(samples.of_stage, name),
        opaque=True,
    )

    supports = functools.partial(launches.supports, name)

    @op.register("ptx", supports=supports, entry=name, planned=True)
    def plan(state: Tensor, *args: Any) -> Callable[..., Any]:
        *_, spec, learn = args
        return launches.stage(name) if len(state) and reference.has_effect(name, Spec(*spec), learn) else _nothing

    if name == "tm_reset":  # the modules call it themselves, also while a form of the fused step is forced
        for form in ("block", "cluster", "grid", "staged"):
            op.register("ptx", form, supports=supports, entry=name, planned=True, rank=1)(plan)
    return op


def _nothing(*args: Any) -> None:
    """The plan for a call with no work, since a launch needs at least one block."""


sp_overlap = _declare_stage("sp_overlap")
sp_topk = _declare_stage("sp_topk")
sp_learn = _declare_stage("sp_learn")
sp_duty = _declare_stage("sp_duty")
sp_boost_fused = _declare_stage("sp_boost_fused")
tm_predict = _declare_stage("tm_predict")
tm_anomaly = _declare_stage("tm_anomaly")
tm_activate = _declare_stage("tm_activate")
tm_punish = _declare_stage("tm_punish")
tm_learn = _declare_stage("tm_learn")
tm_grow = _declare_stage("tm_grow")
tm_reset = _declare_stage("tm_reset")


def _fused_step(
    state: Tensor,
    work: Tensor,
    bits: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    columns: Tensor,
    anomaly: Tensor | None,
    active_cells: Tensor | None,
    winner_cells: Tensor | None,
    predictions: Tensor | None,
    spec: tuple[Any, ...],
    learn: bool,
) -> Tensor:
    """Every stage, for many steps of many streams. Nothing is written past a stream's length.

    `columns` arrives filled with -1, and `predictions` with 0. Without a pooler, `columns` is the input: ascending,
    distinct, in range and padded with -1. Cells are masks, by rank in `columns` or, for predictions, by column.
    """
    outputs = columns, anomaly, active_cells, winner_cells, predictions
    check_fused_step(state, work, bits, lengths, resets, *outputs, spec, learn)
    reference.run_steps(state, bits, lengths, resets, outputs, Spec(*spec), learn)
    return state


htm_fused_step = define_op(
    "htm_fused_step",
    _fused_step,
    module="htm",
    mutates=("state", "work", "columns", "anomaly", "active_cells", "winner_cells", "predictions"),
    scratch=("work",),
    check=check_fused_step,
    samples=samples.of_fused_step,
    opaque=True,
)


def _plan_fused_step(form: str, *args: Any) -> Callable[..., Any]:
    columns = args[5]
    if not columns.numel():
        return _nothing
    return launches.plan_fused_step(*args) if form == "block" else teams.plan(form, *args)


def _register_form(form: str, supports: Callable[..., bool | str], **options: Any) -> None:
    htm_fused_step.register("ptx", form, supports, planned=True, **options)(functools.partial(_plan_fused_step, form))


_fits_one_block = functools.partial(launches.supports, "htm_fused_step")
_register_form("block", _fits_one_block, suits=teams.suits_one_block, entry="htm_fused_step")
_register_form(
    "cluster",
    functools.partial(teams.supports, "cluster"),
    suits=teams.suits_a_cluster,
    entry="htm_team_step",
    min_arch=90,
    rank=1,
)
_register_form("grid", functools.partial(teams.supports, "grid"), entry="htm_team_step", rank=2)


@htm_fused_step.register("ptx", "staged", supports=_fits_one_block, entry="the twelve stages", rank=3)
def _step_by_step(*args: Any) -> None:
    state, work, bits, lengths, resets, *outputs, spec, learn = args
    choice = choices.current()

    def run_stage(name: str, bits: Tensor | None, live: Tensor | None) -> None:
        # A request for "ptx:staged" reaches the stages too, which have no such variant of their own.
        request = choices.request(choice, name)
        backend = request.backend if request else "ptx"
        choices.call_under(backend, ops_by_name[name].call, state, work, bits, live, spec, learn)

    staged.run_steps(run_stage, state, work, bits, lengths, resets, outputs, Spec(*spec), learn)
