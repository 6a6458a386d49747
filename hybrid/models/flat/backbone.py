"""The forward of a backbone: it lays the batch out flat, runs the stack, and gives the result the batch's shape."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.models.flat import obstacles, tokens
from hybrid.models.flat.copies import Copies
from hybrid.models.flat.describing import Angles, Stack, Step, Unfit
from hybrid.models.flat.graphs import Graphs
from hybrid.models.flat.node import run_layer
from hybrid.models.flat.tape import Batch
from hybrid.models.flat.tokens import OnHost, Tokens
from hybrid.models.installing import patch_of
from hybrid.models.recognition.decoder import Backbone
from hybrid.models.single import decoder, sharded
from hybrid.runtime import private

READ = "hybrid_read"  # by this keyword, a fused loss says which positions of the output it reads
Read = Callable[[], np.ndarray]
MOST_STACKS = 4  # training and evaluation, with the adapters on and off
HOST_BOUND = 3 << 22  # up to this many hidden values, the GPU runs a layer sooner than the host launches it


class Runner:
    """What a backbone keeps between calls. `notes` is its report's: why calls left the stack or the graphs."""

    def __init__(self, unpad: bool | None, graphs: bool, notes: dict[str, str] | None = None) -> None:
        self.unpad, self.graphs, self.notes = unpad, Graphs() if graphs else None, {} if notes is None else notes
        self.stacks: list[Stack] = []  # the recent ones, latest first
        self.copies = Copies()

    def current_stack(self, backbone: Any, found: Backbone) -> Stack:
        """Reading the modules anew takes longer than a step, and DPO turns the adapters off and on in each."""
        stack = next((each for each in self.stacks if each.holds(backbone, found)), None)
        if stack is None:
            stack, weights = Stack(backbone, found), set(map(id, backbone.parameters()))
            self.copies.attach(stack)
            self.stacks = [each for each in self.stacks if each.steps and weights.issuperset(map(id, each.tensors))]
        self.stacks = [stack, *(each for each in self.stacks if each is not stack)][:MOST_STACKS]
        return stack


def _runner(backbone: Any) -> Runner:
    patch = patch_of(backbone)
    assert patch is not None
    if patch.kept is None:
        patch.kept = Runner(**patch.options)
    return patch.kept


def backbone_forward(found: Backbone, backbone: Any, *args: Any, **kwargs: Any) -> Any:
    read = kwargs.pop(READ, None)
    inputs = {**dict(zip(found.parameters, args, strict=False)), **kwargs}
    if len(inputs) != len(args) + len(kwargs):
        return type(backbone).forward(backbone, *args, **kwargs)
    if not torch.compiler.is_compiling():
        runner = _runner(backbone)
        try:
            return _flat_forward(runner, found, backbone, inputs, read)
        except Unfit as reason:
            runner.notes[str(reason)] = "single modules serve a call"
            _warn_of_lost_lengths(backbone, inputs, reason)
    out = type(backbone).forward(backbone, **inputs)
    return _without_padding(out, inputs, found) if patch_of(backbone).options["unpad"] and read is None else out  # type: ignore[union-attr]


def _warn_of_lost_lengths(backbone: Any, inputs: dict[str, Any], reason: Unfit) -> None:
    only_lengths = inputs.get("cu_seq_lens_q") is not None and inputs.get("position_ids") is None
    if only_lengths and "flash" not in (backbone.config._attn_implementation or ""):
        warnings.warn(
            f"these samples attend to each other: {reason}, so the flat stack does not run, and transformers reads "
            "cu_seq_lens_q only with flash attention. Pass position_ids too",
            stacklevel=2,
        )


def _without_padding(out: Any, inputs: dict[str, Any], found: Backbone) -> Any:
    """unpad=True promises zeros, whichever code ran."""
    mask, hidden = inputs.get("attention_mask"), out[0]
    if not isinstance(mask, Tensor) or mask.shape != hidden.shape[:2] or inputs.get(found.cache) is not None:
        return out
    hidden = hidden.masked_fill(mask.to(hidden.device)[..., None] == 0, 0)
    if isinstance(out, tuple):
        return hidden, *out[1:]
    out.last_hidden_state = hidden
    return out


def _wants_cache(runner: Runner, backbone: Any, inputs: dict[str, Any]) -> bool:
    """By the config's default. Such a call takes the stack only where that is what the user is after."""
    checkpointed = decoder.is_checkpointed(backbone)
    if inputs.get("use_cache") is not None or not getattr(backbone.config, "use_cache", False) or checkpointed:
        return False
    if backbone.training and getattr(backbone, "gradient_checkpointing", False):
        raise Unfit("the config asks for a cache, under checkpointing without gradients")  # only some releases fill it
    if not (runner.unpad or runner.graphs or (backbone.training and torch.is_grad_enabled())):
        raise Unfit("the config asks for a cache, outside training")
    return True


