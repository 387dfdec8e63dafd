"""Differentiable collectives with uneven sizes.

Each backward is the exact adjoint, as if the ranks' losses were summed. Data travels as flat bytes
through ``all_to_all_single``: the one form that every backend takes for every dtype and stride.
All sizes are known to the caller, so none is exchanged.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._meta import stride_order
from surgery._torch import backward_id
from surgery.comm.group import Group
from surgery.comm.waiting import waiting_for
from surgery.comm.wire import as_bytes, start_all_to_all, summed_in_place

Interval = tuple[int, int]
Shape = Sequence[int]


def exchange(sends: Sequence[Tensor], shapes: Sequence[Shape], group: Group) -> Sequence[Tensor]:
    """Send ``sends[r]`` to each rank ``r``, and receive from it a tensor of shape ``shapes[r]``."""
    if tracks_grad(*sends):
        received: Sequence[Tensor] = _Exchange.apply(shapes, group, *sends)
        return received
    return _exchange(sends, shapes, group)


def fetch(
    local: Tensor, dim: int, have: Sequence[Interval], want: Sequence[Interval], group: Group
) -> Tensor:
    """Get the interval ``want[rank]`` along ``dim``, where each rank ``r`` holds ``have[r]``.

    Halos, rebalancing and gathering are all this call. Positions that no rank holds are zero, and
    those that several hold are summed, so swapping ``have`` and ``want`` gives the adjoint. The
    result may be a view of ``local``.
    """
    have, want = tuple(have), tuple(want)
    if have == want:
        return local
    if tracks_grad(local):
        fetched: Tensor = _Fetch.apply(local, dim, have, want, group)
        return fetched
    return _fetch(local, dim, have, want, group)


def all_gather(local: Tensor, group: Group) -> Tensor:
    """Stack tensors of one shape along a new first dim."""
    have = [(rank, rank + 1) for rank in range(group.size)]
    return fetch(local.unsqueeze(0), 0, have, [(0, group.size)] * group.size, group)


def all_reduce(local: Tensor, group: Group) -> Tensor:
    """The sum over the ranks, in a new tensor. Half precision is summed in float32."""
    total: Tensor = _AllReduce.apply(local, group)
    return total


def broadcast(tensor: Tensor, source: int, group: Group) -> Tensor:
    """The tensor of the rank with index ``source``. The others give one of that shape. No gradient."""
    buffer = as_bytes(tensor.detach()).to(group.wire_device(tensor.device))
    if buffer.numel():
        with waiting_for(group.ranks, "a broadcast"):
            dist.broadcast(buffer, group.ranks[source], group=group.handle)
    return _from_bytes(buffer.to(tensor.device), tensor.dtype, tensor.shape)


def tracks_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float32 if it is in a narrower float type."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _from_bytes(buffer: Tensor, dtype: torch.dtype, shape: Shape) -> Tensor:
    return buffer.view(dtype).view(shape) if buffer.numel() else buffer.new_empty(shape, dtype=dtype)


def start_exchange(
    sends: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor, group: Group
) -> Callable[[], list[list[Tensor]]]:
    """Start sending some tensors to each rank, in one message, and return a function that waits.

    It gives the tensors from each rank, of ``shapes``. All have the dtype of ``like``. No gradient.
    """
    me, wire = group.rank, group.wire_device(like.device)
    outgoing = [[send.numel() for send in sends[r] if r != me] for r in range(group.size)]
    incoming = [[math.prod(shape) for shape in shapes[r] if r != me] for r in range(group.size)]
    outbox = torch.empty(sum(map(sum, outgoing)), dtype=like.dtype, device=wire)
    remote = (send for r, tensors in enumerate(sends) if r != me for send in tensors)
    for slot, send in zip(outbox.split([*chain(*outgoing), 0]), remote):
        slot.view(send.shape).copy_(send)
    arrived = start_all_to_all(outbox, list(map(sum, outgoing)), list(map(sum, incoming)), group)

    def wait() -> list[list[Tensor]]:
        slots = iter(arrived().to(like.device).split([*chain(*incoming), 0]))
        return [
            list(sends[me]) if r == me else [next(slots).view(shape) for shape in shapes[r]]
            for r in range(group.size)
        ]

    return wait


def _exchange(sends: Sequence[Tensor], shapes: Sequence[Shape], group: Group) -> list[Tensor]:
    if group.size == 1:
        return list(sends)
    if group.takes_turns:
        _check_partial(group)
        return [sends[r] if r == group.rank else sends[r].new_zeros(shape) for r, shape in enumerate(shapes)]
    wait = start_exchange([[send] for send in sends], [[shape] for shape in shapes], sends[0], group)
    return [tensor for (tensor,) in wait()]


def _check_partial(group: Group) -> None:
    """A micro-batch may leave out the others' parts of a gradient, since gradients add up in the end."""
    if backward_id() == -1:
        raise group.handle(
            "an operation needs the whole batch, as batch statistics or a loss do, but micro-batches run "
            "one by one. Use microbatches=1, or leave it out of the model."
        )


