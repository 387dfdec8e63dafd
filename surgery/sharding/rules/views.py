"""Views. Each is a true view of the piece, or else of a replica that keeps it aliased."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank, dense_like, infer
from surgery.sharding.deferral import Deferred
from surgery.sharding.layout import Layout
from surgery.sharding.replica import Replica
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, whole, wrap

aten = torch.ops.aten


def _view_of(x: ShardedTensor, local: Tensor | Deferred, layout: Layout, like: Tensor) -> ShardedTensor:
    return ShardedTensor(local, layout, like, x.context, x.memory)


def _held_by(holder: int, x: ShardedTensor, local: Tensor | None, like: Tensor) -> ShardedTensor:
    """A view that lies on one rank, which gives it as ``local``."""
    layout = Layout.on_one_rank(x.cut.group, holder, 0, like.size(0))
    return _view_of(
        x, x.local.new_empty(layout.local_shape(like.shape)) if local is None else local, layout, like
    )


@rule(aten.alias.default, aten.detach.default)
def alias(call: Call, x: ShardedTensor) -> Tensor:
    return _view_of(x, x.local, x.cut, call.out)


@rule(aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
def reinterpret(call: Call, x: ShardedTensor, *args: Any) -> Tensor | None:
    dim = x.cut.dim
    if call.out.shape[: dim + 1] != x.shape[: dim + 1]:
        return None
    if x.local.numel():
        return _view_of(x, call.func(x.local, *args), x.cut, call.out)
    empty = x.local.new_empty(x.cut.local_shape(call.out.shape), dtype=call.out.dtype)
    return _view_of(x, empty, x.cut, call.out)


@rule(aten._conj.default, aten._neg_view.default)
def lazy_sign(call: Call, x: ShardedTensor) -> Tensor:
    """The flag that these views set is not honoured below dispatch, so they are carried out."""
    values = torch.conj_physical(x) if call.func is aten._conj.default else -x
    return Replica(x, values, derived=True).view(values)


@rule(aten.permute.default, aten.transpose.int, aten.t.default)
def permute(call: Call, x: ShardedTensor, *args: Any) -> Tensor:
    order = list(range(x.ndim))
    if call.func is aten.permute.default:
        order = [order[dim] for dim in args[0]]
    else:
        a, b = args or (0, -1)
        order[a], order[b] = order[b], order[a]
    return _view_of(x, x.local.permute(order), x.cut.at(order.index(x.cut.dim)), call.out)


@rule(aten.expand.default)
def expand(call: Call, x: ShardedTensor, size: list[int], *, implicit: bool = False) -> Tensor:
    layout = x.cut.at(x.cut.dim + call.out.ndim - x.ndim)
    if call.out.size(layout.dim) == layout.size:
        return _view_of(x, x.local.expand(layout.local_shape(call.out.shape)), layout, call.out)
    replica = Replica(x, whole(x))  # one position wide, so small
    return replica.view(replica.copy.expand(size), call.out)


@rule(aten.unfold.default)
def unfold(call: Call, x: ShardedTensor, dim: int, size: int, step: int) -> Tensor | None:
    if dim % x.ndim == x.cut.dim:
        return None
    return _view_of(x, x.local.unfold(dim, size, step), x.cut, call.out)


@rule(aten.unsqueeze.default)
def unsqueeze(call: Call, x: ShardedTensor, dim: int) -> Tensor:
    dim %= call.out.ndim
    layout = x.cut.at(x.cut.dim + (dim <= x.cut.dim))
    if x.deferred is None:
        return _view_of(x, x.local.unsqueeze(dim), layout, call.out)
    sources = (x.memory, *x.deferred.sources)
    return _view_of(
        x, Deferred(x.mosaic.unsqueeze(dim), sources, lambda: x.local.unsqueeze(dim)), layout, call.out
    )


@rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def view(call: Call, x: ShardedTensor, *_: Any) -> Tensor | None:
    like = call.out
    if len(holders := x.cut.holders) == 1 and like.ndim and _viewable(x, like):
        local = x.local.view(like.shape) if holders == [x.cut.group.rank] else None
        return _held_by(holders[0], x, local, like)
    if (cuts := _cuts_for_view(x.cut, x.shape, like.shape)) is None:
        return None

    source, target = cuts
    if (advice := x.cut.advice) is not None:
        advice.viewed(target := replace(target, advice=advice))
    local_shape = target.local_shape(like.shape)
    if source == x.cut and _viewable(x, like):
        return _view_of(x, x.local.view(local_shape), target, like)
    contiguous = infer(torch.empty_like, (x,), {"memory_format": torch.contiguous_format})
    copy = wrap(piece(x, source).clone(memory_format=torch.contiguous_format), source, contiguous, x.context)
    viewed = _view_of(copy, copy.local.view(local_shape), target, infer(Tensor.view, (copy, like.shape), {}))
    return Replica(x, copy).view(viewed, like) if call.func.is_view else viewed


def _viewable(x: ShardedTensor, like: Tensor) -> bool:
    """Whether every rank's piece can be viewed as its part of ``like``."""
    if infer(Tensor.view, (x, like.shape), {}) is None:
        return False
    regroups = [n for n in x.shape if n != 1] != [n for n in like.shape if n != 1]
    return not (regroups and x.memory.stepped and x.stride() != dense_like(x).stride())


