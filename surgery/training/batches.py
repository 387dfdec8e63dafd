"""Dividing the global batches of an epoch among the replicas. This is what a loader's workers run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from surgery.training.replicas import Replica
from surgery.training.seeding import drawn, generators_in, keeping_rng, reseed

T = TypeVar("T")

_INDICES_AT_ONCE = 4096


class Share(NamedTuple):
    """One replica's part of a global batch."""

    #: Indices or samples, each after its position in the epoch. If the replica has none, it repeats the
    #: global batch's first, because it still has to join the step's collectives.
    items: Sequence[tuple[int, Any]]
    #: The number of samples that each replica has.
    sizes: list[int]
    #: The seed and the epoch, and for a stream the worker.
    key: tuple[int, ...]


@dataclass
class Epoch:
    """Where an iteration starts. It is changed between iterations."""

    seed: int
    number: int = 0
    start: int = 0


@dataclass(frozen=True)
class Batching:
    replica: Replica
    #: That of a global batch, or None if a batch sampler decides.
    size: int | None
    drop_last: bool
    #: Whether a batch sampler's batch is for one replica.
    per_replica: bool

    def of_samples(self, items: Iterable[tuple[int, Any]], key: tuple[int, ...]) -> Iterator[Share]:
        assert self.size is not None
        for batch in _batched(items, self.size):
            if len(batch) == self.size or not self.drop_last:
                yield self._share(batch, self.even_sizes(len(batch)), key)

    def of_batches(
        self, batches: Iterable[Sequence[Any]], key: tuple[int, ...], start: int
    ) -> Iterator[Share]:
        position, count = 0, self.replica.count
        for joined in _batched(batches, count if self.per_replica else 1):
            batch = list(enumerate((index for part in joined for index in part), position))
            if position < start < position + len(batch):
                raise ValueError(f"the run stopped at sample {start}, which is inside a global batch now")
            if position >= start:
                sizes = [*map(len, joined), *[0] * (count - len(joined))]
                yield self._share(batch, sizes if self.per_replica else self.even_sizes(len(batch)), key)
            position += len(batch)

    def even_sizes(self, samples: int) -> list[int]:
        each, more = divmod(samples, self.replica.count)
        return [each + (index < more) for index in range(self.replica.count)]

    def _share(self, batch: list[tuple[int, Any]], sizes: list[int], key: tuple[int, ...]) -> Share:
        start, stop = list(pairwise(accumulate(sizes, initial=0)))[self.replica.index]
        return Share(batch[start:stop] or batch[:1], sizes, key)


@dataclass
class Order:
    """A sampler of shares. All ranks run the user's sampler under the same seed."""

    sampler: Any
    batching: Batching
    epoch: Epoch

    def __iter__(self) -> Iterator[Share]:
        key, start = (self.epoch.seed, self.epoch.number), self.epoch.start
        order = drawn(self._indices(), *key, "order", at_once=_INDICES_AT_ONCE)
        if self.batching.size is None:
            return self.batching.of_batches(order, key, start)
        return self.batching.of_samples(islice(enumerate(order), start, None), key)

    def _indices(self) -> Iterator[Any]:
        """As a generator, this runs under that seed from its first line."""
        yield from _for_epoch(self.sampler, self.epoch)


class _StandIn:
    """It has the attributes of the user's data set, which a ``worker_init_fn`` may read and set."""

    _own: Any

    def __init__(self, own: Any) -> None:
        vars(self)["_own"] = own

    def __getattr__(self, name: str) -> Any:
        if name == "_own" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._own.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._own.dataset, name, value)


@dataclass
class Source:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    batching: Batching
    epoch: Epoch
    held: list[Any] = field(default_factory=list)

    def collated(self, share: Share, samples: list[Any]) -> tuple[list[int], Any]:
        reseed(*share.key, share.items[0][0], "batch", held=self.held)
        return share.sizes, self.collate(samples)


class Samples(_StandIn, Dataset[Any]):
    """For a share of indices, the replicas' sizes and this one's batch."""

    def __init__(self, source: Source) -> None:
        source.held = generators_in(source.dataset, source.collate)
        super().__init__(source)

    def __getitem__(self, share: Share) -> tuple[list[int], Any]:
        source, samples = self._own, list[Any]()
        several = getattr(source.dataset, "__getitems__", None)
        with keeping_rng():
            for position, index in share.items:
                reseed(*share.key, position, held=source.held)
                samples += several([index]) if several else [source.dataset[index]]
            loaded: tuple[list[int], Any] = source.collated(share, samples)
        return loaded


class Stream(_StandIn, IterableDataset[Any]):
    """Every replica reads the whole stream, and keeps its share of each batch."""

    def __iter__(self) -> Iterator[tuple[list[int], Any]]:
        source, worker = self._own, get_worker_info()
        key = source.epoch.seed, source.epoch.number, worker.id if worker else 0
        samples = drawn(source.dataset, *key, at_once=1)
        for share in source.batching.of_samples(enumerate(samples), key):
            with keeping_rng():
                loaded = source.collated(share, [sample for _, sample in share.items])
            yield loaded


def _for_epoch(sampler: Any, epoch: Epoch) -> Any:
    """A copy that shuffles as ``DistributedSampler`` and the ``Trainer`` of one process do."""
    sampler = copy(sampler)
    if isinstance(getattr(sampler, "generator", 0), torch.Generator | None):
        seed = (epoch.seed + epoch.number) % 2**64
        sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch.number)
    if hasattr(sampler, "sampler"):
        sampler.sampler = _for_epoch(sampler.sampler, epoch)
    return sampler


def _batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
