"""Replays the stack from CUDA graphs: one pair for each bucket of token counts, all in one pool.

The graphs' activations overlap, so only the latest forward pass has its own in place. The backward pass of an earlier
one first replays its forward pass, from the inputs that it saved.
"""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core import choice as choices
from hybrid.core import recording, registry
from hybrid.core.dispatch import has_triton
from hybrid.core.op import Op
from hybrid.models.flat import capture, node, passes
from hybrid.models.flat.capture import Buffers, Passes, Program
from hybrid.models.flat.describing import Stack
from hybrid.models.flat.layer import DOWN, QKV, Layer
from hybrid.models.flat.tape import Batch
from hybrid.models.flat.tokens import bucket_of
from hybrid.ops.attention.declarations import WIDEST_HEAD, flat_attention
from hybrid.ops.attention.spans import BLOCK
from hybrid.ops.experts.products import grouped_outer, grouped_product
from hybrid.runtime import private
from hybrid.runtime.module_calls import is_gathered_by_fsdp

OP = "flat_stack_graph"  # in `hybrid.record`, with the backends "capture" and "replay"
MOST_PROGRAMS = 8  # training and evaluation, each with a few states of the adapters
# Once calls have needed this many buckets, lengths clearly vary: a miss then captures its neighbours too.
VARYING_BUCKETS, HEADROOM = 4, 1.5


class Replay(NamedTuple):
    passes: Passes
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph | None


class Family:
    """A program's graphs, by their count of tokens."""

    def __init__(self, program: Program) -> None:
        self.program, self.replays = program, dict[int, Replay]()
        self.calls: list[recording.Calls] = []  # the ops inside each pass
        self.asked: set[int] = set()
        self.largest_batch = 0  # with its padding

    def to_capture(self, count: int) -> list[int]:
        """With `count` first, unless a larger one is wanted too: smaller graphs then fit in its memory."""
        if len(self.asked) < VARYING_BUCKETS:
            return [count]
        most = max(count, min(int(max(self.asked) * HEADROOM), self.largest_batch))
        counts = set(map(bucket_of, range(int(min(self.asked) / HEADROOM), most, BLOCK))) | {count}
        return sorted(counts - self.replays.keys(), reverse=True)


def _elements_a_token(layers: Sequence[Layer], training: bool) -> int:
    """About what the passes hold at their peak."""
    widths = [sum(sum(group.widths) + group.inputs for group in layer.groups) for layer in layers]
    kept = passing = 0
    for layer, width in zip(layers, widths, strict=True):
        qkv, mixed = layer.groups[QKV], layer.mixture
        if mixed:
            width += qkv.inputs + mixed.choices * mixed.width
            passing = max(passing, mixed.choices * (mixed.width + qkv.inputs))
        else:
            width -= layer.groups[DOWN].inputs
        extra = sum(qkv.widths) * bool(layer.head_norms or layer.whole_norms) + 2 * qkv.inputs * bool(layer.after_mlp)
        kept += qkv.inputs if layer.recomputes else width + extra
    return (kept + max(widths) if training else 0) + max(widths) + passing


