"""Playing one rank of a job whose other ranks don't exist."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from torch import Tensor

from surgery._torch import register_group

_current: ContextVar["Simulation | None"] = ContextVar("simulation", default=None)

#: The simulation that this thread is in, if any.
simulation = _current.get


def has_values() -> bool:
    """False in a simulation on fake tensors."""
    return (job := simulation()) is None or job.has_values


class Peers(Protocol):
    """A link to the ``ranks`` that are played together with this one. Ranks are global."""

    ranks: tuple[int, ...]

    def send(self, tensor: Tensor, target: int, topic: str) -> None: ...

    def receive(self, tensor: Tensor, source: int, topic: str) -> None: ...

    def gather(self, value: Any, ranks: Sequence[int]) -> list[Any]: ...


class Simulation:
    """Rank ``rank`` of ``world_size``. Its process groups send nothing, and count what they would.

    Args:
        counts: Gets ``collectives``, and ``bytes_`` and ``messages_``, each ``sent`` and ``received``.
        receive: Called with each tensor that another rank would have written to.
        device_type: Its tensors are sent from where they are, and not by way of the host.
        has_values: False if its tensors are fake, so that there is nothing to measure.
        peers: Within a group of these alone, sends and broadcasts do arrive.
        link: Given the sizes of a collective's messages out and in. Its result is called to wait for them.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        counts: Counter[str],
        receive: Callable[[Tensor], None],
        device_type: str = "cpu",
        has_values: bool = True,
        peers: Peers | None = None,
        link: Callable[[Sequence[int], Sequence[int]], Callable[[], None]] | None = None,
    ) -> None:
        self.has_values, self._peers, self.link = has_values, peers, link
        self.rank, self.world_size, self.counts, self.receive = rank, world_size, counts, receive
        self._backends = ",".join(f"{kind}:simulated" for kind in dict.fromkeys(["cpu", device_type]))
        self._groups: dict[tuple[int, tuple[int, ...]], _ProcessGroup] = {}
        self._cleanup = ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, this is the job, whatever job the process has joined."""
        with self._cleanup:
            self._cleanup.callback(_current.reset, _current.set(self))
            yield

    @property
    def communicators(self) -> int:
        """How many process groups this rank has made. One of a further channel counts once it is used."""
        return sum(not channel or group.is_used for (channel, _), group in self._groups.items())

    def process_group(self, ranks: tuple[int, ...], channel: int = 0) -> Any:
        if (channel, ranks) not in self._groups:
            group = self._groups[channel, ranks] = _ProcessGroup(self, ranks)
            self._cleanup.callback(register_group(group, ranks, self._backends))
        return self._groups[channel, ranks]

    def peers_among(self, ranks: Sequence[int]) -> Peers | None:
        """None unless all of ``ranks`` are being played."""
        return self._peers if self._peers and set(ranks) <= set(self._peers.ranks) else None


class _Done:
    """Like real work, it keeps its buffers alive."""

    def __init__(self, buffers: Sequence[Tensor], on_wait: Callable[[], None] | None) -> None:
        self._buffers, self._on_wait = buffers, on_wait

    def wait(self, *_: Any) -> bool:
        if self._on_wait is not None:
            self._on_wait()
        return True

    def is_completed(self) -> bool:
        return True


class _ProcessGroup:
    """The methods of a process group that ``torch.distributed`` calls for this package."""

    def __init__(self, world: Simulation, ranks: tuple[int, ...]) -> None:
        self._world, self._rank, self._size = world, ranks.index(world.rank), len(ranks)
        self._ranks, self._peers = ranks, world.peers_among(ranks)
        self.is_used = False
        shown = ranks if len(ranks) <= 4 else (*ranks[:2], "...", ranks[-1])
        self.group_name = f"ranks {', '.join(map(str, shown))}"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def all_to_all_single(
        self, inbox: Tensor, outbox: Tensor, incoming: list[int], outgoing: list[int], _: Any
    ) -> _Done:
        self._world.receive(inbox)
        return self._start(
            [inbox, outbox], self._remote_bytes(outbox, outgoing), self._remote_bytes(inbox, incoming)
        )

    alltoall_base = all_to_all_single  # its name in earlier releases of torch

    def allreduce(self, tensors: list[Tensor], _: Any) -> _Done:
        """As a ring does it: twice round, with one share of the tensor in each message."""
        if self._peers:
            self._peers.gather(None, self._ranks)  # it begins when the last rank arrives
        self._world.receive(tensors[0])
        shares = [-(-tensors[0].nbytes // self._size)] * (2 * (self._size - 1))
        return self._start(tensors, shares, shares)

    def all_gather_single(self, inbox: Tensor, outbox: Tensor, _: Any) -> _Done:
        return self._once_round(inbox, outbox, outbox.nbytes)

    def reduce_scatter_single(self, inbox: Tensor, outbox: Tensor, _: Any) -> _Done:
        return self._once_round(inbox, outbox, inbox.nbytes)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # in earlier releases

    def _once_round(self, inbox: Tensor, outbox: Tensor, shard_bytes: int) -> _Done:
        self._world.receive(inbox)
        return self._start([inbox, outbox], *[[shard_bytes] * (self._size - 1)] * 2)

    def broadcast(self, tensors: list[Tensor], options: Any) -> _Done:
        """As one message, since the backends relay it."""
        if options.rootRank != self._rank:
            return self._receive(tensors, options.rootRank, "broadcast")
        return self._send(tensors, (index for index in range(self._size) if index != self._rank), "broadcast")

    def send(self, tensors: list[Tensor], target: int, *_: Any) -> _Done:
        return self._send(tensors, [target], "send")

    def recv(self, tensors: list[Tensor], source: int, *_: Any) -> _Done:
        return self._receive(tensors, source, "send")

    def _send(self, tensors: list[Tensor], targets: Iterable[int], topic: str) -> _Done:
        if self._peers:
            for target in targets:
                self._peers.send(tensors[0], self._ranks[target], topic)
        return self._start(tensors, [tensors[0].nbytes], [])

    def _receive(self, tensors: list[Tensor], source: int, topic: str) -> _Done:
        if self._peers:
            self._peers.receive(tensors[0], self._ranks[source], topic)
        else:
            self._world.receive(tensors[0])
        return self._start(tensors, [], [tensors[0].nbytes])

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a simulated process group has no {name}")

    def _remote_bytes(self, tensor: Tensor, rows: list[int]) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        row_bytes = tensor.nbytes // max(len(tensor), 1)
        return [count * row_bytes for rank, count in enumerate(rows) if count and rank != self._rank]

    def _start(self, buffers: list[Tensor], sent: Sequence[int], received: Sequence[int]) -> _Done:
        self.is_used = True
        self._world.counts["collectives"] += 1
        for direction, sizes in ("sent", sent), ("received", received):
            self._world.counts[f"bytes_{direction}"] += sum(sizes)
            self._world.counts[f"messages_{direction}"] += sum(map(bool, sizes))
        return _Done(buffers, self._world.link(sent, received) if self._world.link else None)