def even_intervals(span: Interval, count: int) -> list[Interval]:
    """``span`` in ``count`` parts as equal as can be, the larger ones first."""
    share, extra = divmod(span[1] - span[0], count)
    return list(pairwise(span[0] + part * share + min(part, extra) for part in range(count + 1)))


def overlap(a: Interval, b: Interval) -> Interval:
    """The common part, which may be empty."""
    start = max(a[0], b[0])
    return start, max(start, min(a[1], b[1]))


def part_of(tensor: Tensor, dim: int, held: Interval, part: Interval) -> Tensor:
    """The positions ``part`` of a tensor that has the positions ``held`` along ``dim``."""
    length = part[1] - part[0]
    return tensor.narrow(dim, part[0] - held[0] if length else 0, length)


@lru_cache(maxsize=4096)
def any_traffic(have: tuple[Interval, ...], want: tuple[Interval, ...]) -> bool:
    return any(
        source != target and max(held[0], wanted[0]) < min(held[1], wanted[1])
        for source, held in enumerate(have)
        for target, wanted in enumerate(want)
    )


def _fetch(
    local: Tensor, dim: int, have: tuple[Interval, ...], want: tuple[Interval, ...], group: Group
) -> Tensor:
    def shape_of(interval: Interval) -> Shape:
        return (*local.shape[:dim], interval[1] - interval[0], *local.shape[dim + 1 :])

    held, wanted = have[group.rank], want[group.rank]
    parts = [overlap(interval, wanted) for interval in have]
    sends = [part_of(local, dim, held, overlap(held, interval)) for interval in want]
    if any_traffic(have, want):
        received = dict(enumerate(_exchange(sends, [shape_of(part) for part in parts], group)))
    else:
        received = {group.rank: sends[group.rank]}
    sources = [rank for rank, (start, stop) in enumerate(parts) if start < stop]
    if sources == [group.rank] and parts[group.rank] == wanted:
        return received[group.rank]

    out = torch.empty_permuted(shape_of(wanted), stride_order(local), dtype=local.dtype, device=local.device)
    if not sources or any(parts[a][1] != parts[b][0] for a, b in pairwise(sources)):
        out.zero_()
        for rank in sources:
            part_of(out, dim, wanted, parts[rank]).add_(received[rank])
        return out
    part_of(out, dim, wanted, (wanted[0], parts[sources[0]][0])).zero_()
    part_of(out, dim, wanted, (parts[sources[-1]][1], wanted[1])).zero_()
    for rank in sources:
        part_of(out, dim, wanted, parts[rank]).copy_(received[rank])
    return out


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shapes: Sequence[Shape], group: Group, *sends: Tensor) -> tuple[Tensor, ...]:
        ctx.route = [send.shape for send in sends], group
        return tuple(_exchange(sends, shapes, group))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *exchange(grads, *ctx.route)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, dim: int, have: Any, want: Any, group: Group) -> Tensor:
        ctx.route = dim, want, have, group
        return _fetch(local, dim, have, want, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return fetch(grad, *ctx.route), None, None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group) -> Tensor:
        ctx.group = group
        if group.takes_turns:
            _check_partial(group)
        if group.size == 1 or group.takes_turns or not local.numel():
            return local.clone()
        if not group.can_sum(local):
            return all_gather(local, group).sum(0, dtype=local.dtype)
        total = widened(local).to(
            group.wire_device(local.device), memory_format=torch.contiguous_format, copy=True
        )
        return summed_in_place(total, group).to(local.device, local.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None
