"""Real architectures with seeded weights, each with the inputs of one call, at two sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, FluxTransformer2DModel, WanTransformer3DModel
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    last_layer: nn.Module
    inputs: dict[str, Tensor]
    method: str = "forward"

    def __call__(self) -> Tensor:
        out = (self.model if self.method == "forward" else getattr(self.model, self.method))(**self.inputs)
        return out if isinstance(out, Tensor) else out.sample


#: Takes whether to build at production size.
Builder = Callable[[bool], Workload]


def build(builder: Builder, device: torch.device, dtype: torch.dtype, full_size: bool = False) -> Workload:
    """Made on ``device`` and in ``dtype`` at once: a production model may not fit in the host's memory."""
    torch.manual_seed(0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            workload = builder(full_size)
    finally:
        torch.set_default_dtype(before)
    workload.model.eval()
    return workload


def wan_decode(full_size: bool) -> Workload:
    """At production size, 81 frames of 720 by 1280."""
    if full_size:
        vae = AutoencoderKLWan()
        return Workload(vae, vae.decoder.conv_out, {"z": torch.randn(1, 16, 21, 90, 160)}, "decode")
    vae = AutoencoderKLWan(
        base_dim=8, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True], scale_factor_spatial=2
    )
    return Workload(vae, vae.decoder.conv_out, {"z": torch.randn(1, 16, 2, 4, 17)}, "decode")


def tiled_wan_decode(_: bool) -> Workload:
    workload = wan_decode(full_size=False)
    workload.model.enable_tiling(24, 24, 20, 20)
    return workload


def flux_step(full_size: bool) -> Workload:
    """At production size, all 57 blocks on a picture of 1024 by 1024 and 512 tokens of text."""
    small = {
        "num_layers": 1,
        "num_single_layers": 1,
        "num_attention_heads": 8,
        "attention_head_dim": 16,
        "axes_dims_rope": (4, 6, 6),
        "joint_attention_dim": 32,
    }
    model = FluxTransformer2DModel(**({} if full_size else small))
    batch, side, words = (1, 64, 512) if full_size else (2, 5, 8)
    rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    inputs = {
        "hidden_states": torch.randn(batch, side * side, 64),
        "encoder_hidden_states": torch.randn(batch, words, model.config.joint_attention_dim),
        "pooled_projections": torch.randn(batch, model.config.pooled_projection_dim),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": torch.stack([0 * rows, rows, columns], -1).flatten(0, 1),
        "txt_ids": torch.zeros(words, 3, dtype=torch.int64),
    }
    return Workload(model, model.proj_out, inputs)


def wan_blocks(full_size: bool) -> Workload:
    """At production size, 4 of Wan 14B's 40 blocks on the 75,600 tokens of 81 frames at 720p."""
    small = {
        "num_attention_heads": 8,
        "attention_head_dim": 16,
        "ffn_dim": 64,
        "text_dim": 32,
        "num_layers": 2,
    }
    model = WanTransformer3DModel(**({"num_layers": 4} if full_size else small))
    latent, words = ((1, 16, 21, 90, 160), 512) if full_size else ((2, 16, 3, 6, 10), 8)
    inputs = {
        "hidden_states": torch.randn(latent),
        "timestep": torch.full(latent[:1], 500),
        "encoder_hidden_states": torch.randn(latent[0], words, model.config.text_dim),
    }
    return Workload(model, model.proj_out, inputs)


class _SpelledOutAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        weights = (q @ k.transpose(-2, -1) / 4).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


def spelled_out_attention(_: bool) -> Workload:
    model = nn.Sequential(_SpelledOutAttention(), nn.Linear(32, 32))
    return Workload(model, model[-1], {"input": torch.randn(2, 45, 32)})


class _MaskedAttention(_SpelledOutAttention):
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        frames = torch.arange(x.size(1), device=x.device) // 100
        mask = torch.where(frames[:, None] >= frames, 0.0, -torch.inf).to(x.dtype)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def masked_attention(_: bool) -> Workload:
    model = nn.Sequential(_MaskedAttention(), nn.Linear(32, 32))
    return Workload(model, model[-1], {"input": torch.randn(1, 1100, 32)})


def long_mlp(_: bool) -> Workload:
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
    return Workload(model, model[-1], {"input": torch.randn(1, 2500, 32)})


def normalised_convolution(_: bool) -> Workload:
    norm = nn.BatchNorm3d(8)
    nn.init.normal_(norm.running_mean)
    model = nn.Sequential(nn.Conv3d(4, 8, 3), norm, nn.SiLU(), nn.Conv3d(8, 4, 1))
    return Workload(model, model[-1], {"input": torch.randn(1, 4, 4, 8, 12)})


def _convolutions(channels: int, size: tuple[int, ...], full_size: bool) -> Workload:
    """Two in a row, so that the layout is kept between them."""
    channels, size = (channels, size) if full_size else (channels // 4, (4, 16, 24))
    first, second = (nn.Conv3d(channels, channels, 3, padding=1) for _ in range(2))
    return Workload(
        nn.Sequential(first, nn.SiLU(), second), second, {"input": torch.randn(1, channels, *size)}
    )


def narrow_convolutions(full_size: bool) -> Workload:
    return _convolutions(96, (4, 720, 1280), full_size)


def wide_convolutions(full_size: bool) -> Workload:
    return _convolutions(384, (2, 180, 320), full_size)


NAMES = {
    narrow_convolutions: "2 convolutions, 96 channels",
    wide_convolutions: "2 convolutions, 384 channels",
    masked_attention: "attention with a mask",
    long_mlp: "an MLP on many tokens",
    wan_decode: "Wan decode",
    tiled_wan_decode: "Wan decode, tiled",
    flux_step: "Flux step",
    wan_blocks: "Wan blocks",
    spelled_out_attention: "attention by hand",
    normalised_convolution: "a convolution and a batch norm",
}
