"""The few numbers and words that ranks tell each other, as opposed to tensors' data."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery.comm.collectives import all_gather, fetch
from surgery.comm.group import Group
from surgery.comm.simulation import simulation
from surgery.comm.waiting import waiting_for
from surgery.comm.wire import as_bytes


def gather_numbers(numbers: Sequence[int], group: Group) -> list[list[int]]:
    """Each rank's ``numbers``, of which all have equally many."""
    mine = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if numbers and group.size > 1 and group.has_gloo:
        return [theirs.tolist() for theirs in _pairwise_gather(mine, group)]
    gathered = all_gather(mine, group)
    return [list(numbers)] * group.size if simulation() else gathered.tolist()  # simulated ranks agree


def _pairwise_gather(mine: Tensor, group: Group) -> list[Tensor]:
    """gloo pairs whatever collectives come next, and fills a short message up with stale data.

    So a rank that has left a call early would corrupt the others' results with its next handshake.
    These messages meet no collective, and their tag keeps them from those of another length.
    """
    inbox = [mine if index == group.rank else torch.empty_like(mine) for index in range(group.size)]
    pending = []
    for rank, theirs in zip(group.ranks, inbox):
        if theirs is not mine:
            with waiting_for([rank], "a handshake"):
                pending.append((rank, dist.irecv(theirs, rank, group.handle, len(mine))))
                pending.append((rank, dist.isend(mine, rank, group.handle, len(mine))))
    for rank, work in pending:
        with waiting_for([rank], "a handshake"):
            group.wait(work, mine)
    return inbox


def gather_text(text: str, group: Group) -> list[str]:
    """Each rank's ``text``."""
    data = text.encode(errors="replace")
    bounds = [0, *accumulate(length for (length,) in gather_numbers([len(data)], group))]
    local = torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    have = list(pairwise(bounds))
    gathered = fetch(local, 0, have, [(0, bounds[-1])] * group.size, group)
    joined = data * group.size if simulation() else bytes_of(gathered)
    return [joined[start:stop].decode() for start, stop in have]


def digest(data: bytes | bytearray) -> int:
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def bytes_of(tensor: Tensor) -> bytearray:
    """Its elements in row-major order."""
    if data := bytearray(tensor.nbytes):
        with without_dispatch_modes():  # this is no part of the model's work
            torch.frombuffer(data, dtype=torch.uint8).copy_(as_bytes(tensor.detach()))
    return data
