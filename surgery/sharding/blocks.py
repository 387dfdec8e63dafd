"""Gathering fully sharded weights a block at a time, while the block before computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from surgery._torch import without_torch_function, write_count
from surgery._torch.bulk import distinct, parameters_of
from surgery._torch.compiler import IdleInGraph, compiling_the_method, without_compiler
from surgery.comm import wire
from surgery.comm.functional import is_in_graph
from surgery.comm.group import Group, Ranks
from surgery.comm.lockstep import Agenda, Order, meet
from surgery.comm.waiting import PeerLost
from surgery.sharding.packing import Packing
from surgery.sharding.subclass import ShardedTensor


@dataclass(eq=False)
class Blocks(IdleInGraph):
    """The modules whose weights ``group`` has split, in lists that travel together.

    It is a wrapper for the model's methods.

    Attributes:
        channel: The same ranks as ``group``, on connections that carry nothing else.
        orders: By method, the steps of its latest call.
    """

    members: Sequence[Sequence[nn.Module]]
    group: Group
    channel: Group
    orders: dict[str, Order] = field(default_factory=dict)
    #: Only a running pass refers to its gathers, so they are gone if it has raised.
    passes: "list[ref[Gathers]]" = field(default_factory=list)

    @property
    def replicas(self) -> Ranks:
        return self.group.replicas.ranks if self.group.replicas else self.group.ranks[:1]

    @property
    def running(self) -> "Gathers | None":
        """Those of the innermost forward or backward pass."""
        while self.passes and ((last := self.passes[-1]()) is None or not last.is_running()):
            self.passes.pop()
        return last if self.passes else None

    def weights(self) -> list[list[ShardedTensor]]:
        """Those that the modules have now. Each list has one dtype and one device."""
        found: dict[Any, list[ShardedTensor]] = defaultdict(list)
        seen: set[int] = set()
        for number, modules in enumerate(self.members):
            for key, weight in distinct(parameters_of(modules)).items():
                if not isinstance(weight, ShardedTensor) or key in seen:
                    continue
                if weight.group == self.group and type(weight.local) is Tensor:
                    found[number, weight.dtype, weight.device].append(weight)
                    seen.add(key)
        return list(found.values())

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.running or is_in_graph():
            return method(*args, **kwargs)
        with self._gathering(getattr(without_compiler(method), "__name__", "forward")):
            return method(*args, **kwargs)

    @contextmanager
    def _gathering(self, method: str) -> Iterator[None]:
        agenda = Agenda.join(self.orders.setdefault(method, []), self.replicas)
        if self.group.replicas:
            meet(self.group.ranks, f"calling {method}, for which all gather the weights")
        is_running = True
        gathers = Gathers(self, agenda, lambda: is_running)
        try:
            yield
        except PeerLost:
            raise
        except Exception:
            agenda.finish()  # the other replicas may still need this one's shards
            raise
        else:
            agenda.finish()
        finally:
            is_running = False
            gathers.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "passes": []}


class _Gather(NamedTuple):
    block: int
    packing: Packing
    buffer: Tensor
    stamps: list[Any]
    wait: Callable[[], None]


class Gathers:
    """Those of one pass. It holds the block that is in use, and the one that is expected next."""

    def __init__(self, blocks: Blocks, agenda: Agenda, is_running: Callable[[], bool]) -> None:
        self.channel, self.is_running, self.weights = blocks.channel, is_running, blocks.weights()
        self.agenda, self.number = agenda, agenda.admit(self)
        self.places = {
            id(weight): (block, index)
            for block, weights in enumerate(self.weights)
            for index, weight in enumerate(weights)
        }
        #: By id, whole weights of the present block that can't be freed, and so may as well be shared.
        self.kept: dict[int, tuple[Tensor, int | None]] = {}
        self._held: _Gather | None = None
        self._ahead: _Gather | None = None
        blocks.passes.append(ref(self))

    def fetch(self, weight: ShardedTensor) -> bool:
        """Have the values of ``weight`` ready for ``unpack``, if it is in a block."""
        if (place := self.places.get(id(weight))) is None:
            return False
        block, index = place
        for _ in range(2):  # it may have been written to since it set out
            if self._held and self._held.block == block and self._held.stamps[index] == _stamp(weight):
                return True
            self._release()
            self.agenda.ask((self.number, block))
        return self._held is not None and self._held.stamps[index] == _stamp(weight)

    def unpack(self, weight: ShardedTensor, whole: Tensor) -> Tensor:
        assert self._held is not None
        for source, target in self._held.packing.pairs(self._held.buffer, self.places[id(weight)][1], whole):
            target.copy_(source)
        return whole

    def perform(self, block: int, is_own: bool, /) -> None:
        if self._ahead and self._ahead.block != block:
            self._drop_ahead()
        gather, self._ahead = self._ahead or self._start(block), None
        if gather is not None:
            gather.wait()
            self._held = gather if is_own else self._held
        following = next((number for party, number in self.agenda.upcoming() if party == self.number), None)
        if following is not None and following != block:
            self._ahead = self._start(following)

    def close(self) -> None:
        self._drop_ahead()
        self._release()

    def _release(self) -> None:
        kept, self.kept, self._held = self.kept, {}, None
        if any(write_count(copy) != writes for copy, writes in kept.values()):
            raise RuntimeError(
                "the model has written to a view of a fully sharded weight, which is a view of a gathered "
                "copy: write to the weight itself or to its .data, or name its module in exclude="
            )

    def _drop_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.wait()

    def _start(self, block: int) -> _Gather | None:
        if block >= len(self.weights):  # the model has changed since the pass before
            return None
        weights = self.weights[block]
        packing = Packing([weight.spec for weight in weights])
        with torch.no_grad(), without_torch_function():
            buffer = weights[0].local.new_empty(packing.rows, packing.width)
            own = buffer[self.channel.rank]
            for index, weight in enumerate(weights):
                packing.shard(own, index).copy_(weight.local)
            wait = wire.all_gather(buffer.view(-1), own, self.channel, waits=False)
        return _Gather(block, packing, buffer, list(map(_stamp, weights)), wait)


def _stamp(weight: ShardedTensor) -> tuple[Any, ...]:
    return weight.memory, weight.memory.writes, weight.spec
