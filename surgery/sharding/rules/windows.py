"""Operations whose outputs along the sharded dim each read a range of inputs."""

from collections.abc import Callable
from contextvars import ContextVar

from surgery.comm.intervals import Interval
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Input, Sharded
from surgery.sharding.rules.common import Kernel, unless_idle

#: If set, it is shown the input's layout, and what each rank reads of it, for every window that is planned.
halo_observer = ContextVar[Callable[[Layout, list[Interval]], None] | None]("halo_observer", default=None)


def shared_out(
    source: Layout, size: int, needs: Callable[[int, int], Interval]
) -> tuple[Layout, list[Interval]]:
    """An even layout for ``size`` outputs, and the inputs that each rank needs for its own."""
    layout = Layout.even(source.group, source.dim, size)
    wanted = [needs(start, stop) if start < stop else (0, 0) for start, stop in layout.intervals]
    if observe := halo_observer.get():
        observe(source, wanted)
    return layout, wanted


def windowed(
    x: Sharded, size: int, needs: Callable[[int, int], Interval], kernel_for: Callable[[int, int], Kernel]
) -> tuple[Kernel, Input, Layout]:
    """The kernel, its first input and the result's layout.

    A rank fetches the inputs ``needs(start, stop)`` for its own outputs, and ``kernel_for(start, stop)``
    gives those. An idle rank computes output 0 from zeros.
    """
    layout, wanted = shared_out(x.layout, size, needs)
    start, stop = layout.interval if layout.length else (0, 1)
    first, last = needs(start, stop)
    return unless_idle(kernel_for(start, stop), layout, last - first), x.fetch(wanted), layout
