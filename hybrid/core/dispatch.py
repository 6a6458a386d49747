"""Which kernel runs."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import registry, tuning_file, tuning_keys
from hybrid.core.declaration import Declaration
from hybrid.core.plans import layout_of
from hybrid.core.registry import KernelEntry
from hybrid.core.tuning_file import Tuned
from hybrid.ptx import driver, shipped
from hybrid.ptx.targets import Target, arch_override
from hybrid.runtime import private
from hybrid.runtime.tensors import tensor_obstacle, tensors_in

CANNOT_LAUNCH = "it cannot launch"
IN_PLACE_GRADIENT = "an in-place call that needs a gradient is left to torch"

registry.kernel_cache_clearers.append(shipped.clear_cache)


class BackendNotSupported(RuntimeError):
    """A forced backend cannot serve this call."""


@dataclass(frozen=True)
class Explanation:
    """`backend` serves the call, with `kernel`. `rejected` says why each other candidate lost.

    `tuned_ms` has the stored times for the call's size class. If they were passed over, `reason` says why.
    """

    op: str
    kernel: KernelEntry
    reason: str
    rejected: dict[str, str]
    tuned_ms: dict[str, float] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        return self.kernel.backend

    @property
    def variant(self) -> str | None:
        return self.kernel.id.variant

    def __str__(self) -> str:
        losers = (f"  not {label}: {why}" for label, why in self.rejected.items())
        times = ", ".join(f"{label} {ms:.4g} ms" for label, ms in self.tuned_ms.items())
        head = f"{self.op}: {self.kernel.label}, {self.kernel.entry_point} ({self.reason})"
        return "\n".join([head, *losers, *([f"  tuned: {times}"] if times else [])])


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _call_obstacle(args: Sequence[Any]) -> str | None:
    """Why no kernel at all can serve these arguments."""
    tensors = list(tensors_in(args))
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) != 1:
        return f"the tensors are on {' and '.join(devices)}" if devices else "there is no tensor argument"
    return next(filter(None, map(tensor_obstacle, tensors)), None)


def _device_obstacle(entry: KernelEntry, tensor: torch.Tensor, requested: bool) -> str | None:
    if entry.backend == "torch":
        return None
    if entry.backend == "triton":
        if not has_triton():
            return "Triton is not installed"
        if interpreting() and tensor.device.type in ("cpu", "cuda"):
            return None if requested else "Triton's interpreter serves only when forced"
    wanted = "cuda" if entry.backend == "triton" else driver.active.device_type
    if tensor.device.type != wanted:
        return f"the tensors are on {tensor.device}, not on a CUDA device"
    if not driver.active.device_count():
        return "this is not an NVIDIA GPU"
    arch = driver.active.info(driver.active.device_of(tensor)).arch
    if entry.backend in ("ptx", "cuda") and (override := arch_override()):
        arch = min(arch, Target.parse(override).number)
    return f"it needs sm_{entry.min_arch}, and this is sm_{arch}" if arch < entry.min_arch else None


def why_no_kernel_runs(op: Declaration, device: torch.device) -> str | None:
    """None if some kernel of `op` could serve some call on `device`, unforced."""
    kernels = [entry for entry in registry.list(op.module, op.name) if entry.function is not op.call_reference]
    obstacles = [_device_obstacle(entry, torch.empty(0, device=device), False) for entry in kernels]
    return None if None in obstacles else next(iter(obstacles), f"{op.name} has none")


def gradient_obstacle(op: Declaration, args: Sequence[Any]) -> str | None:
    """Why the kernel that the dispatcher chose is passed over for this call's gradient, unless it is forced."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors_in(args)):
        return None
    if private.under_transform():
        return "kernels do not run under torch.func transforms"
    if any(t.requires_grad for value in args if isinstance(value, tuple | list) for t in tensors_in(value)):
        return "kernels give no gradient to a list of tensors"
    return IN_PLACE_GRADIENT if op.written(args) else None


def needs_gradient(op: Declaration, args: Sequence[Any]) -> bool:
    """Whether the choice of kernel also decides a backward pass."""
    return (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors_in(args))
        and not (op.opaque and op.backward is None)
        and not gradient_obstacle(op, args)
    )


