"""A whole text-to-video pipeline on several devices: torchrun --nproc-per-node 4 examples/generate_video.py

It needs a multiple of 4 ranks. For several machines, run it on each, with --nnodes and --rdzv-endpoint.
"""

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

import surgery

PASSES = {"transformer": ["cfg_parallel", "ulysses"], "vae": ["patch_conv3d", "vae_tile"]}


def small_pipeline(device):
    """With seeded weights, the same on every rank. For real ones, use WanPipeline.from_pretrained."""
    torch.manual_seed(0)
    transformer = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=16, freq_dim=16, ffn_dim=32, num_layers=2
    )
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1)
    vae.enable_tiling(48, 48, 32, 32)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = WanPipeline(None, None, vae=vae.eval(), scheduler=scheduler, transformer=transformer.eval())
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe):
    generator = torch.Generator("cpu").manual_seed(1)
    prompt, negative = torch.randn(2, 1, 7, 16, generator=generator, device="cpu").to(pipe.device)
    size = {"height": 32, "width": 80, "num_frames": 5, "num_inference_steps": 3, "output_type": "pt"}
    return pipe(prompt_embeds=prompt, negative_prompt_embeds=negative, generator=generator, **size).frames


def main():
    device = surgery.init()  # this rank's GPU or NPU, or the CPU
    torch.backends.cudnn.allow_tf32 = False  # only so that the comparison below is sharp
    topology = surgery.Topology(cfg=2, ulysses=-1, tile=2, width=2)

    pipe = surgery.apply_passes(small_pipeline(device), PASSES, mesh=topology)
    video = generate(pipe)  # the whole video, on every rank

    errors = topology.gather((video - generate(small_pipeline(device))).abs().max())
    if topology.is_main:
        print(surgery.report(pipe))
        print(f"made {tuple(video.shape)} on {topology}, {topology.nodes} node(s)")
        print(f"largest error of any rank against one process: {errors.max():.1e}")


if __name__ == "__main__":
    main()
