"""Full-size video VAEs with seeded weights, against DistVAE."""

import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from diffusers import (
    AutoencoderKLCogVideoX,
    AutoencoderKLHunyuanVideo,
    AutoencoderKLLTXVideo,
    AutoencoderKLWan,
)
from harness import (
    UNTOUCHED,
    Options,
    Rival,
    peaks,
    placed,
    race,
    ratio,
    run,
    run_for_memory,
    show_target,
    show_times,
    then,
    with_passes,
)
from torch import Tensor, nn

import surgery
from surgery._device import synchronize

MODELS = {
    "Wan": (AutoencoderKLWan, (1, 16, 2, 16, 26)),
    "Hunyuan": (AutoencoderKLHunyuanVideo, (1, 16, 2, 12, 16)),
}
COMPILED_LATENT = (1, 16, 2, 8, 26)
TILED_LATENT = (1, 16, 2, 14, 26)
TILE, TILE_STRIDE = 64, 56
REWRITES = ("fold_upsample", "fold_padding", "chunk", "fast_conv")
#: The model, its method, the input, and the least speed that ``vae_fast`` should have on one device.
ONE_DEVICE = [
    *((build, "decode", shape, 2.2) for build, shape in MODELS.values()),
    (AutoencoderKLCogVideoX, "decode", (1, 16, 3, 8, 12), 1.5),
    (AutoencoderKLLTXVideo, "decode", (1, 128, 2, 4, 6), 1.5),
    (AutoencoderKLWan, "encode", (1, 3, 5, 128, 208), 1.5),
    (AutoencoderKLHunyuanVideo, "encode", (1, 3, 5, 96, 128), 1.5),
    (AutoencoderKLCogVideoX, "encode", (1, 3, 9, 96, 128), 1.5),
    (AutoencoderKLLTXVideo, "encode", (1, 3, 9, 128, 192), 1.5),
]


def load(options: Options, name: str, shape: tuple[int, ...] | None = None) -> tuple[nn.Module, Tensor]:
    build, default_shape = MODELS[name]
    vae = build().eval()
    return placed(vae, options), placed(torch.randn(shape or default_shape), options)


def decode(latents: Tensor, vae: nn.Module) -> Tensor:
    return vae.decode(latents).sample


def encode(video: Tensor, vae: nn.Module) -> Tensor:
    return vae.encode(video).latent_dist.parameters


def corner(latents: Tensor) -> Tensor:
    """A small latent for warming up."""
    return latents[..., :4, :4]


def shard_with_distvae(vae: nn.Module) -> None:
    from distvae.vae import parallelize_decoder

    parallelize_decoder(vae, None)


def tile_with_distvae(vae: nn.Module) -> None:
    from distvae.vae import sharing, tiled_decode_for

    vae.tiled_decode = tiled_decode_for(vae, *sharing(dist.group.WORLD))


DISTVAE = Rival("DistVAE", shard_with_distvae)


def speed(options: Options) -> None:
    for name, (_, shape) in MODELS.items():
        times = run(_race_sharded, options, name)
        show_times(f"{name} decode of {shape}, {options.ranks} ranks", times)
        one, peer, patch, fast, ideal = times.values()
        show_target("vae_fast, speed against DistVAE", ratio(peer, fast), least=2.5)
        show_target("patch_conv3d, speed against DistVAE", ratio(peer, patch), least=1.0)
        show_target("patch_conv3d, speed against one rank", ratio(one, patch), least=0.9 * options.ranks)
        print(f"  {'the control, speed against one rank':52}{ratio(one, ideal):7.2f}")


def _race_sharded(options: Options, name: str) -> dict[str, list[float]]:
    vae, latents = load(options, name)
    share = latents.tensor_split(options.ranks, -1)[dist.get_rank()]
    control = Rival("control: untouched, each rank on its share", control=partial(decode, share))
    rivals = [UNTOUCHED, DISTVAE, with_passes("patch_conv3d"), with_passes("vae_fast"), control]
    return race(vae, partial(decode, latents), rivals, options.repeats, partial(decode, corner(latents)))


def compiled(options: Options) -> None:
    times = run(_race_compiled, options)
    show_times(f"Wan decode of {COMPILED_LATENT}, compiled decoder, {options.ranks} ranks", times)
    eager, ours, *_ = times.values()
    show_target("compiled patch_conv3d, speed against eager", ratio(eager, ours), least=1.0)


def _race_compiled(options: Options) -> dict[str, list[float]]:
    vae, latents = load(options, "Wan", COMPILED_LATENT)
    sharded = with_passes("patch_conv3d")
    rivals = [sharded, then(sharded, "compiled", lambda vae: vae.decoder.compile()), with_passes("vae_fast")]
    return race(vae, partial(decode, latents), rivals, options.repeats, partial(decode, corner(latents)))


