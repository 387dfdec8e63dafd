"""Decode a video on several devices: torchrun --nproc-per-node 2 examples/decode_video.py"""

import os
import time

import torch
from diffusers import AutoencoderKLWan

import surgery

device = surgery.init()  # this rank's GPU or NPU, or the CPU
torch.backends.cudnn.allow_tf32 = False  # only so that the comparison below is sharp
torch.set_grad_enabled(False)

# Every rank builds the same model and has the whole input. For real weights, use from_pretrained.
torch.manual_seed(0)
vae = AutoencoderKLWan().eval().to(device)
latents = torch.randn(1, 16, 2, 4, 7).to(device)

surgery.apply_passes(vae, ["patch_conv3d", "vae_tile"])
start = time.perf_counter()
video = vae.decode(latents).sample.cpu()  # the whole video, on every rank
seconds = time.perf_counter() - start

if os.environ.get("RANK", "0") == "0":
    print(surgery.report(vae))
    surgery.undo(vae).enable_tiling()
    expected = vae.decode(latents).sample.cpu()
    error = (video - expected).abs().max() / expected.abs().max()
    print(f"decoded {tuple(video.shape)} in {seconds:.1f} s; error against one process: {error:.1e}")
