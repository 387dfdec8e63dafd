"""A data loader that is sharded by replica, not by rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from surgery._rng import set_state, state_of
from surgery.comm.comparison import check_equal
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.training.batches import Batching, Epoch, Order, Samples, Source, Stream
from surgery.training.gathering import gather_objects
from surgery.training.replicas import Replica
from surgery.training.seeding import generators_in, seed_from

_KEPT_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class ReplicaLoader:
    """Divides each batch of ``loader`` among the replicas of ``model``. Every rank makes one.

    The ranks of one replica get the same samples with the same random transforms, however they were seeded.
    Neither the order nor the transforms depend on the number of replicas. Each epoch has its own.

    Args:
        loader: The ``DataLoader`` that one process would use. Its batch is the global batch.
        model: The model, after ``apply_passes``.
        seed: Default: that of the loader's ``generator``, or else of torch, on the first rank.
        per_replica: A batch of ``loader`` is one replica's, and several in a row make a global batch.
        uneven: Allow global batches that the replicas can't share equally. Multiply each loss by ``weight``.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        model: Any,
        *,
        seed: int | None = None,
        per_replica: bool = False,
        uneven: bool = False,
    ) -> None:
        self.replica, world = Replica.of(model), Group.world()
        with failing_together(world):
            self._batching = _batching(loader, self.replica, per_replica)
            if seed is not None and type(seed) is not int:
                raise TypeError(f"seed must be a whole number, not {seed!r}")
        if seed is None:
            seed = (loader.generator or torch.default_generator).initial_seed()
        self.dataset, self._loader, self._allows_uneven = loader.dataset, loader, uneven
        self._epoch = Epoch(int(gather_text(str(seed), world)[0]))
        self._inner = self._inner_loader()
        #: The number of samples that each replica has in the latest batch.
        self.sizes = [1] * self.replica.count
        #: Whether the latest batch is the last of its epoch.
        self.at_end = False
        self._position, self._is_resumed = 0, False

        length, size = self._length(), self._batching.size
        check_equal({"the loader": f"{length} items, global batches of {size}"}, world.ranks)
        _share_generators(self.dataset if self._is_stream else self._sampler, world)
        if size:
            last = length % size if length and not loader.drop_last else 0
            for samples in size, last:
                self._check_even(self._batching.even_sizes(samples))

    @property
    def epoch(self) -> int:
        """It goes up by itself after each complete pass."""
        return self._epoch.number

    @property
    def weight(self) -> float:
        """The factor for this replica's mean loss on the latest batch. It is 1 if all have equally many.

        A replica that is left without a sample repeats another's, with the weight 0.
        """
        return self.sizes[self.replica.index] * self.replica.count / sum(self.sizes)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch or self.at_end:
            self._epoch.number, self._position, self._is_resumed, self.at_end = epoch, 0, False, False

    def state_dict(self) -> dict[str, int]:
        """Where the next batch begins. It is the same on all ranks, and holds for any number of replicas."""
        epoch, samples = (self.epoch + 1, 0) if self.at_end else (self.epoch, self._position)
        return {"seed": self._epoch.seed, "epoch": epoch, "samples": samples}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration goes on from there."""
        self._epoch.seed, self._epoch.number, self._position = state["seed"], state["epoch"], state["samples"]
        self._is_resumed, self.at_end = True, False

    def __len__(self) -> int:
        """The number of global batches in a whole epoch."""
        if (length := self._length()) is None:
            raise TypeError("the data set or its sampler has no length")
        batching = self._batching
        size = batching.size or (self.replica.count if batching.per_replica else 1)
        return length // size if batching.drop_last else -(-length // size)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def _batches(self, skipped: int = 0) -> Iterator[Any]:
        """One epoch, less its first ``skipped`` batches."""
        if self.at_end:  # the last batch was taken, and nothing asked for after it
            self.set_epoch(self.epoch + 1)
        start = self._position if self._is_resumed else 0
        if self._batching.size and not self._is_stream:  # then they need not be loaded
            start, skipped = start + skipped * self._batching.size, 0
        if not start and not skipped and self._loader.generator is None:
            # A DataLoader draws a seed here. So dropout goes on with the numbers that it has in one process.
            torch.empty((), dtype=torch.int64).random_()
        self._epoch.start, self._is_resumed, self.at_end = start, False, False
        self._position = 0 if self._is_stream else start
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        self._inner.generator.manual_seed(seed_from(self._epoch.seed, self.epoch))

        loaded = iter(self._inner)
        upcoming = next(loaded, None)
        while upcoming is not None:
            (sizes, batch), upcoming = upcoming, next(loaded, None)
            before, self._position = self._position, self._position + sum(sizes)
            if before < start < self._position:
                raise ValueError(f"the run stopped at sample {start}, which is inside a global batch now")
            if skipped:
                skipped -= 1
            elif before >= start:
                self._check_even(sizes)
                self.sizes, self.at_end = sizes, upcoming is None
                yield batch
        self.set_epoch(self.epoch + 1)

    @property
    def _is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def _sampler(self) -> Any:
        return self._loader.sampler if self._batching.size else self._loader.batch_sampler

    def _length(self) -> int | None:
        """In samples, or in batches if a batch sampler makes them."""
        with suppress(TypeError, NotImplementedError):
            return len(self.dataset if self._is_stream else self._sampler)  # type: ignore[arg-type]
        return None

    def _inner_loader(self) -> Any:
        loader = self._loader
        is_batched = loader.batch_sampler is not None
        collate = loader.collate_fn if is_batched else partial(_only_item, loader.collate_fn)
        source = Source(self.dataset, collate, self._batching, self._epoch)
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        options.update(
            batch_size=None, collate_fn=_unchanged, generator=torch.Generator(torch.get_default_device())
        )
        if self._is_stream:  # its workers learn the epoch as they start, so they can't persist
            return DataLoader(Stream(source), **options)
        order = Order(self._sampler, self._batching, self._epoch)
        return DataLoader(
            Samples(source), sampler=order, persistent_workers=loader.persistent_workers, **options
        )

    def _check_even(self, sizes: list[int]) -> None:
        if len(set(sizes)) > 1 and not self._allows_uneven:
            raise ValueError(
                f"{len(sizes)} replicas can't share a batch of {sum(sizes)} equally, so the mean of their "
                "losses would not be the batch's. Make the batch size a multiple and set drop_last=True, "
                "or pass uneven=True and multiply each loss by loader.weight"
            )


def _batching(loader: DataLoader[Any], replica: Replica, per_replica: bool) -> Batching:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"expected a DataLoader, not a {type(loader).__name__}")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(f"a {type(loader).__name__} iterates in its own way: give a plain DataLoader")
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise ValueError("a DistributedSampler shards by rank, not by replica: use shuffle=True in its place")
    if loader.batch_sampler is None and replica.count > 1 and not per_replica:
        raise ValueError("with batch_size=None each item is a whole batch, so it needs per_replica=True")
    size = 1 if loader.batch_sampler is None else loader.batch_size
    return Batching(
        replica, size and size * (replica.count if per_replica else 1), loader.drop_last, per_replica
    )


def _share_generators(owner: Any, world: Group) -> None:
    """Those that decide the order of the samples get the states that they have on the first rank."""
    held = generators_in(owner)
    check_equal({"the loader's own generators": str([type(each).__name__ for each in held])}, world.ranks)
    if held:
        for generator, state in zip(held, gather_objects([*map(state_of, held)], world)[0]):
            set_state(generator, state)


def _only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def _unchanged(loaded: Any) -> Any:
    return loaded
