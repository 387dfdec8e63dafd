"""``place_output`` and the progress bar on diffusers VAEs."""

import contextlib
import io

import pytest
from helpers import apply_to_any_size, assert_same, counted, inferred, rank
from support.place_output import assert_placed
from vaes import build, build_tiled

import surgery


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("passes", [["vae_fast"], ["vae_tile"], ["patch_conv3d", "vae_tile"]], ids="+".join)
def test_each_placement(passes, world_size):
    model, latent, _ = build("sd")
    model.tile_latent_min_size, model.tile_sample_min_size, model.use_tiling = 4, 8, True
    for x in latent[..., :4], latent:  # one tile, then several
        expected = inferred(model.decode, x)
        for on, host in ("first", False), ("sharded", False), ("all", True):
            apply_to_any_size(model, [*passes, ("place_output", {"on": on, "host": host})], strict=True)
            assert_placed(inferred(model.decode, x), expected, on, world_size)
            surgery.undo(model)


@pytest.mark.ranks(2)
def test_only_outside_calls_of_that_method_are_placed():
    model, _, pixels = build("sd")
    expected = [inferred(method, pixels) for method in (model, model.encode)]
    surgery.apply_passes(model, ["patch_conv3d", "place_output"])
    for method, wanted in zip((model, model.encode), expected):
        assert_same(inferred(method, pixels), wanted)


@pytest.mark.ranks(1, 2)
def test_the_progress_bar_counts_the_first_ranks_calls(world_size):
    model, latent = build_tiled("wan")
    surgery.apply_passes(model, [("vae_tile", {"progress": True})], strict=True)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        counted(model.decode, latent[:, :, :, :2, :8])  # 2 tiles of 3 frames
    calls = 6 // world_size
    assert not shown.getvalue() if rank() else f"{calls}/{calls}" in shown.getvalue().rsplit("\r")[-1]
