import importlib
import math

import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error
from tests.accuracy import assert_accurate, widened

CHUNKING = vars(importlib.import_module("hybrid.ops.losses.driver"))


@pytest.fixture(autouse=True)
def triton():
    with hybrid.use("triton"):
        yield


def with_gradients(function, tensors, *args, scale=1.0, **kwargs):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    loss = function(*leaves, *args, **kwargs)
    return [loss, *torch.autograd.grad((loss * scale).sum(), leaves)]


def check(op, tensors, *args, **kwargs):
    exact = with_gradients(
        op.reference, widened(tensors), *args, **dict(zip(kwargs, widened(list(kwargs.values())), strict=True))
    )
    got, by_torch = (with_gradients(function, tensors, *args, **kwargs) for function in (op, op.reference))
    for triple in zip(got, by_torch, exact, strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0.0)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_target_ignored(reduction, expected, smoothing, device):
    make, target = Make(device), torch.full((5,), -100, device=device)
    for op, tensors in ((ops.cross_entropy, [make(5, 9)]), (ops.linear_cross_entropy, [make(5, 4), make(9, 4)])):
        loss, *gradients = with_gradients(op, tensors, target, reduction=reduction, label_smoothing=smoothing)
        assert loss.item() == pytest.approx(expected, nan_ok=True) and not any(each.any() for each in gradients)


def test_logits_that_another_node_saved_are_not_overwritten(device):
    make = Make(device)
    x, target = make(6, 40), make.integers(40, 6)
    got = with_gradients(lambda x: ops.cross_entropy(x.softmax(-1), target), [x])
    torch.testing.assert_close(got, with_gradients(lambda x: F.cross_entropy(x.softmax(-1), target), [x]))


def test_a_wide_row_of_minus_infinity_with_one_finite_value(device):
    x = torch.full((1, 100_000), -math.inf, device=device)
    x[0, 90_000] = 3
    loss, gradient = with_gradients(ops.cross_entropy, [x], torch.tensor([90_000], device=device))
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("label", [9, -1, 2**32 + 1])
def test_a_label_out_of_range_gives_nan_in_its_row_alone(label, device):
    make, target = Make(device), torch.tensor([1, label], device=device)
    loss, gradient = with_gradients(ops.cross_entropy, [make(2, 9)], target, weight=make(9), reduction="none")
    assert loss.isnan().tolist() == [False, True] and gradient[0].isfinite().all() and gradient[1].isnan().all()
    assert ops.linear_cross_entropy(make(2, 4), make(9, 4), target).isnan()


def test_large_logits_and_other_options(device):
    make = Make(device)
    check(ops.cross_entropy, [make(8, 300) + 1e4], make.integers(300, 8), label_smoothing=0.3)
    check(ops.cross_entropy, [make(40, 5)], make.integers(5, 40).byte(), ignore_index=2)
    check(ops.cross_entropy, [make(8, 70).bfloat16()], make.integers(70, 8), dtype=torch.float32, weight=make(70).abs())
    check(ops.cross_entropy, [make(4, 1)], make.integers(1, 4))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"target": torch.zeros(3).long()}, ValueError),
        ({"target": torch.zeros(4).int()}, RuntimeError),
        ({"weight": torch.ones(3)}, RuntimeError),
        ({"reduction": "average"}, ValueError),
        ({"label_smoothing": 1.5}, RuntimeError),
    ],
)
def test_bad_arguments_raise_as_in_torch(change, error, device):
    arguments = {"input": torch.ones(4, 5), "target": torch.zeros(4).long(), **change}
    with pytest.raises(error):
        F.cross_entropy(**arguments)
    with pytest.raises(error) as caught:
        ops.cross_entropy(
            **{key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}
        )
    assert caught.type is error


