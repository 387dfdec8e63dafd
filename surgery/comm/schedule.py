"""One rank's copies and messages for some routes, worked out from shapes alone.

Boxes of one size at a regular step, as even shards are, become a single strided copy. So the copies do not
grow in number with the ranks.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from surgery._meta import dense_strides
from surgery.comm.intervals import common_runs, total_length
from surgery.comm.route import Method, Region, Route

Sizes = tuple[int, ...]


class Transfer(NamedTuple):
    """One tensor on a route. Its ``shape`` does not matter along the route's dims.

    ``order`` lists the dims from the outermost in memory, for messages and for the result. Every rank must
    give the same.
    """

    route: Route
    shape: Sizes
    order: Sizes


class Copy(NamedTuple):
    """Two strided views of one size: of the tensor with that index, and of a buffer or another tensor."""

    tensor: int
    size: Sizes
    stride: Sizes
    offset: int
    other_stride: Sizes
    other_offset: int


class Buffer(NamedTuple):
    """A message to or from ``peer``, or all of a collective's input or output."""

    peer: int
    size: int
    copies: tuple[Copy, ...]
    #: Whether it lies in the tensor of its one copy just as it does on the wire, so that none is needed.
    in_place: bool


class Packing(NamedTuple):
    buffers: tuple[Buffer, ...]
    #: What stays on this rank, from each tensor straight to its result.
    kept: tuple[Copy, ...]


class Box(NamedTuple):
    """Along each of a route's dims: its start for the sender and for the receiver, and its size."""

    source: Sizes
    target: Sizes
    size: Sizes


@dataclass
class _Run:
    """``count`` boxes, each ``step`` further on in the tensor and ``pitch`` further on in the buffer."""

    start: Sizes
    size: Sizes
    offset: int
    count: int = 1
    step: Sizes = ()
    pitch: int = 0

    def extend(self, start: Sizes, size: Sizes, offset: int) -> bool:
        """Add a box if it continues the run. Boxes may coincide, but must not overlap in part."""
        if self.count == 1:
            self.step, self.pitch = tuple(b - a for a, b in zip(self.start, start)), offset - self.offset
        is_next = start == tuple(at + self.count * step for at, step in zip(self.start, self.step))
        is_apart = not any(self.step) or any(step >= n for step, n in zip(self.step, size))
        fits = size == self.size and offset == self.offset + self.count * self.pitch and min(self.step) >= 0
        self.count += (continues := is_next and is_apart and fits)
        return continues


