"""Concatenating, repeating and shuffling: copies that rearrange elements."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surgery.local.mosaic import Mosaic
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import largest, may_defer, on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, defer, piece

aten = torch.ops.aten


@rule(aten.cat.default)
def cat(call: Call, tensors: list[Tensor], dim: int = 0) -> Tensor:
    dim %= call.out.ndim
    tensors = [tensor for tensor in tensors if tensor.numel()]
    leader = largest(tensors)
    assert leader is not None
    layout = leader.cut
    if dim != layout.dim:
        alike = [x for x in tensors if isinstance(x, ShardedTensor) and x.cut == layout]
        deferrable = may_defer(leader, call.out) and len(alike) == len(tensors)
        if deferrable and (mosaic := Mosaic.cat([x.mosaic.to(call.out.dtype) for x in alike], dim)):
            return defer(mosaic, layout, call.out, *alike)
        layouts = [layout] * len(tensors)
    elif layout.outer > 1 and all(tensor.size(dim) % layout.period == 0 for tensor in tensors):
        layouts = [replace(layout, outer=tensor.size(dim) // layout.period) for tensor in tensors]
        layout = replace(layout, outer=call.out.size(dim) // layout.period)
    else:
        layout = Layout.even(layout.group, dim, call.out.size(dim))
        sizes = [tensor.size(dim) for tensor in tensors]
        layouts = [layout.window(start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
    local = torch.cat([piece(tensor, part) for tensor, part in zip(tensors, layouts)], dim)
    return call.wrap(local.to(call.out.dtype), layout)


@rule(aten.stack.default)
def stack(call: Call, tensors: list[Tensor], dim: int = 0) -> Tensor:
    dim %= call.out.ndim
    leader = largest(tensors)
    assert leader is not None
    local = torch.stack([piece(tensor, leader.cut) for tensor in tensors], dim)
    return call.wrap(local, leader.cut.at(leader.cut.dim + (dim <= leader.cut.dim)))


@rule(aten.repeat.default)
def repeat(call: Call, x: ShardedTensor, repeats: list[int]) -> Tensor:
    dim = x.cut.dim + len(repeats) - x.ndim
    return call.wrap(x.local.repeat(repeats), replace(x.cut, dim=dim, outer=x.cut.outer * repeats[dim]))


@rule(aten.flip.default)
def flip(call: Call, x: ShardedTensor, dims: list[int]) -> Tensor:
    layout, local = x.cut, x.local
    if layout.dim in [dim % x.ndim for dim in dims]:
        local = layout.fetch(
            local, [(layout.period - stop, layout.period - start) for start, stop in layout.intervals]
        )
    return call.wrap(local.flip(dims), layout)


@rule(aten.roll.default)
def roll(call: Call, x: ShardedTensor, shifts: list[int], dims: Any = ()) -> Tensor | None:
    if not dims:
        return None
    rolled: Tensor = x
    for shift, dim in zip(shifts, dims):
        cut = -shift % x.size(dim)
        rolled = torch.cat([aten.slice(rolled, dim, cut), aten.slice(rolled, dim, 0, cut)], dim)
    return rolled


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(call: Call, x: ShardedTensor, factor: int) -> Tensor | None:
    source, dim = x.cut, x.cut.dim
    if dim == x.ndim - 3:
        return None
    up, down = (factor, 1) if call.func is aten.pixel_shuffle.default else (1, factor)
    if dim < x.ndim - 3:
        up = down = 1
    if source.period % down:
        return None
    if any(bound % down for bound in source.bounds):
        source = Layout.even(source.group, dim, source.period, unit=down, outer=source.outer)
    local = on_piece(lambda local: call.func(local, factor), piece(x, source), dim, down)
    return call.wrap(local, replace(source, bounds=tuple(bound * up // down for bound in source.bounds)))