def candidates(op: Declaration, args: Sequence[Any], requested: str | None) -> list[tuple[KernelEntry, str | None]]:
    """One entry for each backend and variant, in rank, with what keeps it from serving the call."""
    first, obstacle = next(tensors_in(args), None), _call_obstacle(args)
    by_label: dict[str, list[KernelEntry]] = {}
    for entry in registry.list(op.module, op.name):
        by_label.setdefault(entry.label, []).append(entry)
    check = functools.cache(lambda: op.check and op.check(*args))

    def judge(entries: list[KernelEntry]) -> tuple[KernelEntry, str | None]:
        if entries[0].function is op.call_reference:
            return entries[0], None
        if obstacle or first is None:
            return entries[0], obstacle
        entry = next((entry for entry in entries if entry.id.dtype in (None, first.dtype)), entries[0])
        if why := _device_obstacle(entry, first, entry.backend == requested):
            return entry, why
        check()
        if entry.id.dtype not in (None, first.dtype):
            return entry, f"it has no kernel for {first.dtype}"
        if op.cannot_launch and (why := op.cannot_launch.get((entry.label, layout_of(args, op.varying_positions)))):
            return entry, why
        return entry, _objection(entry.supports, args, "it does not support this call")

    return [judge(entries) for entries in by_label.values()]


def _objection(test: Callable[..., bool | str] | None, args: Sequence[Any], if_false: str) -> str | None:
    """What an entry's `supports` or `suits` has against this call."""
    verdict = test(*args) if test else True
    return verdict if isinstance(verdict, str) else None if verdict else if_false


def _tuned(op: Declaration, args: Sequence[Any], gradient: bool) -> Tuned | None:
    if not (stored := tuning_file.choices_for(op.name)):
        return None
    return stored.get(tuning_keys.key_of(op, args, next(tensors_in(args)), gradient))


def select(
    op: Declaration, args: Sequence[Any], choice: str, *, gradient: bool = False, tuned: bool = True
) -> Explanation:
    """`gradient` picks among the tuned choices for calls with a backward pass."""
    if op.replaced:
        raise RuntimeError(f"this op was replaced by a later define_op({op.name!r}); give each its own name")
    request = choices.request(choice, op.name)
    judged = candidates(op, args, request and request.backend)
    drawbacks = {
        entry.label: _objection(entry.suits, args, "it does not suit this call")
        for entry, obstacle in judged
        if not obstacle
    }
    judged.sort(key=lambda pair: bool(drawbacks.get(pair[0].label)))
    able = {entry.label: entry for entry, obstacle in judged if not obstacle}
    winner, reason, note = next(iter(able.values())), "the best rank that can serve the call", ""
    if stored := _tuned(op, args, gradient) if tuned and len(able) > 1 else None:
        obstacles = {entry.label: obstacle for entry, obstacle in judged}
        if stored.winner not in obstacles:
            note = f"; the tuned choice, {stored.winner}, no longer exists"
        elif stored.code != tuning_keys.fingerprint(op):
            note = "; the op has changed since it was tuned"
        else:
            drawbacks |= {label: f"when tuned, {fault}" for label, fault in stored.faults.items()}
            if stored.winner in able:
                winner, reason = able[stored.winner], "chosen by tuning"
            else:
                winner = next((entry for label, entry in able.items() if label not in stored.faults), winner)
                note = f"; the tuned choice, {stored.winner}, cannot"
    if request:
        wanted = [
            pair
            for pair in judged
            if pair[0].backend == request.backend and request.variant in (None, pair[0].id.variant)
        ]
        if served := [entry for entry, obstacle in wanted if not obstacle]:
            reference = (entry for entry in served if entry.function is op.call_reference)
            winner, reason, note = next(reference, served[0]), f"chosen by {request.origin}", ""
        elif request.forced or (request.insists and any(str(why).startswith(CANNOT_LAUNCH) for _, why in wanted)):
            label = ":".join(filter(None, request[:2]))
            why = "; ".join(dict.fromkeys(str(obstacle) for _, obstacle in wanted))
            why = why or f"there is no such kernel, only {', '.join(entry.label for entry, _ in judged)}"
            raise BackendNotSupported(f"{op.name} cannot run on {label}, which {request.origin} forces: {why}")
    lost = f"{winner.label} is {reason}" if reason.startswith("chosen") else f"it ranks below {winner.label}"
    rejected = {entry.label: why or drawbacks[entry.label] or lost for entry, why in judged if entry is not winner}
    return Explanation(op.name, winner, reason + note, rejected, dict(stored.ms) if stored else {})
