"""Pooling with a sliding window."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from surgery._tree import map_operands
from surgery.comm.collectives import Interval
from surgery.sharding.pieces import on_piece, per_dim, windowed
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece

_SPATIAL_DIMS = {
    F.max_pool1d: 1,
    F.max_pool2d: 2,
    F.max_pool3d: 3,
    F.avg_pool1d: 1,
    F.avg_pool2d: 2,
    F.avg_pool3d: 3,
}


@rule(F.max_pool1d, F.max_pool2d, F.max_pool3d)
def max_pool(
    call: Call,
    input: ShardedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    return _pool(call, input, kernel_size, stride, padding, dilation)


@rule(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
def avg_pool(
    call: Call,
    input: ShardedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    return _pool(call, input, kernel_size, stride, padding, 1)


def _pool(
    call: Call, x: ShardedTensor, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> Tensor | None:
    """Run the call as it was made on a range that starts on a stride, and drop the outputs at the cuts.

    The true ends are then treated by torch itself, whatever the padding and rounding options.
    """
    count, layout = _SPATIAL_DIMS[call.func], x.cut
    dim, axis = layout.dim, layout.dim - (x.ndim - count)

    def pool(local: Tensor) -> Tensor:
        args, kwargs = map_operands(lambda _: local, call.args, call.kwargs)
        return call.func(*args, **kwargs)

    if axis < 0:
        return call.wrap(on_piece(pool, piece(x, layout), dim), layout)
    if layout.outer > 1:
        return None
    size, step, pad, spacing = (
        per_dim(v, count)[axis] for v in (kernel, stride or kernel, padding, dilation)
    )
    extent = spacing * (size - 1) + 1

    def needs(start: int, stop: int) -> Interval:
        first = max(start * step - pad, 0)
        last = min(max((stop - 1) * step - pad, first) + extent, layout.size)
        first = max(min(first, last - extent), 0)  # some kernels want one full window, padding aside
        return first - first % step, last

    def compute(local: Tensor, start: int, stop: int) -> Tensor:
        return pool(local).narrow(dim, start - needs(start, stop)[0] // step, stop - start)

    return call.wrap(*windowed(x, call.out.size(dim), needs, compute))
