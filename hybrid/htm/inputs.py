"""What users pass to the modules, checked and put in the form that the ops take."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hybrid.htm.layout import Spec
from hybrid.runtime.devices import is_capturing
from hybrid.runtime.faults import DataError, should_validate

Device = torch.device | str | int | None

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def device_of(device: Device) -> torch.device:
    chosen = torch.get_default_device() if device is None else torch.device(device)
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device, not {chosen}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.empty(0, device=chosen).device  # "cuda" gains its index


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def stream_count(streams: Any) -> int:
    if (count := _integer("streams", streams)) < 0:
        raise ValueError(f"streams must not be negative, and is {count}")
    return count


def seeds_of(seed: Any, streams: int) -> list[int]:
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    each = isinstance(seed, Iterable) and not isinstance(seed, str)
    seeds = [_integer("seed", value) for value in (seed if each else [seed])]
    if each and len(seeds) != streams:
        raise ValueError(f"seed must be one integer, or one for each of the {streams} streams, not {len(seeds)}")
    for value in seeds:
        if not 0 <= value < 2**32:
            raise ValueError(f"seed must be from 0 to 2^32 - 1, not {value}")
    return seeds if each else seeds * streams


def _tensor(name: str, value: Any, state: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # On the host it can be checked without a wait. A compiled graph checks nothing, and is best kept on one device.
    device = state.device if torch.compiler.is_compiling() else "cpu"
    if isinstance(value, (list, tuple, range)) and len(value) == 0:
        return torch.zeros(0, dtype=torch.int64, device=device)
    try:
        return torch.tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from None


def moved(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Small arguments may come from the host. The copy does not wait for the device."""
    if tensor.device == device:
        return tensor.contiguous()
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} is on {tensor.device}, but the model is on {device}")
    if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{name} must be a tensor on {device} while a CUDA graph is captured")
    # The clone is not pinned, so it has been read when the copy returns.
    return tensor.clone(memory_format=torch.contiguous_format).to(device, non_blocking=True)


def refuse(bad: Tensor, validate: bool | None, name: str, problem: str, values: Tensor | None = None) -> None:
    """Raises for the first true element, if the call validates."""
    if not should_validate(validate, bad.device):
        return
    if not torch.compiler.is_compiling() and is_capturing(bad.device):
        raise RuntimeError("validate=True reads from the GPU, which a CUDA graph cannot capture")
    if bad.any():
        at = bad.nonzero()[0].tolist()
        raise DataError(f"{name}{at} " + (problem if values is None else f"is {values[tuple(at)].item()}, {problem}"))


def _check_steps(name: str, tensor: Any, state: Tensor, last: str, fits: bool) -> None:
    if not fits or tensor.shape[0] != state.shape[0]:
        raise ValueError(f"{name} must be [streams = {state.shape[0]}, steps, {last}], not {list(tensor.shape)}")
    if tensor.device != state.device:
        raise ValueError(f"{name} is on {tensor.device}, but the model is on {state.device}")


def bits_of(bits: Any, state: Tensor, spec: Spec) -> Tensor:
    if not isinstance(bits, Tensor) or bits.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"bits must be a bool tensor, not {bits.dtype if isinstance(bits, Tensor) else type(bits)}")
    fits = bits.ndim == 3 and bits.shape[2] == spec.input_bits
    _check_steps("bits", bits, state, f"input_bits = {spec.input_bits}", fits)
    return bits.bool().contiguous()


