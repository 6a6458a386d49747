import torch

from hybrid.emit import loading


def with_gradients(function, args):
    args = [each.detach().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each for each in args]
    out = function(*args)
    outputs, leaves = out if isinstance(out, tuple) else (out,), [x for x in args if getattr(x, "requires_grad", False)]
    return [*outputs, *torch.autograd.grad(sum(each.sum() for each in outputs), leaves)]


def kernels_made():
    return loading._kernel.cache_info().misses
