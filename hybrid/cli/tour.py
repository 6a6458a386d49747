"""The steps of `hybrid demo`. Each runs one thing, and checks it against its reference, in float64 or bit for bit."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hybrid import circuits, htm, ops, weights
from hybrid.circuits.queries.ops import circuit_evaluate
from hybrid.core.choice import use
from hybrid.core.op import Op
from hybrid.core.samples import Make
from hybrid.htm.layout import work_layout
from hybrid.measure.inspection import explain, measure_error, relative_error

_TOLERANCE = 1e-5


def _step(what: str, op: Op, arguments: Callable[[Make], tuple[Any, ...]], device: torch.device) -> dict[str, Any]:
    args = arguments(Make(device))
    backend, error = explain(op, *args).backend, measure_error(op, *args)
    return {"op": op.name, "what": what, "backend": backend, "error": error, "ok": error <= _TOLERANCE}


def _large(op: Op) -> Callable[[Make], tuple[Any, ...]]:
    return lambda make: op.bench(make, 4 << 20) if op.bench else ()


def _circuit_step(device: torch.device) -> dict[str, Any]:
    """With exactly one variable true, the count and the marginals have a closed form."""
    circuit, make = circuits.exactly_one(100).to(device), Make(device)
    log_true, log_false = make(128, 100), make(128, 100)
    backend = explain(circuit_evaluate, *circuit._arguments(log_true, log_false)).backend
    odds = log_true.double() - log_false.double()
    error = max(
        relative_error(circuit.log_wmc(log_true, log_false), log_false.double().sum(1) + odds.logsumexp(1)),
        relative_error(circuit.marginals(log_true, log_false), odds.softmax(1)),
    )
    what = "128 counts and marginals of one in 100"
    return {"op": circuit_evaluate.name, "what": what, "backend": backend, "error": error, "ok": error <= _TOLERANCE}


def _htm_step(device: torch.device) -> dict[str, Any]:
    """One call on `device`, against the CPU reference in two calls: the bits depend on neither."""
    config, streams, steps = htm.Config(input_bits=400), 2, 60
    bits = htm.RandomScalarEncoder(1.0, 400)(torch.arange(streams * steps).view(streams, steps) % 5 * 30.0)
    model, reference = (htm.HTM(config, streams, seed=[0, 1], device=place) for place in (device, "cpu"))
    given, spec, op = bits.to(device), config.spec(), htm.ops.htm_fused_step
    columns = given.new_full((streams, steps, spec.active), -1, dtype=torch.int32)
    anomaly = given.new_zeros((streams, steps), dtype=torch.float32)
    work = model.state.new_zeros(streams, work_layout(spec).size)
    args = model.state, work, given, None, None, columns, anomaly, None, None, None, tuple(spec), True
    backend = explain(op, *args).backend
    op(*args)
    with use("torch"):
        expected = torch.cat([reference(half).anomaly for half in bits.chunk(2, 1)], 1)
    error = relative_error(anomaly.cpu(), expected)
    ok = error == 0 and torch.equal(model.state.cpu(), reference.state)
    what = f"{streams} streams learn a cycle: anomaly {anomaly[:, 0].mean():.1f} to {anomaly[:, -1].mean():.1f}"
    return {"op": op.name, "what": what, "backend": backend, "error": error, "ok": ok}


STEPS: list[Callable[[torch.device], dict[str, Any]]] = [
    functools.partial(_step, what, op, arguments)
    for what, op, arguments in [
        ("1M elements", ops.axpy, lambda make: (0.5, make(1 << 20), make(1 << 20))),
        ("a transposed 1024 x 1024 matrix", ops.copy_, lambda make: (make(1024, 1024), make(1024, 1024).t())),
        ("rows 8 wide", ops.sum, lambda make: (make(1 << 17, 8), 1)),
        ("columns of 4096 x 256", ops.var, lambda make: (make(4096, 256), 0)),
        ("1M elements", ops.argmax, lambda make: (make(1 << 20),)),
        ("rows 4096 wide", ops.logsumexp, lambda make: (make(256, 4096), 1)),
        ("rows 131,072 wide", ops.softmax, lambda make: (make(8, 131072), 1)),
        ("a weight table with evidence", weights.ops.build, _large(weights.ops.build)),
    ]
]
STEPS += [_circuit_step, _htm_step]