def _cuts_for_view(layout: Layout, old: Sequence[int], new: Sequence[int]) -> tuple[Layout, Layout] | None:
    """Layouts before and after a reshape that describe the same pieces, rebalancing only if needed.

    In flat order the tensor is ``rows`` rows of ``row`` elements, all cut alike. The new sharded dim
    is the one in which a row ends. None if there is no such dim.
    """
    inner = math.prod(old[layout.dim + 1 :])
    rows, row = math.prod(old[: layout.dim]) * layout.outer, layout.period * inner
    for dim in range(len(new)):
        before, after = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if rows % before or row % after or row == after:
            continue
        unit = math.lcm(inner, after) // inner
        if any(bound % unit for bound in layout.bounds):
            layout = Layout.even(layout.group, layout.dim, layout.period, unit=unit, outer=layout.outer)
        bounds = tuple(bound * inner // after for bound in layout.bounds)
        return layout, Layout(layout.group, dim, bounds, rows // before)
    return None


@rule(aten.slice.Tensor)
def slice_(
    call: Call,
    x: ShardedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    dim %= x.ndim
    return _slice(x, dim, range(x.size(dim))[start:end:step], call.out)


def _slice(x: ShardedTensor, dim: int, indices: range, like: Tensor) -> Tensor | None:
    layout = x.cut
    if not like.numel():
        return blank(like, x.device)
    if dim != layout.dim:
        return _view_of(x, aten.slice(x.local, dim, indices.start, indices.stop, indices.step), layout, like)

    if layout.advice is not None:
        layout.advice.sliced(layout, indices.start, indices.stop)

    def held_below(index: int) -> int:
        """How many of this rank's positions come before ``index``."""
        (periods, rest), (start, stop) = divmod(index, layout.period), layout.interval
        return periods * (stop - start) + min(max(rest - start, 0), stop - start)

    first, last = indices[0], indices[-1]
    if indices.step == 1 and first % layout.period == 0 and len(indices) % layout.period == 0:
        sliced = replace(layout, outer=len(indices) // layout.period)
    elif first // layout.period == last // layout.period:
        origin = first - first % layout.period
        counts = [len(range(first, min(origin + bound, last + 1), indices.step)) for bound in layout.bounds]
        sliced = Layout(layout.group, dim, tuple(counts))
        first += sliced.interval[0] * indices.step
        x.memory.stepped |= indices.step > 1
    else:
        return None
    start, length = held_below(first), sliced.lengths[layout.group.rank]
    return _view_of(
        x, aten.slice(x.local, dim, start, start + length * indices.step, indices.step), sliced, like
    )


@rule(aten.split.Tensor, aten.split_with_sizes.default)
def split(call: Call, x: ShardedTensor, sizes: Any, dim: int = 0) -> list[Tensor] | None:
    dim %= x.ndim
    bounds = [0, *accumulate(like.size(dim) for like in call.out)]
    return _all_or_none(
        [_slice(x, dim, range(*ends), like) for ends, like in zip(pairwise(bounds), call.out)]
    )


@rule(aten.select.int)
def select(call: Call, x: ShardedTensor, dim: int, index: int) -> Tensor | None:
    return _select(x, dim % x.ndim, index % x.size(dim), call.out)


def _select(x: ShardedTensor, dim: int, index: int, like: Tensor) -> Tensor | None:
    layout = x.cut
    if dim != layout.dim:
        return _view_of(x, x.local.select(dim, index), layout.at(layout.dim - (dim < layout.dim)), like)
    if not like.ndim:
        return None
    if layout.advice is not None:
        layout.advice.sliced(layout, index, index + 1)
    period, position = divmod(index, layout.period)
    holder = bisect_right(layout.bounds, position) - 1
    start, stop = layout.interval
    mine = holder == layout.group.rank
    return _held_by(
        holder, x, x.local.select(dim, period * (stop - start) + position - start) if mine else None, like
    )


@rule(aten.unbind.int)
def unbind(call: Call, x: ShardedTensor, dim: int = 0) -> list[Tensor] | None:
    return _all_or_none([_select(x, dim % x.ndim, index, like) for index, like in enumerate(call.out)])


def _all_or_none(parts: list[Any]) -> list[Tensor] | None:
    return None if any(part is None for part in parts) else parts


@rule(aten.slice_backward.default, aten.select_backward.default)
def view_backward(call: Call, grad: ShardedTensor, sizes: list[int], dim: int, *where: int) -> Tensor:
    """Zeros, with the gradient written through the view."""
    selected = call.func is aten.select_backward.default
    dim %= len(sizes)
    layout = grad.cut.at(grad.cut.dim + (selected and dim <= grad.cut.dim))
    if layout.dim != dim:
        return call.wrap(call.func(grad.local, layout.local_shape(sizes), dim, *where), layout)
    layout = Layout.even(layout.group, dim, sizes[dim])
    zeros = call.wrap(grad.local.new_zeros(layout.local_shape(sizes)), layout)
    (aten.select if selected else aten.slice)(zeros, dim, *where).copy_(grad)
    return zeros
