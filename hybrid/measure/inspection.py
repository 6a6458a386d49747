"""`explain` and `compare`: what would serve a call, and how well."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hybrid.core import choice as choices
from hybrid.core import dispatch, plain_call, planning, registry
from hybrid.core.dispatch import Explanation
from hybrid.core.op import Op, find_op
from hybrid.core.registry import KernelEntry
from hybrid.core.samples import Make, total_bytes
from hybrid.measure import timing
from hybrid.runtime.strides import extent
from hybrid.runtime.tensors import tensor_obstacle, tensors_in

_ERROR_CHUNK = 1 << 24  # elements compared at once


def bound_call(op: Op | str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Op, tuple[Any, ...]]:
    op = find_op(op) if isinstance(op, str) else op
    if hasattr(type(op), "as_op_call"):  # a fused module
        op, args = op.as_op_call(args)  # type: ignore[attr-defined]
    if not isinstance(op, Op):
        raise TypeError(f"expected a hybrid op, such as hybrid.ops.softmax, not {op!r}")
    bound = op.bind(*args, **kwargs)
    plain_call.check_memory(op, bound)
    return op, op.autocast(*bound) if op.autocast else bound


def explain(op: Op | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend would serve this call, and why each other lost. It may compile a kernel, but runs none."""
    op, bound = bound_call(op, args, kwargs)
    choice = choices.current()
    gradient = dispatch.needs_gradient(op, bound)
    with contextlib.suppress(Exception):  # planning finds what cannot launch; any other error is the call's to raise
        planning.best_plan(op, bound, choice, gradient)
    chosen = dispatch.select(op, bound, choice, gradient=gradient)
    if chosen.kernel.function is op.call_reference or not (obstacle := dispatch.gradient_obstacle(op, bound)):
        return chosen
    if (request := choices.request(choice, op.name)) and request.forced:
        return chosen
    fallback = _reference_entry(op)
    others = {label: why for label, why in chosen.rejected.items() if label != fallback.label}
    rejected = {chosen.kernel.label: obstacle, **others}
    return replace(chosen, kernel=fallback, reason="no kernel gives this gradient", rejected=rejected)


def _reference_entry(op: Op) -> KernelEntry:
    return next(entry for entry in registry.list(op.module, op.name) if entry.function is op.call_reference)


@dataclass(frozen=True)
class Measurement:
    """`error` is the largest difference from the float64 reference, over that reference's largest value."""

    backend: str
    ms: float | None = None
    gb_per_s: float | None = None
    error: float | None = None
    skipped: str | None = None
    fault: str | None = None  # why `tune` would not let it win

    def __str__(self) -> str:
        if self.skipped:
            return f"{self.backend:<10} skipped: {self.skipped}"
        fault = f"   ruled out: {self.fault}" if self.fault else ""
        return f"{self.backend:<10} {self.ms:10.4f} ms {self.gb_per_s:9.1f} GB/s   error {self.error:.1e}{fault}"


