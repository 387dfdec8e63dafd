"""The options, tiles and schedule of ``vae_tile``."""

import copy
from itertools import pairwise

import pytest
import torch
from support.vae_tile import PASS, Plain, Tiler, last_call, latent

from surgery import apply_passes, parallel_vae_tile, undo
from surgery.tiling.overlap import Overlap
from surgery.tiling.schedule import balance, best_width


def test_integer_results_are_not_blended():
    model, z = Plain(), latent(70, 41)
    model.decode = lambda z: (model.net(z) * 50).to(torch.int16)
    expected = model.decode(z)
    actual = parallel_vae_tile(model, "decode", "net", strict=True).decode(z)
    assert last_call(model).startswith("6 tiles") and (actual - expected).abs().max() <= 1


@pytest.mark.parametrize("switch", ["tiled", "use_tiling", "enable_tiling", "use_spatial_tiling"])
def test_a_tiling_switch_of_any_usual_name(switch):
    setattr(model := Tiler(), switch, False)
    assert getattr(apply_passes(model, PASS), switch) and not getattr(undo(model), switch)


def test_supplied_tiles_cover_every_length():
    for size, overlap in (1, 0), (4, 3), (8, 2), (32, 8):
        for length in range(1, 100):
            spans = Overlap(size, overlap, forced=True).spans(length)
            assert spans[0].start == 0 and spans[-1].stop == length and len(spans[0]) <= size
            assert all(a.stop - b.start >= overlap and a.start < b.start for a, b in pairwise(spans))


def test_balance_and_mesh_choice():
    costs = [1, 1, 1, 1, 2, 6]
    assert balance(costs, 2) == [1, 1, 1, 1, 1, 0]
    assert [best_width([5] * tiles, 4) for tiles in (1, 2, 4, 6, 40)] == [4, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "decod"}, "Did you mean 'decode'"),
        ({"decoder": "decoder.froward"}, "Did you mean 'decoder.forward'"),
        ({"decoder": "step"}, "not a method"),
        ({"tile_size": 0}, "at least 1"),
        ({"tile_size": 8, "overlap": 8}, "below tile_size"),
        ({"overlap": -1}, "from 0"),
        ({"exclude": "decoder"}, "matched nothing"),
    ],
)
def test_bad_options(options, message):
    model = Tiler()
    before = copy.copy(vars(model))
    with pytest.raises(ValueError, match=message):
        apply_passes(model, [("vae_tile", options)])
    assert vars(model) == before


def test_one_method_is_tiled_once():
    model = apply_passes(Tiler(), PASS)
    with pytest.raises(ValueError, match="already tiled"):
        apply_passes(model, [("vae_tile", {"tile_size": 8})])