def bits_from_indices(indices: Tensor, lengths: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    """Bools [streams, steps, width], and lengths with -1 for a stream that has an index out of range."""
    (streams, steps, _), wide = indices.shape, indices.long()
    lengths = wide.new_full((streams,), steps) if lengths is None else lengths
    outside = ((wide < -1) | (wide >= width)).any(2) & (torch.arange(steps, device=wide.device) < lengths[:, None])
    places = torch.where((wide < 0) | (wide >= width), width, wide)
    bits = wide.new_zeros(streams, steps, width + 1, dtype=torch.bool).scatter_(2, places, True)
    bits = bits[:, :, :width]
    if indices.shape[2] == width > 2:  # `width` zeros and ones, as from one_hot, are bits: no list repeats itself so
        bits = torch.where(((wide == 0) | (wide == 1)).all(2, keepdim=True), wide == 1, bits)
    return bits, lengths.masked_fill(outside.any(1), -1)


def check_columns(columns: Any, state: Tensor, spec: Spec) -> None:
    if not isinstance(columns, Tensor) or columns.dtype not in (torch.bool, *_INTEGERS):
        found = columns.dtype if isinstance(columns, Tensor) else type(columns)
        raise TypeError(f"columns must be a tensor of indices or of bools, not {found}")
    if columns.dtype == torch.bool:
        fits = columns.ndim == 3 and columns.shape[2] == spec.columns
        _check_steps("columns", columns, state, f"columns = {spec.columns}", fits)
    else:
        fits = columns.ndim == 3 and columns.shape[2] <= spec.active
        _check_steps("columns", columns, state, f"at most active_columns = {spec.active}", fits)


def sorted_columns(columns: Tensor, lengths: Tensor | None, spec: Spec, validate: bool | None) -> tuple[Tensor, Tensor]:
    """Ascending int32 indices padded with -1, and which streams hold bad ones. Those streams get only padding."""
    streams, steps, _ = columns.shape
    numbers = torch.arange(steps, device=columns.device).expand(streams, steps)
    used = (numbers < (steps if lengths is None else lengths[:, None]))[:, :, None]
    if columns.dtype == torch.bool:
        bad = used & (columns.sum(2, keepdim=True) > spec.active)
        refuse(bad[:, :, 0], validate, "columns", f"has more than active_columns = {spec.active} set")
        every = torch.arange(spec.columns, dtype=torch.int32, device=columns.device)
        ordered = torch.where(columns, every, spec.columns).topk(spec.active, largest=False).values
        faulty = bad.flatten(1).any(1)
    else:
        wide = torch.nn.functional.pad(columns.long(), (0, spec.active - columns.shape[2]), value=-1)
        outside = used & ((wide < -1) | (wide >= spec.columns))
        refuse(outside, validate, "columns", f"not from 0 to {spec.columns - 1}, or -1 for none", wide)
        ordered = torch.where(wide < 0, spec.columns, wide).sort().values
        repeated = used & (ordered[:, :, 1:] == ordered[:, :, :-1]) & (ordered[:, :, 1:] < spec.columns)
        refuse(repeated.any(2), validate, "columns", "names a column twice")
        faulty = outside.flatten(1).any(1) | repeated.flatten(1).any(1)
    kept = used & ~faulty[:, None, None] & (ordered < spec.columns)
    return torch.where(kept, ordered, -1).int().contiguous(), faulty


def lengths_of(lengths: Any, state: Tensor, steps: int, validate: bool | None) -> Tensor | None:
    """int64 on the model's device, with -1 for a length out of range."""
    if lengths is None:
        return None
    given = _tensor("lengths", lengths, state)
    if given.dtype not in _INTEGERS:
        raise TypeError(f"lengths must be integers, not {given.dtype}")
    if given.shape != state.shape[:1]:
        raise ValueError(f"lengths must be [streams = {state.shape[0]}], not {list(given.shape)}")
    given = given.long()
    bad = (given < 0) | (given > steps)
    refuse(bad, validate, "lengths", "not from 0 to the number of steps", given)
    return moved("lengths", given.masked_fill(bad, -1), state.device)


def resets_of(resets: Any, state: Tensor, steps: int) -> Tensor | None:
    if resets is None:
        return None
    given = _tensor("resets", resets, state)
    if given.dtype != torch.bool:
        raise TypeError(f"resets must be bools, not {given.dtype}")
    if given.shape != (state.shape[0], steps):
        raise ValueError(f"resets must be [streams = {state.shape[0]}, steps = {steps}], not {list(given.shape)}")
    return moved("resets", given, state.device)


def _stream_numbers(name: str, given: Tensor, count: int, validate: bool | None) -> Tensor:
    if given.dtype not in _INTEGERS or given.ndim > 1:
        raise TypeError(f"{name} must be a list of stream numbers, not {given.dtype} of shape {list(given.shape)}")
    given = given.reshape(-1).long()
    refuse((given < -count) | (given >= count), validate, name, f"but the model has {count} streams", given)
    return torch.where(given < 0, given + count, given)


def stream_indices(indices: Any, state: Tensor) -> Tensor:
    return _stream_numbers("indices", _tensor("indices", indices, state), len(state), True).to(state.device)


def stream_mask(streams: Any, state: Tensor, validate: bool | None) -> Tensor:
    """From stream numbers, or a mask already."""
    given, count = _tensor("streams", streams, state), state.shape[0]
    if given.dtype != torch.bool:
        numbers = _stream_numbers("streams", given, count, validate)
        places = (numbers + 1).clamp(0, count + 1)  # unvalidated numbers out of range land at either end
        given = given.new_zeros(count + 2, dtype=torch.bool).index_fill(0, places, True)[1:-1]
    elif given.shape != (count,):
        raise ValueError(f"a mask of streams must be [streams = {count}], not {list(given.shape)}")
    return moved("streams", given, state.device)
