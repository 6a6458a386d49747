"""linear_log_probs and linear_kl_div, and the skipping of ignored tokens."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.ops.losses import driver
from hybrid.runtime.tensors import tensors_in
from tests.accuracy import assert_accurate, widened
from tests.ops.contract import assert_same_bits, gradients_of

BEND = {"logit_scale": 1.5, "softcap": 4.0, "temperature": 0.7}


@pytest.fixture(autouse=True)
def triton():
    with hybrid.use("triton"):
        yield


def with_gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = list(tensors_in([function(*leaves)]))
    return outputs + gradients_of(outputs, leaves)


def check(op, call, tensors):
    """`call(op, *tensors)` is as accurate as the reference."""
    with hybrid.record() as calls:
        got = with_gradients(lambda *leaves: call(op, *leaves), tensors)
    assert calls.backends[op.name] == {"triton": 1}
    others = (with_gradients(lambda *leaves: call(op.reference, *leaves), each) for each in (tensors, widened(tensors)))
    for triple in zip(got, *others, strict=True):
        assert_accurate(*triple)


def head(make, tokens, hidden, classes):
    return [make(tokens, hidden) - 0.5, make(classes, hidden) / math.sqrt(hidden), make(classes)]


def labels(make, tokens, classes):
    target = make.integers(classes, tokens)
    target[1::3] = -100
    return target


class Products(TorchFunctionMode):
    """The rows of each product that gives logits."""

    def __init__(self, classes):
        super().__init__()
        self.classes, self.rows = classes, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if function in (torch.mm, F.linear) and out.shape[-1] == self.classes:
            self.rows.append(len(out))
        return out


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_log_probs_entropy_and_metrics_follow_their_definitions(backend, device):
    make = Make(device, torch.float64)
    tensors, target = head(make, 6, 8, 11), labels(make, 6, 11).view(2, 3)
    target[0, 0] = F.linear(*tensors)[0].argmax()

    def ours(x, matrix, bias):
        return ops.linear_log_probs(
            x.view(2, 3, 8), matrix, target, linear_bias=bias, entropy=True, metrics=True, **BEND
        )

    def by_hand(x, matrix, bias):
        logits = 4 * torch.tanh(1.5 * F.linear(x.view(2, 3, 8), matrix, bias) / 4) / 0.7
        policy, real = torch.distributions.Categorical(logits=logits), target != -100
        found = policy.log_prob(target * real), policy.entropy(), logits.detach().mean(-1), logits.argmax(-1) == target
        return [each * real for each in found]

    with hybrid.use(backend):
        torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(by_hand, tensors))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("beta", "reduction"), [(0, "batchmean"), (0.3, "none"), (1, "sum")])
def test_a_divergence_follows_its_definition_and_trains_only_the_student(beta, reduction, backend, device):
    make = Make(device, torch.float64)
    tensors = head(make, 6, 8, 11) + head(make, 6, 5, 11)

    def ours(x, matrix, bias, y, other, other_bias):
        teacher = {"teacher_bias": other_bias, "teacher_logit_scale": 2.0, "teacher_softcap": 3.0}
        options = {"beta": beta, "reduction": reduction, "entropy": True, **teacher, **BEND}
        return ops.linear_kl_div(x, matrix, y, other, linear_bias=bias, **options)

    def by_hand(*layers):
        p = (4 * torch.tanh(1.5 * F.linear(*layers[:3]) / 4) / 0.7).softmax(1)
        q = (3 * torch.tanh(2 * F.linear(*layers[3:]) / 3) / 0.7).softmax(1).detach()
        m = beta * q + (1 - beta) * p
        forward, reverse = q * (q / p).log(), p * (p / q).log()
        each = {0: forward, 1: reverse}.get(beta, beta * q * (q / m).log() + (1 - beta) * p * (p / m).log()).sum(1)
        return {"batchmean": each.mean(), "sum": each.sum(), "none": each}[reduction], -(p * p.log()).sum(1).detach()

    with hybrid.use(backend):
        torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(by_hand, tensors))


@pytest.mark.parametrize(
    ("dtype", "tokens", "classes"),
    [(torch.float32, 3, 9001), (torch.bfloat16, 21, 77), (torch.float16, 21, 40)],
    ids=str,
)
def test_log_probs_are_accurate_in_several_chunks(dtype, tokens, classes, device):
    make = Make(device, dtype)
    target, most = labels(make, tokens, classes), (tokens + 3) // 3 * classes * dtype.itemsize

    def call(op, x, matrix, bias):
        return op(x, matrix, target, linear_bias=bias, entropy=True, metrics=True, max_logit_bytes=most, **BEND)

    check(ops.linear_log_probs, call, head(make, tokens, 16, classes))


@pytest.mark.parametrize(
    ("dtype", "beta", "tokens", "classes"),
    [
        (torch.float32, 0, 3, 9001),
        (torch.float32, 0.5, 3, 9001),
        (torch.float32, 1, 3, 9001),
        (torch.bfloat16, 0.5, 21, 77),
        (torch.float16, 1, 21, 40),
    ],
    ids=str,
)
def test_a_divergence_is_accurate_in_several_chunks(dtype, beta, tokens, classes, device, monkeypatch):
    monkeypatch.setattr(driver, "FEWEST_TOKENS", 4)
    monkeypatch.setattr(driver, "CHUNK_BYTES", 13 * classes * dtype.itemsize)
    make = Make(device, dtype)

    def call(op, x, matrix, bias, y, other):
        reduction = "batchmean" if dtype == torch.bfloat16 else "none"
        return op(x, matrix, y, other, linear_bias=bias, beta=beta, reduction=reduction, entropy=True, **BEND)

    check(ops.linear_kl_div, call, head(make, tokens, 16, classes) + head(make, tokens, 8, classes)[:2])


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("beta", [None, 0, 0.5, 1])
def test_classes_that_a_bias_rules_out_count_for_nothing(beta, backend, device):
    make = Make(device)
    x, matrix, y, target = make(4, 8), make(40, 8) / 3, make(4, 8), make.integers(10, 4)
    bias = torch.tensor([0.0] * 10 + [-math.inf] * 30, device=device)

    def loss(x, classes):
        layer, options = matrix[:classes], {"linear_bias": bias[:classes], "entropy": True}
        if beta is None:
            return ops.linear_log_probs(x, layer, target, **options)
        return ops.linear_kl_div(x, layer, y, layer, teacher_bias=bias[:classes], beta=beta, **options)

    with hybrid.use(backend):
        torch.testing.assert_close(*(with_gradients(lambda x, n=n: loss(x, n), [x]) for n in (40, 10)))


def test_a_class_that_only_the_student_rules_out_makes_the_forward_divergence_infinite(device):
    make, bias = Make(device), torch.tensor([0, -math.inf, 0], device=device)
    tensors = make(2, 4), make(3, 4), make(2, 4), make(3, 4)
    assert ops.linear_kl_div(*tensors, linear_bias=bias) == math.inf
    assert ops.linear_kl_div(*tensors, linear_bias=bias, beta=1).isfinite()


def test_large_logits_cost_entropy_and_divergence_no_digits(device):
    make, identity = Make(device), torch.eye(70, device=device)
    logits, other, target = make(4, 70) + 1e4, make(4, 70) - 1e4, make.integers(70, 4)
    check(ops.linear_log_probs, lambda op, x, matrix: op(x, matrix, target, entropy=True)[1], [logits, identity])
    check(
        ops.linear_kl_div, lambda op, x, y: op(x, identity.to(x), y, identity.to(x), reduction="none"), [logits, other]
    )


def test_a_teacher_may_have_another_dtype_or_be_the_student(device):
    make = Make(device, torch.bfloat16)
    x, matrix, _ = head(make, 4, 8, 20)
    y, other = make(4, 8).float(), make(20, 8).float()
    check(ops.linear_kl_div, lambda op, x, matrix: op(x, matrix, y, other), [x, matrix])
    assert not any(each.any() for each in with_gradients(lambda x: ops.linear_kl_div(x, matrix, x, matrix), [x]))


def test_the_first_of_equal_logits_is_the_top_one(device):
    logits, target = torch.tensor([[0.0, 2, 2]] * 3, device=device), torch.arange(3, device=device)
    *_, is_top1 = ops.linear_log_probs(logits, torch.eye(3, device=device), target, metrics=True)
    assert is_top1.tolist() == [False, True, False]


@pytest.mark.parametrize("label", [9, -1, 2**32 + 1])
def test_a_label_out_of_range_gives_nan_in_its_row_alone(label, device):
    make, target = Make(device), torch.tensor([1, label], device=device)
    matrix = make(9, 4)
    log_probs, gradient = with_gradients(lambda x: ops.linear_log_probs(x, matrix, target), [make(2, 4)])
    assert log_probs.isnan().tolist() == [False, True] and gradient[0].isfinite().all() and gradient[1].isnan().all()


def test_the_backward_pass_reuses_one_chunk_of_logits_once(device, monkeypatch):
    make, projected, project = Make(device), [], driver.project
    monkeypatch.setattr(driver, "project", lambda x, *rest: projected.append(len(x)) or project(x, *rest))
    (x, matrix, _), target = head(make, 10, 8, 20), make.integers(20, 10)
    log_probs = ops.linear_log_probs(x.requires_grad_(), matrix.requires_grad_(), target, max_logit_bytes=4 * 20 * 4)
    log_probs[0] = 0  # as trainers mask their results
    first, second = (torch.autograd.grad(log_probs.sum(), (x, matrix), retain_graph=True) for _ in range(2))
    assert projected == [2, 4, 4, 4, 2, 4, 4, 2]
    assert_same_bits(first, second)
    loss = -F.cross_entropy(F.linear(x, matrix)[1:], target[1:], reduction="sum")
    torch.testing.assert_close(first, torch.autograd.grad(loss, (x, matrix)))


def test_a_checkpoint_does_not_hold_the_kept_logits(device, monkeypatch):
    make, rooms, new_logits = Make(device), [], driver.new_logits

    def watched(*args):
        room = new_logits(*args)
        rooms.append(StorageWeakRef(room.untyped_storage()))
        return room

    monkeypatch.setattr(driver, "new_logits", watched)
    x, matrix, target = make(4, 8).requires_grad_(), make(20, 8), make.integers(20, 4)
    log_probs = checkpoint(ops.linear_log_probs, x, matrix, target, use_reentrant=False)
    gc.collect()  # Triton's interpreter leaves cycles
    assert [room.expired() for room in rooms] == [True] and log_probs.requires_grad


def test_a_weight_that_was_freed_before_the_backward_pass_is_an_error(device):
    make = Make(device)
    x, matrix = make(4, 8).requires_grad_(), make(20, 8)
    log_probs = ops.linear_log_probs(x, matrix, make.integers(20, 4))
    matrix.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of linear_weight was freed"):
        log_probs.sum().backward()


def every_option(x, matrix, bias, y, target):
    options = {"linear_bias": bias, "entropy": True, **BEND}
    found = ops.linear_log_probs(x, matrix, target, metrics=True, skip_ignored=True, **options)
    found += ops.linear_kl_div(x, matrix, y, matrix, beta=0.5, **options)
    return *found, ops.linear_cross_entropy(x, matrix, target, softcap=4.0, z_loss=0.1, skip_ignored=True)


def test_every_option_compiles_as_one_graph_for_any_number_of_tokens(device):
    torch.compiler.reset()
    make, compiled = Make(device), torch.compile(every_option, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (17, 19):
        tensors, constants = head(make, tokens, 8, 20), (make(tokens, 8), labels(make, tokens, 20))
        found = (with_gradients(lambda *t, f=f, c=constants: f(*t, *c), tensors) for f in (compiled, every_option))
        torch.testing.assert_close(*found)


def test_every_option_has_second_derivatives(device):
    make, found = Make(device, torch.float64), []
    tensors, constants = head(make, 4, 8, 20), (make(4, 8), labels(make, 4, 20))
    for backend in ("triton", "torch"):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with hybrid.use(backend):
            outputs = every_option(*leaves, *constants)
        found.append(gradients_of(gradients_of(outputs, leaves, create_graph=True), leaves))
    torch.testing.assert_close(*found)


def test_autocast_narrows_the_products_and_gives_float32(device):
    make = Make(device)
    tensors, y, target = head(make, 4, 8, 20), make(4, 8), make.integers(20, 4)
    with torch.autocast(device.type, torch.bfloat16):
        got = every_option(*tensors, y, target)[:-1]
    assert_same_bits(got, every_option(*(each.bfloat16() for each in (*tensors, y)), target)[:-1])
    assert {each.dtype for each in got} == {torch.float32, torch.bool}


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("labelled", [6, 0])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (ops.linear_cross_entropy, {}),
        (ops.linear_cross_entropy, {"reduction": "none"}),
        (ops.linear_log_probs, {"entropy": True, "metrics": True}),
    ],
    ids=["mean", "none", "log_probs"],
)
def test_skipping_projects_only_the_labelled_tokens_and_changes_no_result(op, options, labelled, backend, device):
    make = Make(device)
    tensors, target = head(make, 9, 8, 20)[:2], labels(make, 9, 20) if labelled else make.integers(1, 9) - 100
    with hybrid.use(backend):
        with Products(20) as products:
            op(*tensors, target, skip_ignored=True, **options)
        found = (
            with_gradients(lambda *t, s=s: op(*t, target, skip_ignored=s, **options), tensors) for s in (True, False)
        )
        torch.testing.assert_close(*found, equal_nan=True)
    assert sum(products.rows) == labelled


@pytest.mark.gpu
def test_a_captured_call_skips_nothing_and_sees_new_labels(device):
    make, graph = Make(device), torch.cuda.CUDAGraph()
    tensors, y, target = head(make, 32, 8, 200), make(32, 8), labels(make, 32, 200)
    every_option(*tensors, y, target)  # cuBLAS cannot start in a graph
    with torch.cuda.graph(graph):
        captured = every_option(*tensors, y, target)
    target.copy_(make.integers(200, 32))
    graph.replay()
    assert_same_bits(captured, every_option(*tensors, y, target))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (ops.linear_cross_entropy, {"softcap": 0.0}, "softcap must be a finite number above 0"),
        (ops.linear_cross_entropy, {"logit_scale": math.nan}, "logit_scale must be a finite number"),
        (ops.linear_cross_entropy, {"logit_scale": torch.ones(())}, "logit_scale must be a float"),
        (ops.linear_cross_entropy, {"z_loss": -1.0}, "z_loss must be a finite number of at least 0"),
        (ops.linear_cross_entropy, {"z_loss": 1.0, "target": torch.ones(4, 9)}, "z_loss needs labels"),
        (ops.linear_log_probs, {"temperature": 0}, "temperature must be a finite number above 0"),
        (ops.linear_log_probs, {"target": torch.zeros(3).long()}, r"target must be \[4\]"),
        (ops.linear_log_probs, {"target": torch.zeros(4)}, "target must be int64"),
        (ops.linear_log_probs, {"linear_weight": torch.ones(5, 9)}, r"linear_weight must be \[classes, 5\]"),
        (ops.linear_log_probs, {"linear_weight": torch.ones(9, 5).half()}, "linear_weight must have the dtype"),
        (ops.linear_log_probs, {"linear_bias": torch.ones(8)}, r"linear_bias must be \[9\]"),
        (ops.linear_log_probs, {"max_logit_bytes": 0}, "max_logit_bytes must be a positive int"),
        (ops.linear_kl_div, {"beta": 1.5}, "beta must be between 0 and 1"),
        (ops.linear_kl_div, {"reduction": "mean"}, "reduction must be 'batchmean'"),
        (ops.linear_kl_div, {"teacher_softcap": -1.0}, "teacher_softcap must be"),
        (ops.linear_kl_div, {"teacher_input": torch.ones(3, 5)}, "teacher_input must have the tokens of input"),
        (ops.linear_kl_div, {"teacher_weight": torch.ones(8, 5)}, "teacher_weight must have the student's 9 classes"),
    ],
)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_bad_argument_is_named(op, change, message, backend, device):
    x, matrix = torch.ones(4, 5), torch.ones(9, 5)
    usual = {"input": x, "linear_weight": matrix, "target": torch.zeros(4).long()}
    usual |= {"teacher_input": x, "teacher_weight": matrix}
    arguments = {name: value for name, value in (usual | change).items() if name in op.parameters}
    with hybrid.use(backend), pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        op(**{name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()})


def test_a_very_low_temperature_makes_the_top_label_certain(device):
    make, identity = Make(device), torch.eye(70, device=device)
    logits = make(4, 70) * 10
    found = with_gradients(lambda x: ops.linear_log_probs(x, identity, logits.argmax(1), temperature=3e-7), [logits])
    assert not any(each.any() for each in found)
