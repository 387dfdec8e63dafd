"""Running a schedule. Halos, rebalancing, gathers, reduce-scatters and all-to-alls are all this one call.

Its backward is the exact adjoint, as if the ranks' losses were summed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._symbols import remembered
from surgery._torch import backward_id
from surgery.comm import joining, wire
from surgery.comm.functional import is_in_graph
from surgery.comm.group import Group
from surgery.comm.route import Method, Route
from surgery.comm.schedule import Buffer, Schedule, Transfer


@remembered(4096)
def schedule_for(transfers: tuple[Transfer, ...], rank: int) -> Schedule:
    return Schedule(transfers, rank, transfers[0].route.method)


def move(local: Tensor, route: Route, group: Group, order: Sequence[int] | None = None) -> Tensor:
    """``redistribute`` for one tensor. The result may be ``local``, or a view of it."""
    if route.is_identity:
        return local
    transfer = Transfer(route, tuple(local.shape), tuple(order or range(local.ndim)))
    return redistribute([local], schedule_for((transfer,), group.rank), group)[0]


def redistribute(tensors: Sequence[Tensor], schedule: Schedule, group: Group) -> Sequence[Tensor]:
    if schedule.is_identity:
        return tensors
    if tracks_grad(*tensors):
        results: Sequence[Tensor] = _Redistribute.apply(schedule, group, *tensors)
        return results
    return start(tensors, schedule, group)()


def start(tensors: Sequence[Tensor], schedule: Schedule, group: Group) -> Callable[[], Sequence[Tensor]]:
    """A function that gives the results. Sends and receives travel until it is called. No gradient."""
    if group.takes_turns:
        if any(transfer.route.has_traffic for transfer in schedule.transfers):
            check_partial(group)
        schedule = schedule.without_peers
    elif group.size > 1 and schedule.method is Method.REDUCE_SCATTER and not group.can_sum(tensors[0]):
        schedule = schedule.as_all_to_all
    if is_in_graph() and not group.takes_turns:
        return joining.start(tensors, schedule, group)
    return _start(tensors, schedule, group)


class AllToAll:
    """As ``start`` outside a graph, but it travels meanwhile, and only its buffers take memory."""

    def __init__(self, tensors: Sequence[Tensor], schedule: Schedule, group: Group) -> None:
        (sent,) = schedule.packing(tuple([tensor.stride() for tensor in tensors])).buffers
        (received,) = schedule.unpacking
        self._schedule, self._landed = schedule, _results(schedule, tensors[0]) if received.in_place else []
        self._inbox = _flat(received, self._landed) if self._landed else tensors[0].new_empty(received.size)
        outbox = _packed(sent, tensors)
        self._waits = [wire.all_to_all(self._inbox, outbox, *schedule.counts, group, waits=False)]

    def wait(self) -> None:
        """This frees the outbox."""
        while self._waits:
            self._waits.pop()()

    def results(self, totals: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """If the schedule ``adds``, it may be given tensors to add to in place of zeros."""
        self.wait()
        if self._landed:
            return self._landed
        schedule = self._schedule
        results = totals or [x.zero_() if schedule.adds else x for x in _results(schedule, self._inbox)]
        _unpack(schedule.unpacking[0], self._inbox, results, schedule.adds)
        return results


def tracks_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def check_partial(group: Group) -> None:
    """A micro-batch may leave out the others' parts of a gradient, since gradients add up in the end."""
    if backward_id() == -1:
        raise group.handle(
            "an operation needs the whole batch, as batch statistics or a loss do, but micro-batches run "
            "one by one. Use microbatches=1, or leave it out of the model."
        )


def _start(tensors: Sequence[Tensor], schedule: Schedule, group: Group) -> Callable[[], Sequence[Tensor]]:
    like = tensors[0]
    packing = schedule.packing(tuple([tensor.stride() for tensor in tensors]))
    sends = [(buffer.peer, _packed(buffer, tensors)) for buffer in packing.buffers]
    results = _results(schedule, like) if schedule.receives_in_place else []
    receives = [
        (buffer.peer, _flat(buffer, results) if buffer.in_place else like.new_empty(buffer.size))
        for buffer in schedule.unpacking
    ]
    wait = _communicate(sends, receives, schedule, like.device, group)
    del sends  # the results take the outbox's room
    results = results or _results(schedule, like)

    def finish() -> Sequence[Tensor]:
        for index, size, stride, offset, _, _ in schedule.zeros:
            results[index].as_strided(size, stride, offset).zero_()
        for index, size, stride, offset, to_stride, to_offset in () if schedule.window else packing.kept:
            source = tensors[index].as_strided(size, stride, tensors[index].storage_offset() + offset)
            results[index].as_strided(size, to_stride, to_offset).copy_(source)
        if wait:
            wait()
        for buffer, (_, inbox) in zip(schedule.unpacking, receives):
            if not buffer.in_place:
                _unpack(buffer, inbox, results, schedule.adds)
        return results

    return finish


def _communicate(
    sends: list[wire.Message],
    receives: list[wire.Message],
    schedule: Schedule,
    device: torch.device,
    group: Group,
) -> Callable[[], None] | None:
    if schedule.method is Method.SEND_RECV:
        is_alone = group.size == 1 or group.takes_turns
        return None if is_alone else wire.start_send_recv(sends, receives, device, group)
    inbox, outbox = receives[0][1], sends[0][1]
    if schedule.method is Method.ALL_TO_ALL:
        wire.all_to_all(inbox, outbox, *schedule.counts, group)
    elif inbox.numel():
        (wire.all_gather if schedule.method is Method.ALL_GATHER else wire.reduce_scatter)(
            inbox, outbox, group
        )
    return None


def _packed(buffer: Buffer, tensors: Sequence[Tensor]) -> Tensor:
    if buffer.in_place:
        return _flat(buffer, tensors)
    outbox = tensors[0].new_empty(buffer.size)
    for index, size, stride, offset, packed, at in buffer.copies:
        tensor = tensors[index]
        outbox.as_strided(size, packed, at).copy_(
            tensor.as_strided(size, stride, tensor.storage_offset() + offset)
        )
    return outbox


def _results(schedule: Schedule, like: Tensor) -> list[Tensor]:
    if schedule.window:
        return [like.narrow(*schedule.window)]
    return [like.new_empty_strided(*geometry) for geometry in schedule.results]


def _flat(buffer: Buffer, tensors: Sequence[Tensor]) -> Tensor:
    (copy,) = buffer.copies
    tensor = tensors[copy.tensor]
    return tensor.as_strided((buffer.size,), (1,), tensor.storage_offset() + copy.offset)


def _unpack(buffer: Buffer, inbox: Tensor, results: Sequence[Tensor], adds: bool) -> None:
    for index, size, stride, offset, packed, at in buffer.copies:
        target, source = results[index].as_strided(size, stride, offset), inbox.as_strided(size, packed, at)
        if not adds:
            target.copy_(source)
        elif size[0] > 1 and not stride[0]:  # several ranks' terms for the same positions
            target[0].add_(source.sum(0, dtype=source.dtype))
        else:
            target.add_(source)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: Schedule, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.schedule, ctx.group = schedule, group
        return tuple(start(tensors, schedule, group)())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *redistribute(grads, ctx.schedule.adjoint, ctx.group)
