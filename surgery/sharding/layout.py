"""Placements: which part of a tensor each rank of a group holds."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import methodcaller

import torch
from torch import Tensor

from surgery._symbols import remembered
from surgery.comm.group import Group, Role
from surgery.comm.intervals import Interval, Spans, even_intervals, merged, total_length
from surgery.comm.route import Method, Route, along, one_span_each
from surgery.sharding.advice import Advice

#: Those of the groups over which weights stay split between calls.
WEIGHT_ROLES = (Role.WEIGHTS, Role.FEATURES, Role.STAGE)


@dataclass(frozen=True)
class Partial:
    """A pending sum: each rank holds one term, of the tensor's full shape."""

    group: Group


@dataclass(frozen=True)
class Layout:
    """Sharded along ``dim``: rank ``r`` holds positions ``bounds[r]`` to ``bounds[r + 1]``, if any.

    Further bounds go round the ranks again, for another *segment*. So two sequences are joined where they
    lie, as text and image tokens are.

    The dim consists of ``outer`` periods of ``bounds[-1]`` positions, all sharded alike. So a tensor that is
    sharded along its width stays in place when height and width are flattened into one dim.

    ``advice`` follows the output of a layer that wants to know how its output is best sharded.
    """

    group: Group
    dim: int
    bounds: tuple[int, ...]
    outer: int = 1
    advice: Advice | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.bounds) > self.group.size + 1:
            object.__setattr__(self, "bounds", _fewest_segments(self.bounds, self.group.size))

    @staticmethod
    def even(group: Group, dim: int, period: int, *, unit: int = 1, outer: int = 1) -> "Layout":
        """Bounds at multiples of ``unit``, and shards as equal as can be, the larger ones first."""
        return Layout(group, dim, _even_bounds(period, unit, group.size), outer)

    @staticmethod
    def of_weight(group: Group, shape: Sequence[int]) -> "Layout":
        """Even, along the first dim. If that is shorter than the group, along the longest."""
        dim = 0 if shape[0] >= group.size else shape.index(max(shape))
        return Layout.even(group, dim, shape[dim])

    @staticmethod
    def on_one_rank(group: Group, holder: int, dim: int, size: int) -> "Layout":
        return Layout(group, dim, (0,) * (holder + 1) + (size,) * (group.size - holder))

    @staticmethod
    def advised(group: Group, dim: int, advice: Advice) -> "Layout":
        """The advice's units stay whole, unless that would leave a rank with none."""
        period = advice.period if advice.period >= group.size else advice.size
        unit = advice.unit if period % advice.unit == 0 and period // advice.unit >= group.size else 1
        return Layout.even(group, dim, period, unit=unit, outer=advice.size // period)

    @staticmethod
    def joining(layouts: Sequence["Layout"]) -> "Layout":
        """That of a concatenation which moves no data. Each must have one period."""
        starts = accumulate((layout.size for layout in layouts), initial=0)
        bounds = (start + bound for start, layout in zip(starts, layouts) for bound in layout.bounds[1:])
        return Layout(layouts[0].group, layouts[0].dim, (0, *bounds))

    @property
    def period(self) -> int:
        return self.bounds[-1]

    @property
    def segments(self) -> int:
        return len(self.bounds) // self.group.size if self.group.size > 1 else 1

    @property
    def is_contiguous(self) -> bool:
        """Whether each rank holds one range of the dim, in the order of the ranks."""
        return self.outer == self.segments == 1

    @cached_property
    def size(self) -> int:
        """The global size of the dim."""
        return self.outer * self.period

    @cached_property
    def intervals(self) -> tuple[Interval, ...]:
        """Each rank's interval, segment after segment."""
        return tuple(pairwise(self.bounds))

    @cached_property
    def interval(self) -> Interval:
        """This rank's interval. There must be one segment."""
        assert self.segments == 1
        return self.bounds[self.group.rank], self.bounds[self.group.rank + 1]

    @cached_property
    def spans(self) -> tuple[Spans, ...]:
        """Each rank's positions in a period."""
        return _spans(self.bounds, self.group.size)

    @cached_property
    def lengths(self) -> list[int]:
        """Each rank's local size of the dim."""
        return [self.outer * length for length in _lengths(self.bounds, self.group.size)]

    @cached_property
    def length(self) -> int:
        """This rank's local size of the dim. With none, the rank is idle."""
        return self.outer * total_length(self.spans[self.group.rank])

    @cached_property
    def holders(self) -> list[int]:
        """The ranks whose shards are not empty."""
        return [rank for rank, length in enumerate(self.lengths) if length]

    def at(self, dim: int) -> "Layout":
        """The same bounds on another dim."""
        return self if dim == self.dim else Layout(self.group, dim, self.bounds, self.outer, self.advice)

    def in_one_segment(self) -> "Layout":
        """Itself, or else the layout that gives each rank as many positions in one segment."""
        if self.segments == 1:
            return self
        bounds = accumulate(_lengths(self.bounds, self.group.size), initial=0)
        return Layout(self.group, self.dim, tuple(bounds), self.outer)

    def window(self, start: int, length: int) -> "Layout":
        """The layout of ``length`` positions from ``start``. The dim must have one period."""
        return Layout(
            self.group, self.dim, tuple(min(max(bound - start, 0), length) for bound in self.bounds)
        )

    def held_below(self, position: int) -> int:
        """How many of this rank's positions come before ``position``."""
        periods = 0 if self.outer == 1 else position // self.period
        rest, spans = position - periods * self.period, self.spans[self.group.rank]
        return periods * total_length(spans) + sum(min(max(rest - a, 0), b - a) for a, b in spans)

    def local_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.length, *shape[self.dim + 1 :])

    def taker(self, rank: int | None = None) -> Callable[[Tensor], Tensor]:
        """What gives a rank's shard of a tensor that is whole along the dim; by default, this rank's."""
        spans = self.spans[self.group.rank if rank is None else rank] or ((0, 0),)
        if self.outer == len(spans) == 1:
            return methodcaller("narrow", self.dim, spans[0][0], spans[0][1] - spans[0][0])
        return partial(_take, self.dim, self.outer, spans)

    def take(self, tensor: Tensor, rank: int | None = None) -> Tensor:
        return self.taker(rank)(tensor)

    def join(self, shards: Iterable[Tensor]) -> Tensor:
        """The full tensor, from every rank's shard. There must be one segment."""
        periods = [_by_period(shard, self.dim, self.outer) for shard in shards]
        return torch.cat(periods, self.dim + 1).flatten(self.dim, self.dim + 1)

    def fetching(self, want: Sequence[Interval]) -> Route:
        """To the positions ``want[rank]`` of each period, with zeros beyond the ends."""
        return along(self.dim, self.spans, one_span_each(want), self.outer)

    @cached_property
    def gathering(self) -> Route:
        """To the full tensor on every rank."""
        return along(self.dim, self.spans, (((0, self.period),),) * self.group.size, self.outer)

    def moving_to(self, target: "Layout") -> Route:
        if (self.dim, self.outer) == (target.dim, target.outer):
            return along(self.dim, self.spans, target.spans, self.outer)
        return _all_to_all(*((each.dim, each.outer, each.period, each.spans) for each in (self, target)))