def _wants_router_logits(stack: Stack, backbone: Any, inputs: dict[str, Any]) -> bool:
    """They count as an output that is read everywhere, so only unpad=True drops its padding."""
    if not inputs.get("output_router_logits", getattr(backbone.config, "output_router_logits", False)):
        return False
    recorder = (getattr(backbone, "_can_record_outputs", None) or {}).get("router_logits")
    routers = [step.module.get_submodule("mlp.gate") for step in stack.steps if step.layer.mixture]
    recorded = all(isinstance(each, getattr(recorder, "target_class", None) or ()) for each in routers)
    if not routers or not recorded or recorder.index != 0:  # type: ignore[union-attr]
        raise Unfit("the call asks for router logits that the stack does not have")
    return True


def _flat_forward(runner: Runner, found: Backbone, backbone: Any, inputs: dict[str, Any], read: Read | None) -> Any:
    """If it raises Unfit after the embedding has run, `inputs` holds the embeddings, so that no hook runs twice."""
    if obstacles.is_traced_or_captured():
        raise Unfit("the call is traced, transformed or captured")
    if obstacle := obstacles.in_call(backbone.config, inputs):
        raise Unfit(obstacle)
    cached = _wants_cache(runner, backbone, inputs)
    names = ("attention_mask", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k")
    on_host = {name: OnHost(inputs[name]) for name in names if inputs.get(name) is not None}
    stack = runner.current_stack(backbone, found)
    if stack.obstacle:
        raise Unfit(stack.obstacle)
    routed = _wants_router_logits(stack, backbone, inputs)

    if inputs.get("input_ids") is not None:
        inputs.update(input_ids=None, inputs_embeds=backbone.embed_tokens(inputs["input_ids"]))
    x, positions = inputs["inputs_embeds"], inputs.get("position_ids")
    dtype = _product_dtype(stack, x)
    positions = torch.arange(x.shape[1], device=x.device)[None] if positions is None else positions
    x = x if found.multiplier == 1 else x * found.multiplier
    angles = [_angles(backbone, each, x, positions) for each in stack.ropes]
    seed = torch.randint(2**62, (), device=x.device) if stack.drops else None

    graphs = runner.graphs
    if graphs and (obstacle := graphs.obstacle(stack, dtype)):
        graphs, runner.notes[obstacle] = None, "the stack runs without graphs"
    starts, visible, computed = _positions(
        runner, stack, backbone, on_host, None if routed else read, cached, x.shape[:2]
    )
    real = int(computed.sum())
    count = tokens.bucket_of(real) if graphs else tokens.rounded(real, x.device)
    flat = tokens.lay_out(starts, visible, computed, count, stack.windows, x.device)
    angles = [(flat.gather(cos.expand(len(x), -1, -1)), flat.gather(sin.expand(len(x), -1, -1))) for cos, sin in angles]
    batch = Batch(dtype, tuple(angles), flat.spans, seed, not graphs and count * x.shape[2] <= HOST_BOUND, routed)
    runner.copies.refresh(stack, x.device, dtype)
    hidden, *logits = _run(stack, graphs, backbone, batch, flat, x)

    cache = _deferred_cache(runner, stack, found, backbone, inputs) if cached else None
    others = {found.cache: cache, **({"router_logits": tuple(logits)} if routed else {})}
    out = found.output(last_hidden_state=hidden, **others)
    return out.to_tuple() if inputs.get("return_dict", backbone.config.return_dict) is False else out


def _angles(backbone: Any, source: Angles, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """From the model's own module and the batch as it was given, so a rope that depends on the length is the same."""
    cos, sin = backbone.rotary_emb(x, positions, *source.arguments)
    if cos.requires_grad or sin.requires_grad or cos.shape != sin.shape or not source.fit(cos, x.shape[1]):
        raise Unfit("its rope is learned, or does not fit its heads")
    return source.rope.for_each_column(cos), source.rope.for_each_column(sin)


def _product_dtype(stack: Stack, x: Tensor) -> torch.dtype:
    sharded_layers = any(step.sharded for step in stack.steps)
    if not obstacles.is_ordinary(x) or (x.device != stack.device and not sharded_layers):
        raise Unfit("its embeddings are not an ordinary tensor on the layers' device")
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    if stack.mixes_float16:
        raise Unfit("it mixes float16 with wider weights, without autocast")
    if not sharded_layers and x.dtype != stack.tensors[stack.steps[0].layer.groups[0].weights[0]].dtype:
        raise Unfit("its embeddings have another dtype than its layers")
    return x.dtype


def _positions(
    runner: Runner,
    stack: Stack,
    backbone: Any,
    on_host: dict[str, OnHost],
    read: Read | None,
    cached: bool,
    shape: torch.Size,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which positions start a sample, which are keys, and which must be computed. This is what waits for the GPU."""
    attention, everything = backbone.config._attn_implementation or "eager", np.ones(shape, bool)
    starts = np.broadcast_to(np.arange(shape[1]) == 0, shape)
    visible = on_host["attention_mask"].read() != 0 if "attention_mask" in on_host else everything
    if visible.all() and "cu_seq_lens_q" in on_host:
        ends = on_host["cu_seq_lens_q"].read()
        if "cu_seq_lens_k" in on_host and not np.array_equal(ends, on_host["cu_seq_lens_k"].read()):
            raise Unfit("its queries and keys have different lengths")
        starts = starts | tokens.samples_by_length(ends, shape)
    elif "position_ids" in on_host and (visible.all() if "flash" in attention else "attention_mask" not in on_host):
        packed = tokens.samples_by_position(on_host["position_ids"].read(), shape)
        if not cached or "flash" in attention:
            starts = packed
        elif packed[:, 1:].any():
            warnings.warn(
                "these samples attend to each other, since transformers ignores packing while it fills a cache: "
                "pass use_cache=False",
                stacklevel=2,
            )
    if visible.all() or runner.unpad is False:
        computed = everything
    else:
        computed = visible | read() if read else visible if runner.unpad else everything
    # What a masked position holds is an accident of the attention function. Ours is sdpa's, and so is eager
    # attention's wherever the position sees a key.
    if attention != "sdpa" and (computed & (_blind(stack, visible) if attention == "eager" else ~visible)).any():
        raise Unfit(f"padded positions are read, with {attention} attention")
    return starts, visible, computed


def _blind(stack: Stack, visible: np.ndarray) -> np.ndarray:
    """The positions that see no key in some layer."""
    place = np.arange(visible.shape[1])
    latest = np.maximum.accumulate(np.where(visible, place, -len(place)), 1)
    return place - latest >= min(len(place), *(window or len(place) for window in stack.windows))


def _run(stack: Stack, graphs: Graphs | None, backbone: Any, batch: Batch, flat: Tokens, x: Tensor) -> list[Tensor]:
    """The hidden states, and then any routers' logits."""
    stream, pending, routed = flat.gather(x), None, list[Tensor]()
    if graphs:
        stream, pending, *routed = graphs.run(stack, batch, stream, x.shape[0] * x.shape[1])
    else:
        for step in stack.steps:
            stream, pending, *logits = _run_step(step, batch, stream, pending)
            routed += logits
    assert pending is not None
    hidden = flat.scatter(decoder.add_and_normalize(backbone.norm, pending, stream)[0], x.shape[:2])
    return [hidden, *(flat.scatter(each, x.shape[:2]).flatten(0, 1) for each in routed)]


def _run_step(step: Step, batch: Batch, stream: Tensor, pending: Tensor | None) -> tuple[Tensor, ...]:
    if not step.sharded and step.checkpoint is None:
        return run_layer(step.layer, step.tensors, batch, stream, pending)

    def run(stream: Tensor, pending: Tensor | None = None) -> tuple[Tensor, ...]:
        tensors = [getattr(module, name) for module, name in step.sources]
        own = batch if torch.is_autocast_enabled(stream.device.type) else batch._replace(dtype=stream.dtype)
        return run_layer(step.layer, tensors, own, stream, pending)  # FSDP2 may have cast the inputs

    if step.checkpoint is not None and torch.is_grad_enabled():
        stream, pending = stream if pending is None else stream + pending, None
        run = functools.partial(step.checkpoint, run)
    inputs = (stream,) if pending is None else (stream, pending)
    return sharded.call_as_forward(step.module, run, *inputs)[0] if step.sharded else run(*inputs)


def _versions(stack: Stack, inputs: dict[str, Any]) -> list[int] | None:
    """How often the tensors that a cache comes from were written. Those of inference mode do not count that."""
    given = [each for each in inputs.values() if isinstance(each, Tensor) and not each.is_inference()]
    try:
        return private.version_of and list(map(private.version_of, stack.tensors + given))
    except RuntimeError:
        return None


def _function_of(stack: Stack) -> Any:
    """Equal for stacks that compute the same."""
    return [step.layer._replace(recomputes=False) for step in stack.steps], list(map(id, stack.tensors))


def _deferred_cache(runner: Runner, stack: Stack, found: Backbone, backbone: Any, inputs: dict[str, Any]) -> Any:
    from hybrid.models.flat.deferred_cache import DeferredCache

    device, gradients = inputs["inputs_embeds"].device.type, torch.is_grad_enabled()
    autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    versions = _versions(stack, inputs)

    def fill() -> Any:
        now = runner.current_stack(backbone, found)
        if _function_of(now) != _function_of(stack) or _versions(now, inputs) != versions:
            warnings.warn(
                "this cache is filled only now, and the weights, adapters or inputs have changed since the call that "
                "returned it: pass use_cache=True to fill it at once",
                stacklevel=4,
            )
        with torch.set_grad_enabled(gradients), torch.autocast(*autocast):
            return getattr(backbone(**{**inputs, "use_cache": True, "return_dict": True}), found.cache)

    return DeferredCache(fill)
