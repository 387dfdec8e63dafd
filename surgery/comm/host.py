"""The few numbers and words that ranks tell each other, as opposed to tensors' data.

They travel between the hosts over gloo, on connections of their own. So they never wait for a device's
queue, and can't be mistaken for a tensor that a rank is still waiting for.
"""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._digest import digest
from surgery._names import by_ranks
from surgery._torch import default_store
from surgery.comm.group import Group, Ranks
from surgery.comm.simulation import simulation
from surgery.comm.waiting import PeerLost, peer_lost, waiting_for
from surgery.comm.world import GLOO_ADVICE, has_peers, job_timeout, position, settings


class Topic(IntEnum):
    """What a handshake is for. Zero marks one that has not arrived."""

    CONSISTENCY_CHECK = 1
    NUMBERS = 2
    TEXT = 3
    VALUES = 4


#: The numbers in a handshake, with its topic.
_WIDTH = 10


class HostGroup:
    """gloo connections between ``ranks``. Its members make it together, and no other rank takes part.

    ``torch.distributed`` does not know of it, so it works whatever backend the job was started with.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.rank, self.size = ranks, ranks.index(position()[0]), len(ranks)
        self._backend = self._connect()
        self._fault: str | None = None

    @staticmethod
    def of(ranks: Ranks) -> "HostGroup":
        made = settings().host_groups
        if (group := made.get(ranks)) is None:
            group = made[ranks] = HostGroup(ranks)
        return group

    def handshake(self, topic: Topic, *numbers: int) -> "list[array[int]]":
        """For each of the ``numbers``, what every rank has given. It is one collective.

        gloo pairs whatever messages come next, and a wrong length aborts the process. So every exchange
        opens with one of these, which all have one length. An all-to-all takes a single hop, where gloo's
        all-gather goes round a ring.
        """
        if self._fault:
            raise PeerLost(self._fault)
        outbox = array("q", (topic, *numbers) + (0,) * (_WIDTH - 1 - len(numbers))) * self.size
        inbox = array("q", (0,)) * (_WIDTH * self.size)
        try:
            self._all_to_all(inbox, outbox, [], [])
        except RuntimeError as error:
            silent = [rank for rank, heard in zip(self.ranks, inbox[::_WIDTH]) if not heard]
            others = [rank for rank in silent if rank != self.ranks[self.rank]]
            raise peer_lost(others or self.ranks, "a handshake", error) from error
        if not all_equal(topics := inbox[::_WIDTH]):
            names = (Topic(value).name.lower().replace("_", " ") for value in topics)
            lines = by_ranks(zip(self.ranks, names))
            self._fault = "\n  ".join(["the ranks are out of step, so restart the job. They sent:", *lines])
            raise PeerLost(self._fault)
        return [inbox[index::_WIDTH] for index in range(1, len(numbers) + 1)]

    def all_gather(self, topic: Topic, data: bytes) -> list[bytes]:
        """Each rank's ``data``, of any length. If all have the same, it is not sent."""
        lengths, digests = self.handshake(topic, len(data), digest(data))
        if all_equal(digests):
            return [data] * self.size
        inbox = bytearray(sum(lengths))
        with waiting_for(self.ranks, "a handshake"):
            self._all_to_all(inbox, bytearray(data * self.size), lengths.tolist(), [len(data)] * self.size)
        return [bytes(inbox[start:stop]) for start, stop in pairwise(accumulate(lengths, initial=0))]

    def broadcast(self, buffer: Tensor, source: int) -> Tensor:
        """Fill the contiguous ``buffer`` with that of the rank with index ``source``, and return it."""
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, job_timeout()
        with waiting_for(self.ranks, "a broadcast"):
            self._backend.broadcast([buffer], options).wait()
        return buffer

    def isend(self, buffer: Tensor, target: int) -> Any:
        return self._backend.send([buffer], target, 0)

    def irecv(self, buffer: Tensor, source: int) -> Any:
        return self._backend.recv([buffer], source, 0)

    def _all_to_all(self, inbox: Any, outbox: Any, incoming: list[int], outgoing: list[int]) -> None:
        options = dist.AllToAllOptions()
        options.timeout = job_timeout()
        self._backend.alltoall_base(_as_tensor(inbox), _as_tensor(outbox), incoming, outgoing, options).wait()

    def _connect(self) -> Any:
        store = dist.PrefixStore(f"surgery/{digest(repr(self.ranks).encode())}", default_store())
        # A launcher's store outlives a job, with the addresses of its connections.
        attempt = store.add(str(self.ranks[self.rank]), 1)
        try:
            return dist.ProcessGroupGloo(
                dist.PrefixStore(f"attempt {attempt}", store), self.rank, self.size, job_timeout()
            )
        except RuntimeError as error:
            if absent := [rank for rank in self.ranks if store.add(str(rank), 0) < attempt]:
                raise peer_lost(absent, "making a process group", error) from error
            raise RuntimeError(f"{GLOO_ADVICE} ({error})") from error


def all_equal(numbers: "array[int]") -> bool:
    return numbers[1:].tobytes() == numbers[:-1].tobytes()  # which makes no Python object for each rank


def gather_bytes(topic: Topic, data: bytes, ranks: Ranks) -> list[bytes]:
    """Each rank's ``data``. Simulated ranks all have the same."""
    if len(ranks) == 1 or not has_peers():
        return [data] * len(ranks)
    return HostGroup.of(ranks).all_gather(topic, data)


def gather_numbers(numbers: Sequence[int], group: Group) -> list[list[int]]:
    """Each rank's ``numbers``."""
    gathered = gather_bytes(Topic.NUMBERS, array("q", numbers).tobytes(), group.ranks)
    return [array("q", data).tolist() for data in gathered]


def gather_text(text: str, group: Group) -> list[str]:
    """Each rank's ``text``."""
    return [data.decode() for data in gather_bytes(Topic.TEXT, text.encode(errors="replace"), group.ranks)]


def _as_tensor(buffer: Any) -> Tensor:
    """Bytes on the same memory."""
    if not buffer:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8)


def first_offer(key: str, offer: Callable[[], str]) -> str:
    """The text of the first rank that had one for ``key``. None waits for another, or has to ask."""
    if not has_peers() or simulation():
        return offer()
    store, key, own = default_store(), f"surgery/offers/{key}", None
    with suppress(dist.DistError):  # the store's rank has finished, and compares nothing more
        if store.check([key]):
            return bytes(store.get(key)).decode()
        own = offer()
        return bytes(store.compare_set(key, "", own)).decode()
    return own or offer()