@remembered(1024)
def _even_bounds(period: int, unit: int, ranks: int) -> tuple[int, ...]:
    return (0, *(unit * stop for _, stop in even_intervals((0, period // unit), ranks)))


@remembered(4096)
def _spans(bounds: tuple[int, ...], ranks: int) -> tuple[Spans, ...]:
    intervals = list(pairwise(bounds))
    return tuple(merged(intervals[rank::ranks]) for rank in range(ranks))


@remembered(4096)
def _lengths(bounds: tuple[int, ...], ranks: int) -> tuple[int, ...]:
    return tuple(map(total_length, _spans(bounds, ranks)))


def _fewest_segments(bounds: tuple[int, ...], ranks: int) -> tuple[int, ...]:
    segments, last = [[0] * ranks], 0
    for index, (start, stop) in enumerate(pairwise(bounds)):
        if start < stop:
            if index % ranks < last:
                segments.append([0] * ranks)
            last = index % ranks
            segments[-1][last] += stop - start
    return tuple(accumulate((length for segment in segments for length in segment), initial=0))


_Side = tuple[int, int, int, tuple[Spans, ...]]


@remembered(1024)
def _all_to_all(source: _Side, target: _Side) -> Route:
    """To another dim, or to other periods of the same one."""
    (dim, outer, period, have), (other_dim, other_outer, other_period, want) = source, target
    if dim != other_dim:
        return Route(
            Method.ALL_TO_ALL,
            (dim, other_dim),
            (outer, other_outer),
            {rank: (spans, ((0, other_period),)) for rank, spans in enumerate(have)},
            {rank: (((0, period),), spans) for rank, spans in enumerate(want)},
        )
    common = math.gcd(outer, other_outer)

    def unrolled(by_rank: tuple[Spans, ...], count: int, period: int) -> dict[int, tuple[Spans]]:
        origins = range(0, count // common * period, period)
        return {
            r: (merged((at + a, at + b) for at in origins for a, b in own),) for r, own in enumerate(by_rank)
        }

    regions = unrolled(have, outer, period), unrolled(want, other_outer, other_period)
    return Route(Method.ALL_TO_ALL, (dim,), (common,), *regions)


def _by_period(tensor: Tensor, dim: int, periods: int) -> Tensor:
    return tensor.unflatten(dim, (periods, tensor.size(dim) // periods))


def _take(dim: int, periods: int, spans: Spans, tensor: Tensor) -> Tensor:
    if periods > 1:
        return _take(dim + 1, 1, spans, _by_period(tensor, dim, periods)).flatten(dim, dim + 1)
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in spans]
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
