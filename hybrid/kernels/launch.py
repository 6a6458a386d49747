"""Compiles a Triton kernel for one kind of call, and launches its cubin through our launcher."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources, PTXASError

from hybrid import ptx
from hybrid.core import registry
from hybrid.core.dispatch import interpreting
from hybrid.kernels import gpu
from hybrid.ptx import source
from hybrid.ptx.driver import CannotLaunch
from hybrid.ptx.signature import declared_signature, entries


class Absent:
    """As an example: the kernel gets None there, and the launch takes no argument for it."""


ABSENT = Absent()

Launch = Callable[..., None]
# A tensor stands for its dtype and alignment, a dtype for a new tensor, and a number for its type.
Example = torch.Tensor | torch.dtype | float | int | Absent | None

TRITON_TYPES = {
    torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8", torch.uint8: "u8", torch.bool: "u1",
}  # fmt: skip
_SCRATCH_POINTERS = 2  # Triton appends them to every kernel
_PTXAS_LACKS_ROOM = re.compile(r"too much|too many|insufficient|allocation failed", re.IGNORECASE)


class Slot(NamedTuple):
    """An argument that stays a parameter of the cubin."""

    type: str
    divisor: int


class Constant(NamedTuple):
    value: Any


class Constants:
    """Named compile-time values as one argument. Not a tuple, which Triton would take apart."""

    def __init__(self, **values: Any) -> None:
        self._text = f"Constants{tuple(values.values())}"
        vars(self).update({name: tl.constexpr(value) for name, value in values.items()})

    def __getattr__(self, name: str) -> Any:  # for type checkers: the values are plain attributes
        raise AttributeError(name)

    def __repr__(self) -> str:  # Triton's cache key
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self._text == repr(other)


class Compiled(NamedTuple):
    triton: Any
    kernel: ptx.Kernel | None  # None where the parameters are not what we would pack


_compiled: dict[Any, Compiled] = {}
_lock = threading.Lock()
registry.kernel_cache_clearers.append(_compiled.clear)


def prepare(
    kernel: Any,
    device: torch.device,
    programs: int | Callable[[int], int],
    examples: Sequence[Example],
    *,
    warps: int = 4,
    max_registers: int | None = None,
    cluster: int = 1,
    **fixed: Any,
) -> Launch:
    """A launch that takes the kernel's leading arguments, like `examples`. The others are `fixed`.

    For a persistent kernel, `programs` is a function of how many can run at once.
    Raises CannotLaunch if the kernel needs more than the device has.
    """
    if not programs:
        return lambda *args: None
    if interpreting():
        count = programs(3) if callable(programs) else programs
        return _filling_in(examples, functools.partial(_interpret, kernel, count, fixed))
    values: list[int] = []
    classes = [_dynamic(example) for example in examples]
    for parameter in kernel.params[len(examples) :]:
        value = fixed[parameter.name]
        classes.append(Constant(value) if parameter.is_constexpr else _fixed(value, parameter, values))
    built, ours = _compiled_for(device, kernel, tuple(classes), warps, max_registers)
    if (needed := built.metadata.shared) > (most := gpu.info(device).max_shared):
        raise CannotLaunch(f"{kernel.__name__} needs {needed:,} bytes of shared memory, and this GPU has {most:,}")
    if callable(programs) or cluster > 1:
        at_once = _at_once(ours, device, 32 * warps, needed, cluster)
        programs = programs(at_once) if callable(programs) else programs
    if ours is None:
        rest = [fixed[parameter.name] for parameter in kernel.params[len(examples) :]]
        return _filling_in(examples, functools.partial(_launch_by_triton, built, device, programs, rest))
    kinds, trailing = "".join(map(_kind, examples)), values + [0] * _SCRATCH_POINTERS
    return ours.prepare(device.index, programs, 32 * warps, built.metadata.shared, kinds, trailing, cluster)


def _at_once(kernel: ptx.Kernel | None, device: torch.device, threads: int, shared: int, cluster: int) -> int:
    if cluster == 1:
        return kernel.occupancy(threads, shared, device).blocks if kernel else 0
    if kernel is None or not (clusters := kernel.resident_clusters(device.index, threads, shared, cluster)):
        raise CannotLaunch(f"this GPU cannot run a cluster of {cluster} such programs")
    return clusters * cluster


def with_most_stages(stages: int, attempt: Callable[[int], Launch]) -> Launch:
    """`attempt(stages)`, or the deepest shorter pipeline that fits. Only the compiler knows what a stage takes."""
    for count in range(stages, 1, -1):
        with contextlib.suppress(CannotLaunch):
            return attempt(count)
    return attempt(1)


def _filling_in(examples: Sequence[Example], launch: Launch) -> Launch:
    """For a `launch` that wants None in the place of each absent argument."""
    absent = [example is ABSENT for example in examples]

    def filled(*args: Any) -> None:
        given = iter(args)
        launch(*(None if missing else next(given) for missing in absent))

    return filled if any(absent) else launch


def _compiled_for(
    device: torch.device, kernel: Any, classes: tuple[Any, ...], warps: int, max_registers: int | None
) -> Compiled:
    key = kernel.fn, classes, warps, max_registers, device.index
    with _lock:
        if key not in _compiled:
            built = compile_for(gpu.info(device).arch, kernel, classes, warps, max_registers)
            _compiled[key] = Compiled(built, _adopt(built, classes))
        return _compiled[key]


def _dynamic(example: Example) -> Slot | Constant:
    if example is None or example is ABSENT:
        return Constant(None)
    if isinstance(example, torch.Tensor):
        return Slot("*" + TRITON_TYPES[example.dtype], 1 if example.data_ptr() % 16 else 16)
    if isinstance(example, torch.dtype):
        return Slot("*" + TRITON_TYPES[example], 16)
    return Slot("fp64" if isinstance(example, float) else "i64", 1)


def _fixed(value: Any, parameter: Any, values: list[int]) -> Any:
    """Triton vectorises only what it knows to be aligned, so integers are classed by their divisors."""
    if isinstance(value, tuple):
        return _like(value, [_fixed(item, parameter, values) for item in value])
    if value is None or (value in (0, 1) and not parameter.do_not_specialize):
        return Constant(value)
    values.append(value)
    divisor = 1 if parameter.do_not_specialize else math.gcd(value, 8)
    return Slot("i32" if -(2**31) <= value < 2**31 else "i64", divisor)


def _like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A named tuple's fields keep their names inside the kernel."""
    return getattr(model, "_make", tuple)(items)