class Pool:
    """The graphs of one model on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.segments: list[int] = []  # in bytes
        self.buffers, self.families = Buffers(device), OrderedDict[Program, Family]()
        self.anchor: Any = None  # torch retires a pool with its last graph
        self.latest: Any = None  # the forward pass whose activations are in place
        self.lock, self.stream = threading.RLock(), torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The buffers serve one thread and one stream at a time."""
        with self.lock, torch.cuda.device(self.device):
            if (stream := torch.cuda.current_stream()) != self.stream:
                stream.wait_stream(self.stream)
                self.stream = stream
            yield

    def family(self, program: Program) -> Family:
        family = self.families.setdefault(program, Family(program))
        self.families.move_to_end(program)
        if len(self.families) > MOST_PROGRAMS:
            self.families.popitem(last=False)
        return family

    def replay_for(self, family: Family, tensors: Sequence[Tensor], batch: Batch, stream: Tensor) -> Replay:
        count = len(stream)
        family.asked.add(count)
        if count not in family.replays:
            self.latest = None
            with torch.no_grad(), node.without_autocast(self.device), capture.aside(self.device):
                if not family.calls:
                    family.calls = self._warm_up(
                        Passes(family.program, tensors, batch, stream, BLOCK, self.buffers), tensors
                    )
                for each in family.to_capture(count):
                    with contextlib.suppress(*[torch.OutOfMemoryError] * (each != count)), recording.apart():
                        code = Passes(family.program, tensors, batch, stream, each, self.buffers)
                        family.replays[each] = self._capture(code, tensors)
                    recording.note(OP, "capture", each in family.replays)
        return family.replays[count]

    def _warm_up(self, code: Passes, tensors: Sequence[Tensor]) -> list[recording.Calls]:
        """Kernels and cuBLAS get ready outside a capture, on few tokens."""
        calls = []
        for run in (code.forward, code.backward)[: 1 + (code.program.needed is not None)]:
            with recording.apart(), recording.record() as own:
                run(tensors)
            calls.append(own)
        return calls

    def _capture(self, code: Passes, tensors: Sequence[Tensor]) -> Replay:
        training = code.program.needed is not None
        size = len(code.stream) * _elements_a_token(code.program.layers, training) * code.batch.dtype.itemsize

        def forward() -> None:
            if size > sum(self.segments):  # it grows by one large segment, which graphs of any size can divide
                self.segments.append(size - sum(self.segments))
                held = [torch.empty(each, dtype=torch.uint8, device=self.device) for each in self.segments]
                del held
            code.forward(tensors)

        first = capture.captured(forward, self.handle)
        self.anchor = self.anchor or first
        return Replay(code, first, capture.captured(lambda: code.backward(tensors), self.handle) if training else None)

    def forward(self, replay: Replay, inputs: Sequence[Tensor], calls: recording.Calls) -> object:
        for buffer, value in zip(replay.passes.inputs, inputs, strict=True):
            buffer.copy_(value)
        self.play(replay.forward, calls)
        self.latest = object()
        return self.latest

    def play(self, graph: Any, calls: recording.Calls) -> None:
        self.latest = None
        graph.replay()
        if recording.open_records:
            recording.note(OP, "replay")
            for op, backends in calls.backends.items():
                for label, times in backends.items():
                    recording.note(op, label, times)


class Call(NamedTuple):
    pool: Pool
    family: Family
    replay: Replay
    batch: Batch
    tensors: Sequence[Tensor]
    addresses: list[int]

    def forward(self, stream: Tensor) -> tuple[object, tuple[Tensor, ...]]:
        turn = self.pool.forward(self.replay, capture.inputs_of(self.batch, stream), self.family.calls[0])
        return turn, tuple(each.clone() for each in self.replay.passes.results)

    def backward(self, turn: object, stream: Tensor, grads: Sequence[Tensor]) -> list[Any]:
        code, pool, found = self.replay.passes, self.pool, list[Any]([None] * len(self.tensors))
        if list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            raise RuntimeError(
                "the model's weights were moved or replaced between a forward pass and its backward pass"
            )
        with pool.turn():
            if pool.latest is not turn:
                pool.forward(self.replay, capture.inputs_of(self.batch, stream), self.family.calls[0])
            for buffer, grad in zip(code.results, grads, strict=True):
                buffer.copy_(grad)
            pool.play(self.replay.backward, self.family.calls[1])
            for dtype, places in code.groups.items():
                views = private.unflatten(code.gradients[dtype].clone(), [self.tensors[at] for at in places])
                for at, view in zip(places, views, strict=True):
                    found[at] = view
            return [code.results[0].clone(), *(each for each in found if each is not None)]

    def plainly(self, stream: Tensor, *trained: Tensor) -> tuple[Any, ...]:
        program, given, pending, routed = self.family.program, iter(trained), None, []
        every = zip(self.tensors, program.needed or (), strict=True)
        tensors = [next(given) if wanted else tensor.detach() for tensor, wanted in every]
        for layer, own in zip(program.layers, program.by_layer(tensors), strict=True):
            stream, pending, logits, _ = passes.Forward(layer, own, self.batch).run(stream, pending)
            routed += [] if logits is None else [logits]
        return stream, pending, *routed


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, stream: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.call, (ctx.turn, results) = call, call.forward(stream)
        ctx.save_for_backward(stream, *trained, *[each for each in call.tensors if not each.requires_grad])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors[: len(ctx.needs_input_grad) - 1]  # reading them all checks that none has changed
        if not node.needs_plain_code(grads):
            return None, *ctx.call.backward(ctx.turn, saved[0], grads)
        with node.without_autocast(saved[0].device):
            return None, *node.differentiate(ctx.call.plainly, saved, grads)


