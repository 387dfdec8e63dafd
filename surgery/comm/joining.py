"""Running a schedule inside a graph: slices, concatenations and one functional collective.

Eager code copies between strided views of raw memory instead, which a compiler can't see through. Here a
tensor's dims are first put in the order of the wire, and each periodic dim is split in two.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._symbols import surely
from surgery.comm import functional
from surgery.comm.group import Group
from surgery.comm.intervals import total_length
from surgery.comm.route import Method, Region
from surgery.comm.schedule import Box, Schedule, Sizes, Transfer


class _Part(NamedTuple):
    start: Sizes
    values: Tensor


def start(tensors: Sequence[Tensor], schedule: Schedule, group: Group) -> Callable[[], Sequence[Tensor]]:
    """Sends and receives become an all-to-all that leaves out the other ranks."""
    method, me, ranks = schedule.method, schedule.rank, range(group.size)
    everyone, others = list(ranks), [rank for rank in ranks if rank != me]
    receivers = [me] if method is Method.ALL_GATHER else others if method is Method.SEND_RECV else everyone
    senders = [me] if method is Method.REDUCE_SCATTER else others if method is Method.SEND_RECV else everyone
    sources, targets = [], []
    for index, transfer in enumerate(schedule.transfers):
        sent, received = (
            {r: own[index] for r, own in side.items()} for side in (schedule.sent, schedule.received)
        )
        sources.append(_Side(transfer, transfer.route.have[me], sent, "source"))
        targets.append(_Side(transfer, transfer.route.want[me], received, "target"))
    arranged = [side.arranged(tensor) for side, tensor in zip(sources, tensors)]

    outgoing = [sum(side.count(r) for side in sources) if r in receivers else 0 for r in ranks]
    incoming = [sum(side.count(r) for side in targets) if r in senders else 0 for r in ranks]
    is_padded = method in (Method.ALL_GATHER, Method.REDUCE_SCATTER)  # these take chunks of one size
    pitch = max(incoming if method is Method.ALL_GATHER else outgoing) if is_padded else 0
    wait: Callable[[], Tensor] | None = None
    if group.size > 1 and (pitch if is_padded else schedule.has_traffic):
        outbox = _packed(arranged, sources, receivers, pitch)
        if method is Method.ALL_GATHER:
            wait = functional.all_gather(outbox, group)
        elif method is Method.REDUCE_SCATTER:
            wait = functional.reduce_scatter(outbox, group)
        else:
            wait = functional.all_to_all(outbox, incoming, outgoing, group)

    def finish() -> Sequence[Tensor]:
        parts = _unpacked(wait(), targets, senders, pitch) if wait else [[] for _ in targets]
        for own, tensor, source in zip(parts, arranged, sources):
            if method is Method.SEND_RECV or not wait:
                own += [_Part(box.target, source.part(tensor, box)) for box in source.boxes.get(me, ())]
        return [side.result(own, tensor) for side, own, tensor in zip(targets, parts, arranged)]

    return finish


class _Side:
    """A tensor that holds ``region`` before or after a transfer, and its boxes by peer."""

    def __init__(self, transfer: Transfer, region: Region, boxes: dict[int, list[Box]], corner: str) -> None:
        route, shape, self.order = transfer
        self.boxes, self.corner = boxes, corner
        self.local_shape = [route.local_shape(shape, region)[dim] for dim in self.order]
        self.shape: list[int] = []
        self.dims = [0] * len(route.dims)
        for dim in self.order:
            if dim in route.dims:
                axis = route.dims.index(dim)
                self.shape += [] if route.periods[axis] == 1 else [route.periods[axis]]
                self.dims[axis] = len(self.shape)
            self.shape.append(total_length(region[axis]) if dim in route.dims else shape[dim])

    def arranged(self, tensor: Tensor) -> Tensor:
        return _reshaped(_permuted(tensor, self.order), self.shape)

    def shape_of(self, box: Box) -> list[int]:
        sizes = dict(zip(self.dims, box.size))
        return [sizes.get(dim, size) for dim, size in enumerate(self.shape)]

    def count(self, peer: int) -> int:
        return sum(math.prod(self.shape_of(box)) for box in self.boxes.get(peer, ()))

    def part(self, tensor: Tensor, box: Box) -> Tensor:
        for dim, start, size in zip(self.dims, box.source, box.size):
            tensor = tensor if surely(size == tensor.size(dim)) else tensor.narrow(dim, start, size)
        return tensor

    def even_axis(self, peers: Sequence[int]) -> int | None:
        """The route's dim along which the peers have one equal box each, in turn, that cover the tensor."""
        if any(len(self.boxes.get(peer, ())) != 1 for peer in peers):
            return None
        boxes, whole = [self.boxes[peer][0] for peer in peers], [self.shape[dim] for dim in self.dims]
        for axis in range(len(whole)):
            step = whole[axis] // len(boxes)
            found = [(getattr(box, self.corner)[axis], *box.size) for box in boxes]
            even = [(turn * step, *whole[:axis], step, *whole[axis + 1 :]) for turn in range(len(boxes))]
            pairs = zip(chain(*found, [whole[axis]]), chain(*even, [step * len(boxes)]))
            if all(surely(a == b) for a, b in pairs):
                return axis
        return None

    def result(self, parts: list[_Part], like: Tensor) -> Tensor:
        is_blank = not parts or not all(self.shape)
        joined = like.new_zeros(self.shape) if is_blank else _joined(parts, self.dims, self.shape)
        back = [self.order.index(dim) for dim in range(len(self.order))]
        return _permuted(_reshaped(joined, self.local_shape).contiguous(), back)


