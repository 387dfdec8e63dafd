"""Convolving a lazy shard, whose edges are exchanged with the neighbours without copying it. No gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from surgery.comm import functional
from surgery.comm.group import Group
from surgery.comm.intervals import Interval, overlap
from surgery.comm.wire import start_send_recv
from surgery.local.algorithms import Convolver
from surgery.local.convolution import Convolution
from surgery.local.device import overlap_share
from surgery.local.lazy import ZERO, LazyView, Reader
from surgery.sharding.layout import Layout


def with_halos(
    conv: Convolution,
    x: LazyView,
    pad: Callable[[LazyView], LazyView],
    layout: Layout,
    wanted: Sequence[Interval],
) -> Convolver:
    """For the positions ``wanted[rank]`` of the tensor whose local shard is ``x``.

    ``pad`` adds the convolution's padding along the other dims, which need not travel.
    """
    dim, (start, stop), (first, last) = layout.dim, layout.interval, wanted[layout.group.rank]
    axis = dim - conv.first_spatial
    step, extent = conv.stride[axis], conv.extents[axis]
    exchange, joined = _plan_exchange(x, layout, wanted)
    if first == last:  # an idle rank still needs the dtype and the other sizes
        on_zeros = conv.plan(pad(joined.with_index(dim, (ZERO,) * extent)))
        return lambda parts, *weights: on_zeros(exchange(parts)(), *weights).narrow(dim, 0, 0)

    count = (last - first - extent) // step + 1
    head = max(-((first - start) // step), 0) if start > 0 else 0
    tail = min((stop - first - extent) // step + 1, count) if stop < layout.size else count
    if count - (tail - head) > overlap_share(conv.device) * count:
        everything = conv.plan(pad(joined))
        return lambda parts, *weights: everything(exchange(parts)(), *weights)

    interior = conv.plan(pad(x.window(dim, first - start, last - start)))
    edges = [
        (begin, end - begin, conv.plan(pad(joined.window(dim, *conv.inputs_for(axis, begin, end)))))
        for begin, end in ((0, head), (tail, count))
        if begin < end
    ]

    def overlapped(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        wait = exchange(parts)
        out = interior(parts, weight, bias)
        parts = wait()
        for begin, length, edge in edges:
            out.narrow(dim, begin, length).copy_(edge(parts, weight, bias))
        return out

    return overlapped


@dataclass(frozen=True)
class _Exchange:
    """Called on a shard's parts, it starts sending. What it returns waits, and adds the halos to them."""

    group: Group
    sends: list[tuple[int, Reader]]
    #: The peer, the shape of its message, and what makes a part from that. In the order of the ranks.
    receives: list[tuple[int, tuple[int, ...], Reader]]
    #: How many of them come before this rank's own.
    before: int
    dim: int
    #: All that it sends as one view, and how many positions of that go to each rank.
    edges: tuple[LazyView, list[int]]

    def __call__(self, parts: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        wait = self._start_in_graph(parts) if functional.is_recording() else self._start(parts)

        def finish() -> Sequence[Tensor]:
            halos = [read((inbox,)) for inbox, (_, _, read) in zip(wait(), self.receives)]
            return [*halos[: self.before], *parts, *halos[self.before :]]

        return finish

    def _start(self, parts: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        like = parts[0]
        outboxes = [(peer, read(parts).contiguous()) for peer, read in self.sends]
        inboxes = [(peer, like.new_empty(shape)) for peer, shape, _ in self.receives]
        wait = start_send_recv(outboxes, inboxes, like.device, self.group)
        return lambda: wait() or [inbox for _, inbox in inboxes]

    def _start_in_graph(self, parts: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """As one all-to-all of the whole group. With ``dim`` outermost, the messages follow one another."""
        dim, (edges, lengths) = self.dim, self.edges
        order = [dim, *(other for other in range(len(edges.shape)) if other != dim)]
        others = [edges.shape[other] for other in order[1:]]
        if any(lengths):
            outbox = edges.reader(order, is_thin=True)(parts).movedim(dim, 0).flatten()
        else:
            outbox = parts[0].new_empty(0)
        arriving = [0] * self.group.size
        for peer, shape, _ in self.receives:
            arriving[peer] = shape[dim]
        incoming, outgoing = ([n * math.prod(others) for n in side] for side in (arriving, lengths))
        wait = functional.all_to_all(outbox, incoming, outgoing, self.group)

        def unpack() -> Sequence[Tensor]:
            inbox = wait().view(sum(arriving), *others).movedim(0, dim)
            return [inbox.narrow(dim, sum(arriving[:peer]), arriving[peer]) for peer, _, _ in self.receives]

        return unpack


def _plan_exchange(
    x: LazyView, layout: Layout, wanted: Sequence[Interval]
) -> tuple[Callable[[Sequence[Tensor]], Callable[[], Sequence[Tensor]]], LazyView]:
    """The exchange, and the wanted positions as a view of the parts that it gives."""
    dim, me, held = layout.dim, layout.group.rank, layout.interval

    def own(interval: Interval) -> LazyView:
        return x.window(dim, interval[0] - held[0], interval[1] - held[0])

    incoming = [overlap(interval, wanted[me]) for interval in layout.intervals]
    if all(
        overlap(want, (0, layout.size)) == overlap(want, have) for want, have in zip(wanted, layout.intervals)
    ):
        return (lambda parts: lambda: parts), own(wanted[me])
    outgoing = [(0, 0) if rank == me else overlap(held, interval) for rank, interval in enumerate(wanted)]
    sends = [(rank, own((a, b)).reader(is_thin=True)) for rank, (a, b) in enumerate(outgoing) if a < b]
    edges = x.select(dim, (at - held[0] for a, b in outgoing for at in range(a, b)))
    lengths = [len(range(a, b)) for a, b in outgoing]
    receives, views = [], []
    for rank, (a, b) in enumerate(incoming):
        if rank == me:
            views.append(own((a, b)))
        elif a < b:
            view, read = x.margin(dim, b - a)
            views.append(view)
            receives.append((rank, (*x.shape[:dim], b - a, *x.shape[dim + 1 :]), read))
    joined, origin = LazyView.cat(views, dim), min((a for a, b in incoming if a < b), default=wanted[me][0])
    assert joined is not None
    before = sum(rank < me for rank, _, _ in receives)
    exchange = _Exchange(layout.group, sends, receives, before, dim, (edges, lengths))
    return exchange, joined.window(dim, wanted[me][0] - origin, wanted[me][1] - origin)
