"""The accuracy contract: against float64, at most twice torch's own error, with the same NaNs and infinities."""

import torch

from hybrid.measure.inspection import relative_error


def widened(value):
    if isinstance(value, tuple | list):
        return type(value)(map(widened, value))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1:
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def _assert_same_fp8(got, by_torch):
    """Both round float32 values, and so can be neighbours where such a value lies next to a tie."""
    nan = got.float().isnan()
    assert torch.equal(nan, by_torch.float().isnan())
    apart = (got.view(torch.uint8).int() - by_torch.view(torch.uint8).int())[~nan & (got.float() != by_torch.float())]
    assert (apart.abs() == 1).all() and len(apart) <= 1 + got.numel() // 1000, apart


def assert_accurate(got, by_torch, exact, terms=1):
    assert (got.shape, got.dtype, got.device) == (by_torch.shape, by_torch.dtype, by_torch.device)
    if not got.is_floating_point():
        assert torch.equal(got, by_torch)
        return
    if got.itemsize == 1:
        _assert_same_fp8(got, by_torch)
        return
    got, by_torch, exact = got.detach(), by_torch.detach(), exact.detach()
    # Where an intermediate of torch's overflows 16 bits, the right answer is the one to match.
    by_torch = torch.where(by_torch.isinf(), exact.to(by_torch.dtype), by_torch) if got.itemsize == 2 else by_torch
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(special(got), special(by_torch)), special.__name__
    finite = by_torch.isfinite() & exact.isfinite()
    ours, theirs = (relative_error(result[finite], exact[finite]) for result in (got, by_torch))
    # torch can be exact by luck, so one rounding of a 16-bit result is allowed, or a few of the arithmetic.
    # In float64 the reference is torch, with the rounding of its own sum of `terms`; test_float64.py is sharper.
    roundings = {2: 0.5, 4: 2, 8: max(16, terms**0.5)}[got.itemsize]
    allowed = max(2 * theirs, roundings * torch.finfo(got.dtype).eps)
    assert ours <= allowed, f"error {ours:.2e}, torch's {theirs:.2e}"