@dataclass(frozen=True, eq=False)
class Schedule:
    """What the rank with index ``rank`` does for ``transfers``, which share one collective and one dtype."""

    transfers: tuple[Transfer, ...]
    rank: int
    method: Method
    _packings: dict[tuple[Sizes, ...], Packing] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def adjoint(self) -> "Schedule":
        transfers = tuple(transfer._replace(route=transfer.route.adjoint) for transfer in self.transfers)
        return Schedule(transfers, self.rank, transfers[0].route.method)

    @cached_property
    def as_all_to_all(self) -> "Schedule":
        """For a reduce-scatter of a dtype that the backend can't sum."""
        return replace(self, method=Method.ALL_TO_ALL)

    @cached_property
    def without_peers(self) -> "Schedule":
        """As if the other ranks held zeros."""

        def alone(route: Route) -> Route:
            have, want = ({self.rank: regions[self.rank]} for regions in (route.have, route.want))
            return Route(Method.SEND_RECV, route.dims, route.periods, have, want)

        transfers = tuple(transfer._replace(route=alone(transfer.route)) for transfer in self.transfers)
        return Schedule(transfers, self.rank, Method.SEND_RECV)

    @cached_property
    def is_identity(self) -> bool:
        return all(transfer.route.is_identity for transfer in self.transfers)

    @cached_property
    def has_traffic(self) -> bool:
        """All ranks give the same answer. A route that lists only this rank's peers is taken to have some."""
        return any(route.is_partial or route.has_traffic for route, _, _ in self.transfers)

    @cached_property
    def results(self) -> tuple[tuple[Sizes, Sizes], ...]:
        """The shape and the strides of each."""
        shapes = [route.local_shape(shape, route.want[self.rank]) for route, shape, _ in self.transfers]
        return tuple((shape, dense_strides(shape, t.order)) for shape, t in zip(shapes, self.transfers))

    @cached_property
    def window(self) -> tuple[int, int, int] | None:
        """If the one result is a part of the input, the arguments for ``narrow``."""
        if self.method is not Method.SEND_RECV or len(self.transfers) > 1 or self.unpacking or self.zeros:
            return None
        route, boxes = self.transfers[0].route, self.sent[self.rank][0]
        if len(boxes) != 1 or route.periods != (1,) or boxes[0].size[0] != self.results[0][0][route.dims[0]]:
            return None  # a tensor with no elements gets no messages, but may still grow
        return route.dims[0], boxes[0].source[0], boxes[0].size[0]

    @cached_property
    def counts(self) -> tuple[list[int], list[int]]:
        """The elements that come from each rank, and those that go to each."""
        incoming, outgoing = ([*map(self._count, side.values())] for side in (self.received, self.sent))
        return incoming, outgoing

    def packing(self, strides: tuple[Sizes, ...]) -> Packing:
        """For inputs with these strides."""
        if (packing := self._packings.get(strides)) is None:
            if len(self._packings) >= 8:
                self._packings.clear()
            buffers = self._buffers(self.sent, strides, sending=True)
            packing = self._packings[strides] = Packing(buffers, tuple(self._kept(strides)))
        return packing

    @cached_property
    def unpacking(self) -> tuple[Buffer, ...]:
        buffers = self._buffers(self.received, [stride for _, stride in self.results], sending=False)
        return tuple(buffer._replace(in_place=False) for buffer in buffers) if self.adds else buffers

    @cached_property
    def receives_in_place(self) -> bool:
        """Whether a message lands in the results, which must then be there before it."""
        return any(buffer.in_place for buffer in self.unpacking)

    @cached_property
    def adds(self) -> bool:
        """Whether arrivals are added to zeros, since some position arrives more than once, or never."""
        if self.method is Method.SEND_RECV:
            arrivals = (self._arrivals(index, self.received) for index in range(len(self.transfers)))
            return any(b[0] < a[1] for spans in arrivals for a, b in pairwise(spans))
        if self.method is not Method.ALL_TO_ALL:
            return False
        size = sum(math.prod(shape) for shape, _ in self.results)
        return sum(self.counts[0]) != size or any(_leaves_gaps(t.route, self.rank) for t in self.transfers)

    @cached_property
    def zeros(self) -> tuple[Copy, ...]:
        """The parts of the results that no copy writes, and that must be zero."""
        zeros = []
        for index, ((route, _, _), (shape, stride)) in enumerate(zip(self.transfers, self.results)):
            if self.method is not Method.SEND_RECV or len(route.dims) > 1:
                if self.adds or self.method is Method.SEND_RECV:
                    zeros.append(Copy(index, shape, stride, 0, (), 0))
                continue
            written = self._arrivals(index, [self.rank] if self.adds else self.received)
            ends = [0, *(end for span in written for end in span), total_length(route.want[self.rank][0])]
            for start, stop in zip(ends[::2], ends[1::2]):
                if start < stop:
                    run = _Run((start,), (stop - start,), 0)
                    zeros.append(self._copy(index, run, route.want[self.rank], stride))
        return tuple(zeros)

    @cached_property
    def sent(self) -> dict[int, list[list[Box]]]:
        """By peer, the boxes of each tensor."""
        routes = [transfer.route for transfer in self.transfers]
        return {peer: [_boxes(r.have[self.rank], r.want[peer]) for r in routes] for peer in routes[0].want}

    @cached_property
    def received(self) -> dict[int, list[list[Box]]]:
        routes = [transfer.route for transfer in self.transfers]
        return {peer: [_boxes(r.have[peer], r.want[self.rank]) for r in routes] for peer in routes[0].have}

    def _arrivals(self, index: int, peers: Iterable[int]) -> list[tuple[int, int]]:
        boxes = (box for peer in peers for box in self.received[peer][index])
        return sorted((box.target[0], box.target[0] + box.size[0]) for box in boxes)

    def _volume(self, index: int, box: Box) -> int:
        route, shape, _ = self.transfers[index]
        return math.prod(route.local_shape(shape, tuple(((0, n),) for n in box.size)))

    def _count(self, boxes: list[list[Box]]) -> int:
        return sum(self._volume(index, box) for index, own in enumerate(boxes) for box in own)

    def _buffers(
        self, boxes: dict[int, list[list[Box]]], strides: Sequence[Sizes], sending: bool
    ) -> tuple[Buffer, ...]:
        if self.method is Method.SEND_RECV:
            messages = (
                self._buffer(
                    peer, [[own * (index == only) for index, own in enumerate(each)]], strides, sending
                )
                for peer, each in boxes.items()
                for only in range(len(each))
                if peer != self.rank and each[only]
            )
            return tuple(message for message in messages if message.size)
        if self.method is Method.ALL_TO_ALL:
            return (self._buffer(self.rank, [*boxes.values()], strides, sending),)
        gathers = self.method is Method.ALL_GATHER
        chunks = [boxes[self.rank]] if sending == gathers else [*boxes.values()]
        return (self._buffer(self.rank, chunks, strides, sending, max(self.counts[not gathers])),)

    def _buffer(
        self, peer: int, chunks: list[list[list[Box]]], strides: Sequence[Sizes], sending: bool, pad: int = 0
    ) -> Buffer:
        """One with a chunk for each of some peers, each padded to ``pad`` elements."""
        runs: dict[tuple[int, int], list[_Run]] = {}
        offset = 0
        for chunk in chunks:
            end = offset + pad
            for index, boxes in enumerate(chunk):
                for number, box in enumerate(boxes):
                    start, earlier = (
                        box.source if sending else box.target,
                        runs.setdefault((index, number), []),
                    )
                    if not (earlier and earlier[-1].extend(start, box.size, offset)):
                        earlier.append(_Run(start, box.size, offset))
                    offset += self._volume(index, box)
            offset = max(offset, end)
        regions = [(route.have if sending else route.want)[self.rank] for route, _, _ in self.transfers]
        copies = [self._copy(i, run, regions[i], strides[i]) for (i, _), own in runs.items() for run in own]
        in_place = len(copies) == 1 and math.prod(copies[0].size) == offset and _lie_alike(copies[0])
        return Buffer(peer, offset, tuple(copies), in_place)

    def _kept(self, strides: Sequence[Sizes]) -> Iterator[Copy]:
        for index, boxes in enumerate(self.sent[self.rank] if self.method is Method.SEND_RECV else ()):
            route, result = self.transfers[index].route, self.results[index][1]
            for box in boxes:
                source = self._copy(
                    index, _Run(box.source, box.size, 0), route.have[self.rank], strides[index]
                )
                target = self._copy(index, _Run(box.target, box.size, 0), route.want[self.rank], result)
                yield source._replace(other_stride=target.stride, other_offset=target.offset)

    def _copy(self, index: int, run: _Run, region: Region, strides: Sizes) -> Copy:
        """A run's views in a tensor that holds ``region``, and in its buffer. Dim 0 counts the boxes."""
        route, shape, order = self.transfers[index]
        sides: list[tuple[int, int]] = []
        for dim in order:
            if dim in route.dims:
                axis = route.dims.index(dim)
                sides.append((route.periods[axis], total_length(region[axis]) * strides[dim]))
            sides.append((run.size[axis] if dim in route.dims else shape[dim], strides[dim]))
        sides = [side for side in sides if side[0] != 1]
        size = tuple(n for n, _ in sides)

        def distance(steps: Sizes) -> int:
            return sum(step * strides[dim] for step, dim in zip(steps, route.dims))

        step, pitch = (distance(run.step), run.pitch) if run.count > 1 else (0, 0)
        stride = (step, *(stride for _, stride in sides))
        packed = (pitch, *dense_strides(size, range(len(size))))
        return Copy(index, (run.count, *size), stride, distance(run.start), packed, run.offset)


def _boxes(held: Region, wanted: Region) -> list[Box]:
    return [Box(*zip(*runs)) for runs in product(*map(common_runs, held, wanted))]


def _leaves_gaps(route: Route, rank: int) -> bool:
    """Whether ``rank`` wants a position of the first dim that no rank has."""
    held = sorted({span for region in route.have.values() for span in region[0]})
    for reached, stop in route.want[rank][0]:
        for start, end in held:
            reached = max(reached, end) if start <= reached else reached
        if reached < stop:
            return True
    return False


def _lie_alike(copy: Copy) -> bool:
    return copy.stride == copy.other_stride
