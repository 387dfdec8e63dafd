"""Where a result is left, and the progress bar."""

import contextlib
import io
from unittest.mock import patch

import pytest
import torch
from helpers import Net, assert_same, counted, inferred, rank
from torch import nn
from vaes import build, build_tiled

import surgery


@contextlib.contextmanager
def receiving():
    """Gives a list of the bytes in each message that this rank receives."""
    sizes, dist = [], torch.distributed
    exchange, broadcast = dist.all_to_all_single, dist.broadcast

    def counted_exchange(inbox, *args, **kwargs):
        sizes.append(inbox.nbytes)
        return exchange(inbox, *args, **kwargs)

    def counted_broadcast(buffer, source, **kwargs):
        sizes.append(buffer.nbytes * (source != rank()))
        return broadcast(buffer, source, **kwargs)

    with patch.multiple(dist, all_to_all_single=counted_exchange, broadcast=counted_broadcast):
        yield sizes


def assert_placed(actual, expected, on, world_size):
    if on == "sharded":
        assert_same(actual, expected.tensor_split(world_size, -1)[rank()])
    elif on == "first" and rank():
        assert actual.is_meta and actual.shape == expected.shape
    else:
        assert_same(actual, expected)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("passes", [["vae_fast"], ["vae_tile"], ["patch_conv3d", "vae_tile"]], ids="+".join)
def test_each_placement(passes, world_size):
    model, latent, _ = build("sd")
    model.tile_latent_min_size, model.tile_sample_min_size, model.use_tiling = 4, 8, True
    for x in latent[..., :4], latent:  # one tile, then several
        expected = inferred(model.decode, x)
        for on, host in ("first", False), ("sharded", False), ("all", True):
            surgery.apply_passes(model, [*passes, ("place_output", {"on": on, "host": host})], strict=True)
            assert_placed(inferred(model.decode, x), expected, on, world_size)
            surgery.undo(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["patch_conv3d", "vae_tile"])
def test_the_other_ranks_never_receive_the_video(name):
    model = nn.Module()
    model.decoder = nn.Conv2d(2, 64, 1)
    options, width = ({"decode": "forward"}, 30) if name == "vae_tile" else ({}, 90)
    model.forward = lambda z: torch.cat([model.decoder(tile) for tile in z.split(width, -1)], -1)
    surgery.apply_passes(model, [(name, options), "place_output"], strict=True)
    with receiving() as sizes:
        video = inferred(model, torch.randn(1, 2, 30, 90))
    assert sum(sizes) < 0.02 * video.nbytes if rank() else sum(sizes) > 0.6 * video.nbytes


@pytest.mark.ranks(2)
def test_only_outside_calls_of_that_method_are_placed():
    model, _, pixels = build("sd")
    expected = [inferred(method, pixels) for method in (model, model.encode)]
    surgery.apply_passes(model, ["patch_conv3d", "place_output"])
    for method, wanted in zip((model, model.encode), expected):
        assert_same(inferred(method, pixels), wanted)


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
    with pytest.raises(ValueError, match="can't cut dim 5"):
        counted(model, x)
    with pytest.raises(ValueError, match="already placed"):
        surgery.apply_passes(model, ["place_output"])


@pytest.mark.ranks(1, 2)
def test_the_progress_bar_counts_the_first_ranks_calls(world_size):
    model, latent = build_tiled("wan")
    surgery.apply_passes(model, [("vae_tile", {"progress": True})], strict=True)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        counted(model.decode, latent[:, :, :, :2, :8])  # 2 tiles of 3 frames
    calls = 6 // world_size
    assert not shown.getvalue() if rank() else f"{calls}/{calls}" in shown.getvalue().rsplit("\r")[-1]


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
