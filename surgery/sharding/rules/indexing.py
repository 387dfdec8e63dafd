"""Reading and writing at the positions that a tensor of integers names.

Indices are small beside what they select, so every rank takes them whole. Which rank holds a position
depends on their values, which must not steer a collective. So along the sharded dim, every shard visits every
rank.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.comm.group import Group
from surgery.comm.redistribute import move
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, rule
from surgery.sharding.rules.common import largest
from surgery.sharding.rules.reductions import along_other_dims, on_shards

aten = torch.ops.aten

_OUT_OF_PLACE = {
    aten.index_add_.default: aten.index_add.default,
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_fill_.int_Scalar: aten.index_fill.int_Scalar,
    aten.index_put_.default: aten.index_put.default,
    aten.scatter_.src: aten.scatter.src,
    aten.scatter_.value: aten.scatter.value,
    aten.scatter_add_.default: aten.scatter_add.default,
}


@rule(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Sharded, *_: Any, **__: Any) -> OpPlan | None:
    """A vector of integers is indices, such as those that route tokens to experts."""
    return call.on(Operand.full) if x.ndim == 1 and _is_index(x) else along_other_dims(call)


@rule(aten.index.Tensor)
def index(call: Call, x: Operand, indices: list[Operand | None]) -> OpPlan | None:
    indexed = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(indexed), max(indexed)
    if not isinstance(x, Sharded) or len(indexed) <= last - first:
        return None
    if (dim := x.layout.dim) not in indexed:
        layout = x.layout.at(dim + (call.out.ndim - x.ndim if dim > last else 0))
        return call.on(lambda each: x.local if each is x else each.full(), call.sharded(layout))
    if first < last or not indexed[first].ndim or not _can_visit(x, first):
        return None
    return _selected(call, x, indexed[first], Tensor.__getitem__)


@rule(aten.index_select.default)
def index_select(call: Call, x: Operand, dim: int, index: Operand) -> OpPlan | None:
    if isinstance(x, Sharded) and _can_visit(x, dim):
        return _selected(call, x, index, _checked)
    return along_other_dims(call) if x.ndim else None


@rule(aten.index_copy.default, aten.index_add.default)
def write_at(
    call: Call, x: Operand, dim: int, index: Operand, source: Operand, **kwargs: Any
) -> OpPlan | None:
    if not x.ndim or source.ndim != x.ndim or not source.numel():
        return None
    leader = x if isinstance(x, Sharded) else source
    if not (isinstance(leader, Sharded) and _can_visit(leader, dim, source)):
        return along_other_dims(call)
    dim, copies = leader.layout.dim, call.func is aten.index_copy.default
    layout = _layout_along(x, dim, leader.group)
    visitor = _Visitor(
        dim,
        source.size(dim),
        _layout_along(source, dim, leader.group) if isinstance(source, Sharded) else None,
    )

    def kernel(local: Tensor, index: Tensor, source: Tensor) -> Tensor:
        positions = torch.arange(layout.size, device=local.device)
        index, own = _checked(positions, index), layout.at(0).take(positions)
        if copies:
            return visitor.fill(local, source, _places(index, layout.size)[own])
        targets = _places(own, layout.size)[index] % (own.size(0) + 1)
        spare = local.new_zeros(
            (*local.shape[:dim], 1, *local.shape[dim + 1 :])
        )  # for other ranks' positions
        total = torch.cat([local, spare], dim)
        for where, part in visitor.visits(source):
            total.index_add_(dim, targets[where], part, **kwargs)
        return total.narrow(dim, 0, own.size(0))

    shard = source.full() if visitor.layout is None else source.shard(visitor.layout)
    return OpPlan(kernel, [x.shard(layout), index.full(), shard], call.sharded(layout))


@rule(aten.index_fill.int_Scalar)
def index_fill(call: Call, x: Operand, dim: int, index: Operand, value: Any) -> OpPlan | None:
    def kernel(x: Tensor, index: Tensor) -> Tensor:
        mask = torch.zeros(x.size(dim), dtype=torch.bool, device=x.device).index_fill_(0, index, True)
        return torch.empty_like(x).copy_(x).masked_fill_(_along(mask, dim % x.ndim, x.ndim), value)

    return OpPlan(kernel, [x.given, index.full()]) if isinstance(x, Sharded) else None


@rule(aten.index_put.default)
def index_put(
    call: Call, x: Operand, indices: list[Operand | None], values: Operand, accumulate: bool = False
) -> OpPlan | None:
    if (only := _only_index(indices)) is None:
        return None
    dim, write, like = only[0], torch.index_add if accumulate else torch.index_copy, call.out

    def kernel(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        values = values.to(x.device).expand(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
        source = values.reshape(*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
        result = write(x, dim, torch.arange(x.size(dim), device=x.device)[index].flatten(), source)
        if result.stride() == like.stride():
            return result
        return result.new_empty_strided(like.shape, like.stride()).copy_(result)

    return OpPlan(kernel, [x.given, only[1].full(), values.given])


@rule(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def by_element(call: Call, x: Operand, dim: int, *_: Any, **__: Any) -> OpPlan | None:
    """These run on shards along any other dim in which the index covers all of the other operands."""
    leader = largest(call.tensors)
    assert leader is not None
    if any(each.ndim != leader.ndim for each in call.tensors):
        return None
    sizes = enumerate(zip(*(each.shape for each in call.tensors)))
    free = [other for other, each in sizes if other != dim % x.ndim and len(set(each)) == 1]
    if (layout := leader.layout).dim not in free:
        if not free or layout.group.level or x.size(longest := max(free, key=x.size)) < layout.group.size:
            return None
        layout = Layout.even(layout.group, longest, x.size(longest))
    return on_shards(call, layout)


@rule(*_OUT_OF_PLACE)
def in_place(call: Call, x: Operand, *_: Any, **__: Any) -> OpPlan | None:
    return call.as_given(partial(_overwritten, _OUT_OF_PLACE[call.func])) if isinstance(x, Sharded) else None


def _overwritten(op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(op(x, *args, **kwargs))


def _is_index(x: Operand) -> bool:
    return x.dtype in (torch.int32, torch.int64)


def _only_index(indices: Sequence[Operand | None]) -> tuple[int, Operand] | None:
    """The dim and the index, if there is just one, and it is neither a mask nor empty."""
    (dim, index), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    return (dim, index) if not others and _is_index(index) and index.numel() else None


def _can_visit(x: Sharded, dim: int, *others: Operand) -> bool:
    """Whether ``dim`` is the sharded one, among several ranks whose local shards are plain."""
    is_innermost = not any(isinstance(each, Sharded) and each.group.level for each in (x, *others))
    return dim % x.ndim == x.layout.dim and x.group.size > 1 and is_innermost


def _checked(positions: Tensor, index: Tensor) -> Tensor:
    """Indexing all positions refuses an index that is out of range on all ranks alike."""
    return positions.index_select(0, index)


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.view(vector.size(0), *[1] * (ndim - dim - 1))


def _places(positions: Tensor, size: int) -> Tensor:
    """For each of ``size`` positions, where it last occurs in ``positions``, or -1."""
    places = torch.arange(len(positions), device=positions.device)
    return positions.new_full((size,), -1).scatter_reduce_(0, positions, places, "amax")


def _layout_along(x: Operand, dim: int, group: Group) -> Layout:
    """The layout that ``x`` has there, in one segment, or else an even one."""
    if isinstance(x, Sharded) and (x.group, x.layout.dim) == (group, dim):
        return x.layout.in_one_segment()
    return Layout.even(group, dim, x.size(dim))


@dataclass(frozen=True)
class _Visitor:
    """Brings a rank all ``size`` positions along ``dim`` of a tensor, which is sharded or else plain."""

    dim: int
    size: int
    layout: Layout | None

    def visits(self, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """One shard at a time, each with its positions."""
        positions, layout = torch.arange(self.size, device=local.device), self.layout
        if layout is None:
            yield positions, local
            return
        group, intervals = layout.group, layout.intervals
        for step in range(group.size):
            part = move(local, layout.fetching(intervals[step:] + intervals[:step]), group)
            if part.size(self.dim):
                yield layout.at(0).take(positions, (group.rank + step) % group.size), part

    def fill(self, local: Tensor, source: Tensor, wanted: Tensor) -> Tensor:
        """The positions ``wanted`` of the tensor, and ``local`` where one is -1."""
        for positions, part in self.visits(source):
            places = _places(positions, self.size + 1)[wanted]  # -1 finds the extra entry
            found = part.index_select(self.dim, places.clamp(min=0))
            local = torch.where(_along(places >= 0, self.dim, local.ndim), found, local)
        return local


def _selected(call: Call, x: Sharded, index: Operand, resolve: Callable[[Tensor, Tensor], Tensor]) -> OpPlan:
    """The positions ``index`` of the sharded dim. The result is sharded along the index's longest dim."""
    dim, shape = x.layout.dim, index.shape or (1,)
    layout = Layout.even(x.group, shape.index(max(shape)), max(shape))
    visitor = _Visitor(dim, x.size(dim), source := x.layout.in_one_segment())

    def kernel(local: Tensor, index: Tensor) -> Tensor:
        own = layout.take(resolve(torch.arange(source.size, device=local.device), index))
        blank = local.new_empty((*local.shape[:dim], own.numel(), *local.shape[dim + 1 :]))
        return visitor.fill(blank, local, own.flatten()).unflatten(dim, own.shape)

    return OpPlan(kernel, [x.shard(source), index.full()], call.sharded(layout.at(dim + layout.dim)))
