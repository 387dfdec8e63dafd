"""Decode a video on several ranks and in one process, and compare the two."""

import os
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from surgery import _device as devices
from surgery.api import apply_passes
from surgery.comm.world import init
from surgery.launch.pool import RankPool
from surgery.reporting import report

_PASSES = ["patch_conv3d", "vae_tile"]
_TOLERANCE = 1e-4
_FRAMES, _HEIGHT, _WIDTH = 2, 10, 20


class InputError(ValueError):
    """The model or the latents can't be used."""


@dataclass
class _Measurement:
    video: Tensor
    seconds: float
    peak_bytes: int
    device: str
    report: str


def run(model: str | None, latents_file: str | None, ranks: int | None) -> bool:
    """Print the comparison, and return whether the results agree."""
    if find_spec("diffusers") is None:
        raise InputError("the demo needs diffusers: install this package with its 'demo' extra")
    saved = None if latents_file is None else _read_latents(Path(latents_file).expanduser())
    vae = _load_vae(model)
    latents = _latents_for(vae, saved)
    ranks = ranks or max(2, devices.device_count())
    threads = max(1, (os.cpu_count() or 1) // ranks)
    print(
        f"Decoding {tuple(latents.shape)} with {type(vae).__name__} ({model or 'seeded weights'}).",
        flush=True,
    )
    del vae

    with RankPool(1, threads=threads) as pool:
        (alone,) = pool.run(_decode, model, latents, False)
    with RankPool(ranks, threads=threads) as pool:
        together = pool.run(_decode, model, latents, True)

    expected, videos = alone.video, [measurement.video for measurement in together]
    error = torch.stack([(video - expected).abs().max() for video in videos]).max() / expected.abs().max()
    print(f"\n{together[0].report}\n")
    print(f"{'':<14}{'device':<8}{'time':>9}{'peak memory above the model':>30}")
    for name, row in [("one process", alone), *((f"rank {rank}", row) for rank, row in enumerate(together))]:
        print(f"{name:<14}{row.device:<8}{row.seconds:>7.1f} s{row.peak_bytes / 1e6:>27.0f} MB")
    speed_up = alone.seconds / max(row.seconds for row in together)
    print(f"\nspeed-up: {speed_up:.2f}x, with {threads} CPU thread{'s' * (threads > 1)} in each process")
    print(f"error against one process: {error:.1e} of the largest value in {tuple(expected.shape)}")
    return bool(error <= _TOLERANCE)


@torch.no_grad()
def _decode(model: str | None, latents: Tensor, rewrite: bool) -> _Measurement:
    device = init()
    devices.use_full_precision()
    vae, latents = _load_vae(model).to(device), latents.to(device)
    if rewrite:
        apply_passes(vae, _PASSES)
    else:
        vae.enable_tiling()
    vae.decode(latents[..., :2, :2])  # one-time set-up is not part of the timing
    baseline, start = devices.reset_peak_memory(device), time.perf_counter()
    video = vae.decode(latents).sample
    devices.synchronize(device)
    seconds, peak = time.perf_counter() - start, devices.peak_memory(device) - baseline
    return _Measurement(video.cpu(), seconds, peak, str(device), str(report(vae)))


def _load_vae(model: str | None) -> Any:
    import diffusers

    if model is None:
        torch.manual_seed(0)
        return diffusers.AutoencoderKLWan().eval()
    path = Path(model).expanduser()
    if path.is_file() or (not path.exists() and model.startswith((".", "/", "~"))):
        raise InputError(f"--model {model!r} is not a folder")
    failures = []
    for subfolder in "vae", None:
        if path.is_dir() and not (path / (subfolder or "") / "config.json").exists():
            continue
        try:
            source = str(path) if path.is_dir() else model
            vae = diffusers.AutoModel.from_pretrained(source, subfolder=subfolder, use_safetensors=True)
        except Exception as error:
            failures.append(str(error))
            continue
        if not all(hasattr(vae, name) for name in ("decode", "decoder", "use_tiling")):
            raise InputError(f"--model {model!r} is a {type(vae).__name__}, not a VAE with tiling")
        return vae.float().eval()
    raise InputError(f"can't load --model {model!r}: {failures[0] if failures else 'it has no config.json'}")


def _read_latents(path: Path) -> Tensor:
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"can't read --latents {str(path)!r} as a safetensors file: {error}") from error
    if "latents" not in tensors and len(tensors) != 1:
        raise InputError(f"{path} must hold one tensor, or one named 'latents'; it holds {sorted(tensors)}")
    latents = tensors["latents"] if "latents" in tensors else next(iter(tensors.values()))
    if not (latents.is_floating_point() and latents.numel() and latents.float().isfinite().all()):
        raise InputError(f"the latents in {path} must be finite floating-point numbers, at least one")
    return latents.float()


def _latents_for(vae: Any, saved: Tensor | None) -> Tensor:
    """``saved``, checked against the decoder's first convolution; or else seeded noise."""
    first = next((m for m in vae.decoder.modules() if isinstance(m, (nn.Conv2d, nn.Conv3d))), None)
    if first is None:
        raise InputError(f"the decoder of {type(vae).__name__} has no convolution")
    channels, sizes = first.in_channels, (_FRAMES, _HEIGHT, _WIDTH)[-len(first.kernel_size) :]
    if saved is None:
        return torch.randn(1, channels, *sizes, generator=torch.Generator().manual_seed(0))
    latents = saved.unsqueeze(0) if saved.ndim == len(sizes) + 1 else saved
    if latents.ndim != len(sizes) + 2 or latents.size(1) != channels:
        expected = ", ".join(["batch", str(channels), *("frames", "height", "width")[-len(sizes) :]])
        raise InputError(f"the latents have shape {tuple(saved.shape)}, but this VAE takes ({expected})")
    return latents
