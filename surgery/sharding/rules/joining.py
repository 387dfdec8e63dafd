"""Concatenating, repeating and shuffling: copies that rearrange elements."""

from dataclasses import replace
from itertools import accumulate
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from surgery.comm.group import Role
from surgery.local.lazy import LazyView
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.common import as_parts, largest, may_be_lazy, unless_idle

aten = torch.ops.aten

# Each segment adds a copy to whatever takes a shard of a plain tensor, and a cache would gain one a step.
_MOST_SEGMENTS = 4


@rule(aten.cat.default)
@any_size
def cat(call: Call, tensors: list[Operand], dim: int = 0) -> OpPlan:
    dim, dtype, tensors = dim % call.out.ndim, call.out.dtype, [x for x in tensors if x.numel()]
    leader = largest(tensors)
    assert leader is not None
    layout, sizes = leader.layout, [x.size(dim) for x in tensors]
    if dim != layout.dim:
        alike = [x for x in tensors if isinstance(x, Sharded) and x.layout == layout]
        can_wait = may_be_lazy(leader, call.out) and len(alike) == len(tensors)
        if can_wait and (view := LazyView.cat([x.view for x in alike], dim)):
            return OpPlan(as_parts(dtype), [x.parts for x in alike], call.sharded(layout, lazy=view))
        layouts = [layout] * len(tensors)
    elif layout.outer > 1 and all(size % layout.period == 0 for size in sizes):
        layouts = [replace(layout, outer=size // layout.period) for size in sizes]
        layout = replace(layout, outer=sum(sizes) // layout.period)
    else:
        layouts = [_where_it_lies(x, layout) for x in tensors]
        if not _is_worth_keeping(layout := Layout.joining(layouts), len(tensors)):
            layout = Layout.even(layout.group, dim, sum(sizes))
            layouts = [layout.window(start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
    inputs = [x.shard(part) for x, part in zip(tensors, layouts)]
    return OpPlan(lambda *shards: torch.cat(shards, dim).to(dtype), inputs, call.sharded(layout))


def _where_it_lies(x: Operand, like: Layout) -> Layout:
    """Its layout, if that is along the dim of ``like``. Or else an even one."""
    if isinstance(x, Sharded) and (x.group, x.layout.dim, x.layout.outer) == (like.group, like.dim, 1):
        return x.layout
    return Layout.even(like.group, like.dim, x.size(like.dim))


def _is_worth_keeping(joined: Layout, count: int) -> bool:
    """Whether ``count`` tensors that are joined where they lie are balanced, apart from their remainders."""
    fair = -(-joined.size // joined.group.size)
    is_balanced = max(joined.lengths) <= fair + min(count - 1, max(fair // 4, 1))
    return (
        is_balanced
        and joined.segments <= _MOST_SEGMENTS
        and joined.group.role in (Role.POSITIONS, Role.FEATURES)
    )


@rule(aten.stack.default)
@any_size
def stack(call: Call, tensors: list[Operand], dim: int = 0) -> OpPlan:
    dim, leader = dim % call.out.ndim, largest(tensors)
    assert leader is not None
    layout = leader.layout
    output = call.sharded(layout.at(layout.dim + (dim <= layout.dim)))
    return OpPlan(lambda *shards: torch.stack(shards, dim), [x.shard(layout) for x in tensors], output)


@rule(aten.repeat.default)
@any_size
def repeat(call: Call, x: Sharded, repeats: list[int]) -> OpPlan:
    dim = x.layout.dim + len(repeats) - x.ndim
    layout = replace(x.layout, dim=dim, outer=x.layout.outer * repeats[dim])
    return OpPlan(methodcaller("repeat", repeats), [x.local], call.sharded(layout))


@rule(aten.flip.default)
def flip(call: Call, x: Sharded, dims: list[int]) -> OpPlan:
    layout, source = x.layout, x.local
    if layout.dim in [dim % x.ndim for dim in dims]:
        layout = layout.in_one_segment()
        source = x.fetch([(layout.period - stop, layout.period - start) for start, stop in layout.intervals])
    return OpPlan(methodcaller("flip", dims), [source], call.sharded(layout))


@rule(aten.roll.default)
def roll(call: Call, x: Sharded, shifts: list[int], dims: Any = ()) -> OpPlan | None:
    return call.as_given(_rolled) if dims else None


def _rolled(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    for shift, dim in zip(shifts, dims):
        seam = -shift % x.size(dim)
        x = torch.cat([aten.slice(x, dim, seam), aten.slice(x, dim, 0, seam)], dim)
    return x


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(call: Call, x: Sharded, factor: int) -> OpPlan | None:
    source, dim = x.layout, x.layout.dim
    if dim == x.ndim - 3:
        return None
    up, down = (factor, 1) if call.func is aten.pixel_shuffle.default else (1, factor)
    if dim < x.ndim - 3:
        up = down = 1
    if source.period % down:
        return None
    if any(bound % down for bound in source.bounds):
        source = Layout.even(source.group, dim, source.period, unit=down, outer=source.outer)
    layout = replace(source, bounds=tuple(bound * up // down for bound in source.bounds))
    return OpPlan(unless_idle(call.bound(call.func), source, down), [x.shard(source)], call.sharded(layout))
