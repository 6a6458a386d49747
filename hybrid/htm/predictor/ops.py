"""The predictor's op. It checks shapes, and trusts no content as an index. `spec` is a Spec as a plain tuple."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.htm.op_checks import expect_layout
from hybrid.htm.predictor import launches, reference
from hybrid.htm.predictor.layout import Spec, fields


def _check(*args: Any) -> None:
    state, columns, cells, values, lengths, resets, probabilities, spec, learn = args
    if not isinstance(spec, tuple) or len(spec) != len(Spec._fields):
        raise TypeError(f"spec must be a predictor's Spec as a tuple, not {spec!r}")
    if not isinstance(learn, bool):
        raise TypeError(f"learn must be True or False, not {learn!r}")
    for name, tensor in (("state", state), ("columns", columns)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 3:
            raise TypeError(f"{name} must be a tensor of three dimensions")
    sizes, (streams, horizons, _), steps = Spec(*spec), state.shape, columns.shape[1]
    if (cells is None) != (not sizes.contexts):
        raise ValueError("cells must be given if the spec has contexts, and only then")
    for name, tensor, dtype, shape in (
        ("state", state, torch.int32, [streams, horizons, sizes.words]),
        ("columns", columns, torch.int32, [streams, steps, sizes.active]),
        ("cells", cells, torch.bool, [streams, steps, sizes.columns, sizes.cells]),
        ("values", values, torch.float64, [streams, steps]),
        ("lengths", lengths, torch.int64, [streams]),
        ("resets", resets, torch.bool, [streams, steps]),
        ("probabilities", probabilities, torch.float32, [streams, steps, horizons, sizes.buckets]),
    ):
        if tensor is not None or name == "probabilities":
            expect_layout(name, tensor, dtype, shape, state.device)
    if state.data_ptr() % 16:
        raise ValueError("state must start at a multiple of 16 bytes")


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    streams, steps = 2, 12
    uneven = make.integers(steps, streams), make.integers(5, streams, steps) == 0
    for spec, (lengths, resets) in (
        (Spec(columns=9, active=4, cells=3, contexts=2, buckets=7, categorical=False, longest=3, rate=3.0), [None] * 2),
        (Spec(columns=9, active=4, cells=0, contexts=0, buckets=40, categorical=True, longest=3, rate=1.0), uneven),
    ):
        state = torch.zeros(streams, 2, spec.words, dtype=torch.int32, device=make.device)
        fields(state, spec)["horizon"][:] = state.new_tensor([1, 3])
        fields(state, spec)["range"][:, :, 1] = 39
        columns = make.integers(spec.columns + 1, streams, steps, spec.active).int() - 1
        cells = make.integers(2, streams, steps, spec.columns, spec.cells) == 0 if spec.contexts else None
        values = make.integers(40, streams, steps).double()
        probabilities = state.new_zeros(streams, steps, 2, spec.buckets, dtype=torch.float32)
        yield state, columns, cells, values, lengths, resets, probabilities, tuple(spec), True


def _steps(
    state: Tensor,
    columns: Tensor,
    cells: Tensor | None,
    values: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    probabilities: Tensor,
    spec: tuple[Any, ...],
    learn: bool,
) -> Tensor:
    """Learns each step's value and forecasts from its cells, for many steps, streams and horizons.

    Nothing is written to `probabilities` past a stream's length, or at a step whose value is no category.
    """
    tensors = state, columns, cells, values, lengths, resets, probabilities
    _check(*tensors, spec, learn)
    reference.run_steps(*tensors, Spec(*spec), learn)
    return state


predictor_steps = define_op(
    "predictor_steps",
    _steps,
    module="htm",
    mutates=("state", "probabilities"),
    check=_check,
    samples=_samples,
    opaque=True,
)
predictor_steps.register("ptx", entry="predictor_steps", planned=True)(launches.plan)
