"""Which positions of a tensor each rank holds before a redistribution, and which after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from surgery._symbols import remembered
from surgery.comm.intervals import Interval, Spans, common_runs, total_length

#: A rank's positions along each of a route's dims. It holds their Cartesian product.
Region = tuple[Spans, ...]


class Method(Enum):
    """The collective that carries a route. It follows from the kind of route, so all ranks choose alike."""

    SEND_RECV = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_TO_ALL = auto()


_ADJOINTS = {Method.ALL_GATHER: Method.REDUCE_SCATTER, Method.REDUCE_SCATTER: Method.ALL_GATHER}


@dataclass(frozen=True, eq=False)
class Route:
    """Positions that no rank has arrive as zeros, and those that several have are summed.

    So swapping ``have`` and ``want`` gives the adjoint. Sends and receives go along one dim, and may leave
    any such zeros. An all-to-all may leave out positions of its first dim, and the other methods none.

    Attributes:
        periods: For each of ``dims``, how often its spans repeat.
        have: By index in the group.
        is_partial: Whether it lists only this rank and its peers, which is enough for sends and receives.
    """

    method: Method
    dims: tuple[int, ...]
    periods: tuple[int, ...]
    have: Mapping[int, Region]
    want: Mapping[int, Region]
    is_partial: bool = False

    @cached_property
    def adjoint(self) -> "Route":
        method = _ADJOINTS.get(self.method, self.method)
        adjoint = replace(self, method=method, have=self.want, want=self.have)
        vars(adjoint)["adjoint"] = self
        return adjoint

    @cached_property
    def is_identity(self) -> bool:
        return not self.is_partial and self.have == self.want

    @cached_property
    def has_traffic(self) -> bool:
        """Whether any rank needs something from another. It compares all pairs of ranks."""
        return any(
            source != target and all(any(common_runs(*pair)) for pair in zip(held, wanted))
            for source, held in self.have.items()
            for target, wanted in self.want.items()
        )

    def local_shape(self, shape: Sequence[int], region: Region) -> tuple[int, ...]:
        """``shape``, with the sizes of ``region`` along the route's dims."""
        sizes = list(shape)
        for dim, periods, spans in zip(self.dims, self.periods, region):
            sizes[dim] = periods * total_length(spans)
        return tuple(sizes)


@remembered(4096)
def along(dim: int, have: tuple[Spans, ...], want: tuple[Spans, ...], periods: int = 1) -> Route:
    """A route along one dim: sends and receives, or an all-gather if every rank wants everything."""
    lengths, method = [total_length(spans) for spans in have], Method.SEND_RECV
    if len(want) > 1 and all(spans == ((0, sum(lengths)),) for spans in want) and _tile(have):
        # An all-gather pads each shard to the longest, which is wasteful if few ranks hold the tensor.
        method = Method.ALL_GATHER if len(have) * max(lengths) <= 2 * sum(lengths) else Method.ALL_TO_ALL
    return Route(method, (dim,), (periods,), _regions(have), _regions(want))


def one_span_each(intervals: Sequence[Interval]) -> tuple[Spans, ...]:
    return tuple([((start, stop),) if start < stop else () for start, stop in intervals])


def _regions(by_rank: Sequence[Spans]) -> dict[int, Region]:
    return {rank: (spans,) for rank, spans in enumerate(by_rank)}


def _tile(by_rank: Sequence[Spans]) -> bool:
    """Whether the spans follow one another from 0."""
    spans = sorted(span for own in by_rank for span in own)
    return bool(spans) and [start for start, _ in spans] == [0, *(stop for _, stop in spans[:-1])]
