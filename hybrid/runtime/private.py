"""Torch's private parts, as `private.<name>`. Each is declared with its probe, and with a plain equivalent.

A part is resolved at its first use, so read it from the module at the call and do not import it by name.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hybrid.runtime import module_calls, module_parts, open_checkpoints, probes, tracing_parts  # noqa: F401 (parts)
from hybrid.runtime.probes import expect, part


def __getattr__(name: str) -> Any:
    if name not in probes.parts:
        raise AttributeError(name)
    globals()[name] = found = probes.resolve(name)
    probes.warn_once()
    return found


def is_in_use(name: str) -> bool:
    """Whether this part has been probed, and passed."""
    return name in globals() and globals()[name] is not probes.parts[name].plain


def forget() -> None:
    """Each part is resolved again at its next use."""
    probes.failures.clear()
    for name in probes.parts:
        globals().pop(name, None)


def resolve_all() -> dict[str, str]:
    """Why each part that failed its probe did."""
    for name, each in probes.parts.items():
        if not each.needs_gpu or torch.cuda.is_available():
            getattr(sys.modules[__name__], name)
    return dict(probes.failures)


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


# The public way to learn what surrounds a call: an operator with a kernel for each of those dispatch keys.
_library = torch.library.Library("hybrid", "FRAGMENT")
# Without a kernel for Tracer, torch.jit.trace would try to record the bool.
_KEYS = "CompositeExplicitAutograd", "Python", "PreDispatch", "FuncTorchDynamicLayerFrontMode", "Tracer"
_defining = threading.Lock()


@functools.cache
def _key_detector(name: str, *wanted: str) -> Callable[[], bool]:
    with _defining:  # the cache lets several threads in at once
        if not hasattr(torch.ops.hybrid, name):
            _library.define(f"{name}() -> bool")
            for key in _KEYS:
                _library.impl(name, functools.partial(bool, key in wanted), key)
    return getattr(torch.ops.hybrid, name).default


@part(plain=lambda: _key_detector("_under_dispatch_mode", "Python", "PreDispatch")())
def _under_dispatch_mode() -> Callable[[], int]:
    from torch.utils._python_dispatch import TorchDispatchMode

    depth = torch._C._len_torch_dispatch_stack
    with TorchDispatchMode():
        inside = depth()
    expect(inside and not depth(), "counts dispatch modes")
    return depth


def _transformed(function: Callable[[Tensor], Any]) -> Any:
    found = []
    torch.func.functionalize(lambda x: found.append(function(x)))(_ones(1))
    return found[0]


@part(plain=lambda: _key_detector("_under_transform", "FuncTorchDynamicLayerFrontMode")())
def _under_transform() -> Callable[[], bool]:
    active = torch._C._are_functorch_transforms_active
    expect(_transformed(lambda x: active()) and not active(), "sees torch.func")
    return active


def _plain_has_memory(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return False
    return torch.func.debug_unwrap(tensor, recurse=False) is tensor


@part(plain=_plain_has_memory)
def _has_memory() -> Callable[[Tensor], bool]:
    """False for the wrappers of torch.func and of vectorized Jacobians."""
    wrapped, stored = torch._C._functorch.is_functorch_wrapped_tensor, torch._C._has_storage

    def has_memory(tensor: Tensor) -> bool:
        return stored(tensor) and not wrapped(tensor)

    expect(has_memory(_ones(1)) and not _transformed(has_memory), "tells a wrapper from a tensor")
    return has_memory


def _plain_is_lazy_zero(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return not tensor.is_meta and storage.nbytes() > 0 and not storage.data_ptr()


@part(plain=_plain_is_lazy_zero)
def _is_lazy_zero() -> Callable[[Tensor], bool]:
    test = Tensor._is_zerotensor
    expect(test(torch._efficientzerotensor(1, device="cpu")) and not test(_ones(1)), "finds zero tensors")
    return test


@part(plain=lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))
def _autocast_is_on() -> Callable[[], bool]:
    enabled = torch._C._is_any_autocast_enabled
    with torch.autocast("cpu"):
        inside = enabled()
    expect(inside and not enabled(), "sees autocast")
    return enabled


@part(plain=torch.__version__ >= (2, 13), only_for_speed=False)  # type: ignore[operator]
def _rms_norm_autocasts() -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    expect(has_kernel("aten::layer_norm", "AutocastCUDA"), "finds autocast's kernels")
    return has_kernel("aten::rms_norm", "AutocastCUDA")


@part(plain=torch.jit.is_tracing)
def _jit_is_tracing() -> Callable[[], bool]:
    expect(torch._C._is_tracing() is False, "answers with a bool")
    return torch._C._is_tracing


@part(plain=None)
def _forward_mode() -> Any:
    """An object whose `_current_level` is negative unless some tensor may have a tangent."""
    if forward_ad._current_level < 0:
        with forward_ad.dual_level():
            expect(forward_ad._current_level >= 0, "counts the levels of forward mode")
    return forward_ad


@part(plain=None)
def _environment() -> Callable[[str], Callable[[], Any]]:
    """Makes a reader of one variable, since os.environ.get takes as long as the rest of a look-up."""
    data = os.environ._data  # type: ignore[attr-defined]
    expect(set(data) == set(map(os.environ.encodekey, os.environ)), "holds the environment")
    return lambda name: functools.partial(data.get, os.environ.encodekey(name))


@part(plain=None)
def _tensor_guard() -> Callable[[Sequence[Tensor]], Callable[..., bool]]:
    """Makes torch.compile's test that tensors are like these, none of which may repeat.

    It compares types, shapes, strides, dtypes, devices and requires_grad, and also the dispatcher's state, which
    differs under autocast, tracers and torch.func.
    """
    guards = torch._C._dynamo.guards.TensorGuards

    def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
        sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]

    x = _ones(2, 2)
    alike = guard([x])
    others = [_ones(3, 2), x.t(), x.double(), x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x), 1.0]
    others.append(torch.nn.Parameter(x, requires_grad=False))
    expect(alike(x + 1) and not any(map(alike, others)), "tells tensors apart")
    with torch.autocast("cpu"):
        expect(not alike(x), "sees autocast")
    expect(not _transformed(lambda _: alike(x)), "sees torch.func")
    return guard


@part(plain=torch.autograd.graph.increment_version)
def _increment_versions() -> Callable[[Sequence[Tensor]], None]:
    x = _ones(1)
    torch._C._increment_version((x,))
    expect(x._version == 1, "counts a write")
    return torch._C._increment_version


@part(plain=None, only_for_speed=False)
def _version_of() -> Callable[[Tensor], int]:
    """How often a tensor was written. Without it, a caller must assume that it was."""
    expect(_ones(1).add_(1)._version == 1, "counts a write")
    return lambda tensor: tensor._version


@part(plain=lambda function: function.apply)
def _direct_apply() -> Callable[[type], Callable[..., Any]]:
    """An autograd Function's `apply`, without the microseconds that it spends on torch.func."""

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)  # type: ignore[assignment]

    def direct(function: type) -> Callable[..., Any]:
        return super(torch.autograd.Function, function).apply  # type: ignore[misc, arg-type]

    doubled = direct(Doubling)(_ones(1).requires_grad_())
    expect(doubled.item() == 2 and doubled.grad_fn, "makes a node")
    return direct


