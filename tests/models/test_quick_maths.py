"""The quicker forms give what PyTorch's own do."""

import torch

from models.layers import asinh
from utils.geometry import stack_last


def test_asinh_is_pytorchs_from_tiny_values_to_huge_ones():
    sizes = torch.logspace(-9, 9, 500)
    x = torch.cat([-sizes, torch.zeros(1), sizes])
    torch.testing.assert_close(asinh(x), x.asinh(), rtol=1e-6, atol=3e-7)


def test_asinh_has_a_slope_at_zero():
    x = torch.zeros(1, requires_grad=True)
    asinh(x).backward()
    assert x.grad == 1


def test_stack_last_is_stack_with_each_part_in_one_piece():
    parts = list(torch.arange(24.0).view(2, 3, 4))
    stacked = stack_last(parts)
    assert torch.equal(stacked, torch.stack(parts, -1))
    assert stacked[..., 1].is_contiguous()
