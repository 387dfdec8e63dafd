"""The host's time for a warm call, on models with their real depth and almost no width."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from diffusers import AutoencoderKLWan, FluxTransformer2DModel, WanTransformer3DModel
from harness import Call, Options, distance, largest, placed, ratio, run, show_target
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import surgery

ROUNDS = 5


def flux(options: Options) -> tuple[nn.Module, Call]:
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(
        num_attention_heads=4, attention_head_dim=8, axes_dims_rope=(2, 2, 4), **sizes
    )
    inputs = _random(options, (1, 16, 4), (1, 8, 8), (1, 8), (1,), (16, 3), (8, 3))
    return model, lambda model: model(*inputs).sample


def wan_transformer(options: Options) -> tuple[nn.Module, Call]:
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    model = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=12, **sizes)
    inputs = _random(options, (1, 4, 2, 4, 8), (1,), (1, 8, 8))
    return model, lambda model: model(*inputs).sample


def llama(options: Options) -> tuple[nn.Module, Call]:
    config = LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=32, num_attention_heads=4)
    tokens = (32 * _random(options, (1, 16))[0]).long().clamp(max=31)
    return LlamaForCausalLM(config), lambda model: model(tokens, use_cache=False).logits


def wan_decode(options: Options) -> tuple[nn.Module, Call]:
    (latents,) = _random(options, (1, 16, 6, 1, 2 * options.ranks))
    return AutoencoderKLWan(base_dim=4), lambda model: model.decode(latents).sample


CASES = [
    (flux, "ulysses"),
    (wan_transformer, "ulysses"),
    (wan_transformer, "tensor_parallel"),
    (llama, "ulysses"),
    (wan_decode, "patch_conv3d"),
]


def overhead(options: Options) -> None:
    print(f"\nCPU time of the calling thread against the untouched model's, {options.ranks} ranks")
    for name, (factor, seconds) in run(_measure_all, options).items():
        show_target(f"{name} ({seconds * 1e3:.0f} ms untouched)", factor, most=3)


def _measure_all(options: Options) -> dict[str, tuple[float, float]]:
    return {f"{build.__name__}, {name}": _measure(options, build, name) for build, name in CASES}


def _measure(
    options: Options, build: Callable[..., tuple[nn.Module, Call]], name: str
) -> tuple[float, float]:
    model, call = build(options)
    model = placed(model.eval(), options)
    rewritten = surgery.apply_passes(copy.deepcopy(model), [name], strict=True)
    for _ in range(3):
        error = distance(call(rewritten), call(model))
    if error > max(1e-3, 8 * torch.finfo(options.dtype).eps):
        raise AssertionError(f"{name} gives a wrong result: its relative error is {error:.1e}")

    def seconds(model: nn.Module) -> float:
        start = time.thread_time()  # waiting for another rank takes none
        call(model)
        return time.thread_time() - start

    ours, theirs = zip(*((seconds(rewritten), seconds(model)) for _ in range(ROUNDS * options.repeats)))
    return largest(ratio(ours, theirs)), statistics.median(theirs)


def _random(options: Options, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [placed(torch.rand(shape), options) for shape in shapes]
