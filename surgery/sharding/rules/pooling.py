"""Pooling with a sliding window."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.intervals import Interval
from surgery.sharding.plan import Call, OpPlan, Sharded, rule
from surgery.sharding.rules.common import Kernel, per_dim, unless_idle
from surgery.sharding.rules.windows import windowed

_SPATIAL_DIMS = {
    F.max_pool1d: 1,
    F.max_pool2d: 2,
    F.max_pool3d: 3,
    F.avg_pool1d: 1,
    F.avg_pool2d: 2,
    F.avg_pool3d: 3,
    F.adaptive_max_pool1d: 1,
    F.adaptive_max_pool2d: 2,
    F.adaptive_max_pool3d: 3,
}


@rule(F.max_pool1d, F.max_pool2d, F.max_pool3d)
def max_pool(
    call: Call,
    input: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> OpPlan | None:
    return _pool(call, input, kernel_size, stride, padding, dilation)


@rule(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
def avg_pool(
    call: Call,
    input: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> OpPlan | None:
    return _pool(call, input, kernel_size, stride, padding, 1)


@rule(F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
def adaptive_max_pool(call: Call, input: Sharded, *args: Any, **kwargs: Any) -> OpPlan | None:
    """Each window is pooled on one rank, so that a tie's gradient goes where torch sends it."""
    count, layout, func = _SPATIAL_DIMS[call.func], input.layout, call.func
    dim, axis, sizes = layout.dim, layout.dim - (input.ndim - count), call.out.shape[-count:]
    if axis < 0:
        return OpPlan(unless_idle(call.bound(func), layout), [input.local], call.sharded(layout))
    if layout.outer > 1:
        return None

    def needs(start: int, stop: int) -> Interval:
        return start * layout.size // sizes[axis], -(-stop * layout.size // sizes[axis])

    def kernel_for(start: int, stop: int) -> Kernel:
        origin, step = needs(start, stop)[0], 1 if layout.size % sizes[axis] else stop - start
        windows = [needs(at, at + step) for at in range(start, stop, step)]
        target = (*sizes[:axis], step, *sizes[axis + 1 :])

        def kernel(local: Tensor) -> Tensor:
            return torch.cat([func(local.narrow(dim, a - origin, b - a), target) for a, b in windows], dim)

        return kernel

    own, source, result = windowed(input, sizes[axis], needs, kernel_for)
    return OpPlan(own, [source], call.sharded(result))


def _pool(call: Call, x: Sharded, kernel: Any, stride: Any, padding: Any, dilation: Any) -> OpPlan | None:
    """Run the call as it was made on a range that starts on a stride, and drop the outputs at the seams.

    The true ends are then treated by torch itself, whatever the padding and rounding options.
    """
    count, layout = _SPATIAL_DIMS[call.func], x.layout
    dim, axis = layout.dim, layout.dim - (x.ndim - count)
    pool = call.bound(call.func)
    if axis < 0:
        return OpPlan(unless_idle(pool, layout), [x.local], call.sharded(layout))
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

    def kernel_for(start: int, stop: int) -> Kernel:
        skipped = start - needs(start, stop)[0] // step
        return lambda local: pool(local).narrow(dim, skipped, stop - start)

    own, source, layout = windowed(x, call.out.size(dim), needs, kernel_for)
    return OpPlan(own, [source], call.sharded(layout))
