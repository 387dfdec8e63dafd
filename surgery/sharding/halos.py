"""The inputs at the edge of a rank's piece, exchanged without copying the piece. No gradient."""

from collections.abc import Callable, Sequence

from torch import Tensor

from surgery.comm.collectives import Interval, any_traffic, overlap, start_exchange
from surgery.local.convolution import Convolution
from surgery.local.mosaic import ZERO, Mosaic
from surgery.sharding.layout import Layout

# Outputs that read a halo are computed twice when the exchange is overlapped, the second time by a
# thin and inefficient kernel. That pays only if they are at most this share of the outputs.
_OVERLAP_BELOW = 1 / 128


def convolve_with_halos(conv: Convolution, x: Mosaic, layout: Layout, wanted: Sequence[Interval]) -> Tensor:
    """Convolve the positions ``wanted[rank]`` of the tensor whose pieces are ``x``."""
    dim, (start, stop), (first, last) = layout.dim, layout.interval, wanted[layout.group.rank]
    axis = dim - conv.first_spatial
    step, extent = conv.stride[axis], conv.extents[axis]
    wait = _start_fetch(x, layout, wanted)
    if first == last:  # an idle rank still needs the dtype and the other sizes
        wait()
        return conv(x.with_index(dim, (ZERO,) * extent)).narrow(dim, 0, 0)

    count = (last - first - extent) // step + 1
    head = max(-((first - start) // step), 0) if start > 0 else 0
    tail = min((stop - first - extent) // step + 1, count) if stop < layout.size else count
    if count - (tail - head) > _OVERLAP_BELOW * count:
        return conv(wait())
    out = conv(x.window(dim, first - start, last - start))
    x = wait()
    for begin, end in (0, head), (tail, count):
        if begin < end:
            out.narrow(dim, begin, end - begin).copy_(conv(x.window(dim, *conv.inputs_for(axis, begin, end))))
    return out


def _start_fetch(x: Mosaic, layout: Layout, wanted: Sequence[Interval]) -> Callable[[], Mosaic]:
    """As ``Layout.fetch``, but it returns a function that waits."""
    dim, me, held = layout.dim, layout.group.rank, layout.interval

    def own(interval: Interval) -> Mosaic:
        return x.window(dim, interval[0] - held[0], interval[1] - held[0])

    if not any_traffic(layout.intervals, tuple(wanted)):
        return lambda: own(wanted[me])
    outgoing = (overlap(held, interval) for interval in wanted)
    sends = [[own((a, b)).read()] if a < b and rank != me else [] for rank, (a, b) in enumerate(outgoing)]
    incoming = [overlap(interval, wanted[me]) for interval in layout.intervals]
    shapes = [[(*x.shape[:dim], b - a, *x.shape[dim + 1 :])] if a < b else [] for a, b in incoming]
    received = start_exchange(sends, shapes, x.sample, layout.group)

    def wait() -> Mosaic:
        tensors, sources = received(), [rank for rank, (a, b) in enumerate(incoming) if a < b]
        if not sources:
            return own(wanted[me])
        parts = [own(incoming[me]) if rank == me else x.margin(tensors[rank][0], dim) for rank in sources]
        joined, origin = Mosaic.cat(parts, dim), incoming[sources[0]][0]
        assert joined is not None
        return joined.window(dim, wanted[me][0] - origin, wanted[me][1] - origin)

    return wait
