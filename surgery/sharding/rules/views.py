"""Views. Each is a true view of the local shard, or else of a replica that keeps it aliased."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, blank, dense_like, dense_meta, infer
from surgery.sharding.layout import Layout
from surgery.sharding.plan import AnyPlan, Call, LazyViewPlan, OpPlan, ReplicaPlan, Sharded, any_size, rule
from surgery.sharding.spec import Spec

aten = torch.ops.aten


class _View(NamedTuple):
    """What takes a view from the local shard, and the spec of the result. An empty one is plain."""

    take: Callable[[Tensor], Tensor]
    spec: Spec | None


def _spec(x: Sharded, layout: Layout, like: Tensor, **changes: Any) -> Spec:
    geometry, spec = Geometry.of(like), x.spec
    inner = spec.inner_for(geometry, is_view=True)
    return spec.replace(**{"geometry": geometry, "placement": layout, "inner": inner, "lazy": None} | changes)


def _view(x: Sharded, take: Callable[[Tensor], Tensor], layout: Layout, like: Tensor) -> OpPlan:
    return OpPlan(take, [x.local], _spec(x, layout, like), base=x)


def _one(x: Sharded, view: _View | None) -> OpPlan | None:
    return view and OpPlan(view.take, [x.local], view.spec, base=x)


def _several(x: Sharded, views: list[Any], take_all: Callable[[Tensor], Any] | None) -> OpPlan | None:
    if None in views:
        return None
    takes, specs = zip(*views)
    if take_all is None or None in specs:
        take_all = lambda local: [take(local) for take in takes]  # noqa: E731
    return OpPlan(take_all, [x.local], list(specs), base=x)


def _held_by(holder: int, x: Sharded, take: Callable[[Tensor], Tensor], like: Tensor) -> _View:
    """A view that lies on one rank."""
    layout = Layout.on_one_rank(x.group, holder, 0, like.size(0))
    nothing = methodcaller("new_empty", layout.local_shape(like.shape))
    return _View(take if holder == x.group.rank else nothing, _spec(x, layout, like))


@rule(aten.alias.default, aten.detach.default)
@any_size
def alias(call: Call, x: Sharded) -> OpPlan:
    return _view(x, lambda local: local, x.layout, call.out)


@rule(aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
@any_size
def reinterpret(call: Call, x: Sharded, *_: Any) -> OpPlan | None:
    layout, like = x.layout, call.out
    if like.shape[: layout.dim + 1] != x.shape[: layout.dim + 1]:
        return None
    nothing = methodcaller("new_empty", layout.local_shape(like.shape), dtype=like.dtype)
    return _view(x, call.bound(call.func) if layout.length else nothing, layout, like)


@rule(aten._conj.default, aten._neg_view.default)
def lazy_sign(call: Call, x: Sharded) -> ReplicaPlan:
    """The flag that these views set is not honoured below dispatch, so they are carried out."""
    values = OpPlan(torch.conj_physical if call.func is aten._conj.default else torch.neg, [x.given])
    return ReplicaPlan(x, values.given, lambda values: values, None, derived=True)


@rule(aten.permute.default, aten.transpose.int, aten.t.default)
@any_size
def permute(call: Call, x: Sharded, *args: Any) -> OpPlan:
    order = list(range(x.ndim))
    if call.func is aten.permute.default:
        order = [order[dim] for dim in args[0]]
    else:
        a, b = args or (0, -1)
        order[a], order[b] = order[b], order[a]
    return _view(x, methodcaller("permute", order), x.layout.at(order.index(x.layout.dim)), call.out)


@rule(aten.expand.default)
@any_size
def expand(call: Call, x: Sharded, size: list[int], *, implicit: bool = False) -> AnyPlan:
    layout = x.layout.at(x.layout.dim + call.out.ndim - x.ndim)
    if call.out.size(layout.dim) == layout.size:
        return _view(x, methodcaller("expand", layout.local_shape(call.out.shape)), layout, call.out)
    return ReplicaPlan(x, x.full(), methodcaller("expand", size), call.out)  # one position wide, so small


@rule(aten.unfold.default)
def unfold(call: Call, x: Sharded, dim: int, size: int, step: int) -> OpPlan | None:
    if dim % x.ndim == x.layout.dim:
        return None
    return _view(x, methodcaller("unfold", dim, size, step), x.layout, call.out)


@rule(aten.unsqueeze.default)
@any_size
def unsqueeze(call: Call, x: Sharded, dim: int) -> AnyPlan:
    dim %= call.out.ndim
    layout, take = x.layout.at(x.layout.dim + (dim <= x.layout.dim)), methodcaller("unsqueeze", dim)
    if x.spec.lazy is None:
        return _view(x, take, layout, call.out)
    return LazyViewPlan(x, take, _spec(x, layout, call.out, lazy=x.view.unsqueeze(dim)))


@rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
@any_size
def view(call: Call, x: Sharded, *_: Any) -> AnyPlan | None:
    like, is_viewable = call.out, _is_viewable(x, call.out)
    if len(holders := x.layout.holders) == 1 and like.ndim and is_viewable:
        return _one(x, _held_by(holders[0], x, methodcaller("view", like.shape), like))
    if (layouts := _layouts_for_view(x.layout, x.shape, like.shape)) is None:
        return None

    source, target = layouts
    if (advice := x.layout.advice) is not None:
        advice.viewed((target := replace(target, advice=advice)).period)
    if source == x.layout and is_viewable:
        return _view(x, methodcaller("view", target.local_shape(like.shape)), target, like)
    contiguous = call.sharded(replace(source, advice=advice), dense_meta(x.shape, x.dtype))
    copy = OpPlan(methodcaller("clone", memory_format=torch.contiguous_format), [x.shard(source)], contiguous)
    take = methodcaller("view", like.shape)
    return ReplicaPlan(x, copy.given, take, like) if call.func.is_view else OpPlan(take, [copy.given])


def _is_viewable(x: Sharded, like: Tensor) -> bool:
    """Whether every rank's shard can be viewed as its part of ``like``."""
    if infer(Tensor.view, (x.geometry, like.shape), {}) is None:
        return False
    regroups = [n for n in x.shape if n != 1] != [n for n in like.shape if n != 1]
    return not (regroups and x.spec.stepped and x.geometry.stride != dense_like(x.geometry).stride())


