"""The memory of a Llama training step on a long sequence."""

from typing import NamedTuple

import torch
from harness import (
    UNTOUCHED,
    Options,
    Rival,
    distance,
    largest,
    placed,
    run_for_memory,
    show_target,
    with_passes,
)
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from surgery._device import peak_memory, reset_peak_memory

TOKENS, WARM_UP, RANKS = 4096, 1100, 4
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}


class Step(NamedTuple):
    """Bytes above the loaded model, on the worst rank."""

    #: As the backward pass begins.
    saved: float
    #: At any time, with the weights' gradients and the buffers of collectives.
    peak: float
    #: The loss, and the norm of each gradient.
    outcome: Tensor


def memory(options: Options) -> None:
    alone = run_for_memory(_steps, options, [UNTOUCHED, with_passes("chunk_tokens")], ranks=1)
    rivals = [with_passes("ulysses"), with_passes("ulysses", "chunk_tokens")]
    spread = run_for_memory(_steps, options, rivals, ranks=RANKS)
    print(f"\nLlama training step, {TOKENS:,} tokens: saved activations, and the peak with the gradients")
    whole = alone[UNTOUCHED.name]
    for ranks, steps in (1, alone), (RANKS, spread):
        for name, step in steps.items():
            if (error := distance(step.outcome, whole.outcome)) > max(
                1e-4, 8 * torch.finfo(options.dtype).eps
            ):
                raise AssertionError(f"{name} gives a wrong result: its relative error is {error:.1e}")
            figures = (f"{own / 1e6:7.0f} MB ({own / full:.3f})" for own, full in zip(step[:2], whole[:2]))
            print(f"  {f'{name}, on {ranks}':44}", *figures)
    show_target(
        f"{rivals[-1].name}, peak against untouched", spread[rivals[-1].name].peak / whole.peak, most=0.1
    )


def _steps(options: Options, rivals: list[Rival]) -> dict[str, Step]:
    return {rival.name: _step(options, rival) for rival in rivals}


@torch.enable_grad()
def _step(options: Options, rival: Rival) -> Step:
    """The output, with its logits, lives through the backward pass, as in a usual loop."""
    torch.manual_seed(0)
    model = placed(LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False)), options)
    ids = torch.randint(SIZES["vocab_size"], (1, TOKENS), device="cpu").to(device := model.device)
    rival.prepare(model)
    short = ids[:, :WARM_UP]
    model(short, labels=short).loss.backward()  # so that code that loads on first use does not count
    model.zero_grad()
    before = reset_peak_memory(device)
    out = model(ids, labels=ids)
    forward, saved = peak_memory(device), reset_peak_memory(device)
    out.loss.backward()
    peak = max(forward, peak_memory(device))
    outcome = torch.stack([out.loss.detach(), *(x.grad.norm().float() for x in model.parameters())]).cpu()
    return Step(largest(saved - before), largest(peak - before), outcome)
