"""Every diffusers autoencoder that has a ``Conv3d``. No latent's width is a multiple of 3."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from cases import Case, Suite
from diffusers.models import autoencoders
from torch import nn

SUITE = Suite("diffusers autoencoders", ["patch_conv3d"])


def missing() -> list[str]:
    """The autoencoder classes of the installed diffusers that have a ``Conv3d`` and no case."""
    covered = {case.name.split()[0] for case in SUITE.cases}
    classes = inspect.getmembers(autoencoders, inspect.isclass)
    return [name for name, cls in classes if name not in covered and _has_conv3d(cls)]


def _has_conv3d(cls: type) -> bool:
    try:
        with torch.device("meta"):
            model = cls()
    except TypeError:  # it has no default config
        return "Conv3d" in inspect.getsource(inspect.getmodule(cls) or cls)
    return isinstance(model, nn.Module) and any(isinstance(m, nn.Conv3d) for m in model.modules())


def add(
    name: str,
    pixels: tuple[int, ...],
    latent: tuple[int, ...],
    *,
    prepare: Callable[[Any], None] = lambda _: None,
    decoding: dict[str, Any] | None = None,
    **config: Any,
) -> None:
    """``name`` starts with that of the class."""

    def model() -> nn.Module:
        prepare(built := getattr(diffusers, name.split()[0])(**config))
        return built

    SUITE.cases.append(Case(f"{name} encode", model, partial(torch.randn, pixels), "encode"))
    SUITE.cases.append(
        Case(f"{name} decode", model, lambda: {"z": torch.randn(latent), **(decoding or {})}, "decode")
    )


def small_tiles(model: Any) -> None:
    """Allegro runs only in tiles, whose size is not in its config."""
    model.enable_tiling()
    model.kernel, model.stride = (8, 16, 104), (4, 8, 80)


BLOCKS = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "latent_channels": 4}
NORMED_BLOCKS = BLOCKS | {"norm_num_groups": 2}
WAN = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}
HUNYUAN_15 = BLOCKS | {"spatial_compression_ratio": 8}
VIT_DECODER = NORMED_BLOCKS | {
    "spatial_downsample_factors": (2, 2, 2, 1),
    "temporal_downsample_factors": (1, 2, 2, 1),
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 4,
    "decoder_attention_head_dim": 16,
    "decoder_rope_dim_ratio": 0.75,
}

add("AutoencoderKLAllegro", (1, 3, 8, 16, 184), (1, 4, 2, 2, 23), prepare=small_tiles, **NORMED_BLOCKS)
add("AutoencoderKLCogVideoX", (1, 3, 17, 16, 104), (1, 4, 5, 2, 13), **NORMED_BLOCKS)
add(
    "AutoencoderKLCosmos",
    (1, 3, 9, 32, 104),
    (1, 4, 2, 4, 13),
    latent_channels=4,
    encoder_block_out_channels=(8, 16, 16, 16),
    decode_block_out_channels=(16, 16, 16, 16),
    num_layers=1,
)
add("AutoencoderKLHunyuanImageRefiner", (1, 3, 1, 32, 104), (1, 4, 1, 4, 13), **HUNYUAN_15)
add("AutoencoderKLHunyuanVideo", (1, 3, 5, 16, 104), (1, 4, 2, 3, 13), **NORMED_BLOCKS)
add("AutoencoderKLHunyuanVideo15", (1, 3, 5, 16, 104), (1, 4, 2, 3, 13), **HUNYUAN_15)
add(
    "AutoencoderKLKVAEVideo",
    (1, 3, 5, 16, 104),
    (1, 4, 2, 2, 13),
    ch=32,
    ch_mult=(1, 1, 1, 1),
    num_res_blocks=1,
    z_channels=4,
)
add(
    "AutoencoderKLLTX2Video",
    (1, 3, 9, 32, 208),
    (1, 8, 2, 2, 13),
    latent_channels=8,
    block_out_channels=(8, 16, 32, 64),
    decoder_block_out_channels=(16, 32, 64),
    layers_per_block=(1,) * 5,
    decoder_layers_per_block=(1,) * 4,
    patch_size=2,
)
add(
    "AutoencoderKLLTXVideo",
    (1, 3, 9, 32, 208),
    (1, 8, 2, 2, 13),
    latent_channels=8,
    block_out_channels=(8, 8, 16, 16),
    decoder_block_out_channels=(8, 8, 16, 16),
    layers_per_block=(1,) * 5,
    decoder_layers_per_block=(1,) * 5,
    patch_size=2,
)
add("AutoencoderKLMagvit", (1, 3, 9, 16, 104), (1, 4, 3, 2, 13), **NORMED_BLOCKS)
add("AutoencoderKLMiniMaxH3", (1, 3, 17, 16, 104), (1, 4, 7, 2, 13), **VIT_DECODER)
add("AutoencoderKLMiniMaxH3Image", (1, 3, 32, 104), (1, 4, 8, 13), **VIT_DECODER)
add(
    "AutoencoderKLMochi",
    (1, 3, 7, 16, 104),
    (1, 12, 2, 2, 13),
    encoder_block_out_channels=(32,) * 4,
    decoder_block_out_channels=(32,) * 4,
    layers_per_block=(1,) * 5,
)
add("AutoencoderKLPH3Image", (1, 3, 1, 32, 104), (1, 4, 1, 8, 13), **VIT_DECODER)
add("AutoencoderKLQwenImage", (1, 3, 5, 16, 104), (1, 4, 2, 3, 13), **WAN)
add(
    "AutoencoderKLTemporalDecoder",
    (3, 3, 8, 26),
    (3, 4, 4, 13),
    decoding={"num_frames": 3},
    block_out_channels=(32, 32),
    down_block_types=("DownEncoderBlock2D",) * 2,
)
add("AutoencoderKLWan (2.1)", (1, 3, 9, 16, 104), (1, 4, 3, 3, 13), **WAN)
add(
    "AutoencoderKLWan (2.2)",
    (1, 3, 5, 32, 208),
    (1, 4, 2, 2, 13),
    **WAN,
    decoder_base_dim=16,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
)
add("AutoencoderVidTok", (1, 3, 5, 16, 104), (1, 4, 2, 2, 13), ch=8, ch_mult=[1, 1, 2, 2], num_res_blocks=1)
add(
    "Kandinsky6SRVAE",
    (1, 3, 5, 32, 208),
    (1, 4, 2, 2, 13),
    latent_channels=4,
    encoder_block_out_channels=(8, 8, 16, 16, 32),
    decoder_block_out_channels=(8, 8, 16, 16, 32),
    layers_per_block=1,
)
