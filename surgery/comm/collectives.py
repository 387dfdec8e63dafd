"""Collectives on plain tensors of any dtype, strides and uneven sizes.

Each backward is the exact adjoint, as if the ranks' losses were summed. All sizes are known to the caller,
so none is exchanged.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surgery.comm import functional, wire
from surgery.comm.group import Group
from surgery.comm.intervals import Interval
from surgery.comm.redistribute import check_partial, move, tracks_grad
from surgery.comm.route import Route, along, one_span_each
from surgery.comm.waiting import waiting_for


def fetch(
    local: Tensor, dim: int, have: Sequence[Interval], want: Sequence[Interval], group: Group
) -> Tensor:
    """Get the interval ``want[rank]`` along ``dim``, where each rank ``r`` holds ``have[r]``.

    Positions that no rank holds are zero. The result may be a view of ``local``.
    """
    return move(local, along(dim, one_span_each(have), one_span_each(want)), group)


def all_gather(local: Tensor, group: Group) -> Tensor:
    """Stack tensors of one shape along a new first dim."""
    return move(local.unsqueeze(0), _stacking(group.size), group)


def all_reduce(local: Tensor, group: Group, *, consume: bool = False) -> Tensor:
    """The sum over the ranks, in a new contiguous tensor. With ``consume`` it may take over ``local``."""
    if tracks_grad(local):
        total: Tensor = _AllReduce.apply(local, group)
        return total
    if group.takes_turns:
        check_partial(group)
    elif group.size > 1 and local.numel():
        if not group.can_sum(local):
            return all_gather(local, group).sum(0, dtype=local.dtype)
        if functional.is_in_graph():
            return functional.all_reduce(local, group)()
        total = local.contiguous() if consume else local.clone(memory_format=torch.contiguous_format)
        wire.all_reduce(total, group)
        return total
    return local.clone(memory_format=torch.contiguous_format)


def broadcast(tensor: Tensor, source: int, group: Group) -> Tensor:
    """The tensor of the rank with index ``source``. The others give one of that shape. No gradient."""
    if not tensor.numel():
        return tensor.new_empty(tensor.shape)
    buffer = wire.as_bytes(tensor.detach()).to(group.wire_device(tensor.device))
    with waiting_for(group.ranks, "a broadcast"):
        dist.broadcast(buffer, group.ranks[source], group=group.handle)
    return buffer.to(tensor.device).view(tensor.dtype).view(tensor.shape)


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float32 if it is in a narrower float type."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


@lru_cache(maxsize=64)
def _stacking(ranks: int) -> Route:
    return along(0, tuple(((rank, rank + 1),) for rank in range(ranks)), (((0, ranks),),) * ranks)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_reduce(local, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None
