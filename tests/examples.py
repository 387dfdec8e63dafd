"""For each pass, a small model that suits it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from stacks import Stack
from torch import nn

CONVOLUTIONAL = ["patch_conv3d", "vae_fast", "vae_tile"]
WHOLE_WEIGHTS = [*CONVOLUTIONAL, "ulysses", "ring", "data_parallel", "cfg_parallel"]
SPLIT_WEIGHTS = ["tensor_parallel", "pipeline_parallel", "shard_weights"]
every_pass = pytest.mark.parametrize("name", WHOLE_WEIGHTS + SPLIT_WEIGHTS)


class Residual(nn.Module):
    """As in video VAEs: a norm, a causal pad by hand, a convolution and a skip."""

    def __init__(self, channels=4):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, channels), nn.Conv3d(channels, channels, 3, padding=(0, 1, 1))

    def forward(self, x):
        return x + self.conv(F.pad(F.silu(self.norm(x)), (0, 0, 0, 0, 2, 0), "replicate"))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.up = nn.ModuleList([Residual(), Residual()]), nn.Linear(4, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.up(x.movedim(1, -1)).movedim(-1, 1)


class Tiled(nn.Module):
    """Decodes a stripe of rows at a time."""

    tile_rows = 2

    def __init__(self):
        super().__init__()
        self.decoder = Decoder()

    def decode(self, x):
        return torch.cat([self.decoder(tile) for tile in x.split(self.tile_rows, -2)], -2)

    def forward(self, x):
        return self.decode(x)


def example_input(name, size=7):
    return torch.randn(1, 4, 2, 4, size) if name in CONVOLUTIONAL else torch.randn(2, size, 5)


def example(name):
    """A model, a copy of it, and an input."""
    if name in CONVOLUTIONAL:
        model = Tiled() if name == "vae_tile" else Decoder()
    else:
        model = Stack(2, dim=8, heads=2)
    return model, copy.deepcopy(model), example_input(name)


def compare(model, reference, x, backward=False):
    with torch.set_grad_enabled(backward):
        outputs = [module(x) for module in (model, reference)]
    assert_same(*(out.detach() for out in outputs))
    for out in outputs if backward else ():
        out.square().sum().backward()
