import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import hybrid
from hybrid.emit import EmitError
from tests.fusion.common import kernels_made, with_gradients


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.gain = nn.LayerNorm(40), nn.Dropout(0.5), 2.0
        self.bias = nn.Parameter(torch.randn(40))
        self.register_buffer("scale", torch.rand(40))

    def forward(self, x, residual=None):
        y = self.drop(self.norm(x + self.bias) * (1 + self.scale)) * self.gain
        return y if residual is None else y + residual


def trained(module, *args, **options):
    module.zero_grad()
    out = module(*args, **options)
    out.square().sum().backward()
    return [out, *(each.grad for each in module.parameters())]


def test_a_module_shares_its_parameters_and_trains_them(make):
    block, x = Block().eval(), make(6, 40, dtype=torch.float64)
    fused = hybrid.fuse(block).to(make.device, torch.float64)
    assert fused.state_dict().keys() == block.state_dict().keys() and fused.bias is block.bias
    for gain in (2.0, 3.0):
        fused.gain = gain
        with hybrid.record() as calls:
            found = trained(fused, x, residual=x)
        assert_close(found, trained(block, x, residual=x))
        assert block.gain == gain and sum(calls.values()) == 2  # the op and its gradient
        torch.optim.SGD(fused.parameters(), 0.01).step()
    assert fused.unwatched() is None and hybrid.explain(fused, x).backend == "ptx"
    assert (fused.train()(x) == 0).any() and block.drop.training and not (fused.eval()(x) == 0).any()


def test_copies_have_their_own_parameters_and_share_kernels(make):
    fused, x = hybrid.fuse(LlamaRMSNorm(64).to(make.device)), make(3, 64)
    expected = trained(fused, x)
    before = kernels_made()
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert other.weight is not fused.weight and other.unwatched() is None
        assert_close(trained(other, x), expected, rtol=0, atol=0)
    assert kernels_made() == before
    torch.compiler.reset()
    assert_close(trained(torch.compile(fused, fullgraph=True, backend="aot_eager"), x), expected, rtol=1e-4, atol=1e-4)


def test_a_module_that_changes_itself_is_refused(make):
    class Counting(nn.LayerNorm):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    with pytest.raises(EmitError, match="assigns to its attributes"):
        hybrid.fuse(Counting(4).to(make.device))(make(4))


@hybrid.fuse
def dropped(x, p):
    return F.dropout(x, p), F.dropout(x, p)


def test_dropout_keeps_the_right_share_independently(make):
    x, p = torch.ones(200, 250, device=make.device), 0.3
    first, second, gradient = with_gradients(dropped, (x, p))
    assert first.unique().tolist() == [0, pytest.approx(1 / 0.7)] and torch.equal(gradient, first + second)
    again = dropped(x, p)[0]
    masks = torch.stack([first, second, again, first.roll(1, 0), first.roll(1, 1)]).flatten(1).ne(0).double().cpu()
    error = 4 / math.sqrt(x.numel())
    assert (masks.mean(1) - 0.7).abs().max() < error / 2 and (masks.corrcoef() - torch.eye(5)).abs().max() < error
    assert not dropped(x, 1.0)[0].any() and torch.equal(dropped(x, 0.0)[0], x)


def test_dropout_follows_torchs_seed_also_under_checkpoints(make):
    fused = hybrid.fuse(lambda x, w: (F.layer_norm(F.dropout(x * w, 0.4), w.shape) * w).chunk(2, -1)[1])
    args = make(7, 48), make(48)

    def seeded(seed, function):
        torch.manual_seed(seed)
        return with_gradients(function, args)

    def reentrant(*both):
        leaves = [each.detach().requires_grad_() for each in both]
        (out := checkpoint(fused, *leaves, use_reentrant=True)).sum().backward()
        return [out, *(each.grad for each in leaves)]

    expected = seeded(0, fused)
    assert not torch.equal(seeded(1, fused)[0], expected[0])
    assert_close(seeded(0, lambda *both: checkpoint(fused, *both, use_reentrant=False)), expected, rtol=0, atol=0)
    torch.manual_seed(0)
    assert_close(reentrant(*args), expected, rtol=0, atol=0)


def test_a_gradient_that_would_draw_another_mask_raises(make):
    x = make(8).requires_grad_()
    with pytest.raises(EmitError, match="no second derivative"):
        torch.autograd.grad(dropped(x, 0.5)[0].sum(), x, create_graph=True)

    def step(x):
        with hybrid.use("ptx"):
            return dropped(x, 0.5)[0]

    torch.compiler.reset()
    with pytest.raises(EmitError, match=r"mask is lost under torch\.compile"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(x).sum().backward()


@pytest.mark.gpu
def test_each_replay_draws_a_new_mask_for_both_passes(make):
    x, graph = torch.ones(1000, device=make.device), torch.cuda.CUDAGraph()
    with_gradients(dropped, (x, 0.5))
    with torch.cuda.graph(graph):
        first, second, gradient = with_gradients(dropped, (x, 0.5))
    graph.replay()
    earlier = first.clone()
    graph.replay()
    assert not torch.equal(first, earlier) and torch.equal(gradient, first + second)
