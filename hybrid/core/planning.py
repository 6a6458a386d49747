"""From the dispatcher's choice to a plan, passing over kernels that cannot launch on this device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import dispatch, tuning_file
from hybrid.core.declaration import Declaration
from hybrid.core.plans import Plan, layout_of
from hybrid.core.registry import KernelEntry
from hybrid.ptx.driver import CannotLaunch, DriverError
from hybrid.runtime import private
from hybrid.runtime.messages import first_line
from hybrid.runtime.tensors import tensors_in

_PLAIN_VALUES = (int, float, str, type(None), torch.dtype)
_TOO_MUCH = ("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE")


def make_plan(op: Declaration, args: Sequence[Any], choice: str) -> Plan:
    plan = best_plan(op, args, choice, gradient=False)
    # Plans are kept across grad modes and, where an argument is a list, whatever requires a gradient.
    if op.written(args) or all(map(_is_constant, args)) or not tuning_file.has_seen(op.name):
        return plan
    training = best_plan(op, args, choice, gradient=True)
    return plan if training.label == plan.label else plan._replace(training=training)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _PLAIN_VALUES) or (isinstance(value, torch.Tensor) and not value.requires_grad)


def best_plan(op: Declaration, args: Sequence[Any], choice: str, gradient: bool) -> Plan:
    request = choices.request(choice, op.name)
    while True:
        entry = dispatch.select(op, args, choice, gradient=gradient).kernel
        try:
            return plan_of(op, entry, args, forced=bool(request and (request.forced or request.insists)))
        except Exception as error:
            if not rule_out(op, entry.label, args, choice, error):
                raise


def launch_obstacle(error: Exception) -> str | None:
    """If this error means that the device is too small for a kernel, what `explain` then says."""
    by_triton = type(error).__name__ == "OutOfResources" and type(error).__module__.startswith("triton.")
    if by_triton or isinstance(error, CannotLaunch) or (isinstance(error, DriverError) and error.name in _TOO_MUCH):
        return f"{dispatch.CANNOT_LAUNCH}: {first_line(error)}"
    return None


def rule_out(op: Declaration, label: str, args: Sequence[Any], choice: str, error: Exception) -> bool:
    """Whether `error` keeps this kernel from such calls. The dispatcher then passes over it from now on."""
    why, layout = launch_obstacle(error), layout_of(args, op.varying_positions)
    if why is None or layout is None or label == "torch":
        return False
    op.cannot_launch.keep((label, layout), why)
    if (request := choices.request(choice, op.name)) and not (request.forced or request.insists):
        warnings.warn(f"{op.name} leaves {label}, the backend of the op that it is part of: {why}", stacklevel=2)
    return True


def plan_of(op: Declaration, entry: KernelEntry, args: Sequence[Any], forced: bool = True) -> Plan:
    if entry.function is op.call_reference or entry.composite:
        return Plan(op.by_position(entry.function), entry.label, transparent=True)
    run = entry.function(*args) if entry.planned else op.by_position(entry.function)
    run = _writing(op, run, args) if op.written(args) else run
    return Plan(run, entry.label, transparent=False, backward_choice=choices.preferring(entry.backend, forced))


def _writing(op: Declaration, run: Callable[..., Any], example: Sequence[Any]) -> Callable[..., Any]:
    """Adds what torch does around an in-place op."""
    positions, bump = op.written(example), private.increment_versions
    first = positions[0]
    single = len(positions) == 1 and isinstance(example[first], torch.Tensor)

    def run_in_place(*args: Any) -> Any:
        run(*args)
        bump((args[first],) if single else list(tensors_in([args[position] for position in positions])))
        return args[first]

    return run_in_place
