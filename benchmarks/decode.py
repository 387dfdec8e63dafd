"""Time a full-size Wan decode on one rank and on several: python benchmarks/decode.py

The runs alternate in the same processes, so that a drift in the machine's speed meets both. Each
rank has one thread, and the outputs are compared before a time counts.
"""

import argparse
import statistics
import time

import torch
from diffusers import AutoencoderKLWan

import surgery
from surgery.comm.agreement import gather_numbers
from surgery.comm.collectives import broadcast
from surgery.comm.device import synchronize, use_full_precision
from surgery.comm.group import Group
from surgery.comm.launch import RankPool

LATENT = (1, 16, 2, 16, 26)


def timed_decode(vae: torch.nn.Module, latents: torch.Tensor) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    video = vae.decode(latents).sample
    synchronize(video.device)
    return video, time.perf_counter() - start


@torch.no_grad()
def measure(passes: list[str], repeats: int) -> tuple[list[float], list[float], float]:
    """This rank's times alone (on the first rank only) and together, and its largest error."""
    device, world = surgery.init(), Group.world()
    use_full_precision()
    torch.manual_seed(0)
    vae, latents = AutoencoderKLWan().eval().to(device), torch.randn(LATENT).to(device)
    alone, together, error = [], [], 0.0
    for _ in range(repeats):
        if world.rank == 0:
            expected, seconds = timed_decode(vae, latents)
            alone.append(seconds)
        surgery.apply_passes(vae, passes, strict=True)
        gather_numbers([0], world)  # start together
        video, seconds = timed_decode(vae, latents)
        together.append(seconds)
        surgery.undo(vae)
        expected = broadcast(expected if world.rank == 0 else torch.empty_like(video), 0, world)
        error = max(error, ((video - expected).abs().max() / expected.abs().max()).item())
        assert error < 1e-4, f"wrong result: error {error}"
    return alone, together, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--passes", nargs="+", default=["patch_conv3d", "vae_tile"])
    options = parser.parse_args()
    with RankPool(options.ranks) as pool:
        alone, together, errors = zip(*pool.run(measure, options.passes, options.repeats))
    rows = {"1 rank": alone[0], f"{options.ranks} ranks": [max(times) for times in zip(*together)]}
    for name, times in rows.items():
        print(f"{name:8} median {statistics.median(times):5.1f} s of {', '.join(f'{t:.1f}' for t in times)}")
    one, many = map(statistics.median, rows.values())
    print(f"speed-up {one / many:.2f}x, error {max(errors):.1e}")


if __name__ == "__main__":
    main()
