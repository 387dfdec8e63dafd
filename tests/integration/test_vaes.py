"""Both passes on unmodified diffusers VAEs."""

import copy
from itertools import cycle

import pytest
import torch
from helpers import assert_same, check_passes, counted, device_type, inferred, main_tensor, rank
from vaes import MODELS, build, build_tiled

import surgery

BOTH = ["patch_conv3d", "vae_tile"]


def assert_shared_out(model, reference, world_size, *args, method="decode", **kwargs):
    _, mine = counted(getattr(model, method), *args, **kwargs)
    _, everything = counted(getattr(reference, method), *args, **kwargs)
    assert mine <= 1.5 * everything / world_size, mine / everything


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("name", MODELS)
def test_patch_conv3d_is_exact_without_a_gather(name, method, world_size):
    model, latent, pixels = build(name)
    x = latent if method == "decode" else pixels
    kwargs = {"num_frames": 3} if (name, method) == ("svd", "decode") else {}
    reference = check_passes(model, ["patch_conv3d"], x, method=method, kwargs=kwargs)
    assert_shared_out(model, reference, world_size, x, method=method, **kwargs)
    assert not surgery.report(model).gathers


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "width"), [*zip([n for n in MODELS if n != "svd"], cycle([3, 1]))])
def test_latents_narrower_than_the_world(name, width):
    model, latent, _ = build(name)
    latent, tolerance = latent[:, :, :2][..., :width], 1e-4
    if name == "mochi":  # its norms see two values each, which magnifies float32's rounding of zero gradients
        model, latent, tolerance = model.double(), latent.double(), 1e-9
    check_passes(model, ["patch_conv3d"], latent, method="decode", tolerance=tolerance)


@pytest.mark.ranks(1, 2, 4)
def test_forward_encodes_samples_and_decodes():
    model, _, pixels = build("wan")
    check_passes(model, BOTH, pixels, kwargs={"sample_posterior": True})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", ["height", "depth"])
def test_other_dims(dim):
    model, latent, _ = build("cogvideox")
    check_passes(model, [("patch_conv3d", {"dim": dim})], latent, method="decode")


@pytest.mark.ranks(2)
def test_a_posterior_holds_only_plain_tensors():
    model, _, pixels = build("sd")
    expected = model.encode(pixels).latent_dist
    out = surgery.apply_passes(model, ["patch_conv3d"]).encode(pixels)
    assert out["latent_dist"] is out.latent_dist
    for name in "parameters", "mean", "logvar", "std", "var":
        assert_same(getattr(out.latent_dist, name), getattr(expected, name))


@pytest.mark.ranks(2)
def test_inner_modules_and_other_methods_return_plain_tensors():
    model, latent = build_tiled("wan")
    latent, reference = latent[:, :, :2, :3, :7], copy.deepcopy(model)
    surgery.apply_passes(model, ["patch_conv3d"], strict=True)
    with torch.no_grad():
        for call in (
            lambda m: m.decoder(latent),
            lambda m: m.post_quant_conv(latent),
            lambda m: m.tiled_decode(latent),
        ):
            assert_same(main_tensor(call(model)), main_tensor(call(reference)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("passes", [["patch_conv3d"], BOTH], ids="+".join)
@pytest.mark.parametrize("mode", ["inference_mode", "autocast", "bfloat16", "channels_last"])
def test_modes(mode, passes):
    model, latent = build_tiled("hunyuan")
    latent = latent[:, :, :, :2, :8]
    with torch.no_grad():
        exact = model.decode(latent).sample
    if mode == "bfloat16":
        model, latent = model.bfloat16(), latent.bfloat16()
    if mode == "channels_last":
        latent = latent.contiguous(memory_format=torch.channels_last_3d)

    def decode():
        with (
            torch.inference_mode(mode == "inference_mode"),
            torch.no_grad(),
            torch.autocast(device_type(), enabled=mode == "autocast"),
        ):
            return model.decode(latent).sample

    expected = decode()
    surgery.apply_passes(model, passes, strict=True)
    actual = decode()
    assert actual.dtype == expected.dtype
    assert (actual - exact).abs().max() <= 2 * (expected - exact).abs().max() + 1e-4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", [["patch_conv3d"], BOTH], ids="+".join)
def test_activation_checkpointing(passes):
    model, latent = build_tiled("hunyuan")
    model.enable_gradient_checkpointing()
    check_passes(model, passes, latent[:, :, :1, :3, :9], method="decode")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["wan", "cogvideox", "hunyuan", "mochi", "ltx"])
def test_vae_tile_equals_the_models_own_tiling(name, world_size):
    model, latent = build_tiled(name)
    latent, reference = latent[..., :4, :], copy.deepcopy(model)
    surgery.apply_passes(model, ["vae_tile"], strict=True)
    for x in latent, latent[:, :, :1, :3, 5:]:
        outputs, work = [], []
        for module in model, reference:
            torch.manual_seed(1)
            video, flops = counted(module.decode, x)
            outputs.append((video, torch.rand(1)))
            work.append(flops)
        torch.testing.assert_close(*outputs, rtol=0, atol=0)
        assert x is not latent or work[0] <= 1.5 * work[1] / world_size  # in the very first call


@pytest.mark.ranks(2)
def test_tiled_encode(world_size):
    model, _ = build_tiled("wan")
    pixels = torch.randn(1, 3, 5, 56, 72)
    passes = ["vae_tile", ("vae_tile", {"decode": "encode", "decoder": "encoder.forward"})]
    reference = check_passes(model, passes, pixels, method="encode")
    assert_shared_out(model, reference, world_size, pixels, method="encode")


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "mesh"),
    [(BOTH, None), (BOTH, {"tile": 2, "width": 2}), (BOTH[::-1], {"width": 2, "tile": 2})],
    ids=str,
)
def test_both_passes(passes, mesh, world_size):
    model, latent = build_tiled("wan")
    reference = check_passes(model, passes, latent[:, :, :2, :2, :8], method="decode", mesh=mesh)
    (tiling,) = (entry for entry in surgery.report(model).passes if entry.name == "vae_tile")
    assert tiling.last_call == "2 tiles on tile=" + ("2 x width=2" if mesh else "1 x width=4")

    assert_shared_out(model, reference, world_size, latent[:, :, :1, :2, :6])
    assert "1 tile on tile=1 x width=4" in str(surgery.report(model))


