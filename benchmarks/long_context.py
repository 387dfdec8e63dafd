"""The peak memory of a Llama training step on a long sequence."""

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
from torch import Tensor, nn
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


def memory(options: Options) -> None:
    alone = run_for_memory(_peaks, options, [UNTOUCHED, with_passes("chunk_tokens")], ranks=1)
    rivals = [with_passes("ulysses"), with_passes("ulysses", "chunk_tokens")]
    spread = run_for_memory(_peaks, options, rivals, ranks=RANKS)
    print(f"\nLlama training step, {TOKENS:,} tokens: peak above the weights, with the gradients")
    whole, expected = alone[UNTOUCHED.name]
    for ranks, found in (1, alone), (RANKS, spread):
        for name, (peak, own) in found.items():
            if (error := distance(own, expected)) > max(1e-4, 8 * torch.finfo(options.dtype).eps):
                raise AssertionError(f"{name} gives a wrong result: its relative error is {error:.1e}")
            label = f"{name}, {ranks} rank{'s' * (ranks > 1)}"
            print(f"  {label:52}{peak / 1e6:7.0f} MB  ({peak / whole:.3f})")
    show_target(f"{rivals[-1].name}, peak against untouched", spread[rivals[-1].name][0] / whole, most=0.1)


def _peaks(options: Options, rivals: list[Rival]) -> dict[str, tuple[float, Tensor]]:
    """For each rival: the bytes on its worst rank, and the loss with the norm of each gradient."""
    return {rival.name: _peak(options, rival) for rival in rivals}


@torch.enable_grad()
def _peak(options: Options, rival: Rival) -> tuple[float, Tensor]:
    torch.manual_seed(0)
    model = placed(LlamaForCausalLM(LlamaConfig(**SIZES, max_position_embeddings=TOKENS)), options)
    ids = torch.randint(SIZES["vocab_size"], (1, TOKENS), device="cpu").to(model.device)
    rival.prepare(model)
    _step(model, ids[:, :WARM_UP])  # so that code that loads on first use does not count
    model.zero_grad()
    before = reset_peak_memory(model.device)
    loss = _step(model, ids)
    peak = largest(peak_memory(model.device) - before)
    return peak, torch.stack([loss, *(weight.grad.norm().float() for weight in model.parameters())]).cpu()


def _step(model: nn.Module, ids: Tensor) -> Tensor:
    """The output, with its logits, lives through the backward pass, as in a usual loop."""
    out = model(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    return out.loss.detach()
