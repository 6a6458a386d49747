"""The stack's two passes as CUDA graphs, for one count of tokens."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.models.flat import passes
from hybrid.models.flat.layer import Layer
from hybrid.models.flat.tape import Batch


class Program(NamedTuple):
    """All that a graph depends on, but for the count of tokens. It holds no weight."""

    layers: tuple[Layer, ...]
    counts: tuple[int, ...]  # of each layer's tensors
    layouts: tuple[Any, ...]  # of each tensor: its address, shape, strides and dtype
    needed: tuple[bool, ...] | None  # which gradients; None if there is no backward pass
    dtypes: tuple[torch.dtype, ...]  # of the products, and of each input
    settings: tuple[Any, ...]  # that choose kernels

    def by_layer(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        ends = list(itertools.accumulate(self.counts, initial=0))
        return [values[start:stop] for start, stop in itertools.pairwise(ends)]


def inputs_of(batch: Batch, stream: Tensor) -> list[Tensor]:
    return [stream, *itertools.chain(*batch.angles), *batch.spans, *([] if batch.seed is None else [batch.seed])]


def with_inputs(batch: Batch, inputs: Sequence[Tensor]) -> tuple[Batch, Tensor]:
    given = iter(inputs)
    stream, angles = next(given), tuple((next(given), next(given)) for _ in batch.angles)
    return batch._replace(angles=angles, spans=tuple(next(given) for _ in batch.spans), seed=next(given, None)), stream


class Buffers:
    """The memory outside the pool through which graphs take and give tensors. All graphs share it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.storages = device, dict[Any, Tensor]()

    def get(self, name: Any, shape: Sequence[int], dtype: torch.dtype, exact: bool = False) -> Tensor:
        size = torch.Size(shape).numel()
        key = name, dtype, size if exact else 1 << max(size - 1, 0).bit_length()
        if key not in self.storages:
            with torch.inference_mode(False):
                self.storages[key] = torch.zeros(key[2], dtype=dtype, device=self.device)
        return self.storages[key][:size].view(shape)


def gradient_groups(tensors: Sequence[Tensor], needed: Sequence[bool]) -> dict[torch.dtype, list[int]]:
    groups: dict[torch.dtype, list[int]] = {}
    for at in itertools.compress(range(len(tensors)), needed):
        groups.setdefault(tensors[at].dtype, []).append(at)
    return groups


class Passes:
    """The code that is captured. Its buffers for the results also take the gradients by them."""

    def __init__(
        self, program: Program, tensors: Sequence[Tensor], batch: Batch, stream: Tensor, count: int, buffers: Buffers
    ) -> None:
        """`batch` and `stream` are examples, of any count of tokens."""
        self.program, self.tapes = program, list[Any]()
        shapes = [[count, each.shape[1]] for each in (stream, *itertools.chain(*batch.angles))]
        shapes += [[len(each), count] for each in batch.spans] + [[]] * (batch.seed is not None)
        examples = zip(inputs_of(batch, stream), shapes, strict=True)
        self.inputs = [buffers.get(at, shape, each.dtype) for at, (each, shape) in enumerate(examples)]
        self.batch, self.stream = with_inputs(batch, self.inputs)
        dtypes = {"stream": torch.promote_types(stream.dtype, batch.dtype), "pending": batch.dtype}
        self.results = tuple(buffers.get(name, shapes[0], dtype) for name, dtype in dtypes.items())
        routers = [layer.mixture.experts for layer in program.layers if layer.mixture and batch.router_logits]
        self.results += tuple(buffers.get(("logits", at), [count, n], batch.dtype) for at, n in enumerate(routers))
        self.groups = gradient_groups(tensors, program.needed or ())
        sizes = {dtype: sum(tensors[at].numel() for at in places) for dtype, places in self.groups.items()}
        self.gradients = {dtype: buffers.get("gradients", [size], dtype, exact=True) for dtype, size in sizes.items()}

    def forward(self, tensors: Sequence[Tensor]) -> None:
        stream, pending, routed = self.stream, None, []
        for layer, own in zip(self.program.layers, self.program.by_layer(tensors), strict=True):
            stream, pending, logits, tape = passes.forward(layer, own, self.batch, stream, pending)
            routed += [] if logits is None else [logits]
            self.tapes += [] if self.program.needed is None else [tape]
            del tape
        for buffer, result in zip(self.results, (stream, pending, *routed), strict=True):
            buffer.copy_(result)  # type: ignore[arg-type]

    def backward(self, tensors: Sequence[Tensor]) -> None:
        program, grads, by_logits = self.program, self.results[:2], list(self.results[2:])
        ends = {dtype: len(buffer) for dtype, buffer in self.gradients.items()}
        every = zip(program.layers, program.by_layer(tensors), program.by_layer(program.needed or ()), strict=True)
        for layer, own, needed in reversed(list(every)):
            grads += (by_logits.pop(),) if layer.mixture and by_logits else ()
            grad, found = passes.Backward(layer, own, self.batch, self.tapes.pop(), needed).run(*grads)
            grads = grad, grad
            for dtype, places in gradient_groups(own, needed).items():
                parts = [found[at].reshape(-1) for at in places]  # type: ignore[union-attr]
                stop, ends[dtype] = ends[dtype], ends[dtype] - sum(map(len, parts))
                torch.cat(parts, out=self.gradients[dtype][ends[dtype] : stop])
            found = parts = []
        self.results[0].copy_(grads[0])


def is_possible_on(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures: a pool's free blocks belong to a stream, and cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


def captured(function: Any, pool: Any) -> torch.cuda.CUDAGraph:
    """Unlike torch.cuda.graph, it neither waits for the GPU nor empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="relaxed")  # data loaders and NCCL have threads that go on
    try:
        function()
    finally:
        graph.capture_end()
    return graph
