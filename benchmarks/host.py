"""The host's time for a warm call, on models with their real depth and almost no width."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan, FluxTransformer2DModel, WanTransformer3DModel
from harness import Options, distance, largest, placed, ratio, run, show_target
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import surgery

ROUNDS = 5


@dataclass(frozen=True)
class Case:
    model: nn.Module
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    method: str = "forward"


#: Gives what is called in place of the method of a rewritten model.
Mode = Callable[[Case, nn.Module], Callable[..., Any]]


def flux(options: Options) -> Case:
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(
        num_attention_heads=4, attention_head_dim=8, axes_dims_rope=(2, 2, 4), **sizes
    )
    inputs = _random(options, (1, 16, 4), (1, 8, 8), (1, 8), (1,), (16, 3), (8, 3))
    return Case(model, tuple(inputs))


def wan_transformer(options: Options) -> Case:
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    model = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=12, **sizes)
    inputs = _random(options, (1, 4, 2, 4, 8), (1,), (1, 8, 8))
    return Case(model, tuple(inputs))


def llama(options: Options) -> Case:
    config = LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=32, num_attention_heads=4)
    tokens = (32 * _random(options, (1, 16))[0]).long().clamp(max=31)
    return Case(LlamaForCausalLM(config), (tokens,), {"use_cache": False})


def wan_decode(options: Options) -> Case:
    (latents,) = _random(options, (1, 16, 6, 1, 2 * options.ranks))
    return Case(AutoencoderKLWan(base_dim=4), (latents,), method="decode")


CASES = [
    (flux, "ulysses"),
    (wan_transformer, "ulysses"),
    (wan_transformer, "tensor_parallel"),
    (llama, "ulysses"),
    (wan_decode, "patch_conv3d"),
]


def overhead(options: Options) -> None:
    _show(options, "eager", _eager, CASES, most=3)


def exported(options: Options) -> None:
    _show(options, "exported", _exported, CASES, most=1.5)


def compiled(options: Options) -> None:
    _show(options, "compiled", _compiled, CASES[:-1], most=1)  # the decoder has no repeated blocks


def _eager(case: Case, model: nn.Module) -> Callable[..., Any]:
    return model if case.method == "forward" else getattr(model, case.method)


def _exported(case: Case, model: nn.Module) -> Callable[..., Any]:
    return surgery.export(model, case.args, case.kwargs, case.method)


def _compiled(case: Case, model: nn.Module) -> Callable[..., Any]:
    torch.compiler.reset()
    for blocks in model.modules():
        for block in blocks if isinstance(blocks, nn.ModuleList) and len(blocks) > 10 else ():
            block.compile(fullgraph=True)
    return model


def _show(options: Options, title: str, mode: Mode, cases: list[Any], most: float) -> None:
    print(f"\nCPU time of the calling thread, {title}, against the untouched model's, {options.ranks} ranks")
    for name, (factor, seconds) in run(_measure_all, options, mode, cases).items():
        show_target(f"{name} ({seconds * 1e3:.0f} ms untouched)", factor, most=most)


def _measure_all(options: Options, mode: Mode, cases: list[Any]) -> dict[str, tuple[float, float]]:
    return {
        f"{build.__name__}, {name}": _measure(options, mode, build(options), name) for build, name in cases
    }


def _measure(options: Options, mode: Mode, case: Case, name: str) -> tuple[float, float]:
    model = placed(case.model.eval(), options)
    rewritten = mode(case, surgery.apply_passes(copy.deepcopy(model), [name], strict=True))
    calls = [partial(each, *case.args, **case.kwargs) for each in (rewritten, _eager(case, model))]
    for _ in range(4):
        error = distance(*(call()[0] for call in calls))
    if error > max(1e-3, 8 * torch.finfo(options.dtype).eps):
        raise AssertionError(f"{name} gives a wrong result: its relative error is {error:.1e}")

    def seconds(call: Callable[[], Any]) -> float:
        start = time.thread_time()  # waiting for another rank takes none
        call()
        return time.thread_time() - start

    ours, theirs = zip(*([seconds(call) for call in calls] for _ in range(ROUNDS * options.repeats)))
    return largest(ratio(ours, theirs)), statistics.median(theirs)


def _random(options: Options, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [placed(torch.rand(shape), options) for shape in shapes]
