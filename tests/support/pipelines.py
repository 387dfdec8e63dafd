"""Stock diffusers pipelines with tiny seeded models, each with the arguments of a request."""

import diffusers
import torch
import transformers
from torch import nn


def _finished(pipe):
    for module in (x for x in pipe.components.values() if isinstance(x, nn.Module)):
        module.eval()
        for weight in module.parameters():
            if not weight.any():  # as a ControlNet's outputs are at first
                nn.init.normal_(weight, std=0.05)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _image_vae(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        **options,
    )


def _prompts(tokens=7, features=16):
    return {name: torch.randn(1, tokens, features) for name in ("prompt_embeds", "negative_prompt_embeds")}


def wan():
    """Two transformers, each called twice in a row for guidance."""
    first, second = (
        diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            in_channels=4,
            out_channels=4,
            text_dim=16,
            freq_dim=16,
            ffn_dim=48,
            num_layers=2,
            rope_max_seq_len=64,
        )
        for _ in range(2)
    )
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(
        None, None, vae=vae, scheduler=scheduler, transformer=first, transformer_2=second, boundary_ratio=0.6
    )
    return _finished(pipe), _prompts() | {"height": 48, "width": 112, "num_frames": 5}


def stable_diffusion_with_controlnet():
    """A U-Net with guidance in one batch, a ControlNet, and a small text encoder."""
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        cross_attention_dim=16,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        sample_size=64,
        attention_head_dim=4,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8))
    config = transformers.CLIPTextConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionControlNetPipeline(
        _image_vae(),
        transformers.CLIPTextModel(config),
        None,
        unet,
        controlnet,
        scheduler,
        None,
        None,
        requires_safety_checker=False,
    )
    return _finished(pipe), _prompts() | {"image": torch.rand(1, 3, 32, 56)}


def flux():
    """No guidance, and text and image tokens in one sequence."""
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), _image_vae(shift_factor=0.1)
    pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    prompts = {"prompt_embeds": torch.randn(1, 7, 16), "pooled_prompt_embeds": torch.randn(1, 8)}
    return _finished(pipe), prompts | {"height": 36, "width": 60}


def stable_diffusion_3_image_to_image():
    """It encodes too, and its three heads don't go round two ranks."""
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=32,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=3,
        joint_attention_dim=16,
        caption_projection_dim=24,
        pooled_projection_dim=8,
        pos_embed_max_size=32,
    )
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), _image_vae(shift_factor=0.1)
    pipe = diffusers.StableDiffusion3Img2ImgPipeline(transformer, scheduler, vae, *[None] * 6)
    pooled = {name: torch.randn(1, 8) for name in ("pooled_prompt_embeds", "negative_pooled_prompt_embeds")}
    return _finished(pipe), _prompts() | pooled | {
        "image": torch.rand(1, 3, 32, 56),
        "height": 32,
        "width": 56,
    }


def cogvideox():
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=16,
        num_layers=2,
        sample_width=14,
        sample_height=6,
        sample_frames=9,
        max_text_seq_length=7,
    )
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4, 4, 8, 8), latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    pipe = diffusers.CogVideoXPipeline(None, None, vae, transformer, diffusers.CogVideoXDDIMScheduler())
    return _finished(pipe), _prompts() | {"height": 48, "width": 112, "num_frames": 9}


def ltx():
    """With a mask over the prompt."""
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        cross_attention_dim=24,
        num_layers=2,
        caption_channels=16,
    )
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        patch_size=1,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        spatio_temporal_scaling=(True, True, False, False),
        decoder_spatio_temporal_scaling=(True, True, False, False),
    )
    pipe = diffusers.LTXPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, None, None, transformer)
    masks = dict.fromkeys(
        ["prompt_attention_mask", "negative_prompt_attention_mask"], torch.arange(7)[None] < 5
    )
    return _finished(pipe), _prompts() | masks | {"height": 32, "width": 64, "num_frames": 5}


def ddpm():
    """One U-Net, and fresh noise in each step."""
    unet = diffusers.UNet2DModel(
        sample_size=(16, 28),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return _finished(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())), {}


PIPELINES = [
    wan,
    stable_diffusion_with_controlnet,
    flux,
    stable_diffusion_3_image_to_image,
    cogvideox,
    ltx,
    ddpm,
]


def generate(pipe, request, steps=3):
    generator = torch.Generator().manual_seed(1)
    return torch.as_tensor(
        pipe(**request, num_inference_steps=steps, generator=generator, output_type="np")[0]
    )
