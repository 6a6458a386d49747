"""How good the static rank is: with tuning off, the time of the dispatcher's choice over that of the best backend.

Each op that declares a benchmark input runs forward, in float32 and bfloat16, on 16K to 64M elements. Times are the
GPU's. A case counts only if the dispatcher has a choice.
"""

import os
from collections.abc import Iterator
from unittest import mock

import hybrid
from bench.report import Table, announced
from hybrid.core import tuning_file
from hybrid.measure import benchmark, tuning_sweep

WITHIN = 1.10
TARGET_PERCENT = 95


def measure() -> Iterator[dict]:
    for case in tuning_sweep.cases([], [], [], backward=False):
        args = case.arguments(benchmark.default_device())
        named = dict(zip(case.op.parameters, args, strict=True))
        times = {label: row.ms for label, row in hybrid.compare(case.op, **named).items() if not row.skipped}
        if len(times) > 1:
            chosen, best = hybrid.explain(case.op, **named).kernel.label, min(times, key=times.get)
            facts = {"op": case.op.name, "dtype": case.row()["dtype"], "MiB": case.size / 2**20}
            results = {"chosen": chosen, "ms": times[chosen], "best": best, "best ms": times[best]}
            yield {**facts, **results, "over the best": times[chosen] / times[best]}


def share(name: str, rows: list[dict]) -> dict:
    ratios = [row["over the best"] for row in rows]
    within = sum(ratio <= WITHIN for ratio in ratios)
    return {"op": name, "cases": len(rows), "within 10%": within, "%": 100 * within / len(rows), "worst": max(ratios)}


def run() -> list[Table]:
    with mock.patch.dict(os.environ, {tuning_file.VARIABLE: tuning_file.OFF}), hybrid.use("auto"):
        hybrid.registry.forget_plans()
        rows = list(map(announced, measure()))
    hybrid.registry.forget_plans()
    if not rows:
        raise RuntimeError("no kernel can run here, so the dispatcher has nothing to choose from")
    total = share("all", rows)
    by_op = [share(op, [row for row in rows if row["op"] == op]) for op in dict.fromkeys(row["op"] for row in rows)]
    verdict = "met" if total["%"] >= TARGET_PERCENT else "missed"
    note = (
        f"{total['within 10%']} of {len(rows)} cases, {total['%']:.1f}%. The target of {TARGET_PERCENT}% is {verdict}."
    )
    lost = sorted((row for row in rows if row["over the best"] > WITHIN), key=lambda row: -row["over the best"])
    tables = [Table("Within 10% of the best", [total, *by_op], note)]
    return [*tables, Table("Cases lost", lost)] if lost else tables
