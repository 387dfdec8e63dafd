"""``flex_attention``, and the other operators that take functions."""

from unittest import mock

import pytest
import torch
from helpers import check_passes
from support.sequence import Attention, Block
from torch import nn
from torch.nn.attention import flex_attention as flex

import surgery

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


class Flex(Attention):
    """Its functions read the sample, the head, a weight and an activation."""

    def __init__(self, heads, key_heads, attend=flex.flex_attention):
        super().__init__(heads, key_heads, features=16)
        self.slopes, self.attend = nn.Parameter(torch.randn(heads)), attend

    def forward(self, x, mask):
        slopes, gate = self.slopes, x[..., 0].tanh()

        def score(score, b, h, q, k):
            return score + slopes[h] * (q - k) / 4 + gate[b, k] * h

        def kernel(q, k, v):
            aux = flex.AuxRequest(lse=self.training)
            out, aux = self.attend(q, k, v, score, mask, enable_gqa=True, return_aux=aux)
            return out + aux.lse[..., None] if self.training else out

        self.kernel = kernel
        return super().forward(x)


def block_mask(x, heads):
    def window(b, h, q, k):
        return (q >= k) & (q - k <= 2 * h + b)

    return flex.create_block_mask(window, len(x), heads, x.size(1), x.size(1), x.device, BLOCK_SIZE=4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "heads", "key_heads"),
    [
        (["ulysses"], 6, 2),
        (["ring"], 3, 3),
        (["tensor_parallel"], 6, 2),
        (["data_parallel"], 2, 1),
        (["shard_weights"], 2, 2),
        (["data_parallel", "ulysses"], 4, 2),
        (["tensor_parallel", "ulysses"], 4, 2),
    ],
    ids=str,
)
def test_flex_attention_keeps_its_indices_and_what_its_functions_read(passes, heads, key_heads):
    model, x = Block(Flex(heads, key_heads)), torch.randn(3, 9, 8)
    with mock.patch.object(flex, "_validate_device"):  # it refuses gradients on a CPU, which has the kernels
        check_passes(model, passes, x, kwargs={"mask": block_mask(x, heads)})


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.up, self.down = Attention(), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.up(self.attention(x))
        return self.down(torch.cond(x.sum() > 0, lambda y: self.up(y).cumsum(1) + x, torch.sin, (x * 2,)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", ["ulysses", "data_parallel", "tensor_parallel", "shard_weights"])
def test_other_operators_gather(passes):
    model, x = nn.Sequential(Branches()), torch.randn(2, 5, 8)
    check_passes(model, [passes], x, strict=False)
    gathered = {operation for _, operation in surgery.report(model).gathers}
    assert "cond" in gathered or passes == "shard_weights"  # which gathers weights in any case
