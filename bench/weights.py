"""Building a table of 16M variables with evidence: PTX against the torch reference.

Both check every id, probability and literal whether or not they validate; validation only adds the read-back.
Unchecked torch is for scale: the shortest torch code for the same table, which trusts its input.
"""

import functools
import math

import torch

import hybrid
from bench.report import Table
from hybrid import weights
from hybrid.measure.timing import wall_ms

NUM_VARS = 1 << 24
OBSERVED = NUM_VARS // 16


def inputs(shuffled: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    variables = torch.randperm(NUM_VARS, dtype=torch.int32, device="cuda") + 1
    observed = torch.randperm(NUM_VARS, dtype=torch.int32, device="cuda")[:OBSERVED] + 1
    if not shuffled:
        variables, observed = variables.sort().values, observed.sort().values
    probs = torch.rand(NUM_VARS, dtype=torch.float64, device="cuda")
    return variables, probs, torch.where(torch.rand(OBSERVED, device="cuda") < 0.5, observed, -observed)


def unchecked(variables: torch.Tensor, probs: torch.Tensor, evidence: torch.Tensor) -> torch.Tensor:
    """[2, 1 + NUM_VARS]: the true weights, then the false ones."""
    table = probs.new_zeros(2, 1 + NUM_VARS)
    table[0, variables] = probs.log()
    table[1, variables] = probs.neg().log1p_()
    table.view(-1).index_fill_(0, torch.where(evidence > 0, evidence + 1 + NUM_VARS, -evidence).long(), -math.inf)
    return table


def run() -> list[Table]:
    rows = []
    for order in ("sorted", "shuffled"):
        arguments = inputs(order == "shuffled")
        expected = unchecked(*arguments)[:, 1:]
        unchecked_ms = wall_ms(functools.partial(unchecked, *arguments))
        for validate in (True, False):
            build = functools.partial(weights.build, NUM_VARS, *arguments, validate=validate)
            row: dict = {"ids": order, "validate": validate}
            for backend in ("ptx", "torch"):
                with hybrid.use(backend):
                    table = build()
                    got = torch.stack([table.log_true, table.log_false])
                    torch.testing.assert_close(got, expected, rtol=3 * 2**-52, atol=0)  # 2 ulp ours, 1 torch's
                    row[backend] = wall_ms(build)
            rows.append({**row, "speed-up": row["torch"] / row["ptx"], "unchecked torch": unchecked_ms})
    return [Table("Wall time, ms", rows)]
