"""Where an accelerator, and an NPU in particular, differs from the CPU."""

import copy

import pytest
import standin
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, inferred
from stacks import Stack, assert_same_gradients
from support.sequence import Attention
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery
from surgery import apply_passes


def video():
    return torch.randn(2, 4, 2, 3, 7, device="npu")


def tokens(features=8):
    return torch.randn(2, 11, features, device="npu")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "layer",
    [
        nn.GroupNorm(2, 4),
        nn.InstanceNorm3d(4),
        nn.BatchNorm3d(4),
        nn.LayerNorm(7),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(scale_factor=1.5, mode="trilinear"),
        nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"),
    ],
    ids=["group", "instance", "batch", "layer", "nearest", "trilinear", "reflect"],
)
def test_sizes_and_indices_are_not_copied_to_the_device_on_each_call(layer):
    model, x = Net(lambda x, layer: layer(x), layer).to("npu"), video()
    check_passes(model, ["patch_conv3d"], x)
    for _ in range(2):  # the first call of a kind waits to compare the ranks' inputs
        with standin.counting() as counts:
            model(x).sum().backward()
    assert not counts.blocking_copies, counts.blocking_copies
    assert not counts.lost_float64, counts.lost_float64


@pytest.mark.ranks(2)
def test_supplied_tiles_are_blended_without_a_blocking_copy():
    model, x = Net(F.silu).to("npu"), torch.randn(1, 4, 2, 12, 12, device="npu")
    apply_passes(
        model,
        [("vae_tile", {"decode": "forward", "decoder": "forward", "tile_size": 8, "overlap": 2})],
        strict=True,
    )
    first = inferred(model, x)
    with standin.counting() as counts:
        second = inferred(model, x)
    assert_same(second, first)
    assert counts.collectives and not counts.blocking_copies, counts.blocking_copies


def with_its_own_gradient(x, conv):
    """As in guidance and in gradient penalties."""
    energy = checkpoint(lambda x: conv(x).tanh(), x, use_reentrant=False).square().sum()
    return x - torch.autograd.grad(energy, x)[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strict", [False, True])
def test_a_gradient_inside_a_forward_through_a_checkpoint(strict):
    """The checkpoint's second run is on autograd's thread, while the model's call is still open."""
    model = Net(with_its_own_gradient, nn.Conv3d(4, 4, 3, padding=1)).to("npu")
    check_passes(model, ["patch_conv3d"], video(), strict=strict)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ulysses", "ring", "tensor_parallel", "shard_weights"])
def test_checkpointed_blocks_are_recomputed_on_autograds_thread(name):
    model = Stack(2, dim=8, heads=2, checkpointed=True).to("npu")
    reference, x = copy.deepcopy(model), tokens(5)
    apply_passes(model, [name], strict=True)
    for module in model, reference:
        module(x).square().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["patch_conv3d", "ulysses", "data_parallel"])
def test_dropout_with_a_packed_mask(name):
    if name == "patch_conv3d":
        check_passes(Net(lambda x: F.dropout(x, 0.3)).to("npu"), [name], video())
    else:
        check_passes(Stack(1, dim=8, heads=2, dropout=0.3).to("npu"), [name], tokens(5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, linear: x.movedim(1, -1) @ linear.weight,
        lambda x, linear: linear.weight @ x.flatten(2, 3).transpose(1, 2),
        lambda x, linear: linear(x.movedim(1, -1)),
        lambda x, _: x @ x.mT,
        lambda x, _: x.repeat_interleave(2, 2),
        lambda x, _: x.repeat_interleave(2, -1),
    ],
    ids=["rows", "columns", "linear", "contracted", "repeat", "repeat-sharded-dim"],
)
def test_backward_operators_of_the_devices_own_need_no_gather(function):
    model = Net(function, nn.Linear(4, 4)).to("npu")
    check_passes(model, ["patch_conv3d"], video())
    assert not surgery.report(model).gathers


@pytest.mark.ranks(2)
def test_contiguous_results_are_not_copied_back_into_the_cpus_strides():
    def copies(steps):
        def function(x):
            x = x.movedim(1, -1)
            for _ in range(steps):
                x = x.sin()
            return x

        model, x = Net(function).to("npu"), video()
        check_passes(model, ["patch_conv3d"], x)
        with standin.counting() as counts:
            inferred(model, x)
        return counts.kernels["copy_"] + counts.kernels["clone"]

    assert copies(1) == copies(5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mask", [None, "causal", (2, 1, 1, 11), (1, 4, 11, 11), "float"], ids=str)
def test_the_ring_on_the_fused_attention(mask):
    kwargs = {"mask": torch.randn(11, 11, device="npu")} if mask == "float" else {}
    if isinstance(mask, tuple):  # the last rank's keys are all masked
        attends = (torch.rand(mask) < 0.6) & (torch.arange(11) < 7) | (torch.arange(11) == 0)
        kwargs["mask"] = attends.to("npu")
    model, x = Attention(is_causal=mask == "causal").to("npu"), tokens()
    check_passes(model, ["ring"], x, kwargs=kwargs)
    with standin.counting() as counts:
        model(x, **kwargs).sum().backward()
    fused = counts.kernels["npu_fusion_attention"], counts.kernels["npu_fusion_attention_grad"]
    assert fused == (0, 0) if mask == "float" else min(fused) > 1


class TiledAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Attention()

    def decode(self, x):
        return torch.cat([self.decoder(tile) for tile in x.split(6, 1)], 1)


@pytest.mark.ranks(2)
def test_tiles_with_the_fused_attention_are_spread_though_it_is_tagged_as_random():
    model, x = TiledAttention().to("npu"), tokens()
    expected = inferred(model.decode, x)
    apply_passes(model, ["vae_tile"], strict=True)
    inferred(model.decode, x)
    with standin.counting() as counts:
        out = inferred(model.decode, x)
    assert_same(out, expected)
    assert counts.kernels["npu_fusion_attention"] == 1
