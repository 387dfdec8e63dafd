"""Attention models of diffusers, for video, images and audio. No token count is a multiple of 3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from cases import Case, Suite, padding_mask
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from torch import randn

SUITE = Suite("diffusers attention models", ["ulysses", "ring"])

VIDEO, IMAGE, TOKENS, TEXT = (2, 4, 5, 14, 22), (2, 4, 38, 38), (2, 361, 4), (2, 13, 16)
HEADS = {"num_attention_heads": 5, "attention_head_dim": 16}
DIT = HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 2}


def add(name: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> None:
    SUITE.cases.append(Case(name, partial(getattr(diffusers, name), **config), inputs))


def prompted(shape: tuple[int, ...], key: str = "hidden_states", **more: Any) -> dict[str, Any]:
    return {key: randn(shape), "encoder_hidden_states": randn(TEXT), "timestep": timesteps(), **more}


def masked(shape: tuple[int, ...], **more: Any) -> dict[str, Any]:
    return prompted(shape, encoder_attention_mask=padding_mask(13, 13, 5), **more)


def timesteps() -> torch.Tensor:
    return torch.tensor([500, 20])


add(
    "AuraFlowTransformer2DModel",
    partial(prompted, IMAGE),
    **HEADS,
    sample_size=38,
    num_mmdit_layers=1,
    num_single_dit_layers=1,
    joint_attention_dim=16,
    caption_projection_dim=80,
    pos_embed_max_size=361,
)
add(
    "CogVideoXTransformer3DModel",
    partial(prompted, (2, 5, 4, 14, 22)),
    **DIT,
    time_embed_dim=8,
    text_embed_dim=16,
    sample_width=22,
    sample_height=14,
    sample_frames=17,
    max_text_seq_length=13,
)
add(
    "CogView4Transformer2DModel",
    lambda: prompted(
        IMAGE, **dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.full((2, 2), 38))
    ),
    **DIT,
    text_embed_dim=16,
    time_embed_dim=8,
    condition_dim=4,
)
add(
    "CosmosTransformer3DModel",
    partial(prompted, VIDEO),
    **DIT,
    text_embed_dim=16,
    adaln_lora_dim=8,
    max_size=(8, 32, 32),
    concat_padding_mask=False,
)
add(
    "DiTTransformer2DModel",
    lambda: {"hidden_states": randn(IMAGE), "timestep": timesteps(), "class_labels": torch.tensor([3, 7])},
    **DIT,
    sample_size=38,
)
add(
    "FluxTransformer2DModel",
    lambda: prompted(
        TOKENS, pooled_projections=randn(2, 8), img_ids=torch.rand(361, 3) * 19, txt_ids=torch.zeros(13, 3)
    ),
    **DIT,
    num_single_layers=2,
    joint_attention_dim=16,
    pooled_projection_dim=8,
    axes_dims_rope=(4, 6, 6),
)
add(
    "Flux2Transformer2DModel",
    lambda: prompted(
        TOKENS, guidance=torch.ones(2), img_ids=torch.rand(361, 4) * 19, txt_ids=torch.zeros(13, 4)
    ),
    **DIT,
    num_single_layers=2,
    joint_attention_dim=16,
    axes_dims_rope=(4, 4, 4, 4),
)
add(
    "HunyuanVideoTransformer3DModel",
    lambda: masked(VIDEO, pooled_projections=randn(2, 8), guidance=torch.ones(2)),
    **DIT,
    num_single_layers=2,
    num_refiner_layers=1,
    text_embed_dim=16,
    pooled_projection_dim=8,
    rope_axes_dim=(4, 6, 6),
)
add(
    "LatteTransformer3DModel",
    partial(prompted, (2, 4, 7, 16, 16)),
    **DIT,
    cross_attention_dim=80,
    sample_size=16,
    patch_size=2,
    norm_type="ada_norm_single",
    caption_channels=16,
    video_length=7,
)
add(
    "LTXVideoTransformer3DModel",
    partial(masked, (2, 385, 4), num_frames=5, height=7, width=11),
    **DIT,
    cross_attention_dim=80,
    caption_channels=16,
)
add(
    "Lumina2Transformer2DModel",
    partial(masked, IMAGE),
    in_channels=4,
    hidden_size=64,
    num_layers=2,
    num_refiner_layers=1,
    num_attention_heads=4,
    num_kv_heads=2,
    multiple_of=16,
    axes_dim_rope=(4, 6, 6),
    cap_feat_dim=16,
)
add(
    "MochiTransformer3DModel",
    partial(masked, VIDEO),
    **DIT,
    pooled_projection_dim=16,
    text_embed_dim=16,
    time_embed_dim=8,
)
add(
    "PixArtTransformer2DModel",
    partial(masked, IMAGE),
    **DIT,
    cross_attention_dim=80,
    sample_size=38,
    caption_channels=16,
)
add(
    "QwenImageTransformer2DModel",
    lambda: prompted(
        TOKENS, encoder_hidden_states_mask=padding_mask(13, 13, 5), img_shapes=[(1, 19, 19)] * 2
    ),
    **DIT,
    joint_attention_dim=16,
    axes_dims_rope=(4, 6, 6),
)
add(
    "SanaTransformer2DModel",
    partial(masked, (2, 4, 17, 19)),
    **DIT,
    num_cross_attention_heads=5,
    cross_attention_head_dim=16,
    cross_attention_dim=80,
    caption_channels=16,
)
add(
    "SD3Transformer2DModel",
    lambda: prompted(IMAGE, pooled_projections=randn(2, 8)),
    **DIT,
    sample_size=38,
    joint_attention_dim=16,
    caption_projection_dim=80,
    pooled_projection_dim=8,
    dual_attention_layers=(0,),
    qk_norm="rms_norm",
)
add(
    "StableAudioDiTModel",
    lambda: prompted(
        (2, 4, 322),
        global_hidden_states=randn(2, 1, 8),
        rotary_embedding=get_1d_rotary_pos_embed(8, 323, use_real=True, repeat_interleave_real=False),
    ),
    **DIT,
    num_key_value_attention_heads=1,
    cross_attention_dim=16,
    time_proj_dim=8,
    global_states_input_dim=8,
    cross_attention_input_dim=16,
)
add(
    "UNet2DConditionModel",
    partial(prompted, (2, 4, 20, 28), "sample"),
    block_out_channels=(32, 64),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=16,
    attention_head_dim=4,
)
add(
    "UNet2DModel",
    lambda: {"sample": randn(2, 3, 20, 28), "timestep": timesteps()},
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
)
add(
    "UNetSpatioTemporalConditionModel",
    lambda: prompted((2, 5, 8, 8, 14), "sample", added_time_ids=randn(2, 3)),
    block_out_channels=(32, 64),
    down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
    up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
    addition_time_embed_dim=8,
    projection_class_embeddings_input_dim=24,
    layers_per_block=1,
    cross_attention_dim=16,
    num_attention_heads=4,
)
add(
    "WanTransformer3DModel",
    partial(prompted, VIDEO),
    **DIT,
    text_dim=16,
    freq_dim=16,
    ffn_dim=128,
    rope_max_seq_len=32,
)
