"""``vae_fast`` and the passes for one device on diffusers VAEs."""

import copy

import pytest
import torch
from helpers import assert_same, check_passes, counted, device_type, inferred
from support.tuning import ONE_DEVICE
from vaes import MODELS, build, build_tiled

import surgery
from surgery._meta import stride_order


@pytest.mark.parametrize("name", MODELS)
def test_vaes_on_one_device(name):
    model, latent, _ = build(name)
    kwargs, reference = {"num_frames": 3} if name == "svd" else {}, copy.deepcopy(model)
    surgery.apply_passes(model, [*ONE_DEVICE[:2], ("chunk", {"budget": 300_000})], strict=True)
    runs = []
    for module in model, reference:
        torch.manual_seed(1)
        runs.append(counted(module.decode, latent, **kwargs))
    (actual, mine), (expected, everything) = runs
    assert_same(actual, expected)
    assert stride_order(actual[0]) == stride_order(expected[0])
    assert mine <= everything


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_vae_fast(name):
    model, latent, _ = build(name)
    reference = check_passes(model, ["vae_fast"], latent[:, :, :1, :2], method="decode")
    assert_same(inferred(model.decode, latent), inferred(reference.decode, latent))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", [["vae_fast", "vae_tile"], ["vae_tile", *ONE_DEVICE]], ids="+".join)
def test_tiles_are_folded(passes):
    model, latent = build_tiled("wan")
    latent = latent[:, :, :1, :4, :12]
    expected, everything = counted(model.decode, latent)
    actual, mine = counted(surgery.apply_passes(model, passes, strict=True).decode, latent)
    assert_same(actual, expected)
    assert mine < 0.4 * everything


@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_half_precision_is_as_accurate_as_before(name, mode):
    model, latent, _ = build(name)
    latent = latent[:, :, :2, :2, :3]
    exact = inferred(model.decode, latent)
    if mode == "bfloat16":
        model, latent = model.bfloat16(), latent.bfloat16()
    with torch.autocast(device_type(), enabled=mode == "autocast"):
        expected = inferred(model.decode, latent)
        actual = inferred(surgery.apply_passes(model, ONE_DEVICE).decode, latent)
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 1.5 * (expected - exact).norm()


@pytest.mark.ranks(1, 2)
def test_activation_checkpointing():
    model, latent, _ = build("hunyuan")
    model.enable_gradient_checkpointing()
    check_passes(model, [("vae_fast", {"budget": 100_000})], latent[:, :, :1, :2, :3], method="decode")
