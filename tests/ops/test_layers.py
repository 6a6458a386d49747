"""The norms, the GLUs and rope, beyond their samples."""

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid.core.samples import Make
from tests.accuracy import assert_accurate, widened
from tests.ops.contract import assert_same_bits, gradients_of, results


@pytest.fixture(autouse=True)
def triton():
    with hybrid.use("triton"):
        yield


def everything(op, run, args):
    args = op.bind(*(value.detach().requires_grad_() if torch.is_tensor(value) else value for value in args))
    outputs = results(op, run, args)
    return outputs + gradients_of(outputs, args)


def check(op, *args):
    got, by_torch = everything(op, op.call, args), everything(op, op.call_reference, args)
    for triple in zip(got, by_torch, everything(op, op.call_reference, widened(args)), strict=True):
        assert_accurate(*triple)
    assert_same_bits(everything(op, op.call, args), got)


def test_an_incoming_gradient_that_is_shared_stays_unchanged(device):
    make = Make(device)
    a, b, g = make(4, 64).requires_grad_(), make(4, 64).requires_grad_(), make(4, 64)
    before = g.clone()
    (ops.rms_norm(a, (64,), make(64)) + b).backward(g)
    assert torch.equal(g, before) and torch.equal(b.grad, before)


def test_mixed_dtypes(device):
    make, wide = Make(device, torch.bfloat16), Make(device)
    check(ops.add_rms_norm, make(9, 96), wide(9, 96), (96,), wide(96), 1e-6)
    check(ops.layer_norm, make(9, 96), 96, None, wide(96))
    check(ops.swiglu, make(9, 96), make(9, 96).half())


def test_the_default_eps_is_torchs(device):
    x = torch.full((2, 8), 1e-3, device=device, dtype=torch.bfloat16)
    assert torch.equal(ops.rms_norm(x, (8,)), torch.rms_norm(x, (8,)))


@pytest.mark.parametrize("width", [300, 40001])
def test_layer_norm_far_from_zero(width, device):
    make = Make(device)
    check(ops.layer_norm, make(3, width) + 1000, (width,), make(width), make(width))


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm], ids=lambda op: op.name)
def test_bad_shapes_raise_torchs_errors(op, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        op(x, (4,))
    with pytest.raises(RuntimeError, match="weight"):
        op(x, (8,), x[0, :4])


def test_rope_keeps_the_layout_and_names_a_bad_argument(device):
    make = Make(device)
    q, k, cos = make(2, 6, 4, 8).transpose(1, 2), make(2, 2, 6, 8), make(1, 6, 8)
    assert [out.stride() for out in ops.rope(q, k, cos, cos)] == [q.stride(), k.stride()]
    with pytest.raises(ValueError, match="sin must be"):
        ops.rope(q, k, cos, cos[..., :4])


def test_rope_is_transformers(device):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    args = next(ops.rope.samples(Make(device)))
    torch.testing.assert_close(ops.rope(*args), llama.apply_rotary_pos_emb(*args))


@pytest.mark.parametrize(("family", "width", "interleaved"), [("gpt_neox", 4, False), ("cohere", 12, True)])
def test_partial_and_interleaved_rope_are_transformers(device, family, width, interleaved):
    module, make = pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), Make(device)
    args = make(2, 4, 5, 12), make(2, 2, 5, 12), make(2, 5, width), make(2, 5, width)
    torch.testing.assert_close(ops.rope(*args, interleaved=interleaved), module.apply_rotary_pos_emb(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [4096, 10001])
def test_layer_norm_of_wide_rows_with_small_and_large_means(width, dtype, device):
    """Its gradient takes a shortcut up to a mean of 0.38 deviations in float32, and of 3 in 16 bits."""
    make = Make(device, dtype)
    for means in ([0, 0.3, -0.35], [0.45, 2.8, -2.9], [0, 3.2, 500]):
        x = make(9, width) + torch.tensor(means * 3, dtype=dtype, device=device)[:, None]
        check(ops.layer_norm, x, (width,), make(width), make(width))


def test_layer_norm_of_one_element_has_a_gradient_of_exactly_0(device):
    make = Make(device)
    x = make(50, 1).requires_grad_()
    assert not torch.autograd.grad(ops.layer_norm(x, (1,), make(1), make(1)), x, make(50, 1))[0].any()


def test_an_offset_keeps_the_digits_of_a_small_weight(device):
    x, weight = Make(device)(3, 8), torch.full((8,), 2.0**-10, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(ops.rms_norm(x, [8], weight, offset=1), ops.rms_norm(x, [8]) * (1 + 2.0**-10))
    with pytest.raises(ValueError, match="there is none"):
        ops.rms_norm(x, [8], offset=1)


def test_a_joined_glu_needs_two_halves(device):
    x = Make(device)(3, 8)
    torch.testing.assert_close(ops.swiglu(x), ops.swiglu(*x.chunk(2, 1)))
    with pytest.raises(ValueError, match="two halves"):
        ops.geglu(x[:, :7])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(9001, 1023), (3001, 4096), (700, 8191), (300, 50257), (70, 262143)])
def test_enough_rows_that_programs_loop_and_wait(rows, width, device):
    make = Make(device, torch.bfloat16)
    x, weight = make(rows, width), make(width)
    check(ops.layer_norm, x, (width,), weight, make(width))
    check(ops.add_rms_norm, x, make(rows, width), (width,), weight, 1e-6)
    check(ops.softmax, x, 1)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device):
    make = Make(device, torch.bfloat16)
    x, weight, target = make(524289, 4096).requires_grad_(), make(4096), make.integers(4096, 524289)
    angles = make(1, 1, 128)
    for op, rest in [
        (ops.rms_norm, lambda x: (x, (4096,), weight.to(x.dtype), 1e-6)),
        (ops.layer_norm, lambda x: (x, (4096,), weight.to(x.dtype))),
        (ops.swiglu, lambda x: (x, x.detach())),
        (ops.cross_entropy, lambda x: (x, target[-len(x) :], None, None, -100, None, "none")),
        (ops.rope, lambda x: (x.view(-1, 32, 1, 128), x.view(-1, 32, 1, 128)[:, :1], angles, angles)),
    ]:
        found = []
        for run, rows in ((op.call, x), (op.call_reference, x[-1:]), (op.call_reference, x[-1:].double())):
            out = results(op, run, op.bind(*rest(rows)))[0]
            found.append([out[-1:].detach().clone(), torch.autograd.grad(out, rows, out.detach())[0][-1:].clone()])
        for triple in zip(*found, strict=True):
            assert_accurate(*triple)
