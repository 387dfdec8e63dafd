"""Reading and writing at the positions that a tensor of integers names.

Indices are small beside what they select, so every rank takes them whole. Which rank holds a position
depends on their values, which must not steer a collective. So along the cut, every piece visits every rank.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._tree import map_result
from surgery.comm.group import Group
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import largest
from surgery.sharding.rules.reductions import along_other_dims
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, shard, whole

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
def sort(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """A vector of integers is indices, such as those that route tokens to experts."""
    if x.ndim == 1 and _is_index(x):
        return call.func(whole(x), *args, **kwargs)
    return along_other_dims(call, x, *args, **kwargs)


@rule(aten.index.Tensor)
def index(call: Call, x: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    indexed = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(indexed), max(indexed)
    if not isinstance(x, ShardedTensor) or len(indexed) <= last - first:
        return None
    if x.cut.dim not in indexed:
        local = call.func(x.local, [None if index is None else whole(index) for index in indices])
        shift = call.out.ndim - x.ndim if x.cut.dim > last else 0
        return call.wrap(local, x.cut.at(x.cut.dim + shift))
    if first < last or not indexed[first].ndim or not _can_visit(x, first):
        return None
    return _selected(call, x, _counting(x, first)[whole(indexed[first])])


@rule(aten.index_select.default)
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if isinstance(x, ShardedTensor) and _can_visit(x, dim):
        return _selected(call, x, _checked(index, x, dim))
    return along_other_dims(call, x, dim, index) if x.ndim else None


@rule(aten.index_copy.default, aten.index_add.default)
def write_at(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, **kwargs: Any) -> Tensor | None:
    if not x.ndim or source.ndim != x.ndim or not source.numel():
        return None
    leader = x if isinstance(x, ShardedTensor) else source
    if not (isinstance(leader, ShardedTensor) and _can_visit(leader, dim, source)):
        return along_other_dims(call, x, dim, index, source, **kwargs)
    cut, index = _cut_along(x, leader.cut.dim, leader.cut.group), _checked(index, x, dim)
    local, own = piece(x, cut), cut.at(0).take(_counting(x, dim))
    if call.func is aten.index_copy.default:
        return call.wrap(_filled(local, source, cut, _places(index, cut.size)[own]), cut)
    targets = _places(own, cut.size)[index] % (own.size(0) + 1)
    spare = local.new_zeros((*x.shape[: cut.dim], 1, *x.shape[cut.dim + 1 :]))  # for other ranks' positions
    total = torch.cat([local, spare], cut.dim)
    for positions, part in _visiting(source, cut.dim, cut.group):
        total.index_add_(cut.dim, targets[positions], part, **kwargs)
    return call.wrap(total.narrow(cut.dim, 0, own.size(0)), cut)


@rule(aten.index_fill.int_Scalar)
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor | None:
    if not isinstance(x, ShardedTensor):
        return None
    mask = torch.zeros(x.size(dim), dtype=torch.bool, device=x.device).index_fill_(0, whole(index), True)
    return torch.empty_like(x).copy_(x).masked_fill_(_along(mask, dim % x.ndim, x.ndim), value)


@rule(aten.index_put.default)
def index_put(
    call: Call, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor | None:
    if (only := _only_index(indices)) is None:
        return None
    dim, index = only
    values = values.to(x.device).expand(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    source = values.reshape(*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    write = torch.index_add if accumulate else torch.index_copy
    result = write(x, dim, _counting(x, dim)[whole(index)].flatten(), source)
    return call.wrap(result.local, result.cut) if isinstance(result, ShardedTensor) else result


@rule(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def by_element(call: Call, x: Tensor, dim: int, *args: Any, **kwargs: Any) -> Tensor | None:
    """These run on pieces along any other dim in which the index covers all of the other operands."""
    tensors = [x, *(arg for arg in args if isinstance(arg, Tensor))]
    leader = largest(tensors)
    assert leader is not None
    if any(tensor.ndim != leader.ndim for tensor in tensors):
        return None
    sizes = enumerate(zip(*(tensor.shape for tensor in tensors)))
    free = [other for other, each in sizes if other != dim % x.ndim and len(set(each)) == 1]
    if (cut := leader.cut).dim not in free:
        if not free or cut.group.level or x.size(longest := max(free, key=x.size)) < cut.group.size:
            return None
        cut = Layout.even(cut.group, longest, x.size(longest))
        moved = map_result(lambda tensor: shard(tensor, cut, call.context), call.args)
        return along_other_dims(call, *moved, **kwargs)
    return along_other_dims(call, *call.args, **kwargs)


@rule(*_OUT_OF_PLACE)
def in_place(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return x.copy_(_OUT_OF_PLACE[call.func](x, *args, **kwargs)) if isinstance(x, ShardedTensor) else None


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _only_index(indices: Sequence[Tensor | None]) -> tuple[int, Tensor] | None:
    """The dim and the index, if there is just one, and it is neither a mask nor empty."""
    (dim, index), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    return (dim, index) if not others and _is_index(index) and index.numel() else None


def _can_visit(x: ShardedTensor, dim: int, *others: Tensor) -> bool:
    """Whether ``dim`` is the cut one, among several ranks whose pieces are plain."""
    is_innermost = not any(isinstance(t, ShardedTensor) and t.cut.group.level for t in (x, *others))
    return dim % x.ndim == x.cut.dim and x.cut.group.size > 1 and is_innermost


def _counting(x: Tensor, dim: int) -> Tensor:
    """Indexing this resolves negative indices, and refuses one that is out of range on all ranks alike."""
    return torch.arange(x.size(dim), device=x.device)


def _checked(index: Tensor, x: Tensor, dim: int) -> Tensor:
    return _counting(x, dim).index_select(0, whole(index))


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.view(vector.size(0), *[1] * (ndim - dim - 1))


def _places(positions: Tensor, size: int) -> Tensor:
    """For each of ``size`` positions, where it last occurs in ``positions``, or -1."""
    return positions.new_full((size,), -1).scatter_reduce_(0, positions, _counting(positions, 0), "amax")


def _cut_along(x: Tensor, dim: int, group: Group) -> Layout:
    """The cut that ``x`` has there, or else an even one."""
    if isinstance(x, ShardedTensor) and (x.cut.group, x.cut.dim) == (group, dim):
        return x.cut
    return Layout.even(group, dim, x.size(dim))


def _visiting(x: Tensor, dim: int, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
    """All of ``x``, one piece at a time, each with its positions along ``dim``."""
    if not isinstance(x, ShardedTensor):
        yield _counting(x, dim), x
        return
    cut = _cut_along(x, dim, group)
    local = piece(x, cut)
    for step in range(group.size):
        part = cut.fetch(local, cut.intervals[step:] + cut.intervals[:step])
        if part.size(dim):
            yield cut.at(0).take(_counting(x, dim), (group.rank + step) % group.size), part


def _filled(local: Tensor, source: Tensor, cut: Layout, wanted: Tensor) -> Tensor:
    """A piece under ``cut`` with the positions ``wanted`` of ``source``, and ``local`` where one is -1."""
    for positions, part in _visiting(source, cut.dim, cut.group):
        places = _places(positions, source.size(cut.dim) + 1)[wanted]  # -1 finds the extra entry
        found = part.index_select(cut.dim, places.clamp(min=0))
        local = torch.where(_along(places >= 0, cut.dim, local.ndim), found, local)
    return local


def _selected(call: Call, x: ShardedTensor, index: Tensor) -> Tensor:
    """The positions ``index`` of the cut dim. The result is cut evenly along the index's longest dim."""
    dim, longest = x.cut.dim, index.shape.index(max(index.shape))
    layout = Layout.even(x.cut.group, longest, index.size(longest))
    own = layout.take(index)
    blank = x.local.new_empty((*x.shape[:dim], own.numel(), *x.shape[dim + 1 :]))
    local = _filled(blank, x, x.cut, own.flatten())
    return call.wrap(local.unflatten(dim, own.shape), layout.at(dim + longest))
