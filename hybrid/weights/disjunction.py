"""Annotated disjunctions, as chains of choice variables."""

import math

import torch
from torch import Tensor

from hybrid.runtime.faults import FaultRecord, should_validate
from hybrid.weights.arguments import PROBABILITIES, Data, as_tensor, check_tensor
from hybrid.weights.batch import describe_element

# A sum this near to 1 counts as 1. Published tables round to about seven digits: three times 0.3333333.
_TOLERANCE = 1e-6


def annotated_disjunction(
    probs: Data, *, none_outcome: bool | None = None, validate: bool | None = None
) -> tuple[Tensor, Tensor]:
    """`choice_true` and `choice_false` for `build`, in float64, for one of m outcomes with `probs` [..., m].

    Outcome i holds when choices before i are false and choice i is true; the last, when all are false. That takes
    m - 1 choices, or m with a "none" outcome for the mass missing from 1. By default there is one if any row needs
    it, which is read from the data: under torch.compile or graph capture, say `none_outcome` yourself.
    """
    given = as_tensor("probs", probs, None, torch.float64)
    check_tensor("probs", given, PROBABILITIES)
    if given.shape[-1] == 0:
        raise ValueError("probs must have at least one outcome")
    p, tolerance = given.double(), max(_TOLERANCE, 2 * torch.finfo(given.dtype).eps)
    total = p.sum(-1, keepdim=True)
    short = total < 1 - tolerance
    if none_outcome is None:
        if not should_validate(None, given.device):
            raise ValueError("under torch.compile or graph capture, none_outcome must be True or False")
        none_outcome = bool(short.any())

    record = FaultRecord(given.device, should_validate(validate, given.device))
    check = record.add_checks(
        lambda at: f"{describe_element('probs', given, at)}, but a probability is from 0 to 1",
        lambda row: f"{describe_element('probs.sum(-1)', total[..., 0], row)}, which is more than 1",
        lambda row: f"{describe_element('probs.sum(-1)', total[..., 0], row)}, but without a none outcome it must be 1",
    )
    record.flag(check, p.clamp(0, 1) != p)
    record.flag(check + 1, total > 1 + tolerance)
    if none_outcome:
        p = torch.cat([p, (1 - total).clamp(min=0)], -1)
    else:
        record.flag(check + 2, short)
    record.finish()

    # The mass left is summed from the far end: 1 minus the mass used would cancel, and lose the rare outcomes.
    left = p.flip(-1).cumsum(-1).flip(-1)
    reached = left[..., :-1] > 0
    divisor = torch.where(reached, left[..., :-1], 1)
    if_true, if_false = p[..., :-1] / divisor, torch.where(reached, left[..., 1:] / divisor, 1)
    faulted = record.faulted()
    return torch.where(faulted, math.nan, if_true.clamp(0, 1)), torch.where(faulted, math.nan, if_false.clamp(0, 1))
