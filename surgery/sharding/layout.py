"""Which part of a tensor each rank holds."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from surgery.comm.collectives import Interval, even_intervals, exchange, fetch
from surgery.comm.group import Group

if TYPE_CHECKING:
    from surgery.sharding.advice import Advice


@dataclass(frozen=True)
class Layout:
    """Rank ``r`` holds positions ``bounds[r]`` to ``bounds[r + 1]`` along ``dim``, which may be none.

    The dim consists of ``outer`` periods of ``bounds[-1]`` positions, all cut alike. So a tensor that
    is cut along its width stays in place when height and width are flattened into one dim.

    ``advice`` follows the output of a layer that wants to know how its output is best cut.
    """

    group: Group
    dim: int
    bounds: tuple[int, ...]
    outer: int = 1
    advice: "Advice | None" = field(default=None, compare=False, repr=False)

    @staticmethod
    def even(group: Group, dim: int, period: int, *, unit: int = 1, outer: int = 1) -> "Layout":
        """Cut at multiples of ``unit`` into pieces as equal as can be, the larger ones first."""
        stops = (unit * stop for _, stop in even_intervals((0, period // unit), group.size))
        return Layout(group, dim, (0, *stops), outer)

    @staticmethod
    def on_one_rank(group: Group, holder: int, dim: int, size: int) -> "Layout":
        return Layout(group, dim, tuple(size * (rank > holder) for rank in range(group.size + 1)))

    @property
    def period(self) -> int:
        return self.bounds[-1]

    @cached_property
    def size(self) -> int:
        """The global size of the dim."""
        return self.outer * self.period

    @cached_property
    def intervals(self) -> tuple[Interval, ...]:
        return tuple(pairwise(self.bounds))

    @cached_property
    def interval(self) -> Interval:
        """This rank's interval."""
        return self.bounds[self.group.rank], self.bounds[self.group.rank + 1]

    @cached_property
    def lengths(self) -> list[int]:
        """Each rank's local size of the dim."""
        return [self.outer * (stop - start) for start, stop in self.intervals]

    @cached_property
    def holders(self) -> list[int]:
        """The ranks whose pieces are not empty."""
        return [rank for rank, length in enumerate(self.lengths) if length]

    def at(self, dim: int) -> "Layout":
        """The same cut on another dim."""
        return self if dim == self.dim else Layout(self.group, dim, self.bounds, self.outer, self.advice)

    def window(self, start: int, length: int) -> "Layout":
        """The layout of ``length`` positions from ``start``. The dim must have one period."""
        return Layout(
            self.group, self.dim, tuple(min(max(bound - start, 0), length) for bound in self.bounds)
        )

    def local_shape(self, shape: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        length = self.lengths[self.group.rank if rank is None else rank]
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])

    def take(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """A rank's piece of a tensor that is whole along the dim; by default, this rank's."""
        start, stop = self.interval if rank is None else self.intervals[rank]
        if self.outer == 1:
            return whole.narrow(self.dim, start, stop - start)
        return self._merge_periods(self._split_periods(whole).narrow(self.dim + 1, start, stop - start))

    def fetch(self, local: Tensor, want: Sequence[Interval]) -> Tensor:
        """The positions ``want[rank]`` of each period, with zeros beyond the ends."""
        if self.group.level and tuple(want) != self.intervals:
            return _across(self.group, partial(self._fetch, want=want), local, [self.dim])
        return self._fetch(local, want)

    def _fetch(self, local: Tensor, want: Sequence[Interval]) -> Tensor:
        if self.outer == 1:
            return fetch(local, self.dim, self.intervals, want, self.group)
        periods = self._split_periods(local)
        return self._merge_periods(fetch(periods, self.dim + 1, self.intervals, want, self.group))

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor. Each rank's use of it adds to the gradient."""
        return self.fetch(local, [(0, self.period)] * self.group.size)

    def move(self, local: Tensor, target: "Layout") -> Tensor:
        """This rank's piece under ``target``: a rebalance along one dim, or else an all-to-all."""
        if target is self:
            return local
        if (self.dim, self.outer) == (target.dim, target.outer):
            return self.fetch(local, target.intervals)
        move = self._regroup if self.dim == target.dim else self._all_to_all
        return _across(self.group, partial(move, target=target), local, [self.dim, target.dim])

    def _regroup(self, local: Tensor, target: "Layout") -> Tensor:
        """To other periods along the same dim."""
        dim, ranks = self.dim, range(self.group.size)
        sent, taken = self._stretches(target), target._stretches(self)
        nothing = local.narrow(dim, 0, 0)  # it keeps an idle rank in the autograd graph
        sends = [[nothing] for _ in ranks]
        for (rank, _), part in zip(sent, local.split([length for _, length in sent] or [0], dim)):
            sends[rank].append(part)
        lengths = [[length for source, length in taken if source == rank] for rank in ranks]
        shapes = [(*local.shape[:dim], sum(own), *local.shape[dim + 1 :]) for own in lengths]
        received = exchange([torch.cat(parts, dim) for parts in sends], shapes, self.group)
        queues = [iter(tensor.split([0, *own], dim)) for tensor, own in zip(received, lengths)]
        return torch.cat([*map(next, queues), *(next(queues[rank]) for rank, _ in taken)], dim)

    def _stretches(self, other: "Layout") -> list[tuple[int, int]]:
        """This rank's piece as stretches: the rank that holds each under ``other``, and its length."""
        stretches = []
        for origin in range(0, self.size, self.period):
            start, stop = (origin + bound for bound in self.interval)
            while start < stop:
                rank = bisect_right(other.bounds, position := start % other.period) - 1
                stretches.append((rank, length := min(stop - start, other.bounds[rank + 1] - position)))
                start += length
        return stretches

    def _all_to_all(self, local: Tensor, target: "Layout") -> Tensor:
        ranks = range(self.group.size)
        shapes = [self.local_shape(target.local_shape(local.shape), rank) for rank in ranks]
        pieces = exchange([target.take(local, rank) for rank in ranks], shapes, self.group)
        return self.join(pieces)

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """The whole, from every rank's piece."""
        return self._merge_periods(torch.cat([self._split_periods(p) for p in pieces], self.dim + 1))

    def _split_periods(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self.dim, (self.outer, tensor.size(self.dim) // self.outer))

    def _merge_periods(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(self.dim, self.dim + 1)


def _across(*args: Any) -> Tensor:
    from surgery.sharding.tensor import across  # sharded tensors are made of layouts

    return across(*args)
