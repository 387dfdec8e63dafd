"""``patch_conv3d`` on two and three spatial dims at once, and on audio."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, counted, rank
from programs import (
    MIXED,
    Comparison,
    run_program,
    seeds,
    spatial_step,
    weight_shapes,
)
from torch import nn

import surgery
from surgery.mesh.mesh import Mesh

SQUARE, CUBE = {"height": 2, "width": 2}, {"depth": 2, "height": 2, "width": 2}


def unet():
    return nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm3d(4, affine=True),
        nn.PReLU(),
        nn.Conv3d(4, 4, 3, 2, 1),
        nn.GroupNorm(2, 4),
        nn.MaxPool3d(2),
        nn.Upsample(scale_factor=2, mode="trilinear"),
        nn.Conv3d(4, 4, 2, padding="same"),
        nn.BatchNorm3d(4),
        nn.ConvTranspose3d(4, 4, 3, 2, 1, 1),
        nn.Conv3d(4, 3, 1),
    )


def spatial_operations(mesh, count, trial):
    groups = list(Mesh.of(mesh).spatial_groups().values())
    for seed in seeds(count, trial, 40 + len(groups)):
        with Comparison(seed, strict=True) as both:
            rng = both.rng
            shape = [rng.choice([1, 3]), 4, *rng.choices([1, 2, 3, 6, 8, 11], k=rng.randint(len(groups), 3))]
            x = both.on_grid(shape, groups, rng.sample([0, *range(2, len(shape))], len(groups)))
            weights = {name: both.tensor(size) for name, size in weight_shapes(rng, shape).items()}
            both.run(spatial_step(rng, shape), x=x, **weights)


def programs(mesh, count, trial):
    groups = list(Mesh.of(mesh).spatial_groups().values())
    for seed in seeds(count, trial, 50 + len(groups)):
        run_program(seed, MIXED, grad=seed % 3 > 0, groups=groups)


@pytest.mark.ranks(4)
def test_spatial_operations_on_two_dims_need_no_gather(trial):
    spatial_operations(SQUARE, 100, trial)


@pytest.mark.ranks(4)
def test_programs_on_two_dims(trial):
    programs(SQUARE, 30, trial)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", [SQUARE, {"depth": 2, "width": 2}, {"height": 4}], ids="x".join)
def test_a_unet(mesh):
    model, x = unet(), torch.randn(2, 2, 12, 12, 12)
    reference = check_passes(model, ["patch_conv3d"], x, mesh=mesh)
    (actual, mine), (expected, everything) = counted(model, x), counted(reference, x)
    assert_same(actual, expected)
    assert mine < 0.45 * everything


@pytest.mark.ranks(4)
def test_activations_stay_on_the_grid_through_permutes_and_frames():
    seen = []

    def by_frames(x, conv):
        x = F.layer_norm(x.permute(0, 2, 3, 4, 1), [4]).permute(0, 1, 4, 2, 3).flatten(0, 1)
        x = F.avg_pool2d(F.interpolate(x, scale_factor=2.0), 3, 1, 1)
        seen.extend([[layout.dim for layout in x.placements]] if hasattr(x, "placements") else [])
        return conv(x)

    model = Net(by_frames, nn.Conv2d(4, 4, 3, padding=1))
    check_passes(model, ["patch_conv3d"], torch.randn(1, 4, 4, 4, 4), mesh=SQUARE)
    assert seen == [[2, 3]]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [["vae_fast"], ["patch_conv3d", "shard_weights"]], ids="+".join)
def test_with_other_passes(passes):
    check_passes(unet(), passes, torch.randn(1, 2, 8, 9, 13), mesh=SQUARE)


@pytest.mark.ranks(4)
@torch.no_grad()
def test_the_result_can_go_to_the_first_rank():
    model, x = unet().eval(), torch.randn(1, 2, 8, 9, 13)
    expected = copy.deepcopy(model)(x)
    out = surgery.apply_passes(model, ["patch_conv3d", "place_output"], mesh=SQUARE, strict=True)(x)
    assert out.is_meta if rank() else out.allclose(expected, atol=1e-5)


@pytest.mark.ranks(4)
def test_two_axes_on_one_dim_are_refused():
    with pytest.raises(ValueError, match="an axis of its own"):
        surgery.apply_passes(unet(), [("patch_conv3d", {"dim": "height"})], mesh=SQUARE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["patch_conv3d", "vae_fast"])
def test_audio(name):
    norm = nn.utils.parametrizations.weight_norm
    layers = norm(nn.Conv1d(2, 4, 7, padding=9, dilation=3)), nn.ELU(), nn.ConvTranspose1d(4, 2, 8, 4, 2)
    model, x = nn.Sequential(*layers), torch.randn(2, 2, 101)
    reference = check_passes(model, [name], x)
    assert counted(model, x)[1] < 0.4 * counted(reference, x)[1]
