"""Small, seeded stand-ins for the names that the manual's code leaves to the reader."""

import functools
import tempfile

import diffusers
import torch
from safetensors.torch import save_file
from torch import nn

import surgery
from support.trainers import llama

SMALL_REQUEST = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 3, "output_type": "pt"}


def seeded(function):
    """The result is the same on every rank, and the caller's RNG is left alone."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return function(*args, **kwargs)

    return call


class SmallPipeline(diffusers.WanPipeline):
    """It makes a small video by default, and needs no text encoder."""

    def __call__(self, prompt, **options):
        return super().__call__(prompt, **SMALL_REQUEST | options)

    def encode_prompt(self, prompt, device, **_):
        generator = torch.Generator().manual_seed(len(prompt))
        return torch.randn(2, 1, 7, 16, generator=generator, device="cpu").to(device).unbind()


class MyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(2))
        )

    def forward(self, tokens):
        return self.blocks(tokens)


@seeded
def load_vae():
    return diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval()


@seeded
def load_pipeline(*_, **__):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=16, freq_dim=16, ffn_dim=32, num_layers=2
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = SmallPipeline(None, None, vae=load_vae(), scheduler=scheduler, transformer=transformer.eval())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def checkpoint_folder():
    folder = tempfile.mkdtemp(dir=".")
    save_file(MyModel().state_dict(), f"{folder}/model.safetensors")
    return folder


MAKERS = {
    "surgery": lambda: surgery,
    "torch": lambda: torch,
    "load_pipeline": lambda: load_pipeline,
    "pipe": load_pipeline,
    "prompt": lambda: "a red fox in the snow",
    "load_vae": lambda: load_vae,
    "vae": load_vae,
    "latents": lambda: torch.randn(1, 16, 1, 2, 5),
    "target": lambda: torch.randn(1, 3, 1, 16, 40),
    "MyModel": lambda: MyModel,
    "model": MyModel,
    "tokens": lambda: torch.randn(4, 5, 8),
    "next_tokens": lambda: torch.rand(4, 5, 8),
    "checkpoint_folder": checkpoint_folder,
    "unet": lambda: nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 3, 3, padding=1)),
    "my_slab": lambda: torch.randn(1, 1, 4, 4, 3),
    "llama": llama,
    "token_rows": lambda: [{"input_ids": row, "labels": row} for row in torch.randint(31, (8, 6))],
    "dataset": lambda: list(zip(torch.randn(8, 5, 8), torch.rand(8, 5, 8))),
    "my_labels": lambda: torch.randint(3, (1, 4, 4, 3)),
}


def stand_ins(names):
    return {name: seeded(make)() for name, make in MAKERS.items() if name in names}