def _layouts_for_view(layout: Layout, old: Sequence[int], new: Sequence[int]) -> tuple[Layout, Layout] | None:
    """Layouts before and after a reshape that describe the same shards, rebalancing only if needed.

    In flat order the tensor is ``rows`` rows of ``row`` elements, all sharded alike. The new sharded dim
    is the one in which a row ends. None if there is no such dim.
    """
    inner = math.prod(old[layout.dim + 1 :])
    rows, row = math.prod(old[: layout.dim]) * layout.outer, layout.period * inner
    for dim in range(len(new)):
        before, after = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if rows % before or row % after or row == after:
            continue
        unit = (
            1
            if inner % after == 0
            else after // inner
            if after % inner == 0
            else after // math.gcd(inner, after)
        )
        if any(bound % unit for bound in layout.bounds):
            layout = Layout.even(layout.group, layout.dim, layout.period, unit=unit, outer=layout.outer)
        bounds = tuple(bound * inner // after for bound in layout.bounds)
        return layout, Layout(layout.group, dim, bounds, rows // before)
    return None


@rule(aten.slice.Tensor)
@any_size
def slice_(
    call: Call, x: Sharded, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> OpPlan | None:
    dim %= x.ndim
    first = max(start + x.size(dim), 0) if start is not None and start < 0 else start or 0
    return _one(x, _slice(x, dim, first, step, call.out))


def _slice(x: Sharded, dim: int, first: int, step: int, like: Tensor) -> _View | None:
    layout, count = x.layout, like.size(dim)
    if not like.numel():
        return _View(lambda _: blank(like, x.device), None)
    if dim != layout.dim:
        return _View(_slicer(dim, first, count, step), _spec(x, layout, like))

    last = first + (count - 1) * step
    if layout.advice is not None:
        layout.advice.sliced(layout.period, first, min(first + count * step, layout.size))
    if step == 1 and first % layout.period == 0 and count % layout.period == 0:
        sliced = replace(layout, outer=count // layout.period)
    elif (layout.outer == 1 or first // layout.period == last // layout.period) and 1 in (
        step,
        layout.segments,
    ):
        origin = 0 if layout.outer == 1 else first - first % layout.period
        counts = [
            (max(min(origin + bound, last + 1), first) - first + step - 1) // step for bound in layout.bounds
        ]
        sliced = Layout(layout.group, dim, tuple(counts))
        first += sliced.interval[0] * step if step > 1 else 0
    else:
        return None
    take = _slicer(dim, layout.held_below(first) if sliced.length else 0, sliced.length, step)
    return _View(take, _spec(x, sliced, like, stepped=x.spec.stepped or step > 1))


def _slicer(dim: int, start: int, length: int, step: int) -> Callable[[Tensor], Tensor]:
    if step == 1:
        return methodcaller("narrow", dim, start, length)
    return itemgetter((*[slice(None)] * dim, slice(start, start + length * step, step)))


@rule(aten.split.Tensor, aten.split_with_sizes.default)
@any_size
def split(call: Call, x: Sharded, sizes: Any, dim: int = 0) -> OpPlan | None:
    dim %= x.ndim
    lengths = [like.size(dim) for like in call.out]
    views = [_slice(x, dim, first, 1, like) for first, like in zip(accumulate(lengths, initial=0), call.out)]
    return _several(x, views, None if dim == x.layout.dim else methodcaller("split_with_sizes", lengths, dim))


@rule(aten.select.int)
@any_size
def select(call: Call, x: Sharded, dim: int, index: int) -> OpPlan | None:
    return _one(x, _select(x, dim % x.ndim, index % x.size(dim), call.out))


def _select(x: Sharded, dim: int, index: int, like: Tensor) -> _View | None:
    layout = x.layout
    if dim != layout.dim:
        return _View(
            methodcaller("select", dim, index), _spec(x, layout.at(layout.dim - (dim < layout.dim)), like)
        )
    if not like.ndim:
        return None
    if layout.advice is not None:
        layout.advice.sliced(layout.period, index, index + 1)
    holder = (bisect_right(layout.bounds, index % layout.period) - 1) % layout.group.size
    return _held_by(holder, x, methodcaller("select", dim, layout.held_below(index)), like)


@rule(aten.unbind.int)
@any_size
def unbind(call: Call, x: Sharded, dim: int = 0) -> OpPlan | None:
    dim %= x.ndim
    views = [_select(x, dim, index, like) for index, like in enumerate(call.out)]
    return _several(x, views, None if dim == x.layout.dim else methodcaller("unbind", dim))


@rule(aten.slice_backward.default, aten.select_backward.default)
@any_size
def view_backward(call: Call, grad: Sharded, sizes: list[int], dim: int, *where: int) -> OpPlan:
    """Zeros, with the gradient written through the view."""
    func, selected = call.func, call.func is aten.select_backward.default
    dim %= len(sizes)
    layout = grad.layout.at(grad.layout.dim + (selected and dim <= grad.layout.dim))
    if layout.dim != dim:
        shape = layout.local_shape(sizes)
        return OpPlan(lambda local: func(local, shape, dim, *where), [grad.local], call.sharded(layout))
    layout = Layout.even(layout.group, dim, sizes[dim])
    zeros = OpPlan(methodcaller("new_zeros", layout.local_shape(sizes)), [grad.local], call.sharded(layout))
    return OpPlan(partial(_written_through, dim, where), [zeros.given, grad.given])


def _written_through(dim: int, where: Sequence[int], zeros: Tensor, grad: Tensor) -> Tensor:
    aten.slice(zeros, dim, *where).copy_(grad)
    return zeros
