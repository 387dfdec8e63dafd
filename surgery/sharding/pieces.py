"""Steps for eager rules."""

from collections.abc import Callable

from torch import Tensor

from surgery.comm.intervals import Interval
from surgery.local.idle import on_shard as on_piece
from surgery.sharding.layout import Layout
from surgery.sharding.rules.windows import shared_out
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import rerouted

__all__ = ["on_piece", "windowed"]


def windowed(
    x: ShardedTensor,
    size: int,
    needs: Callable[[int, int], Interval],
    compute: Callable[[Tensor, int, int], Tensor],
) -> tuple[Tensor, Layout]:
    """Run an operation whose ``size`` outputs along the sharded dim each read a range of inputs.

    The outputs are shared out evenly. A rank fetches the inputs ``needs(start, stop)`` for its own,
    and ``compute(inputs, start, stop)`` gives them. An idle rank computes output 0 from zeros.
    """
    layout, wanted = shared_out(x.spec.layout, size, needs)
    start, stop = layout.interval if layout.length else (0, 1)
    first, last = needs(start, stop)
    inputs = rerouted(x, x.spec.layout.fetching(wanted))
    return on_piece(lambda inputs: compute(inputs, start, stop), inputs, layout.dim, last - first), layout
