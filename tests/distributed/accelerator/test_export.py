"""A graph never waits for the device."""

import pytest
import standin
import torch
from helpers import assert_same, inferred
from torch import nn

import surgery
from examples import example


class Uploading(nn.Module):
    """Each line copies from the host, or reads from the device."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(4, 4), torch.randn(4)

    def forward(self, x):
        x = self.linear(x) + self.table.to(x.device) + torch.arange(4.0).type_as(x)
        x = x * torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device).add_(x[0])
        x[0] = torch.ones(4)
        return x[:, torch.tensor([3, 1, 0])][torch.arange(3, device=x.device) > 0]


@pytest.mark.ranks(1)
def test_constants_are_on_the_device():
    model, x = Uploading().to("npu"), torch.randn(3, 4).to("npu")
    graph, x = surgery.export(model, x), x + 1
    with standin.counting() as counts:
        out = graph(x)
    assert not counts.blocking_copies, counts.blocking_copies
    assert_same(out, inferred(model, x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["gloo"])  # the stand-in for HCCL has no functional collectives
@pytest.mark.parametrize("name", ["vae_fast", "ring", "tensor_parallel"])
def test_the_passes_copy_only_what_gloo_carries(name):
    model, reference, x = (each.to("npu") for each in example(name))
    graph = surgery.export(surgery.apply_passes(model, [name]), x)
    with standin.counting() as counts:
        out = graph(x)
    assert counts.blocking_copies.total() == 2 * graph.code.count("wait_tensor.default"), (
        counts.blocking_copies
    )
    assert_same(out, inferred(reference, x))