def test_probabilities_as_targets_go_to_torch(device):
    x, target = torch.randn(4, 5, device=device), torch.rand(4, 5, device=device)
    with hybrid.use("auto"):
        torch.testing.assert_close(ops.cross_entropy(x, target), F.cross_entropy(x, target))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_linear_with_every_option_in_several_chunks(reduction, dtype, device, monkeypatch):
    monkeypatch.setitem(CHUNKING, "FEWEST_TOKENS", 1)
    make = Make(device, dtype)
    target, weight = make.integers(77, 300), make(77).abs() / 8

    def function(op):
        return lambda x, matrix, bias: op(
            x,
            matrix,
            target,
            linear_bias=bias,
            weight=weight.to(x.dtype),
            reduction=reduction,
            ignore_index=3,
            label_smoothing=0.1,
        )

    tensors, op = [make(300, 16), make(77, 16) / 4, make(77)], ops.linear_cross_entropy
    got, by_torch = (with_gradients(function(each), tensors, scale=0.3) for each in (op, op.reference))
    for triple in zip(got, by_torch, with_gradients(function(op.reference), widened(tensors), scale=0.3), strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("chunks", [4, 5, 32])
def test_the_weight_gradient_stays_accurate_however_many_chunks(chunks, device, monkeypatch):
    monkeypatch.setitem(CHUNKING, "CHEAP_ELEMENTS", 0)
    monkeypatch.setitem(CHUNKING, "CHUNK_BYTES", 16 * 64 * 2)
    make, op = Make(device, torch.bfloat16), ops.linear_cross_entropy
    tensors, target = [make(16 * chunks, 32), make(64, 32) / 6], make.integers(64, 16 * chunks)
    exact = with_gradients(op.reference, widened(tensors), target)[2]
    ours, whole = (with_gradients(function, tensors, target)[2] for function in (op, op.reference))
    assert (ours - exact).norm() <= 2 * (whole - exact).norm()


def test_an_odd_vocabulary_reads_no_unwritten_memory(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *size, **options: x.new_zeros(*size, **options) / 0)
    make = Make(device, torch.bfloat16)
    found = with_gradients(ops.linear_cross_entropy, [make(128, 16), make(77, 16)], make.integers(77, 128))
    assert all(each.isfinite().all() for each in found)


def test_a_second_backward_pass_and_a_frozen_layer(device):
    make = Make(device)
    x, matrix, target = make(19, 8).requires_grad_(), make(20, 8), make.integers(20, 19)
    loss = ops.linear_cross_entropy(x, matrix, target)
    first, second = (torch.autograd.grad(3 * loss, x, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(3 * F.cross_entropy(x @ matrix.t(), target), x)[0])


def test_one_tensor_as_input_and_layer_gets_both_gradients_when_compiled(device):
    make = Make(device)
    x, target = make(16, 8) / 3, make.integers(16, 16)
    compiled = torch.compile(lambda x: ops.linear_cross_entropy(x, x, target), fullgraph=True, backend="aot_eager")
    expected = with_gradients(lambda x: F.cross_entropy(x @ x.t(), target), [x])
    torch.testing.assert_close(with_gradients(compiled, [x]), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_vectorized_jacobian(reduction, device):
    make, op = Make(device), ops.linear_cross_entropy
    tensors, target = (make(16, 4), make(9, 4)), make.integers(9, 16)

    def jacobian(function):
        return torch.autograd.functional.jacobian(
            lambda *tensors: function(*tensors, target, reduction=reduction), tensors, vectorize=True
        )

    torch.testing.assert_close(jacobian(op), jacobian(op.reference))


def test_no_tokens(device):
    make = Make(device)
    loss, _, gradient = with_gradients(ops.linear_cross_entropy, [make(0, 4), make(9, 4)], make.integers(9, 0))
    assert loss.isnan() and not gradient.any()


@pytest.mark.gpu
def test_float16_gradients_survive_under_a_loss_scale(device):
    make, op = Make(device, torch.float16), ops.linear_cross_entropy
    tensors, target = [make(4096, 64), make(8000, 64) / 16], make.integers(8000, 4096)
    got = with_gradients(op, tensors, target, scale=2.0**15, dtype=torch.float32)
    exact = with_gradients(op.reference, widened(tensors), target, scale=2.0**15)
    assert all(relative_error(*pair) < 2 * torch.finfo(torch.float16).eps for pair in zip(got, exact, strict=True))


@pytest.mark.gpu
def test_a_replayed_graph_sees_new_labels(device):
    make, graph = Make(device), torch.cuda.CUDAGraph()
    x, matrix, target = make(64, 32), make(500, 32), make.integers(500, 64)
    logits = x @ matrix.t()
    with torch.cuda.graph(graph):
        losses = ops.cross_entropy(logits, target), ops.linear_cross_entropy(x, matrix, target)
    target.copy_(make.integers(500, 64))[:20] = -100
    graph.replay()
    torch.testing.assert_close(losses, (F.cross_entropy(logits, target),) * 2)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"logit_scale": -0.25}),
        (torch.float32, {"logit_scale": 2, "softcap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1}),
        (torch.float64, {"softcap": 30.0, "reduction": "none"}),
        (torch.bfloat16, {"logit_scale": 2.0, "softcap": 3.0, "dtype": torch.float32}),
        (torch.float16, {"softcap": 3.0, "z_loss": 0.01, "reduction": "sum"}),
    ],
    ids=str,
)
def test_linear_with_a_scale_a_cap_and_a_z_loss(dtype, options, device):
    make = Make(device, dtype)
    target = make.integers(77, 20)
    target[::3] = -100
    with hybrid.record() as calls:
        check(ops.linear_cross_entropy, [make(20, 16), make(77, 16) / 4], target, **options)
    assert calls.backends["cross_entropy_backward"] == {"triton": 1}


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_scale_comes_before_the_cap_and_the_z_loss_is_weighed_as_its_token(backend, device):
    make = Make(device, torch.float64)
    tensors, target, weight = [make(20, 8), make(9, 8)], make.integers(9, 20), make(9).abs()

    def by_hand(x, matrix):
        logits, shares = 3 * torch.tanh(0.5 * x @ matrix.t() / 3), weight[target] * (target != 2)
        losses = F.cross_entropy(logits, target, reduction="none") + 0.1 * logits.logsumexp(1) ** 2
        return (shares * losses).sum() / shares.sum()

    def ours(*tensors):
        options = {"logit_scale": 0.5, "softcap": 3.0, "z_loss": 0.1, "weight": weight, "ignore_index": 2}
        return ops.linear_cross_entropy(*tensors, target, **options)

    with hybrid.use(backend):
        torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(by_hand, tensors))
        torch.testing.assert_close(
            *(torch.autograd.functional.hvp(f, (*tensors,), (*tensors,)) for f in (ours, by_hand))
        )
