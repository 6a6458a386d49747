"""Small training runs on made-up gradients, for our optimizer and torch's alike."""

import torch

from hybrid.optim import AdamW
from tests.accuracy import assert_accurate


def parameters(device, dtype=torch.float32, shapes=((2100,), (5, 7))):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def copies(params, dtype=None):
    return [torch.nn.Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def give_gradients(params, *others):
    """The same new gradients for each list of parameters."""
    for param, *twins in zip(params, *others, strict=True):
        param.grad = torch.randn(param.shape, dtype=param.dtype).to(param.device)
        for twin in twins:
            twin.grad = param.grad.to(twin.dtype, copy=True)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step_alike(*optimizers):
    give_gradients(*map(params_of, optimizers))
    for optimizer in optimizers:
        optimizer.step()


def everything(optimizer):
    """The parameters and their state."""
    states = [{"param": param, **optimizer.state.get(param, {})} for param in params_of(optimizer)]
    return [state[name].detach().to(state["param"].device, copy=True) for state in states for name in sorted(state)]


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Race:
    """Our optimizer beside torch's, and torch's in float64, each with a group for each of `groups`."""

    def __init__(self, params, groups=({},), max_grad_norm=None, **options):
        def grouped(params):
            return [{"params": params[at :: len(groups)], **group} for at, group in enumerate(groups)]

        self.params, self.limit = params, max_grad_norm
        self.twins = copies(params), copies(params, torch.float64)
        self.ours = AdamW(grouped(params), max_grad_norm=max_grad_norm, **options)
        self.peers = [torch.optim.AdamW(grouped(twins), foreach=False, **options) for twins in self.twins]

    def step(self):
        """Steps all three on the gradients that `params` have, and compares them."""
        grads = [param.grad for param in self.params if param.grad is not None]
        before = [grad.clone() for grad in grads]
        self.ours.step()
        torch.testing.assert_close(grads, before, rtol=0, atol=0, equal_nan=True)
        if self.limit:
            norm, exact = self.ours.grad_norm, torch.nn.utils.get_total_norm([grad.double() for grad in grads])
            rounding = torch.finfo(norm.dtype).eps * (16 if norm.dtype == torch.float64 else 2)
            torch.testing.assert_close(norm.double(), exact, rtol=rounding, atol=0, equal_nan=True)
        for twins, peer in zip(self.twins, self.peers, strict=True):
            for param, twin in zip(self.params, twins, strict=True):
                twin.grad = None if param.grad is None else torch.empty_like(twin).copy_(param.grad)
            if self.limit:  # by the norm just checked, so that luck in rounding one number decides nothing below
                torch.nn.utils.clip_grads_with_norm_(twins, self.limit, norm.double())
            peer.step()
        for got, by_torch, exact in zip(*map(everything, (self.ours, *self.peers)), strict=True):
            assert_accurate(got, by_torch, exact)

    def run(self, steps=2):
        for _ in range(steps):
            give_gradients(self.params)
            self.step()
