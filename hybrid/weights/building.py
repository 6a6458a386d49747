"""Making tables and evidence."""

import math

import torch
from torch import Tensor

from hybrid.runtime.faults import FaultRecord, should_validate
from hybrid.weights import ops
from hybrid.weights.arguments import (
    IDS,
    PROBABILITIES,
    WEIGHTS,
    Data,
    Device,
    as_count,
    as_tensor,
    check_dtype,
    check_tensor,
    common_device,
)
from hybrid.weights.batch import describe_element
from hybrid.weights.ops.fill import log_weight
from hybrid.weights.table import WeightTable

_REAL_NAMES = ("leaf_probs", "choice_true", "choice_false")


def _on_one_device(device: Device, **named: Data | None) -> tuple[torch.device, list[Tensor | None]]:
    """The arguments as tensors: on `device` if it is given, else where those that are tensors already lie."""
    if device is None:
        device = common_device(named)
    target = torch.empty(0).device if device is None else torch.device(device)
    dtypes = {name: torch.float64 if name in _REAL_NAMES else torch.int64 for name in named}
    return target, [
        None if data is None else as_tensor(name, data, target, dtypes[name]).to(target) for name, data in named.items()
    ]


def build(
    num_vars: int,
    leaf_vars: Data | None = None,
    leaf_probs: Data | None = None,
    evidence: Data | None = None,
    validate: bool | None = None,
    *,
    choice_vars: Data | None = None,
    choice_true: Data | None = None,
    choice_false: Data | None = None,
    evidence_codes: Data | None = None,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> WeightTable:
    """A table of log weights, [..., num_vars], from leaves, then choices, then evidence.

    A leaf weighs (p, 1 - p), a choice (choice_true, choice_false), and any other variable (1, 1). Evidence is signed
    literals, or a code per variable: 0 unknown, 1 true, 2 false. Variables are numbered from 1, id 0 is skipped,
    and leading dimensions broadcast. Bad data raises DataError, or with validation off makes the table NaN.
    """
    num_vars = as_count("num_vars", num_vars)
    target, tensors = _on_one_device(
        device,
        leaf_vars=leaf_vars,
        leaf_probs=leaf_probs,
        choice_vars=choice_vars,
        choice_true=choice_true,
        choice_false=choice_false,
        evidence=evidence,
        evidence_codes=evidence_codes,
    )
    if all(tensor is None for tensor in tensors):
        check_dtype("dtype", dtype, WEIGHTS)
        zeros = torch.zeros(num_vars, dtype=dtype, device=target)
        return WeightTable(zeros, zeros)
    return WeightTable(*ops.build(num_vars, *tensors, dtype, should_validate(validate, target)))


def from_pairs(
    pairs: Data,
    *,
    log: bool = False,
    validate: bool | None = None,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> WeightTable:
    """A table from a (true, false) pair of weights for each variable, [..., num_vars, 2], or with `log` their logs.

    The weights may exceed 1. Host data is checked and converted on the host, and then uploaded.
    """
    check_dtype("dtype", dtype, WEIGHTS)
    given = as_tensor("pairs", pairs, None if device is None else "cpu", torch.float64)
    given = given.reshape(0, 2) if given.shape == (0,) else given
    check_tensor("pairs", given, PROBABILITIES + IDS)
    if given.dim() < 2 or given.shape[-1] != 2:
        raise ValueError(f"pairs must have shape [..., num_vars, 2], not {tuple(given.shape)}")
    record = FaultRecord(given.device, should_validate(validate, given.device))
    rule = "a log weight is finite or -inf" if log else "a weight is finite and not negative"
    weights = given.double()
    check = record.add_checks(lambda position: f"{describe_element('pairs', given, position)}, but {rule}")
    record.flag(check, ~((weights >= (-math.inf if log else 0)) & (weights < math.inf)))
    record.finish()
    logs = torch.where(record.faulted(), math.nan, weights if log else log_weight(weights))
    return WeightTable(logs[..., 0].contiguous(), logs[..., 1].contiguous()).to(device, dtype)


def nodes_to_vars(
    num_vars: int, node_var: Data, node_ids: Data, *, validate: bool | None = None, device: Device = None
) -> Tensor:
    """`node_var[node_ids]` as int32, checked: nodes are numbered from 0, and each must have a variable."""
    target, tensors = _on_one_device(device, node_var=node_var, node_ids=node_ids)
    return ops.map_nodes_to_vars(as_count("num_vars", num_vars), *tensors, should_validate(validate, target))


def evidence_from_nodes(
    num_vars: int, node_var: Data, node_ids: Data, codes: Data, *, validate: bool | None = None, device: Device = None
) -> Tensor:
    """`evidence_codes` for `build`, uint8 [..., num_vars], from a code for each node: 0 unknown, 1 true, 2 false."""
    target, tensors = _on_one_device(device, node_var=node_var, node_ids=node_ids, codes=codes)
    return ops.set_evidence_from_nodes(as_count("num_vars", num_vars), *tensors, should_validate(validate, target))
