"""The kernel around a pointwise formula: any strides, and 16-byte accesses where they are aligned."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from hybrid.emit import loading
from hybrid.emit.bindings import VECTOR_BYTES
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import THREADS, coordinates, is_aligned, offset
from hybrid.emit.values import Value
from hybrid.runtime.strides import INT32_LIMIT, Operand, ceil_div, extent, fastest_first, fits_32_bits, walk

# From one element's inputs and the scalars, to its outputs.
Formula = Callable[[list[Value], list[Value]], Sequence[Value]]

MOST_LANES = 8  # elements a thread; each is a copy of the formula, which takes time to assemble


class Array(NamedTuple):
    name: str
    dtype: torch.dtype
    access: str  # along the fastest dimension: "vector", "repeated", "strided", or "index" for the offset itself
    is_shifted: bool  # its first element is not its tensor's


class Form(NamedTuple):
    """All that the text depends on."""

    name: str
    formula: Formula
    outputs: tuple[Array, ...]
    inputs: tuple[Array, ...]
    scalars: tuple[tuple[str, torch.dtype], ...]
    dims: int
    lanes: int
    has_tail: bool  # of elements after the last whole vector
    offsets: torch.dtype
    in_place: bool  # an output may be an input too


class Job(NamedTuple):
    form: Form
    threads: int
    sizes: list[int]  # the trailing parameters

    @property
    def descriptors(self) -> list[Descriptor]:
        return [describe(self.form)]

    def prepare(self, like: torch.Tensor) -> Callable[..., None]:
        """A launch that takes the outputs, the inputs and the scalars."""
        form = self.form
        kinds = "t" * (len(form.outputs) + len(form.inputs)) + "s" * len(form.scalars)
        return loading.prepare(describe, form, like, ceil_div(self.threads, THREADS), kinds, self.sizes)


def arrange(
    name: str,
    formula: Formula,
    shape: Sequence[int],
    outputs: Mapping[str, Operand],
    inputs: Mapping[str, Operand],
    scalars: Sequence[tuple[str, torch.dtype]] = (),
    in_place: bool = False,
) -> Job:
    named = [*outputs.items(), *inputs.items()]
    strides = [operand.strides for _, operand in named]
    whole = walk(shape, strides, fastest_first(strides[0], range(len(shape))))
    narrowest = min(operand.dtype.itemsize for _, operand in named)
    lanes = min(MOST_LANES, VECTOR_BYTES // narrowest)
    while len(whole.sizes) > 1 and whole.sizes[0] % lanes:
        lanes //= 2

    def access(operand: Operand, steps: Sequence[int]) -> str:
        if operand.is_index:
            return "index"
        if steps[0] == 1 and is_aligned(operand, lanes) and not any(step % lanes for step in steps[1:]):
            return "vector"
        return "strided" if steps[0] or whole.length == 1 else "repeated"

    arrays = [
        Array(its, each.dtype, access(each, steps), each.offset > 0)
        for (its, each), steps in zip(named, whole.strides, strict=True)
    ]
    if all(array.access != "vector" for array in arrays):
        lanes = 1
    vectors, tail = divmod(whole.length, lanes)
    reach = max(operand.offset + extent(shape, operand.strides) for _, operand in named)
    form = Form(
        name,
        formula,
        tuple(arrays[: len(outputs)]),
        tuple(arrays[len(outputs) :]),
        tuple(scalars),
        dims=len(whole.sizes),
        lanes=lanes,
        has_tail=tail > 0,
        offsets=torch.uint32 if fits_32_bits(shape, strides) and reach < INT32_LIMIT else torch.uint64,
        in_place=in_place,
    )
    sizes = [vectors + tail, vectors, *whole.sizes[:-1], *(step for steps in whole.strides for step in steps)]
    sizes += [operand.offset for _, operand in named if operand.offset]
    return Job(form, vectors + tail, sizes)


def describe(form: Form) -> Descriptor:
    kernel, arrays = Descriptor(form.name), form.outputs + form.inputs
    bindings = [kernel.binding(array.name, array.dtype) for array in form.outputs]
    bindings += [kernel.binding(array.name, array.dtype, read_only=not form.in_place) for array in form.inputs]
    scalars = [kernel.scalar(*scalar) for scalar in form.scalars]
    threads, vectors = kernel.scalar("threads", form.offsets), kernel.scalar("vectors", form.offsets)
    divisors = [kernel.scalar(f"size{dim}", form.offsets) for dim in range(form.dims - 1)]
    strides = [
        [kernel.scalar(f"{array.name}_stride{dim}", form.offsets) for dim in range(form.dims)] for array in arrays
    ]
    shifts = [kernel.scalar(f"{array.name}_start", form.offsets) if array.is_shifted else None for array in arrays]

    def handle(first: Value, lanes: int) -> None:
        place, written = coordinates(first, divisors), len(form.outputs)
        starts = [offset(place, steps) for steps in strides]
        starts = [start if shift is None else start + shift for start, shift in zip(starts, shifts, strict=True)]
        loaded = []
        for array, binding, start, steps in list(zip(arrays, bindings, starts, strides, strict=True))[written:]:
            if array.access == "index":
                loaded.append([steps[0].fma(lane, start).to(array.dtype) for lane in range(lanes)])
            elif array.access == "strided":
                loaded.append([binding[steps[0].fma(lane, start)] for lane in range(lanes)])
            else:
                loaded.append(binding.load(start, lanes) if array.access == "vector" else [binding[start]] * lanes)
        results = []
        for lane in range(lanes):
            kernel.comment(f"element {lane}")
            found = form.formula([values[lane] for values in loaded], scalars)
            results.append([value.for_storing(array.dtype) for value, array in zip(found, form.outputs, strict=True)])
        kernel.comment("results")
        for array, binding, start, steps, *values in zip(
            form.outputs, bindings, starts, strides, *results, strict=False
        ):
            if array.access == "vector":
                binding.store(start, values)
            else:
                for lane, value in enumerate(values):
                    binding[steps[0].fma(lane, start)] = value

    thread = kernel.block_index.to(form.offsets).fma(THREADS, kernel.thread_index.to(form.offsets))
    with kernel.when(thread < vectors):
        kernel.comment(f"a thread takes {form.lanes} in a row")
        handle(thread * form.lanes, form.lanes)
    if form.has_tail:
        with kernel.otherwise(), kernel.when(thread < threads):
            kernel.comment("after the last whole vector, a thread takes one")
            handle(vectors.fma(form.lanes - 1, thread), 1)
    return kernel
