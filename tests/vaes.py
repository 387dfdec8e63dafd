"""Real diffusers architectures, small, with seeded weights. No world size in use divides the widths."""

import diffusers
import torch

WAN = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
BLOCKS = {
    "block_out_channels": (8, 8, 16, 16),
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
IMAGE = {"down_block_types": ("DownEncoderBlock2D",) * 2, "block_out_channels": (32, 32)}

# name -> class, config, latent shape, pixel shape
MODELS = {
    "wan": ("AutoencoderKLWan", WAN, (1, 4, 3, 3, 7), (1, 3, 5, 16, 56)),
    "wan22": (
        "AutoencoderKLWan",
        WAN
        | {
            "decoder_base_dim": 16,
            "is_residual": True,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
        },
        (1, 4, 2, 2, 7),
        (1, 3, 5, 16, 112),
    ),
    "cogvideox": ("AutoencoderKLCogVideoX", BLOCKS, (1, 4, 5, 2, 7), (1, 3, 17, 16, 56)),
    "hunyuan": ("AutoencoderKLHunyuanVideo", BLOCKS, (1, 4, 2, 3, 7), (1, 3, 5, 16, 56)),
    "ltx": (
        "AutoencoderKLLTXVideo",
        {
            "latent_channels": 8,
            "block_out_channels": (8, 8, 16, 16),
            "decoder_block_out_channels": (8, 8, 16, 16),
            "layers_per_block": (1,) * 5,
            "decoder_layers_per_block": (1,) * 5,
            "decoder_inject_noise": (False, False, False, False, True),
            "patch_size": 2,
        },
        (1, 8, 2, 2, 7),
        (1, 3, 9, 32, 112),
    ),
    "mochi": (
        "AutoencoderKLMochi",
        {
            "encoder_block_out_channels": (32,) * 4,
            "decoder_block_out_channels": (32,) * 4,
            "layers_per_block": (1,) * 5,
        },
        (1, 12, 2, 2, 7),
        (1, 3, 7, 16, 56),
    ),
    "sd": (
        "AutoencoderKL",
        IMAGE | {"up_block_types": ("UpDecoderBlock2D",) * 2},
        (2, 4, 4, 7),
        (2, 3, 8, 14),
    ),
    "svd": ("AutoencoderKLTemporalDecoder", IMAGE, (3, 4, 4, 7), (3, 3, 8, 14)),
}


def build(name):
    """The model, a latent and some pixels."""
    cls, config, latent, pixels = MODELS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, cls)(**config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # constant weights would hide errors
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model, torch.randn(latent), torch.randn(pixels)


def build_tiled(name):
    """The model with small tiles switched on, and a latent of several."""
    model, latent, _ = build(name)
    sizes = {"tile_sample_min_height": 48, "tile_sample_min_width": 48}
    strides = {"tile_sample_stride_height": 32, "tile_sample_stride_width": 32}
    model.enable_tiling(**sizes, **({} if name == "cogvideox" else strides))
    return model, torch.randn(*latent.shape[:3], 7, 13)
