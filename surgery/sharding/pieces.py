"""Steps that several rules share."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import is_tracing
from surgery.comm.collectives import Interval, tracks_grad
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import (
    DistributedTensor,
    ShardedTensor,
    fits_inside,
    on_local,
    piece,
    shard,
    shared,
)

# A mosaic has a Python object for each position along each dim.
_LONGEST_DEFERRED = 8192

#: If set, it is shown the input's layout, and what each rank reads of it, for every sliding window.
halo_observer = ContextVar[Callable[[Layout, list[Interval]], None] | None]("halo_observer", default=None)


def largest(tensors: Iterable[Any]) -> ShardedTensor | None:
    """The sharded tensor that would cost most to move, among those of the outermost level."""
    sharded = (tensor for tensor in tensors if isinstance(tensor, ShardedTensor))
    return max(sharded, key=lambda t: (t.cut.group.level, t.cut.group.size, t.numel()), default=None)


def at_level(function: Callable[[Tensor], Tensor], x: Tensor, group: Group) -> Tensor:
    """Apply ``function``, which keeps the shape, to what the ranks of ``group`` have in common of ``x``."""
    if isinstance(x, ShardedTensor) and x.cut.group.encloses(group):
        return on_local(lambda local: at_level(function, local, group), x)
    return function(x)


def cut_evenly(x: Tensor, group: Group, dim: int, context: Context) -> Tensor:
    """A copy of ``x`` with a cut for ``group``, or else ``x``, if it has one or there is nothing to cut."""

    def cut(part: Tensor) -> Tensor:
        is_free = (
            fits_inside(part, group)
            if isinstance(part, ShardedTensor)
            else not isinstance(part, DistributedTensor)
        )
        if is_free and part.numel() and part.size(dim) > 1:
            return shard(part, Layout.even(group, dim, part.size(dim)), context)
        # Other ranks may be cutting their pieces, and all must do alike with the result.
        return part if part is x else part.clone()

    return at_level(cut, x, group)


def may_defer(x: ShardedTensor, result: Tensor) -> bool:
    is_innermost = x.context.defers and not x.cut.group.level and not is_tracing()
    return is_innermost and not tracks_grad(x) and max(result.shape) <= _LONGEST_DEFERRED


def autocast_dtype(function: Callable[[Tensor], Tensor], x: Tensor) -> torch.dtype:
    """The dtype of ``function(x)``, if only autocast can change it. It must accept a single element."""
    if not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    return function(torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device)).dtype


def broadcast_piece(tensor: Tensor, layout: Layout, ndim: int) -> Tensor:
    """The part of ``tensor`` that broadcasts against this rank's piece of an ``ndim``-dim result."""
    dim = layout.dim - (ndim - tensor.ndim)
    if dim < 0 or tensor.size(dim) != layout.size:
        return shared(tensor, layout.group)
    return piece(tensor, layout.at(dim))


def shared_weights(layout: Layout, *weights: Tensor | None) -> list[Any]:
    return [None if weight is None else shared(weight, layout.group) for weight in weights]


def per_dim(value: Any, count: int) -> list[Any]:
    """A size option such as ``stride`` with one entry for each of ``count`` dims."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def nonempty(local: Tensor, dim: int, length: int = 1) -> Tensor:
    """``local``, or zeros in place of an empty piece, which many kernels refuse."""
    if local.size(dim):
        return local
    zeros = local.new_zeros((*local.shape[:dim], length, *local.shape[dim + 1 :]))
    return torch.cat([local, zeros], dim)


def on_piece(function: Callable[[Tensor], Tensor], local: Tensor, dim: int, length: int = 1) -> Tensor:
    """Apply ``function`` to a piece that may be empty along ``dim``.

    An idle rank runs it on zeros and keeps nothing. That gives it the right dtype and shape, and the
    same autograd graph as the others, whose collectives it must join in the backward pass.
    """
    if local.size(dim):
        return function(local)
    return function(nonempty(local, dim, length)).narrow(dim, 0, 0)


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
    layout, wanted = shared_out(x.cut, size, needs)
    inputs = x.cut.fetch(piece(x, x.cut), wanted)
    start, stop = layout.interval
    if start < stop:
        return compute(inputs, start, stop), layout
    first, last = needs(0, 1)
    return on_piece(lambda zeros: compute(zeros, 0, 1), inputs, layout.dim, last - first), layout


def shared_out(
    cut: Layout, size: int, needs: Callable[[int, int], Interval]
) -> tuple[Layout, list[Interval]]:
    """An even layout for ``size`` outputs, and the inputs that each rank needs for its own."""
    layout = Layout.even(cut.group, cut.dim, size)
    wanted = [needs(start, stop) if start < stop else (0, 0) for start, stop in layout.intervals]
    if observe := halo_observer.get():
        observe(cut, wanted)
    return layout, wanted
