"""flat_attention against torch's attention under a dense mask."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hybrid
from hybrid.ops.attention.declarations import flat_attention, flat_attention_backward
from hybrid.ops.attention.spans import spans_of
from tests.accuracy import assert_accurate


def layout(lengths, window, holes):
    place = np.concatenate([np.arange(length) for length in lengths])
    sample, visible = np.cumsum(place == 0), np.random.default_rng(0).random(len(place)) >= holes
    behind = np.subtract.outer(place, place)
    mask = (sample[:, None] == sample) & visible & (behind >= 0) & (behind < (window or len(place)))
    return torch.from_numpy(spans_of(sample, place, visible, window)), torch.from_numpy(mask)


def ours(q, k, v, grad, spans, softcap=None):
    with hybrid.use("triton"):
        out, totals = flat_attention(q, k, v, spans, 0.2, softcap)
        return out, *flat_attention_backward(q, k, v, spans, out, totals, grad, 0.2, softcap)


def by_torch(q, k, v, grad, mask):
    inputs = [each.clone().requires_grad_() for each in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        heads = [each.transpose(0, 1) for each in inputs]
        out = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=0.2, enable_gqa=True).transpose(0, 1)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def inputs(device, tokens, dim, dtype):
    return [torch.randn(tokens, heads, dim, device=device).to(dtype) for heads in (2, 1, 1, 2)]


@pytest.mark.parametrize(
    ("lengths", "window", "holes"),
    [([384], None, 0), ([1, 290, 2, 91], 200, 0), ([300, 84], None, 0.01), ([70], 1, 0.3)],
)
@pytest.mark.parametrize("dim", [64, *(pytest.param(dim, marks=pytest.mark.gpu) for dim in (96, 128, 256))])
def test_samples_windows_and_holes(device, lengths, window, holes, dim):
    spans, mask = (each.to(device) for each in layout(lengths, window, holes))
    tensors = inputs(device, sum(lengths), dim, torch.bfloat16)

    def reference(q, k, v, grad):
        out, totals = flat_attention.reference(q, k, v, spans, 0.2)
        return out, *flat_attention_backward.reference(q, k, v, spans, out, totals, grad, 0.2)

    wide = [each.double() for each in tensors]
    torch.testing.assert_close(reference(*wide), exact := by_torch(*wide, mask))
    for triple in list(zip(ours(*tensors, spans), reference(*tensors), exact, strict=True))[:: 3 if window == 1 else 1]:
        assert_accurate(*triple)  # with one key, the gradients by q and k are exactly zero


@pytest.mark.parametrize(
    ("dim", "softcap"), [(64, 2.0), *(pytest.param(dim, 50.0, marks=pytest.mark.gpu) for dim in (128, 256))]
)
def test_a_soft_cap(device, dim, softcap):
    spans, mask = (each.to(device) for each in layout([200, 56], None, 0))
    *tensors, grad = inputs(device, 256, dim, torch.bfloat16)
    tensors[0] *= softcap / 2

    def by_autograd(dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in tensors]
        q, k, v = (each.transpose(0, 1) for each in leaves)
        scores = (q @ k.mT * 0.2 / softcap).tanh() * softcap
        out = (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(0, 1)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(dtype))

    found = ours(*tensors, grad, spans, softcap), by_autograd(torch.bfloat16), by_autograd(torch.float64)
    for triple in zip(*found, strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
def test_a_bad_value_shows_in_every_gradient_that_depends_on_it_and_in_no_other_block(device, special):
    spans, tensors = layout([128, 128], None, 0)[0].to(device), inputs(device, 256, 64, torch.bfloat16)
    tensors[0][40, 0] = special
    out, for_q, for_k, for_v = found = ours(*tensors, spans)
    assert all(each.isnan().all() for each in (out[40, 0], for_q[40, 0], for_k[:41], for_v[:41]))
    assert all(each[128:].isfinite().all() for each in found)


def test_spans_of_garbage_stay_in_bounds(device):
    spans = torch.randint(-(2**30), 2**30, (5, 128), dtype=torch.int32, device=device)
    good, tensors = layout([128], None, 0)[0].to(device), inputs(device, 128, 64, torch.bfloat16)
    before = ours(*tensors, good)
    ours(*tensors, spans)
    torch.testing.assert_close(ours(*tensors, good), before, rtol=0, atol=0)
