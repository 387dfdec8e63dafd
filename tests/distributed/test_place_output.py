"""Where a result is left, and the progress bar."""

import copy
import pickle

import pytest
import torch
from helpers import Net, assert_same, counted, inferred, rank
from support.costs import Traffic
from support.place_output import assert_placed
from torch import nn

import surgery


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["patch_conv3d", "vae_tile"])
def test_the_other_ranks_never_receive_the_video(name):
    model = nn.Module()
    model.decoder = nn.Conv2d(2, 64, 1)
    options, width = ({"decode": "forward"}, 30) if name == "vae_tile" else ({}, 90)
    model.forward = lambda z: torch.cat([model.decoder(tile) for tile in z.split(width, -1)], -1)
    surgery.apply_passes(model, [(name, options), "place_output"], strict=True)
    with Traffic() as traffic:
        video = inferred(model, torch.randn(1, 2, 30, 90))
    received = sum(traffic.received)
    assert received < 0.02 * video.nbytes if rank() else received > 0.6 * video.nbytes


class KeepsItsVideo(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Conv2d(2, 2, 1)

    def decode(self, z):
        self.last = torch.cat([self.decoder(tile) for tile in z.split(2, -1)], -1)
        return {"video": self.last, "mean": self.last.mean()}


@pytest.mark.ranks(2)
def test_what_the_model_keeps_is_whole_on_every_rank(world_size):
    model, z = KeepsItsVideo().requires_grad_(False), torch.randn(1, 2, 3, 7)
    expected = model.decode(z)
    actual = surgery.apply_passes(model, ["vae_tile", "place_output"], strict=True).decode(z)
    assert_placed(actual["video"], expected["video"], "first", world_size)
    assert_same(actual["mean"], expected["mean"])
    assert_same(model.last, expected["video"])


@pytest.mark.ranks(2)
def test_misuse():
    model, x = Net(torch.relu), torch.randn(1, 4, 2, 3, 7)
    with pytest.raises(ValueError, match="patch_conv3d must be applied before place_output"):
        surgery.apply_passes(model, ["place_output", "patch_conv3d"])
    surgery.apply_passes(model, ["patch_conv3d", ("place_output", {"on": "sharded", "dim": 5})])
    with pytest.raises(RuntimeError, match=r"under torch.no_grad\(\)"):
        model(x)
    with pytest.raises(ValueError, match="can't shard dim 5"):
        counted(model, x)
    with pytest.raises(ValueError, match="already placed"):
        surgery.apply_passes(model, ["place_output"])


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Conv2d(2, 2, 1)

    def decode(self, z):
        return torch.cat([self.decoder(tile) for tile in z.split(2, -1)], -1)

    def forward(self, z):
        return self.decode(z).mean(-1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["decode", "forward"])
def test_a_method_around_the_tiled_one(method, world_size):
    model, z = Tiled(), torch.randn(1, 2, 4, 8)
    expected = inferred(model, z)
    surgery.apply_passes(model, ["vae_tile", ("place_output", {"on": "sharded", "method": method})])
    assert_placed(inferred(model, z), expected, "sharded" if method == "forward" else "all", world_size)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_rank_without_the_result_is_told_when_it_uses_it():
    model, x = (
        surgery.apply_passes(Net(torch.relu), ["patch_conv3d", "place_output"]),
        torch.randn(1, 4, 2, 3, 7),
    )
    video = torch.stack([(frame / 2 + 0.5).clamp(0, 1) for frame in model(x).unbind(2)], 2)
    assert video.shape == x.shape and video.is_meta == bool(rank())
    uses = [
        lambda: video.cpu().numpy(),
        lambda: video.numpy(),
        video.tolist,
        lambda: bool(video.sum() > 0),
        lambda: float(video.mean()),
        lambda: video + x,
        lambda: x.clone().copy_(video),
        lambda: x.clone().add_(video),
        lambda: f"{video.mean():.2f}",
        lambda: x.clone().__setitem__(0, video[0]),
    ]
    for use in uses if rank() else ():
        with pytest.raises(RuntimeError, match="place_output has left on the first rank"):
            use()
    assert ("place_output" in repr(pickle.loads(pickle.dumps(copy.deepcopy(video))))) == bool(rank())
    with pytest.raises(RuntimeError, match="place_output has left on the first rank"):
        model(video)