def _plain_softmax_gradient(grad: Tensor, result: Tensor, dim: int, log: bool) -> Tensor:
    wide = torch.promote_types(result.dtype, torch.float32)
    grad, value = grad.to(wide), result.to(wide)
    if log:
        return (grad - value.exp() * grad.sum(dim, keepdim=True)).to(result.dtype)
    return (value * (grad - (grad * value).sum(dim, keepdim=True))).to(result.dtype)


@part(plain=_plain_softmax_gradient)
def _softmax_gradient() -> Callable[[Tensor, Tensor, int, bool], Tensor]:
    def gradient(grad: Tensor, result: Tensor, dim: int, log: bool) -> Tensor:
        backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
        return backward(grad, result, dim, result.dtype)

    x = _ones(3).cumsum(0)
    for log in (False, True):
        expect(gradient(x, x / 6, 0, log).allclose(_plain_softmax_gradient(x, x / 6, 0, log)), "gives the gradient")
    return gradient


@part(plain=lambda device: torch.cuda.current_stream(device).cuda_stream, needs_gpu=True)
def _current_stream() -> Callable[[int], int]:
    raw, device = torch._C._cuda_getCurrentRawStream, torch.cuda.current_device()
    expect(raw(device) == torch.cuda.current_stream(device).cuda_stream, "gives the current stream")
    return raw


@part(plain=None, needs_gpu=True)
def _empty_on_current_gpu() -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Inductor's own allocation."""
    empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    made = empty((0, 2), (1, 3), torch.half)
    expect((made.shape, made.stride(), made.dtype, made.is_cuda) == ((0, 2), (1, 3), torch.half, True), "allocates")
    return empty


@part(plain=lambda cycles: None, only_for_speed=False, needs_gpu=True)
def _hold_gpu() -> Callable[[int], None]:
    """Without it, a GPU's times include the host's wherever that is slower."""
    return torch.cuda._sleep


def _plain_scaled_product(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype, fast: bool
) -> Tensor:
    kinds = torch.nn.functional.ScalingType
    kind = kinds.TensorWise if b_scales.numel() == 1 else kinds.RowWise
    return torch.nn.functional.scaled_mm(a, b, a_scales, kind, b_scales, kind, output_dtype=dtype, use_fast_accum=fast)


@part(plain=_plain_scaled_product)
def _scaled_product() -> Callable[..., Tensor]:
    """Of two FP8 matrices. The public function spends more of the host's time on its arguments."""
    product = torch._scaled_mm
    expect("use_fast_accum" in str(torch.ops.aten._scaled_mm.default._schema), "has its options")
    return lambda a, b, a_scales, b_scales, dtype, fast: product(
        a, b, a_scales, b_scales, out_dtype=dtype, use_fast_accum=fast
    )


@part(plain=None)
def _hide_from_dynamo() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`outside_compiled_code` at no cost to a call, for a function that only C++ calls. It marks the code."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)  # itself, and its callees

    def hide(function: Callable[..., Any]) -> Callable[..., Any]:
        frames.set_code_exec_strategy(function.__code__, skip)
        return function

    expect(hide(lambda: 1)() == 1, "marks a function")
    return hide


def outside_compiled_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.disable, which would import torch._dynamo, from the time that something else has."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