def _leaves(node: Any, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Slot | Constant]]:
    if isinstance(node, Slot | Constant):
        return [(path, node)]
    return [leaf for index, child in enumerate(node) for leaf in _leaves(child, (*path, index))]


def _type(node: Any) -> Any:
    if isinstance(node, Slot | Constant):
        return node.type if isinstance(node, Slot) else "constexpr"
    return _like(node, [_type(child) for child in node])


def compile_for(arch: int, kernel: Any, classes: tuple[Any, ...], warps: int, max_registers: int | None) -> Any:
    """Needs no GPU, and unlike Triton's own launch no C compiler."""
    leaves = _leaves(classes)
    constants = {path: leaf.value for path, leaf in leaves if isinstance(leaf, Constant)}
    slots = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Slot)]
    hints = {path: [["tt.divisibility", slot.divisor]] for path, slot in slots if slot.divisor > 1}
    program = ASTSource(kernel, dict(zip(kernel.arg_names, _type(classes), strict=True)), constants, hints)
    # Flushing to zero in libdevice would lose the subnormal results that torch keeps.
    options = {"num_warps": warps, "maxnreg": max_registers, "enable_reflect_ftz": False, "enable_fp_fusion": True}
    try:
        return triton.compile(program, target=GPUTarget("cuda", arch, 32), options=options)
    except (OutOfResources, PTXASError) as error:
        lines = str(error).splitlines()
        why = lines[0] if isinstance(error, OutOfResources) else next(filter(_PTXAS_LACKS_ROOM.search, lines), None)
        if why is None:
            raise
        raise CannotLaunch(f"{kernel.__name__} does not fit sm_{arch}: {why}") from error


def packable_types(compiled: Any, classes: tuple[Any, ...]) -> list[str] | None:
    """The cubin's parameter types, if they are just our slots and scratch pointers that nothing reads."""
    names = {"i32": "s32", "i64": "s64", "fp64": "f64"}
    slots = [names.get(leaf.type, "u64") for _, leaf in _leaves(classes) if isinstance(leaf, Slot)]
    expected, meta = slots + ["u64"] * _SCRATCH_POINTERS, compiled.metadata
    text = compiled.asm["ptx"]
    header = source.read(text[: text.index("{", text.index(".entry")) + 1])
    assert isinstance(header, source.Source)
    declared = declared_signature(*entries(header.code)[meta.name]).parameters
    plain = meta.num_ctas == 1 and not (meta.global_scratch_size or meta.profile_scratch_size)
    return expected if plain and [p.type[1:] for p in declared] == [name[1:] for name in expected] else None


def _adopt(compiled: Any, classes: tuple[Any, ...]) -> ptx.Kernel | None:
    types = packable_types(compiled, classes)
    if types is None:
        return None
    return ptx.Module(compiled.asm["cubin"], ptx.JitOptions()).kernel(compiled.metadata.name, types, verify=False)


def _kind(example: Example) -> str:
    """Its letter for `Kernel.prepare`."""
    if example is ABSENT:
        return ""
    return "n" if example is None else "t" if isinstance(example, torch.Tensor | torch.dtype) else "s"


def _launch_by_triton(compiled: Any, device: torch.device, programs: int, rest: list[Any], *args: Any) -> None:
    with torch.cuda.device(device):
        compiled[programs, 1, 1](*args, *rest)


_interpreter_lock = threading.Lock()  # the interpreter keeps the program's id in a global


def _interpret(kernel: Any, programs: int, fixed: dict[str, Any], *args: Any) -> None:
    from triton.runtime.interpreter import TensorHandle

    def as_compiled(value: Any) -> Any:  # the interpreter would treat a Python float as a constant
        return tl.tensor(TensorHandle(np.array([value]), tl.float64), tl.float64) if isinstance(value, float) else value

    with _interpreter_lock, np.errstate(all="ignore"):
        kernel[(programs,)](*map(as_compiled, args), **fixed)