def one_device(options: Options) -> None:
    for build, method, shape, least in ONE_DEVICE:
        times, first, error, kept = run(_race_alone, options, build, method, shape, ranks=1)
        show_times(f"{build.__name__}.{method} of {shape}, one device", times)
        one, fast = times.values()
        show_target("vae_fast, speed against the untouched model", ratio(one, fast), least=least)
        show_target("its first call, time against the untouched model", first / median(one), most=1.5)
        show_target("its error, in millionths of the largest value", error * 1e6, most=100)
        print(f"  {'its kept weights':52}{kept / 1e6:7.0f} MB")


def _race_alone(
    options: Options, build: type[nn.Module], method: str, shape: tuple[int, ...]
) -> tuple[dict[str, list[float]], float, float, int]:
    """A job measures each convolution once, so only its very first call counts as one."""
    vae, x = placed(build().eval(), options), placed(torch.randn(shape), options)
    call, firsts = partial(decode if method == "decode" else encode, x), []
    expected = call(vae)

    def apply_and_call(twin: nn.Module) -> None:
        surgery.apply_passes(twin, ["vae_fast"], strict=True)
        synchronize(x.device)
        start = time.perf_counter()
        error = ((call(twin) - expected).abs().max() / expected.abs().max()).item()
        seconds = time.perf_counter() - start
        firsts.append((seconds, error, sum(sum(each.kept.values()) for each in surgery.report(twin).passes)))

    rivals = [UNTOUCHED, Rival("vae_fast", apply_and_call)]
    return race(vae, call, rivals, options.repeats, lambda _: expected, expected), *firsts[0]


def rewrites(options: Options) -> None:
    for name, (_, shape) in MODELS.items():
        shape = (*shape[:-1], shape[-1] // 2)
        times = run(_race_rewrites, options, name, shape, ranks=1)
        show_times(f"{name} decode of {shape}, one device", times)
        one, chunked = times["untouched"], times["chunk"]
        show_target("chunk, time against the untouched model", ratio(chunked, one), most=1.1)


def _race_rewrites(options: Options, name: str, shape: tuple[int, ...]) -> dict[str, list[float]]:
    vae, latents = load(options, name, shape)
    rivals = [UNTOUCHED, *map(with_passes, REWRITES), with_passes("vae_fast")]
    return race(vae, partial(decode, latents), rivals, options.repeats, partial(decode, corner(latents)))


def memory(options: Options) -> None:
    for name, (_, shape) in MODELS.items():
        found = {ranks: run_for_memory(_peaks, options, name, ranks=ranks) for ranks in (1, 2, 4)}
        print(f"\n{name} decode of {shape}, peak above the loaded model on the worst rank")
        for ranks, rivals in found.items():
            for rival, used in rivals.items():
                print(f"  {f'{rival}, {ranks} rank' + 's' * (ranks > 1):52}{used / 1e6:7.0f} MB")
        one = found[1]["untouched"]
        show_target("chunk on one device, against untouched", found[1]["chunk"] / one, most=0.7)
        for ranks, most in (2, 0.55), (4, 0.30):
            for rival in "patch_conv3d", "vae_fast", "vae_fast, weight_budget=0":
                show_target(f"{rival} on {ranks} ranks, against one", found[ranks][rival] / one, most=most)


def _peaks(options: Options, name: str) -> dict[str, float]:
    vae, latents = load(options, name)
    rivals = [UNTOUCHED, with_passes("chunk")]
    if dist.get_world_size() > 1:
        rivals = [
            DISTVAE,
            with_passes("patch_conv3d"),
            with_passes("vae_fast", weight_budget=0),
            with_passes("vae_fast"),
        ]
    return peaks(vae, partial(decode, latents), partial(decode, corner(latents)), rivals)


def tiles(options: Options) -> None:
    times = run(_race_tiled, options)
    show_times(f"Wan decode of {TILED_LATENT} in tiles of {TILE} pixels, {options.ranks} ranks", times)
    show_target("vae_tile, speed against DistVAE", ratio(times["DistVAE"], times["vae_tile"]), least=1.0)
    show_target(
        "first call against later ones", ratio(times["vae_tile, first call"], times["vae_tile"]), most=1.15
    )


def _race_tiled(options: Options) -> dict[str, list[float]]:
    vae, latents = load(options, "Wan", TILED_LATENT)
    vae.enable_tiling(TILE, TILE, TILE_STRIDE, TILE_STRIDE)
    ours = with_passes("vae_tile")
    fresh = Rival("vae_tile, first call", ours.prepare, fresh=True)
    rivals = [Rival("DistVAE", tile_with_distvae), fresh, ours, with_passes("vae_fast", "vae_tile")]
    call = partial(decode, latents)
    return race(vae, call, rivals, options.repeats, call, expected=call(vae))