class Comparison(dict[str, Measurement]):
    """Measurements by backend."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.values()))


def compare(op: Op | str, /, *args: Any, **kwargs: Any) -> Comparison:
    """Times each backend on these arguments and measures its error. In-place ops run on copies."""
    op, bound = bound_call(op, args, kwargs)
    trial, results = Trial(op, bound), Comparison()
    for entry, obstacle in dispatch.candidates(op, bound, "triton"):
        try:
            results[entry.label] = Measurement(entry.label, skipped=obstacle) if obstacle else trial.measure(entry)
        except Exception as error:
            if not (why := planning.launch_obstacle(error)):
                raise
            results[entry.label] = Measurement(entry.label, skipped=why)
    return results


def measure_error(op: Op, /, *args: Any) -> float:
    """The error of the backend that serves this call, as in `Measurement`."""
    op, bound = bound_call(op, args, {})
    trial = Trial(op, bound)
    return max(map(relative_error, trial.outputs(op.call, trial.copies()), trial.exact))


class Trial:
    """One call, to run on each candidate whatever `use` and the environment say.

    The arguments that the op writes are copied for each run; if `isolated`, all are, against a kernel that strays.
    With `gradient`, a run includes the backward pass, and its outputs the gradients.
    """

    def __init__(self, op: Op, args: Sequence[Any], gradient: bool = False, isolated: bool = False) -> None:
        self.op, self.args, self.gradient, self.isolated = op, args, gradient, isolated
        self._incoming: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        try:
            self.exact = self.reference_outputs(widen=True)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError):  # it takes no float64; a bad argument raises again
            self.exact = self.reference_outputs()
        self._incoming.clear()

    def reference_outputs(self, widen: bool = False) -> list[torch.Tensor]:
        return choices.call_under("auto", self.outputs, self.op.call_reference, self.copies(widen))

    def measure(self, entry: KernelEntry, judge: Callable[..., str | None] | None = None) -> Measurement:
        """`judge(outputs)` gives the measurement's `fault`."""
        choice = f"auto,{self.op.name}={entry.label}"
        return choices.call_under(choice, self._measure, entry, judge, choice)

    def _measure(self, entry: KernelEntry, judge: Callable[..., str | None] | None, choice: str) -> Measurement:
        op, args, copies = self.op, self.args, self.copies()
        plan = planning.plan_of(op, entry, copies)
        run = (lambda *args: plain_call.serve(op, plan, args, choice)) if self.gradient else plan.run
        outputs = self.outputs(run, copies)
        error, fault = max(map(relative_error, outputs, self.exact), default=0.0), judge(outputs) if judge else None
        moved = total_bytes(*tensors_in(args), *outputs)
        moved = op.by_position(op.bytes_moved)(*args) if op.bytes_moved and not self.gradient else moved
        del outputs
        call = functools.partial(self.outputs, run, copies) if self.gradient else functools.partial(run, *copies)
        with torch.set_grad_enabled(self.gradient):
            ms = timing.call_ms(call, next(tensors_in(args)).device, self._reset(copies))
        return Measurement(entry.label, ms, moved / ms / 1e6, error, fault=fault)

    def _reset(self, copies: Sequence[Any]) -> Callable[[], object] | None:
        """Integer state steers the work, and one call may leave it unfit for the same call again."""
        written, originals = (list(tensors_in([args[at] for at in self.op.mutates])) for args in (copies, self.args))
        if all(tensor.is_floating_point() or tensor.is_complex() for tensor in written):
            return None
        pairs = [(_memory(copy), _memory(original)) for copy, original in zip(written, originals, strict=True)]
        return lambda: [copy.copy_(original) for copy, original in pairs]

    def copies(self, widen: bool = False) -> list[Any]:
        written = {id(tensor) for tensor in tensors_in([self.args[position] for position in self.op.mutates])}
        made: dict[int, torch.Tensor] = {}  # a tensor that is passed twice stays one

        def copy(value: Any) -> Any:
            if isinstance(value, tuple | list):
                items = [copy(item) for item in value]
                return getattr(value, "_make", type(value))(items)
            if isinstance(value, torch.dtype) and widen and value.is_floating_point:
                return torch.float64
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in made:
                new, own = value.detach(), self.isolated or id(value) in written
                if widen and (value.is_floating_point() or value.is_complex()):
                    new = _wide(new, copy=own)
                elif own:
                    new = _with_same_layout(new)
                made[id(value)] = new.requires_grad_() if self.gradient and value.requires_grad else new
            return made[id(value)]

        return [copy(value) for value in self.args]

    def outputs(self, run: Callable[..., Any], args: Sequence[Any]) -> list[torch.Tensor]:
        op = self.op
        with torch.set_grad_enabled(self.gradient):
            out = run(*args)
        kept = [args[at] for at in op.written(args) if at not in op.scratch]
        outputs = list(tensors_in(kept or [out]))
        if not self.gradient:
            return outputs
        inputs = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        ends = {at: output for at, output in enumerate(outputs) if output.requires_grad}
        incoming = [self._incoming_gradient(at, output) for at, output in ends.items()]
        found = torch.autograd.grad(list(ends.values()), inputs, incoming, materialize_grads=True) if ends else ()
        return [tensor.detach() for tensor in (*outputs, *(found or map(torch.zeros_like, inputs)))]

    def _incoming_gradient(self, position: int, output: torch.Tensor) -> torch.Tensor:
        """Random, with the same values in every dtype."""
        key = position, output.dtype
        if key not in self._incoming or self._incoming[key].shape != output.shape:
            self._incoming[key] = (
                Make(output.device, torch.bfloat16, position + 1)(*output.shape).half().to(output.dtype)
            )
        return self._incoming[key]


def _wide(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=copy)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor_obstacle(tensor)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """Everything from its first element to its last, gaps included."""
    if not _is_plain(tensor):
        return tensor
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def _with_same_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. `clone` would close the gaps of a slice and align it, and so time another layout."""
    if not _is_plain(tensor):
        return tensor.clone()
    memory, offset = _memory(tensor), tensor.data_ptr() % 16 // tensor.itemsize
    copy = memory.new_empty(offset + len(memory))[offset:].copy_(memory)
    return copy.as_strided(tensor.shape, tensor.stride()).detach()


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference over the largest finite expected value. A misplaced NaN or infinity gives infinity."""
    if got.shape != expected.shape:
        return float("inf")
    worst = scale = 0.0
    for part, wanted in zip(got.reshape(-1).split(_ERROR_CHUNK), expected.reshape(-1).split(_ERROR_CHUNK), strict=True):
        if part.numel():
            if part.dtype == wanted.dtype == torch.int64 and not torch.equal(part, wanted):
                worst = max(worst, 1.0)  # float64 would lose the low bits of a mask
            part, wanted = _wide(part), _wide(wanted)
            same = (part == wanted) | (part.isnan() & wanted.isnan())
            worst = max(worst, (part - wanted).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max().item())
            scale = max(scale, wanted.abs().nan_to_num(0, 0).max().item())
    return worst / scale if scale else worst
