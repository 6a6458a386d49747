"""A circuit's value and gradient as we and KLay spell them, and how their results are compared."""

import gzip
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

import hybrid
from hybrid.circuits import Circuit
from hybrid.measure.inspection import relative_error
from hybrid.runtime.messages import summary

TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}

Results = tuple[Tensor, ...]
Step = Callable[[], Results]
Cell = float | str  # a figure, or why there is none


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or the failure as a cell's text: one case must not cost the whole run."""
    try:
        return function(*args)
    except hybrid.BackendNotSupported as error:
        print(error, file=sys.stderr)
        return "not supported"
    except Exception as error:
        traceback.print_exc()
        return f"failed: {summary(error)[:100]}".replace("|", "/")


class Weights(NamedTuple):
    """[batch, num_vars]. Each variable's two weights sum to 1, since KLay does not smooth."""

    log_true: Tensor
    log_false: Tensor

    def leaves(self) -> "Weights":
        return Weights(*(table.detach().requires_grad_() for table in self))


def random_weights(batch: int, num_vars: int, dtype: torch.dtype, device: str) -> Weights:
    logits = torch.randn(batch, num_vars, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return Weights(logsigmoid(logits).to(device, dtype), logsigmoid(-logits).to(device, dtype))


def root_factors(weights: Weights, roots: int) -> Tensor:
    """The gradient by each root, [batch, roots]. They differ, as a loss would make them."""
    factors = torch.linspace(1, 2, roots).to(weights.log_true)
    return factors.expand(*weights.log_true.shape[:-1], roots).contiguous()


def our_step(circuit: Circuit, weights: Weights, validate: bool | None = None) -> Step:
    leaves, factors = weights.leaves(), root_factors(weights, circuit.num_roots or 1)
    factors = factors if circuit.num_roots else factors[..., 0]

    def step() -> Results:
        value = circuit.log_wmc(*leaves, validate=validate)
        return value.detach(), *torch.autograd.grad(value, leaves, factors)

    return step


def one_op_step(weights: Weights) -> Step:
    """Next to no work, so its time is what torch and the host add to any step."""
    leaves, ones = weights.leaves(), torch.ones_like(weights.log_true)
    return lambda: torch.autograd.grad(leaves.log_true * leaves.log_false, leaves, ones)


def load_klay(path: Path) -> torch.nn.Module:
    import klay  # here, so that our own times survive its absence

    circuit, text = klay.Circuit(), path.read_bytes()
    read = circuit.add_sdd_from_file if ".sdd" in path.suffixes else circuit.add_d4_from_file
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "circuit"
        plain.write_bytes(gzip.decompress(text) if path.suffix == ".gz" else text)
        read(str(plain))
    circuit.remove_unused_nodes()
    return circuit.to_torch_module("log", compile=False)


def klay_of_nodes(nodes: list) -> torch.nn.Module:
    import klay

    circuit = klay.Circuit()
    for node in nodes:
        circuit.add_sdd(node)
    circuit.remove_unused_nodes()
    return circuit.to_torch_module("log", compile=False)


def klay_step(module: torch.nn.Module, weights: Weights) -> Step:
    leaves = weights.leaves()
    factors = root_factors(weights, module(*weights).shape[-1])

    def step() -> Results:
        value = module(*leaves)
        return value.detach(), *torch.autograd.grad(value, leaves, factors)

    return step


def klay_layers_step(module: torch.nn.Module, weights: Weights) -> Step:
    """Without `encode_input`, whose copy from the host cannot be captured."""
    encoded = module.encode_input(*weights).contiguous().requires_grad_()  # rows: 0, 1, then each variable's two
    factors = root_factors(weights, module(*weights).shape[-1]).t().contiguous()

    def step() -> Results:
        value = module.layers(encoded)
        (gradient,) = torch.autograd.grad(value, encoded, factors)
        return value.detach().t(), gradient[2::2].t(), gradient[3::2].t()

    return step


def comparable(results: Results, weights: Weights) -> Results:
    """The values and the gradient by the logits, which unlike that by the weights does not depend on smoothing."""
    true, false = (table.double().exp() for table in weights)
    value, by_true, by_false = results
    by_logits = by_true.reshape(true.shape) * false - by_false.reshape(true.shape) * true
    return value.double().reshape(len(true), -1), by_logits


def check(found: Results, expected: Results, dtype: torch.dtype, source: str) -> None:
    for what, got, wanted in zip(("value", "gradient"), found, expected, strict=True):
        if not (error := relative_error(got, wanted)) <= TOLERANCES[dtype]:
            raise ValueError(f"its {what} is {error:.1e} from {source}")
