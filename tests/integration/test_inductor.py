"""Rewritten models under the default backend of ``torch.compile``, which needs a C++ compiler."""

import pytest
import torch
from helpers import Net
from stacks import assert_same_gradients
from torch import nn
from torch._dynamo.utils import counters

import surgery
from examples import compare, example
from integration.test_compile import compile_modules, twins
from surgery import apply_passes


def smoothed(x, conv):
    return conv(x).mean(-1, keepdim=True) * x


def under_inductor(width):
    """The counts of the compiler's cache, after one step."""
    surgery.init(timeout=600)
    torch.manual_seed(0)
    model, reference = twins(Net(smoothed, nn.Conv3d(4, 4, (1, 1, 3), padding=(0, 0, 1))))
    apply_passes(model, ["patch_conv3d"]).compile(fullgraph=True)
    compare(model, reference, torch.randn(1, 4, 1, 1, width), backward=True)
    assert_same_gradients(model, reference)
    return counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.timeout(900)
def test_inductor_keeps_the_collectives_in_order_and_a_second_job_finds_its_graphs():
    """One rank is idle. A compiler that went by sizes would drop its collectives, or order them otherwise."""
    for _ in range(2):
        with surgery.RankPool(3) as ranks:
            counts = ranks.run(under_inductor, 2)
    assert counts == [(2, 0)] * 3


@pytest.mark.ranks(2)
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["ulysses", "ring", "patch_conv3d", "tensor_parallel"])
def test_inductor_on_whole_blocks(name, trials):
    if trials == 1:
        pytest.skip("it builds C++ kernels for minutes: use --trials 2")
    surgery.init(timeout=900)
    model, reference, x = example(name)
    compile_modules(apply_passes(model, [name]).blocks, "inductor", fullgraph=True)
    for _ in range(2):
        compare(model, reference, x, backward=True)
    assert_same_gradients(model, reference)
