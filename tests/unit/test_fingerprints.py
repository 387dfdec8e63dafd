"""What the ranks' comparison of values takes for rounding, and what for a difference."""

import pytest
import torch

from surgery.comm.descriptions import Values


def are_alike(a, b):
    first, second = (Values().add("x", x).read()["x"] for x in (a, b))
    return first.is_like(second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3,), (2, 17), (4, 33, 65), (2, 300_000)])
def test_rounding_and_strides_are_no_difference_but_order_and_scale_are(shape, dtype, trial):
    torch.manual_seed(trial)
    exact = torch.randn(shape, dtype=torch.float64)
    x = exact.to(dtype)
    noise = torch.finfo(dtype).eps * (torch.rand(shape) - 0.5)
    assert are_alike(x, (exact * (1 + noise)).to(dtype))
    assert are_alike(x, x.transpose(0, -1).contiguous().transpose(0, -1))
    for other in x.flip(0), x.roll(1, -1), x * 1.2, torch.randn(shape).to(dtype):
        assert not are_alike(x, other)


def test_one_element_of_ids_or_of_a_mask_is_a_difference():
    ids, mask = torch.arange(100_000), torch.zeros(300, 300).fill_diagonal_(-torch.inf)
    for x, value in (ids, 0), (mask, -torch.inf), (mask.isinf().float(), 1), (mask.isinf(), True):
        other = x.clone()
        other.view(-1)[7] = value
        assert are_alike(x, x.clone()) and not are_alike(x, other)
