"""Making sure that the ranks are about to do the same thing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from surgery._tree import find
from surgery.comm.collectives import all_gather, broadcast, fetch
from surgery.comm.device import default_generators
from surgery.comm.group import Group
from surgery.comm.simulation import simulation

# The calls that drew noise, after which this rank got its own stream back.
_hidden_draws = Counter[str]()


@contextmanager
def lockstep(name: str, inputs: Any, group: Group) -> Iterator[None]:
    """Check that all ranks call ``name`` on tensors of the same shapes, and let them draw the same noise.

    Inside, every rank's generators continue the first rank's stream. A rank that was seeded
    differently gets its own stream back afterwards.
    """
    if group.size == 1:
        yield
        return
    call, generators = _describe(name, inputs), generators_of(inputs)
    try:
        digests = gather_numbers([digest(call.encode()), noise_digest(generators)], group)
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {group.ranks[group.rank]} called {name}, but not all of ranks {list(group.ranks)} "
            f"did. Every rank must make the same calls. ({error})"
        ) from error
    calls, streams = zip(*digests)
    if len(set(calls)) > 1:
        lines = [f"  rank {rank}: {text}" for rank, text in zip(group.ranks, gather_text(call, group))]
        raise RuntimeError("\n".join(["the ranks disagree on what they call:", *lines]))

    own = [generator.get_state() for generator in generators]
    if len(set(streams)) > 1:
        for generator, state in zip(generators, own):
            generator.set_state(broadcast(state.clone(), 0, group).clone())
    try:
        yield
    finally:
        if streams[group.rank] != streams[0]:
            _hidden_draws["calls"] += noise_digest(generators) != streams[0]
            for generator, state in zip(generators, own):
                generator.set_state(state)


def generators_of(inputs: Any) -> list[torch.Generator]:
    """The generators that a call on ``inputs`` may draw from."""
    defaults = default_generators(tensor.device for tensor in find(Tensor, inputs))
    return [*defaults, *find(torch.Generator, inputs)]


def digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def noise_digest(generators: Sequence[torch.Generator]) -> int:
    return digest(b"".join(bytes(generator.get_state().tolist()) for generator in generators))


def noise_mark(generators: Sequence[torch.Generator]) -> tuple[int, int]:
    """Changes with any draw, also with one from the first rank's stream."""
    return noise_digest(generators), _hidden_draws["calls"]


def gather_numbers(numbers: Sequence[int], group: Group) -> list[list[int]]:
    """Each rank's ``numbers``, of which all have equally many."""
    gathered = all_gather(torch.tensor(numbers, dtype=torch.int64, device="cpu"), group)
    return [list(numbers)] * group.size if simulation() else gathered.tolist()  # simulated ranks agree


def gather_text(text: str, group: Group) -> list[str]:
    """Each rank's ``text``."""
    data = text.encode(errors="replace")
    bounds = [0, *accumulate(length for (length,) in gather_numbers([len(data)], group))]
    local = torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    have = list(pairwise(bounds))
    gathered = fetch(local, 0, have, [(0, bounds[-1])] * group.size, group)
    joined = data * group.size if simulation() else bytes(gathered.tolist())
    return [joined[start:stop].decode() for start, stop in have]


def _describe(name: str, inputs: Any) -> str:
    grad = torch.is_grad_enabled()
    parts = [
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device.type}"
        + " requiring grad" * (grad and tensor.requires_grad)
        for tensor in find(Tensor, inputs)
    ]
    parts += ["a generator" for _ in find(torch.Generator, inputs)]
    return f"{name}({', '.join(parts)}) with autograd {'on' if grad else 'off'}"
