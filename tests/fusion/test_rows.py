"""Reductions, views and concatenation, against torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hybrid
from hybrid.emit import loading, rows
from hybrid.ops.common import layouts
from tests.accuracy import assert_accurate, widened
from tests.fusion.common import kernels_made

CLOSE = {"rtol": 1e-10, "atol": 1e-11, "equal_nan": True}


def with_gradients(function, args):
    """Each result has a gradient of its own, since that of a sum would hide much, as in a softmax."""
    args = [each.detach().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each for each in args]
    out = function(*args)
    outputs, leaves = out if isinstance(out, tuple) else (out,), [x for x in args if getattr(x, "requires_grad", False)]
    used = [each for each in outputs if each.requires_grad]
    grads = [(torch.arange(x.numel()) * 7 % 13 / 4 - 1).view(x.shape).to(x) for x in used]
    return [*outputs, *(torch.autograd.grad(used, leaves, grads, materialize_grads=True) if used else ())]


def check(function, *args):
    """In float64, forced to the kernel by the fixture."""
    args = widened(args)
    assert_close(with_gradients(hybrid.fuse(function), args), with_gradients(function, args), **CLOSE)


def rms_norm(x, weight, eps=1e-6):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def ada_ln(x, modulation):
    shift, scale = modulation.chunk(2, dim=-1)
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift.unsqueeze(1)


def geglu(x):
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def rotary(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def interleaved(x, angle):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()], -1).flatten(-2)


def head_norm(x, weight):
    return F.rms_norm(x.view(*x.shape[:-1], -1, 8), (8,), weight, 1e-5).view(x.shape) + x


def norm_then_split(x, weight):
    return (F.softmax(x, -1) * weight).split([8, x.size(-1) - 8], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [(rms_norm, [(3, 37, 1280), (1280,)], 2), (ada_ln, [(3, 37, 768), (3, 1536)], 2), (geglu, [(9, 208)], 1)],
    ids=["rms_norm", "ada_ln", "geglu"],
)
def test_a_users_layer_is_one_kernel_and_its_gradient_one_or_two(function, shapes, kernels, dtype, make):
    fused, args = hybrid.fuse(function), [make(*shape, dtype=dtype) for shape in shapes]
    exact = (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)) if function is rms_norm else function
    found = with_gradients(fused, args), with_gradients(function, args), with_gradients(exact, widened(args))
    for triple in zip(*found, strict=True):
        assert_accurate(*triple)
    texts = fused.ptx(*args), fused.ptx(*args, gradient=True)
    assert [text.count(".entry") for text in texts] == [1, kernels]
    assert not any(usage.spills for text in texts for usage in hybrid.ptx.check(text).resources().values())
    assert_close(with_gradients(fused, args), found[0], rtol=0, atol=0)


REDUCING = {
    "sums": lambda x, y: (x.sum(-1), (x * y).mean(dim=-1, keepdim=True), (x > 0).sum(-1), torch.sum(y, [-1]) * 2),
    "extremes": lambda x, y: (x.amax(-1), x.round().amin(-1, True), *x.round().max(-1), y.argmin(-1), y.min(-1).values),
    "spreads": lambda x, y: (x.var(-1), y.std(-1, unbiased=False), *torch.var_mean(x + y, -1, correction=0.5)),
    "softmaxes": lambda x, y: (x.softmax(-1), F.log_softmax(y, dim=-1), (x * y).logsumexp(-1) + x[..., 0]),
    "norms": lambda x, y: (x.norm(dim=-1), F.normalize(y, dim=-1), F.cosine_similarity(x, y, -1), y.norm(1, -1)),
    "truth": lambda x, y: ((x > 1).any(-1), (y > -2).all(-1, keepdim=True), (x * (y > 0)).sum(-1) / (y > -9).sum(-1)),
}


@pytest.mark.parametrize("name", REDUCING)
def test_reductions(name, make):
    for width in (5, 600):
        check(REDUCING[name], make(2, 3, width), make(3, width))


def test_special_values_come_out_as_in_torch(make):
    x = make(6, 40)
    x[0], x[1, :39], x[2, 7], x[3, 9], x[4] = -math.inf, -math.inf, math.inf, math.nan, 0
    for function in (lambda x: x.softmax(-1), lambda x: x.logsumexp(-1), lambda x: tuple(x.max(-1))):
        check(function, x)
    check(lambda x: (x.std(-1), x.norm(dim=-1)), x[4:])


@pytest.mark.parametrize("width", [1, 2, 31, 256, 258, 4099, rows.WIDEST])
def test_any_width(width, make):
    check(lambda x, w, b: F.layer_norm(x, w.shape, w, b), make(5, width), make(width), make(width))


def test_any_layout_and_number_of_rows(make, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 3)
    fused = hybrid.fuse(function := lambda x, w: F.rms_norm(x, w.shape, w))
    others = [make(40), make(0, 40), make(2, 0, 40), make(3000, 40), make(3, 5, 7, 40).permute(2, 0, 1, 3)[::2]]
    make.dtype = torch.float64
    for x in [*layouts(make, 19, 40), *widened(others)]:
        args = x, make(40)
        assert_close(with_gradients(fused, args), with_gradients(function, args), **CLOSE)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(ada_ln, [(3, 333, 1152), (3, 2304)]), (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), [(301, 2056), (2056,)])],
    ids=["a warp's runs", "a block's"],
)
def test_rows_that_pass_through_shared_memory(function, shapes, make, monkeypatch):
    monkeypatch.setattr(loading, "resident_blocks", lambda *args: 7)
    fused, args = hybrid.fuse(function), [make(*shape, dtype=torch.bfloat16) for shape in shapes]
    assert "cp.async" in fused.ptx(*args, gradient=True) and ("cp.async" in fused.ptx(*args)) == (function is ada_ln)
    found = with_gradients(fused, args), with_gradients(function, args), with_gradients(function, widened(args))
    for triple in zip(*found, strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("reduces", [False, True])
def test_every_kind_of_broadcast_gradient(reduces, make):
    def function(x, a, b, c, d, e):
        y = (x * a + b).sin() * c + d * e * x
        return y / y.square().sum(-1, keepdim=True) if reduces else y

    width = 40 if reduces else rows.TILE + 40
    check(function, make(3, 5, width), make(width), make(3, 1, width), make(3, 5, 1), make(), make(5, width))
    check(function, make(3, 5, width), make(width), make(3, 1, width), make(3, 1, 1), make(), make(1, 1, width))


def test_views_and_concatenation(make):
    check(rotary, make(6, 3, 64), make(6, 64), make(6, 64))
    check(interleaved, make(3, 6, 16), make(6, 8))
    check(head_norm, make(3, 5, 32), make(8))
    check(norm_then_split, make(5, 48), make(48))
    check(lambda x: x[0].flatten().chunk(2)[1], make(1, 1, 4))
    check(lambda x, slopes: F.prelu(x, slopes), make(2, 3, 40), make(3))
    check(lambda x: x[:, 1:] - x[:, :-1], make(4, 9))
    check(lambda x, y: (x.mT[1] * y[None, 2:-1:2, None], x.unbind(1)[2]), make(3, 4, 5), make(13))
    check(lambda x, y: torch.cat([x * 2, y.exp(), x], 0) + y[0], make(3, 8), make(2, 8))
    check(lambda x, y: (x.expand(4, 6).sum(-1), F.glu(y), y.view(6, 4).sum(-1)[1:]), make(4, 1), make(4, 6))
    check(lambda x: (x * 2).reshape(-1), make(3, 4).T.contiguous())


LOSSES = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss, F.soft_margin_loss]


def test_unreduced_losses(make):
    def losses(x, target):
        p = target.detach().sigmoid()
        plain = [loss(x, p, reduction="none") for loss in LOSSES]
        logits = F.binary_cross_entropy_with_logits(x, target, p, pos_weight=p[0], reduction="none")
        return *plain, logits, F.binary_cross_entropy(x.sigmoid(), target.sigmoid(), reduction="none")

    def of_classes(x, labels, soft):
        hard = F.cross_entropy(x, labels, reduction="none", ignore_index=2, label_smoothing=0.1)
        picked = x.log_softmax(-1).gather(-1, labels[:, None]).squeeze(-1)
        return hard, picked, F.nll_loss(x, labels, reduction="none"), F.cross_entropy(x, soft, reduction="none")

    check(losses, make(4, 9), make(4, 9))
    check(of_classes, make(30, 5), make.integers(5, 30), make(30, 5))
    loss = hybrid.fuse(lambda x, labels: F.cross_entropy(x, labels, reduction="none"))
    assert loss(make(3, 5), torch.tensor([1, 5, -1], device=make.device)).isnan().tolist() == [False, True, True]


def random_program(rng):
    """Its steps take the values so far, which all broadcast together, and give another."""
    pointwise = [torch.add, torch.mul, torch.sub, torch.logaddexp, lambda a, b: a * b.sigmoid(), lambda a, b: a.cos()]
    reducing = [
        *(
            lambda a, b, how=how: how(a, -1, keepdim=True)
            for how in (torch.sum, torch.mean, torch.amax, torch.logsumexp)
        ),
        lambda a, b: a.softmax(-1),
        lambda a, b: (a * b).sum(-1).tanh().unsqueeze(-1),
        lambda a, b: a[..., :1],
    ]
    steps = [
        (rng.choice(rng.choice([pointwise, reducing])), rng.randrange(2), rng.random())
        for _ in range(rng.randint(2, 6))
    ]
    ending = rng.choice([lambda a, b: a, lambda a, b: (a, b), lambda a, b: torch.cat([a, a.exp()], rng_dim)])
    rng_dim = rng.choice([0, -1])

    def program(x, y, z):
        values = [*x.chunk(2, -1), y, z]
        for step, back, place in steps:
            values.append(step(values[-1 - back], values[int(place * len(values))]))
        return ending(values[-1] * values[0], values[-2])

    return program


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, make):
    rng = random.Random(seed)
    shape = [rng.randint(1, 5), rng.randint(1, 9), rng.choice([3, 8, 44, 320])]
    others = [[rng.choice([size, size, 1]) for size in shape][rng.randrange(3) :] for _ in "yz"]
    check(random_program(rng), make(*shape[:-1], 2 * shape[-1]), *(make(*each) for each in others))


def test_new_sizes_need_no_new_kernel(make):
    fused = hybrid.fuse(function := lambda x, m: ada_ln(x, m) / x.shape[1])
    with_gradients(fused, (make(2, 9, 64), make(2, 128)))
    before = kernels_made()
    for batch, length in ((3, 17), (2, 200), (2, 9)):
        args = make(batch, length, 64), make(batch, 128)
        assert_close(with_gradients(fused, args), with_gradients(function, args), rtol=1e-4, atol=1e-4)
    assert kernels_made() == before


def test_a_row_that_is_too_wide_runs_unfused_and_explain_says_so(ptx_device):
    fused, x = hybrid.fuse(rms_norm), torch.randn(2, rows.WIDEST + 8, device=ptx_device)
    assert hybrid.explain(fused, x[:, :64], x[0, :64]).backend == "ptx"
    explained = hybrid.explain(fused, x, x[0])
    assert explained.backend == "torch" and "a row of 16,392 is too wide to fuse" in explained.rejected["ptx"]
    assert_close(with_gradients(fused, (x, x[0])), with_gradients(rms_norm, (x, x[0])), rtol=0, atol=0)
    with hybrid.use("ptx"), pytest.raises(hybrid.BackendNotSupported, match="too wide"):
        fused(x, x[0])


def test_a_reshape_that_would_copy_runs_unfused(ptx_device):
    fused, x = hybrid.fuse(lambda x: x.reshape(-1, 6).sum(-1)), torch.randn(4, 6, device=ptx_device).T
    assert "without a copy" in hybrid.explain(fused, x).rejected["ptx"]
    assert_close(fused(x), x.reshape(-1, 6).sum(-1))


def test_second_derivatives_and_one_compiled_graph(make):
    fused, args = hybrid.fuse(ada_ln), widened([make(2, 3, 4).requires_grad_(), make(2, 8).requires_grad_()])
    assert torch.autograd.gradgradcheck(fused, args)

    def step(x, modulation):
        with hybrid.use("ptx"):
            return fused(x, modulation)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if make.device.type == "cuda" else "aot_eager")
    assert_close(with_gradients(compiled, args), with_gradients(ada_ln, args), **CLOSE)


@pytest.mark.gpu
def test_autocast_gives_torchs_dtypes(make):
    def function(x, w):
        norms = F.layer_norm(x, w.shape, w), F.rms_norm(x, w.shape, w), F.normalize(x, dim=-1), x.norm(dim=-1)
        return (
            *norms,
            x.sum(-1),
            x.mean(-1),
            x.var(-1),
            x.softmax(-1),
            x.logsumexp(-1),
            F.mse_loss(x, x, reduction="none"),
        )

    args = make(4, 64, dtype=torch.bfloat16), make(64, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        assert [each.dtype for each in hybrid.fuse(function)(*args)] == [each.dtype for each in function(*args)]


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets(make):
    x, weight = make(524_289, 4096, dtype=torch.bfloat16).requires_grad_(), make(4096, dtype=torch.bfloat16)
    out = hybrid.fuse(rms_norm)(x, weight.requires_grad_())
    found = out[-2:], torch.autograd.grad(out, [x, weight], x.detach())[0][-2:]
    last = x[-2:].detach().requires_grad_()
    expected = rms_norm(last, weight)
    assert_close(found, (expected, *torch.autograd.grad(expected, last, last.detach())), rtol=0.03, atol=0.05)