def _packed(tensors: list[Tensor], sides: list[_Side], peers: Sequence[int], pitch: int) -> Tensor:
    """One chunk for each peer, padded to ``pitch``. Even shards take one copy, whatever the ranks."""
    axes = [side.even_axis(peers) for side in sides] if len(peers) > 1 else [None]
    if None not in axes:
        dims = [side.dims[axis] for side, axis in zip(sides, axes) if axis is not None]
        rows = [
            x.unflatten(d, (len(peers), x.size(d) // len(peers))).movedim(d, 0) for x, d in zip(tensors, dims)
        ]
        return _cat([row.flatten(1) for row in rows] if len(rows) > 1 else rows, 1).flatten()
    chunks = []
    for peer in peers:
        own = [
            side.part(x, box).flatten() for x, side in zip(tensors, sides) for box in side.boxes.get(peer, ())
        ]
        count = sum(side.count(peer) for side in sides)
        if pitch and not surely(count == pitch):
            spare = pitch - count if type(pitch - count) is int else pitch  # a symbol must not stand for 0
            own = [_cat([*own, tensors[0].new_zeros(spare)], 0).narrow(0, 0, pitch)]
        chunks += own
    return _cat(chunks, 0) if chunks else tensors[0].new_zeros(0)


def _unpacked(inbox: Tensor, sides: list[_Side], peers: Sequence[int], pitch: int) -> list[list[_Part]]:
    axes = [side.even_axis(peers) for side in sides] if len(peers) > 1 else [None]
    parts: list[list[_Part]] = [[] for _ in sides]
    if None not in axes:
        counts = [side.count(peers[0]) for side in sides]
        rows = inbox.view(len(peers), sum(counts)).split(counts, 1) if len(sides) > 1 else [inbox]
        for own, row, side, axis in zip(parts, rows, sides, axes):
            dim, box = side.dims[axis or 0], side.boxes[peers[0]][0]
            whole = row.view(len(peers), *side.shape_of(box)).movedim(0, dim).flatten(dim, dim + 1)
            own.append(_Part(box.target, whole))
        return parts
    offset = 0
    for peer in peers:
        end = offset + pitch
        for own, side in zip(parts, sides):
            for box in side.boxes.get(peer, ()):
                size = math.prod(shape := side.shape_of(box))
                own.append(_Part(box.target, inbox.narrow(0, offset, size).view(shape)))
                offset += size
        offset = end if pitch else offset
    return parts


def _joined(parts: list[_Part], dims: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The parts in their places along ``dims``. Gaps are zero, and where they overlap they are summed."""
    if not dims:
        return reduce(torch.add, [part.values for part in parts])
    dim = dims[0]

    def span(part: _Part) -> tuple[int, int]:
        return part.start[0], part.start[0] + part.values.size(dim)

    bands = [
        (own, _joined([_Part(start[1:], values) for start, values in band], dims[1:], shape))
        for own, band in groupby(sorted(parts, key=span), span)
    ]
    are_apart = all(a[1] <= b[0] for (a, _), (b, _) in pairwise(bands))
    layers = [bands] if are_apart else [[band] for band in bands]
    return reduce(torch.add, [_with_gaps(layer, dim, shape[dim]) for layer in layers])


def _with_gaps(bands: list[tuple[tuple[int, int], Tensor]], dim: int, length: int) -> Tensor:
    pieces, reached, like = [], 0, bands[0][1]
    for (start, stop), values in [*bands, ((length, length), None)]:
        if start > reached:
            pieces.append(like.new_zeros(*like.shape[:dim], start - reached, *like.shape[dim + 1 :]))
        pieces += [] if values is None else [values]
        reached = stop
    return _cat(pieces, dim)


# These leave out the steps that change nothing, which would each cost a graph a node.


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.ndim == len(shape) else tensor.reshape(shape)
