"""A Wan transformer with seeded weights, against the context parallelism of diffusers."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, WanTransformer3DModel
from harness import (
    UNTOUCHED,
    Options,
    Rival,
    placed,
    race,
    ratio,
    run,
    show_target,
    show_times,
    then,
    with_passes,
)
from torch import Tensor, nn

LATENT = (1, 16, 4, 64, 64)  # 4,096 tokens
TEXT_TOKENS = 512


def speed(options: Options) -> None:
    times = run(_race, options)
    show_times(f"Wan transformer, dim 1536, 2 layers, 4,096 tokens, {options.ranks} ranks", times)
    one, peer, ours, _ = times.values()
    show_target("ulysses, speed against diffusers", ratio(peer, ours), least=1.0)
    show_target("ulysses, speed against one rank", ratio(one, ours), least=0.925 * options.ranks)


def compiled(options: Options) -> None:
    times = run(_race, options, True)
    show_times(
        f"Wan transformer, dim 1536, 2 layers, 4,096 tokens, compiled blocks, {options.ranks} ranks", times
    )
    peer, ours, eager = times.values()
    show_target("compiled ulysses, speed against compiled diffusers", ratio(peer, ours), least=1.0)
    show_target("compiled ulysses, speed against eager", ratio(eager, ours), least=1.0)


def _compile_blocks(model: nn.Module) -> None:
    model.compile_repeated_blocks()


def parallelize_with_diffusers(model: nn.Module) -> None:
    # It divides by the number of accelerators.
    with patch("torch.accelerator.device_count", lambda: 1) if model.device.type == "cpu" else nullcontext():
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=dist.get_world_size()))


def _race(options: Options, compiles: bool = False) -> dict[str, list[float]]:
    model = placed(WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2).eval(), options)
    latents, text = placed(torch.randn(LATENT), options), placed(torch.randn(1, TEXT_TOKENS, 4096), options)
    timestep = torch.tensor([500], device=latents.device)

    def denoise(model: nn.Module, latents: Tensor = latents) -> Tensor:
        return model(latents, timestep, text, return_dict=False)[0]

    peer, ours = Rival("diffusers", parallelize_with_diffusers), with_passes("ulysses")
    rivals = [UNTOUCHED, peer, ours, with_passes("ring")]
    if compiles:
        rivals = [then(peer, "compiled", _compile_blocks), then(ours, "compiled", _compile_blocks), ours]
    return race(model, denoise, rivals, options.repeats, lambda m: denoise(m, latents[..., :8, :8]))
