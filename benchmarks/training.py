"""A Llama training step with a batch for each rank, beside DDP and FSDP2."""

import copy
import time
from collections.abc import Callable

import torch
from harness import Options, distance, largest, placed, ratio, run, run_for_memory, show_target, show_times
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import surgery
from surgery._device import peak_memory, reset_peak_memory, synchronize
from surgery.comm.group import Group

TOKENS = 512
SIZES = {
    "vocab_size": 8000,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
}
LOCAL = "data_parallel", {"batch": "local"}


def _fsdp2(model: LlamaForCausalLM) -> nn.Module:
    mesh = init_device_mesh(model.device.type, (Group.world().size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


RIVALS: dict[str, Callable[[LlamaForCausalLM], nn.Module]] = {
    "DDP": DistributedDataParallel,
    "data_parallel": lambda model: surgery.apply_passes(model, [LOCAL], strict=True),
    "FSDP2": _fsdp2,
    "shard_weights": lambda model: surgery.apply_passes(model, [LOCAL, "shard_weights"], strict=True),
}
PAIRS = ("data_parallel", "DDP"), ("shard_weights", "FSDP2")


def step(options: Options) -> None:
    times = run(_times, options)
    show_times(f"Llama training step, {TOKENS} tokens on each of {options.ranks} ranks", times)
    peaks = {name: run_for_memory(_peak, options, name, ranks=options.ranks) for name in RIVALS}
    for name, peak in peaks.items():
        print(f"  {f'{name}, peak':52}{peak / 1e6:7.0f} MB")
    for ours, theirs in PAIRS:
        show_target(f"{ours}, time against {theirs}", ratio(times[ours], times[theirs]), most=1.05)
    show_target("shard_weights, peak against FSDP2", peaks["shard_weights"] / peaks["FSDP2"], most=1.05)


class _Training:
    def __init__(self, model: LlamaForCausalLM, name: str) -> None:
        seeded = torch.Generator().manual_seed(Group.world().rank)
        self.ids = torch.randint(model.config.vocab_size, (1, TOKENS), generator=seeded).to(model.device)
        self.model = RIVALS[name](model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self) -> Tensor:
        loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@torch.enable_grad()
def _times(options: Options) -> dict[str, list[float]]:
    """All take the same steps, so each must have the same loss."""
    model = placed(LlamaForCausalLM(LlamaConfig(**SIZES)), options)
    runs = {name: _Training(copy.deepcopy(model), name) for name in RIVALS}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for repeat in range(-2, options.repeats):
        losses = []
        for name in reversed(runs) if repeat % 2 else runs:
            synchronize(model.device)
            largest(0)
            start = time.perf_counter()
            losses.append(runs[name].step())
            synchronize(model.device)
            times[name] += [largest(time.perf_counter() - start)] * (repeat >= 0)
        error = largest(max(distance(loss, losses[0]) for loss in losses))
        if error > max(1e-3, 8 * torch.finfo(options.dtype).eps):
            raise AssertionError(f"the losses differ by {error:.1e} of their value")
    return times


@torch.enable_grad()
def _peak(options: Options, name: str) -> float:
    """With the weights and the optimizer's state, in a warm step."""
    small = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    _Training(placed(LlamaForCausalLM(small), options), name).step()  # code loads on first use
    before = reset_peak_memory(device := surgery.init(device=options.device))
    training = _Training(placed(LlamaForCausalLM(LlamaConfig(**SIZES)), options), name)
    training.step()
    reset_peak_memory(device)
    training.step()
    return largest(peak_memory(device) - before)
