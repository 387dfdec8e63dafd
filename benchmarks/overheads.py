"""What the engine costs: on one rank, for each operation, and as the input grows."""

import statistics
import timeit
from functools import partial

import torch
import torch.nn.functional as F
from decode import corner, decode
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from harness import (
    UNTOUCHED,
    Options,
    peaks,
    placed,
    race,
    ratio,
    run,
    run_for_memory,
    show_target,
    show_times,
    with_passes,
)
from torch import Tensor, nn

from surgery._device import synchronize
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import distribute

SHAPES = {
    "base": (1, 16, 2, 8, 16),
    "10x the frames": (1, 16, 13, 8, 16),
    "10x the width": (1, 16, 2, 8, 160),
}
# A difference of 2% needs many short runs.
SHORT_RUNS = 10


def small_vae(options: Options) -> nn.Module:
    return placed(AutoencoderKLWan(base_dim=16).eval(), options)


def one_rank(options: Options) -> None:
    for title, times in run(_race_on_one_rank, options, ranks=1).items():
        show_times(f"{title}, one rank", times)
        untouched = times.pop("untouched")
        for name, seconds in times.items():
            show_target(f"{name}, time against the untouched model", ratio(seconds, untouched), most=1.02)


def _race_on_one_rank(options: Options) -> dict[str, dict[str, list[float]]]:
    call, repeats = (
        partial(decode, placed(torch.randn(1, 16, 2, 6, 8), options)),
        SHORT_RUNS * options.repeats,
    )
    rivals = [UNTOUCHED, with_passes("patch_conv3d"), with_passes("vae_tile")]
    model = placed(WanTransformer3DModel(num_attention_heads=4, ffn_dim=2048, num_layers=4).eval(), options)
    latents, text = placed(torch.randn(1, 16, 2, 32, 32), options), placed(torch.randn(1, 64, 4096), options)

    def denoise(model: nn.Module) -> Tensor:
        return model(latents, torch.tensor([500], device=latents.device), text, return_dict=False)[0]

    return {
        "Wan VAE with a sixth of the channels": race(small_vae(options), call, rivals, repeats, call),
        "Wan transformer, dim 512, 4 layers, 512 tokens": race(
            model, denoise, [UNTOUCHED, with_passes("ulysses"), with_passes("ring")], repeats, denoise
        ),
    }


def dispatch(options: Options) -> None:
    print("\nOne operation on a tiny tensor: plain, sharded")
    for name, (plain, sharded) in run(_time_operations, options, ranks=1).items():
        print(f"  {name:52}{plain * 1e6:7.0f} us{sharded * 1e6:7.0f} us")


def _time_operations(options: Options) -> dict[str, list[float]]:
    x, weight = placed(torch.randn(1, 4, 2, 4, 4), options), placed(torch.randn(4, 4, 3, 3, 3), options)
    tensors = x, distribute(x, Layout.even(Group.alone(), 0, 1), Context(defers=True))
    operations = {
        "x.shape": lambda x: x.shape,
        "x + x": lambda x: x + x,
        "slice": lambda x: x[:, :, 1:],
        "group norm": lambda x: F.group_norm(x, 2),
        "cat, pad and convolution": lambda x: F.conv3d(F.pad(torch.cat([x, x], 2), [1, 1, 1, 1]), weight),
    }
    times = {
        name: [min(timeit.repeat(partial(operation, t), number=100, repeat=20)) / 100 for t in tensors]
        for name, operation in operations.items()
    }
    synchronize(x.device)
    return times


def scaling(options: Options) -> None:
    times, used = run(_scale, options, False), run_for_memory(_scale, options, True, ranks=options.ranks)
    print(f"\nWan VAE with a sixth of the channels, {options.ranks} ranks: growth from {SHAPES['base']}")
    for measure, found in ("time", times), ("memory", used):
        base = found.pop("base")
        for label, values in found.items():
            growth = {name: values[name] / base[name] for name in base}
            most = round(growth.pop("untouched"), 2)
            for name, factor in growth.items():
                show_target(f"{label}: {measure} of {name}", factor, most=most)


def _scale(options: Options, memory: bool) -> dict[str, dict[str, float]]:
    vae, found = small_vae(options), {}
    rivals = [UNTOUCHED, with_passes("patch_conv3d"), with_passes("vae_fast")]
    for label, shape in SHAPES.items():
        latents = placed(torch.randn(shape), options)
        call, warm_up = partial(decode, latents), partial(decode, corner(latents))
        if memory:
            found[label] = peaks(vae, call, warm_up, rivals)
        else:
            times = race(vae, call, rivals, options.repeats, warm_up)
            found[label] = {name: statistics.median(seconds) for name, seconds in times.items()}
    return found
