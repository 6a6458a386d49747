"""Reads a backbone's modules into Layers, or says which module keeps it from the flat stack."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hybrid.models.flat.adapters import Adapted, Adapter, packing_of
from hybrid.models.flat.layer import Group, Layer, Mixture, Scale
from hybrid.models.flat.snapshot import Snapshot, facts_of
from hybrid.models.installing import has_own_forward, hooks_of, is_fp8
from hybrid.models.recognition import parts
from hybrid.models.recognition.attention import FUSED, NORMS, PROJECTIONS, Attention, Rope, describe_attention
from hybrid.models.recognition.decoder import Backbone, describe_layer
from hybrid.models.recognition.experts import STACKS, compare_block, compare_experts, compare_router
from hybrid.models.recognition.findings import Compare, examine, own_class
from hybrid.models.recognition.glus import compare_glu
from hybrid.models.recognition.origins import is_stock
from hybrid.models.recognition.scores import compare_eager, compare_sdpa
from hybrid.models.single import experts
from hybrid.models.single.sharded import has_only_fsdp_hooks, has_plain_shards
from hybrid.ops.experts.types import Gating
from hybrid.runtime.tensors import PLAIN_TENSORS

_LORA = ("peft.tuners.lora.layer", "Linear")
_CHECKPOINT_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop", "debug"}


class Unfit(Exception):
    """Its message says why."""


class Step(NamedTuple):
    layer: Layer
    module: nn.Module
    sources: list[tuple[nn.Module, str]]  # of its tensors, which FSDP2 puts in place only during a call
    tensors: list[Tensor]
    sharded: bool
    checkpoint: Any  # a function of the user's own that must wrap the layer


class Angles(NamedTuple):
    """How some layers come by their cos and sin."""

    arguments: tuple[Any, ...]  # of rotary_emb, after the positions
    rope: Rope
    head_dim: int
    partial: bool

    def fit(self, angles: Tensor, length: int) -> bool:
        width = angles.shape[-1]
        narrower = self.partial and 0 < width < self.head_dim and width % 2 == 0
        return angles.shape[1:] == (length, width) and (width == self.head_dim or narrower)


class Stack:
    """The layers as they stood when it was made. `obstacle` says why there are none."""

    def __init__(self, backbone: Any, found: Backbone) -> None:
        self.found, self.obstacle, self.steps = found, None, list[Step]()
        self.windows, self.ropes = list(dict.fromkeys(found.windows)), list[Angles]()
        self.parts = backbone.layers, backbone.norm
        self.code: list[Any] = []
        try:
            # It gets flat tokens, so it must treat each by itself.
            if isinstance(why := self.examined(backbone.norm, parts.compare_norm, may_be_sharded=True), str):
                raise Unfit(f"norm {why}")
            if len(backbone.layers) != len(found.windows) or not found.windows:
                raise Unfit("it has another number of layers than its config")
            self.steps = [_Reader(self, index).step() for index in range(len(found.windows))]
            if len({tensor.device for step in self.steps for tensor in step.tensors}) > 1:
                raise Unfit("its layers are on several devices")
        except Unfit as reason:
            self.obstacle, self.steps = str(reason), []
        self.tensors = [tensor for step in self.steps for tensor in step.tensors]
        self.trained = [each for each in self.tensors if each.requires_grad]
        self.watched = list(backbone.layers.parameters()) if self.obstacle else []
        self.facts = self._facts()
        self.owns_tensors = all(isinstance(each, nn.Parameter) for each in self.tensors)
        self.device = self.tensors[0].device if self.tensors else None
        self.snapshot = Snapshot([*backbone.layers.modules(), backbone.norm], self.code)

    def examined(self, module: nn.Module, compare: Compare, may_be_sharded: bool) -> Any:
        """What the comparison found, or as a text, why the module does not fit. Its code is watched from now on."""
        if hooks_of(module) and not (may_be_sharded and has_only_fsdp_hooks(module)):
            return "is hooked"
        if not has_own_forward(module):
            return "has a forward that something else has set"
        finding = examine(module, compare)
        self.code += finding.code
        return f"differs: {finding.value}" if isinstance(finding.value, str) else finding.value

    def holds(self, backbone: Any, found: Backbone) -> bool:
        same = found == self.found and (backbone.layers, backbone.norm) == self.parts and self.snapshot.holds()
        return same and self._facts() == self.facts

    def _facts(self) -> Any:
        if self.obstacle:  # `.to()` may lift it
            return [(each.device, each.dtype) for each in self.watched]
        return facts_of(self.tensors), self.tensors[0].device

    @functools.cached_property
    def widest_head(self) -> int:
        return max(step.layer.head_dim for step in self.steps)

    @functools.cached_property
    def routes(self) -> bool:
        return any(step.layer.mixture for step in self.steps)

    @functools.cached_property
    def uses_fp8(self) -> bool:
        return any(group.fp8 for step in self.steps for group in step.layer.groups)

    @functools.cached_property
    def drops(self) -> bool:
        return any(step.layer.adapters and any(step.layer.adapters.dropouts) for step in self.steps)

    @functools.cached_property
    def mixes_float16(self) -> bool:
        """Whether adapters are wider than float16 weights, so that only autocast may narrow them."""
        return len(dtypes := {tensor.dtype for tensor in self.tensors}) > 1 and torch.float16 in dtypes


class _Reader:
    def __init__(self, stack: Stack, index: int) -> None:
        self.stack, self.index, self.module = stack, index, stack.parts[0][index]
        self.sharded = bool(hooks_of(self.module))
        self.sources: list[tuple[nn.Module, str]] = []
        self.matrices: list[tuple[nn.Module, str]] = []
        self.adapted: list[Adapted] = []

    def unfit(self, module: nn.Module, why: str) -> Unfit:
        name = next(name for name, each in self.module.named_modules(prefix=f"layers.{self.index}") if each is module)
        return Unfit(f"{name} {why}")

    def found(self, module: nn.Module, compare: Compare) -> Any:
        if isinstance(found := self.stack.examined(module, compare, may_be_sharded=module is self.module), str):
            raise self.unfit(module, found)
        return found

    def place(self, module: nn.Module, name: str, sources: list[tuple[nn.Module, str]]) -> int:
        tensor = getattr(module, name)
        plain = has_plain_shards(tensor) if self.sharded else type(tensor) in PLAIN_TENSORS
        if not plain or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise self.unfit(module, "is quantized, or sharded apart from its layer")
        sources.append((module, name))
        return len(sources) - 1

    def norm(self, owner: nn.Module, name: str) -> Scale:
        found = self.found(module := getattr(owner, name), parts.compare_norm)
        return Scale(self.place(module, "weight", self.sources), found.eps, found.offset)

    def linear(self, module: Any) -> Any:
        if type(module) is not nn.Linear:
            raise self.unfit(module, f"is a {own_class(module).__module__}.{own_class(module).__name__}")
        self.found(module, parts.compare_linear)
        return module

    def adapters(self, module: Any, at: int) -> list[Adapter]:
        self.found(module, parts.compare_lora)
        if module.disable_adapters and module.merged:
            raise self.unfit(module, "is merged and disabled")  # its own forward unmerges it
        idle = module.disable_adapters or module.merged
        found = []
        for name in [] if idle else [name for name in module.active_adapters if name in module.lora_A]:
            a, b, dropout = (
                self.linear(module.lora_A[name]),
                self.linear(module.lora_B[name]),
                module.lora_dropout[name],
            )
            usual, p = _is_plain_dropout(dropout), _rate_of(dropout)
            if name in module.lora_variant or a.bias is not None or b.bias is not None or not usual or p >= 1:
                raise self.unfit(module, "has another adapter than plain LoRA")
            for matrix in (a, b):
                self.place(matrix, "weight", self.matrices)
            found.append(Adapter(at, len(a.weight), float(module.scaling[name]), p))
        return found

    def group(self, owner: nn.Module, *names: str) -> Group:
        linears, adapters = [], []
        for at, module in enumerate(getattr(owner, name) for name in names):
            if (type(module).__module__, type(module).__name__) == _LORA:
                adapters += self.adapters(module, at)
                module = module.base_layer
            linears.append(self.linear(module))
        weights = tuple(self.place(each, "weight", self.sources) for each in linears)
        biases = tuple(None if each.bias is None else self.place(each, "bias", self.sources) for each in linears)
        widths, inputs = tuple(each.weight.shape[0] for each in linears), linears[0].weight.shape[1]
        self.adapted.append(Adapted(inputs, widths, tuple(adapters)))
        if len(fp8 := set(map(is_fp8, linears))) > 1:
            raise self.unfit(owner, "has projections in FP8 beside others")
        return Group(weights, biases, widths, inputs, fp8.pop())

    def scores(self, module: Any, found: Attention) -> tuple[float, float | None]:
        """Their scale and their cap, as the attention function that the config names would apply them."""
        name, window = module.config._attn_implementation or "eager", self.stack.found.windows[self.index]
        options = {key: value for key, value in found.options if value is not None}
        scale, cap = options.pop("scaling", module.head_dim**-0.5), options.pop("softcap", None)
        own_window = options.pop("sliding_window", None if "flash" in name else window)  # flash reads no mask
        if options or own_window != window or not getattr(module, "is_causal", True):
            raise self.unfit(module, f"needs attention with {', '.join(options) or 'another mask'}")
        if found.dropout and module.training:
            raise self.unfit(module, "has attention dropout")
        if scale <= 0 or (cap is not None and not 0 < cap < math.inf):
            raise self.unfit(module, "has a scale or a soft cap that is not a positive number")
        if name == "eager" or (name == "sdpa" and cap):
            cap = cap if self.found(module, compare_eager if name == "eager" else compare_sdpa).capped else None
        return scale, cap

    def attention(self, module: Any) -> tuple[Group, Group, dict[str, Any]]:
        """Its linears, and its fields of the Layer."""
        found, dim = self.found(module, describe_attention), module.head_dim
        scale, softcap = self.scores(module, found)
        norms = tuple(self.norm(module, name) for name in NORMS) if found.norms else None
        qkv, out = self.group(module, *(FUSED if found.fused else PROJECTIONS)), self.group(module, "o_proj")
        widths = [heads * dim for heads in found.fused] if found.fused else qkv.widths[:2]
        if dim % 2 or widths[1] % dim or widths[0] % widths[1] or sum(qkv.widths) != widths[0] + 2 * widths[1]:
            raise self.unfit(module, "has heads of an odd size, or of several sizes")
        whole = found.norms == "projection"
        if norms and [len(getattr(module, name).weight) for name in NORMS] != (list(widths) if whole else [dim, dim]):
            raise self.unfit(module, "has norms whose weights broadcast")
        if norms and not whole and norms[0].eps != norms[1].eps:
            raise self.unfit(module, "has norms with two epsilons")
        angles = found.rope and Angles(self.stack.found.ropes[self.index], found.rope, dim, found.partial)
        if angles and angles not in self.stack.ropes:
            self.stack.ropes.append(angles)
        heads = {"head_norms": None if whole else norms, "whole_norms": norms if whole else None, "head_dim": dim}
        rope = {
            "rope": angles and self.stack.ropes.index(angles),
            "interleaved": bool(angles and angles.rope.interleaved),
        }
        return qkv, out, {**heads, **rope, "key_heads": widths[1] // dim, "scale": scale, "softcap": softcap}

    def mlp(self, module: Any) -> tuple[Group, Group, str]:
        """Its linears and its activation."""
        found = self.found(module, compare_glu)
        if not found.gate_first:
            raise self.unfit(module, "has its gate in the second half of its projection")
        name = found.function or self.found(getattr(module, found.activation), parts.compare_activation).name
        return self.group(module, *found.inputs), self.group(module, found.down), name

    def mixture(self, block: Any) -> Mixture:
        self.found(block, compare_block)
        router, found = self.found(block.gate, compare_router), self.found(module := block.experts, compare_experts)
        self.stack.code.append((type(module), "_apply_gate", found.gate))
        if why := experts.obstacle(found, module, self.sharded):
            raise self.unfit(module, f"runs its own code, since {why}")
        if found.biased or found.transposed or len(block.gate.weight) != len(module.gate_up_proj):
            raise self.unfit(module, "has biases or transposed weights, or fewer experts than its router")
        child = getattr(module, found.activation) if found.activation else None
        name = "silu" if child is None else self.found(child, parts.compare_activation).name
        gating = Gating(name, found.interleaved, found.limit, found.alpha, found.up_offset)
        gate_up, down = (self.place(module, each, self.sources) for each in STACKS)
        (count, width, _), at = module.gate_up_proj.shape, self.place(block.gate, "weight", self.sources)
        return Mixture(at, gate_up, down, count, width, router.choices, router.normalized, router.wide, gating)

    def only_norm(self, *names: str | None) -> Scale | None:
        """Of these children of the layer, which run one after the other. The rest must do nothing."""
        norms = []
        for name in filter(None, names):
            if not _is_plain_dropout(child := getattr(self.module, name)):
                norms.append(self.norm(self.module, name))
            elif _rate_of(child):
                raise self.unfit(child, "applies dropout")
        if len(norms) > 1:
            raise self.unfit(self.module, "has two norms in a row")
        return norms[0] if norms else None

    def step(self) -> Step:
        module, stack = self.module, self.stack
        wiring = self.found(module, describe_layer)
        qkv, out, attention = self.attention(module.self_attn)
        mixture = self.mixture(module.mlp) if hasattr(module.mlp, "experts") else None
        *mlp, activation = (mixture.gating.activation,) if mixture else self.mlp(module.mlp)
        before = [self.only_norm(each.before) for each in (wiring.attention, wiring.mlp)]
        after = [self.only_norm(*each.after) for each in (wiring.attention, wiring.mlp)]
        sources = self.sources + self.matrices
        tensors = [getattr(owner, name) for owner, name in sources]
        checkpointed = getattr(module, "gradient_checkpointing", False) and module.training
        wrapper = module._gradient_checkpointing_func if checkpointed else None
        ordinary = getattr(wrapper, "func", None) is checkpoint and _CHECKPOINT_OPTIONS.issuperset(wrapper.keywords)  # type: ignore[union-attr]
        layer = Layer(
            groups=(qkv, out, *mlp),
            before_attention=before[0],
            after_attention=after[0],
            before_mlp=before[1],
            after_mlp=after[1],
            **attention,
            multiplier=wiring.multiplier,
            activation=activation,
            mixture=mixture,
            window=stack.windows.index(stack.found.windows[self.index]),
            adapters=packing_of(tuple(self.adapted), tensors[0].device) if self.matrices else None,
            first_adapter=len(self.sources),
            salt=self.index,
            recomputes=ordinary,
        )
        return Step(layer, module, sources, tensors, self.sharded, None if ordinary else wrapper)


def _is_plain_dropout(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind in (nn.Identity, nn.Dropout)
        and is_stock(kind.forward)
        and has_own_forward(module)
        and not hooks_of(module)
    )


def _rate_of(dropout: nn.Module) -> float:
    return getattr(dropout, "p", 0.0) if dropout.training else 0.0