_every = weakref.WeakSet["Graphs"]()


def _clear(reference: weakref.ref["Graphs"]) -> None:
    if graphs := reference():
        graphs.clear()


def _clear_all() -> None:
    for each in _every:
        each.clear()


registry.kernel_cache_clearers.append(_clear_all)  # the graphs launch those kernels


class Graphs:
    """A backbone's graphs. They go when its weights leave the memory that they read."""

    def __init__(self) -> None:
        self.clear()
        _every.add(self)

    def clear(self) -> None:
        self.pool: Pool | None = None
        self.known: tuple[Any, ...] = (None, None, {})  # a stack, its tensors' addresses, and its families

    def obstacle(self, stack: Stack, dtype: torch.dtype) -> str | None:
        if not capture.is_possible_on(stack.tensors[0].device):
            return "the model is not on a GPU"
        if private.under_dispatch_mode():
            return "a TorchDispatchMode is watching the ops"
        for step in stack.steps:
            if step.sharded or is_gathered_by_fsdp(step.module):
                return "FSDP2 gathers its layers"
            if step.checkpoint:
                return "its layers have a checkpoint function of its own"
        if dtype == torch.float64 or stack.widest_head > WIDEST_HEAD or _is_declined(flat_attention):
            return "its attention has no kernel here"
        if stack.routes and (_is_declined(grouped_product) or _is_declined(grouped_outer)):
            return "its experts have no kernel here"
        return None if stack.owns_tensors else "its weights are not the modules' own parameters"

    def _family(self, stack: Stack, addresses: list[int], key: tuple[Any, ...]) -> tuple[Pool, Family]:
        """A program is slow to hash, so the latest stack's are remembered."""
        if self.known[0] is not stack or self.known[1] != addresses:
            self.known = stack, addresses, {}  # this may free the weights of before, and so the pool
        if self.pool is None or self.pool.device != stack.device:
            self.pool, self.known = Pool(stack.tensors[0].device), (stack, addresses, {})
            weakref.finalize(stack.tensors[0].untyped_storage(), _clear, weakref.ref(self)).atexit = False
        pool, families = self.pool, self.known[2]
        if key not in families:
            training, dtypes, choice = key[:3]
            layouts = tuple((each.data_ptr(), each.shape, each.stride(), each.dtype) for each in stack.tensors)
            needed = tuple(each.requires_grad for each in stack.tensors) if training else None
            layers, counts = zip(*[(step.layer, len(step.tensors)) for step in stack.steps], strict=True)
            families[key] = pool.family(Program(layers, counts, layouts, needed, dtypes, (choice, *key[3:])))
        return pool, families[key]

    def run(self, stack: Stack, batch: Batch, stream: Tensor, with_padding: int) -> tuple[Tensor, ...]:
        training = torch.is_grad_enabled() and (stream.requires_grad or bool(stack.trained))
        dtypes = batch.dtype, *(each.dtype for each in capture.inputs_of(batch, stream))
        addresses = list(map(Tensor.data_ptr, stack.tensors))
        settings = choices.current(), batch.router_logits, *_product_settings()
        pool, family = self._family(stack, addresses, (training, dtypes, *settings))
        family.largest_batch = max(family.largest_batch, with_padding)
        with pool.turn():
            call = Call(
                pool, family, pool.replay_for(family, stack.tensors, batch, stream), batch, stack.tensors, addresses
            )
            return _Stack.apply(call, stream, *stack.trained) if training else call.forward(stream.detach())[1]


def _is_declined(op: Op) -> bool:
    """Whether its reference would run, which waits for the GPU."""
    request = choices.request(choices.current(), op.name)
    return bool(request and request.backend != "triton") or not has_triton()


def _product_settings() -> tuple[Any, ...]:
    """A graph keeps the kernels that cuBLAS chose under these."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction, os.environ.get(choices.VARIABLE)
