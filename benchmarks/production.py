"""Peak activations of production jobs on one device and on many, counted by ``surgery.plan``."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKLHunyuanVideo, WanTransformer3DModel
from monai.networks.nets import UNet

import surgery
from surgery.display.units import quantity, seconds

DISTRIBUTED = "place_output", {"on": "distributed"}
VOLUME = {"depth": -3, "height": -2, "width": -1}
DEVICE = surgery.Hardware(memory=80e9, speed=60e12, bandwidth=50e9)


class Job(NamedTuple):
    name: str
    model: torch.nn.Module
    passes: list[Any]
    inputs: tuple[torch.Tensor, ...]
    meshes: list[dict[str, int]]
    options: dict[str, Any]


def blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def jobs() -> Iterator[Job]:
    with surgery.empty_weights():
        vae = AutoencoderKLHunyuanVideo().bfloat16()
        wan = WanTransformer3DModel(
            num_attention_heads=24, in_channels=48, out_channels=48, ffn_dim=14336, num_layers=30
        )
        unet = UNet(3, 1, 14, (32, 64, 128, 256, 512), (2, 2, 2, 2), num_res_units=2)
    for frames, is_framewise in (33, True), (129, False):
        vae.use_framewise_decoding = is_framewise
        latents, name = blank(1, 16, frames // 4 + 1, 90, 160), f"HunyuanVideo decode, 720p, {frames} frames"
        yield Job(name, vae, ["vae_fast"], (latents,), [{"width": 8}], {"method": "decode"})
    inputs = blank(1, 48, 31, 44, 80), blank(1, 31 * 22 * 40, dtype=torch.float32), blank(1, 512, 4096)
    yield Job("Wan 2.2 TI2V-5B, 720p, 121 frames", wan.bfloat16(), ["ulysses"], inputs, [{"ulysses": 8}], {})
    volume, meshes = (
        blank(1, 1, 512, 512, 512, dtype=torch.float32),
        [dict.fromkeys(VOLUME, n) for n in (2, 4)],
    )
    yield Job(
        "3D U-Net, 512³, 14 classes",
        unet,
        ["patch_conv3d", DISTRIBUTED],
        (volume,),
        meshes,
        {"input_dim": VOLUME},
    )


def main() -> None:
    print("| job | mesh | one device | each rank | with weights | modelled time |")
    print("| --- | --- | --: | --: | --: | --: |")
    for job in jobs():
        forecast = surgery.plan(
            job.model.eval(), job.passes, job.inputs, mesh=job.meshes, hardware=DEVICE, **job.options
        )
        untouched = surgery.plan(
            job.model, ["data_parallel"], job.inputs, 1, method=job.options.get("method", "forward")
        )
        for each in sorted(forecast.candidates, key=lambda each: each.world_size):
            sizes = (
                untouched.alone.most("peak_activation_bytes"),
                *map(each.most, ("peak_activation_bytes", "peak_bytes")),
            )
            cells = (
                job.name,
                str(each),
                *(quantity(size, "B") for size in sizes),
                seconds(each.estimate.seconds),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