@pytest.mark.ranks(2)
def test_tiling_is_switched_on_and_later_settings_count():
    model, latent, _ = build("wan")
    reference = copy.deepcopy(model)
    surgery.parallel_vae_tile(model, "decode", "decoder.forward")
    assert model.use_tiling
    assert "approximates the untiled result" in str(surgery.report(model))
    for size in 48, 32:
        for module in model, reference:
            module.enable_tiling(size, size, size - 8, size - 8)
        assert_same(inferred(model.decode, latent), inferred(reference.decode, latent), 0)
    assert not surgery.undo(model).use_tiling


@pytest.mark.ranks(2)
def test_a_vae_with_no_tiling_gets_tiles():
    model, _, _ = build("svd")
    latent = torch.randn(2, 4, 6, 50)
    expected, everything = counted(model.decode, latent, num_frames=2)
    actual, mine = counted(
        surgery.apply_passes(model, ["vae_tile"], strict=True).decode, latent, num_frames=2
    )
    assert "2 tiles on tile=2" in str(surgery.report(model))
    assert mine < 0.7 * everything
    assert 0 < (actual - expected).norm() < 0.25 * expected.norm()


@pytest.mark.ranks(2)
def test_cpu_offload_hooks_work_before_and_after():
    from accelerate import cpu_offload

    for offload_first in True, False:
        model, _, pixels = build("sd")
        expected, everything = counted(model, pixels)
        steps = [
            lambda m: cpu_offload(m, torch.device("cpu")),
            lambda m: surgery.apply_passes(m, ["patch_conv3d"]),
        ]
        for step in steps if offload_first else steps[::-1]:
            step(model)
        actual, mine = counted(model, pixels)
        assert_same(actual, expected)
        assert mine < 0.75 * everything, (offload_first, rank())
        actual, mine = counted(surgery.undo(model), pixels)
        assert_same(actual, expected)
        assert mine == everything


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hooks", ["offload", "layerwise casting"])
def test_tiles_beside_hooks_that_move_weights(hooks):
    from accelerate import cpu_offload

    model, latent, _ = build("sd")
    model.tile_latent_min_size, model.tile_sample_min_size = 4, 8
    model.enable_tiling()
    if hooks == "offload":
        cpu_offload(model, torch.device("cpu"))
    else:
        model.enable_layerwise_casting(torch.bfloat16, torch.float32)
    expected, everything = counted(model.decode, latent)
    actual, mine = counted(surgery.apply_passes(model, ["vae_tile"], strict=True).decode, latent)
    assert_same(actual, expected)
    assert mine < 0.75 * everything
    assert_same(inferred(surgery.undo(model).decode, latent), expected)
