"""What the contract tests leave out of ops.experts: routing at its edges, sizes with many tiles, and bad arguments."""

import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid import ops
from hybrid.core.samples import Make
from tests.accuracy import widened

BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])


def layer(device, tokens=10, hidden=16, width=8, count=4, choices=2, dtype=torch.float32):
    make = Make(device, dtype)
    stacks = (make(count, 2 * width, hidden) - 0.5) / hidden**0.5, (make(count, hidden, width) - 0.5) / width**0.5
    weights, indices = make(tokens, count).float().softmax(1).topk(choices)
    return [make(tokens, hidden), *stacks, indices, weights.to(dtype)]


def by_token(x, gate_up, down, indices, weights):
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[indices], x).chunk(2, -1)
    return torch.einsum("tkoi,tki,tk->to", down[indices], F.silu(gate) * up, weights)


def step(function, args, backend="torch", **options):
    args = [each.detach().requires_grad_(each.is_floating_point()) for each in args]
    with hybrid.use(backend):
        out = function(*args, **options)
    incoming = Make(out.device, torch.bfloat16, seed=1)(*out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, [each for each in args if each.requires_grad], incoming)]


@BACKENDS
@pytest.mark.parametrize("routing", ["mixed", "one expert", "the last expert", "the same twice"])
def test_matches_a_plain_sum_over_each_tokens_experts(device, backend, routing):
    args = layer(device, tokens=70)
    same = {"one expert": 0, "the last expert": 3, "the same twice": args[3][:, :1]}
    args[3] = args[3] * 0 + same[routing] if routing in same else args[3]
    got = step(ops.experts, args, backend)
    torch.testing.assert_close(got, step(by_token, args), rtol=1e-4, atol=1e-4)
    unused = [expert for expert in range(4) if not (args[3] == expert).any()]
    assert not got[2][unused].any() and not got[3][unused].any()


@BACKENDS
@pytest.mark.parametrize("index", [-1, 4, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_gives_its_token_nan_and_no_other(device, backend, index):
    args = layer(device)
    expected = step(ops.experts, args, backend)[0]
    args[3][6, 1] = index
    out, by_x, by_gate_up, by_down, by_weights = step(ops.experts, args, backend)
    others = torch.arange(10, device=device) != 6
    assert out[6].isnan().all() and by_weights[6, 1].isnan()
    torch.testing.assert_close(out[others], expected[others])
    assert all(each.isfinite().all() for each in (by_x[others], by_gate_up, by_down))


@BACKENDS
def test_an_ignored_index_adds_nothing_whatever_its_weight(device, backend):
    x, gate_up, down, indices, weights = layer(device)
    ignored = torch.rand(indices.shape, device=device) < 0.4
    args = x, gate_up, down, indices.masked_fill(ignored, 4), weights.masked_fill(ignored, torch.nan)
    expected = step(by_token, [x, gate_up, down, indices, weights * ~ignored])
    expected[-1] *= ~ignored
    torch.testing.assert_close(step(ops.experts, args, backend, ignore_index=4), expected)


def test_one_token_without_a_batch_dimension_and_no_choice_at_all(device):
    x, gate_up, down, indices, weights = layer(device)
    with hybrid.use("triton"):
        alone = ops.experts(x[3], gate_up, down, indices[3], weights[3])
    torch.testing.assert_close(alone, by_token(x, gate_up, down, indices, weights)[3])
    assert not any(
        each.any() for each in step(ops.experts, [x, gate_up, down, indices[:, :0], weights[:, :0]], "triton")
    )


def test_transposed_stacks_get_gradients_in_their_own_layout(device):
    args = layer(device)
    args[1:3] = [each.mT.contiguous().mT for each in args[1:3]]
    assert [each.stride() for each in step(ops.experts, args, "triton")[2:4]] == [each.stride() for each in args[1:3]]


def test_keeps_only_the_first_product_and_the_routing(device):
    args, kept = [each.requires_grad_(each.is_floating_point()) for each in layer(device)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x), hybrid.use("triton"):
        ops.experts(*args)
    new = [each for each in kept if each.data_ptr() not in map(torch.Tensor.data_ptr, args)]
    assert [each.shape for each in new if each.is_floating_point()] == [(20, 16)]


def test_frozen_experts_cost_no_weight_gradient(device):
    x, *others = layer(device)
    with hybrid.use("triton"), hybrid.record() as calls:
        ops.experts(x.requires_grad_(), *others).sum().backward()
    assert calls.backends["grouped_product"] == {"triton": 4} and not calls["grouped_outer"]


def test_compiles_without_a_kernel_too():
    args = layer("cpu")
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: ops.experts(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, args, "auto"), step(by_token, args))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (3001, 2048, 768, 128, 8)),
        (torch.bfloat16, (5, 2880, 1440, 32, 4)),
        (torch.float16, (1500, 1160, 1224, 3, 2)),
        (torch.float32, (700, 520, 264, 7, 2)),
    ],
)
def test_real_sizes_are_as_accurate_as_torch_and_repeat_their_bits(device, dtype, sizes):
    args = layer(device, *sizes, dtype)
    got, theirs, exact = step(ops.experts, args, "triton"), step(ops.experts, args), step(ops.experts, widened(args))
    for ours, by_torch, wide in zip(got, theirs, exact, strict=True):
        assert (ours - wide).norm() <= 2 * (by_torch - wide).norm()
    assert all(map(torch.equal, got, step(ops.experts, args, "triton")))


@pytest.mark.gpu
def test_more_than_2_to_the_31_values_in_the_rows(device):
    x, gate_up, down, indices, weights = layer(device, 1 << 17, 2304, 16, 8, 8, torch.bfloat16)
    few = [x[-64:], gate_up, down, indices[-64:], weights[-64:]]
    with hybrid.use("triton"):
        torch.testing.assert_close(ops.experts(x, gate_up, down, indices, weights)[-64:], ops.experts(*few))


@BACKENDS
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", lambda x: x.long(), RuntimeError),
        ("gate_up_weight", lambda x: x[:, 1:], RuntimeError),
        ("gate_up_weight", lambda x: x.double(), RuntimeError),
        ("down_weight", lambda x: x.mT, RuntimeError),
        ("indices", lambda x: x.float(), RuntimeError),
        ("indices", lambda x: x[1:], RuntimeError),
        ("weights", lambda x: x[:, :1], RuntimeError),
        ("activation", lambda x: "relu", ValueError),
        ("limit", lambda x: -1.0, ValueError),
        ("ignore_index", lambda x: 1.5, TypeError),
    ],
)
def test_a_bad_argument_is_named(device, backend, name, change, error):
    arguments = dict(zip(ops.experts.parameters, layer(device), strict=False))
    with hybrid.use(backend), pytest.raises(error, match=f"^{name} must"):
        ops.experts(**{**arguments, name: change(arguments.get(name))})
