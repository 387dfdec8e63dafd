"""``fuse_conv_bn`` beside the passes that spread a model, and symbolic traces of such models."""

import pytest
import torch
from helpers import check_passes, counted
from support.rewrites import conv_block, operators, trained
from torch import nn

from surgery import apply_passes, fx, verify


def blocks():
    up = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2, groups=2, bias=False), nn.BatchNorm2d(4))
    return trained(nn.Sequential(conv_block(), up))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", ["patch_conv3d", "vae_fast", "data_parallel"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_fused_convolutions_are_shared_out(other, order):
    model, x = blocks(), torch.randn(2, 4, 5, 24)
    reference = check_passes(model, ["fuse_conv_bn", other][::order], x)
    assert not operators(model, x)["batch_norm"]
    assert counted(model, x)[1] < 0.7 * counted(reference, x)[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", ["shard_weights", "pipeline_parallel"])
def test_with_weights_on_other_ranks(other):
    model, x = nn.Sequential(conv_block(), conv_block()).eval(), torch.randn(4, 4, 5, 6)
    assert verify(model, ["fuse_conv_bn", other], x, gradients=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["patch_conv3d", "data_parallel", "shard_weights"])
def test_a_symbolic_trace_of_a_sharded_model_is_refused(name):
    model = apply_passes(blocks(), [name])
    for root in model, nn.Sequential(model):
        with pytest.raises(fx.TraceError, match=rf"what {name} does on several ranks\. Use surgery\.export"):
            torch.fx.symbolic_trace(root)
    if name != "shard_weights":
        with pytest.raises(fx.TraceError, match=r"surgery\.export"):
            fx.trace(model, torch.empty(0))
