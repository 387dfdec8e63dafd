"""The backend's collectives on contiguous buffers, and the operators that stand for them in a graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._torch.compiler import in_order, is_tracing, process_group_named
from surgery.comm.group import Group
from surgery.comm.waiting import waiting_for


def start_all_to_all(
    outbox: Tensor, outgoing: Sequence[int], incoming: Sequence[int], group: Group
) -> Callable[[], Tensor]:
    """Start sending ``outgoing[r]`` elements to each rank ``r``. The function waits, and gives what came."""
    if is_tracing():
        received: Tensor = _operators().all_to_all(outbox, outgoing, incoming, group.handle.group_name)
        return lambda: received
    return _start_all_to_all(outbox, outgoing, incoming, group)


def _start_all_to_all(
    outbox: Tensor, outgoing: Sequence[int], incoming: Sequence[int], group: Group
) -> Callable[[], Tensor]:
    inbox, size = outbox.new_empty(sum(incoming)), outbox.element_size()
    work = dist.all_to_all_single(
        as_bytes(inbox),
        as_bytes(outbox),
        [count * size for count in incoming],
        [count * size for count in outgoing],
        group=group.handle,
        async_op=True,
    )

    def wait() -> Tensor:
        assert work is not None
        with waiting_for(group.ranks, "an exchange"):
            work.wait()
        return inbox

    return wait


def summed_in_place(buffer: Tensor, group: Group) -> Tensor:
    """The sum over the ranks. ``buffer`` is used up."""
    if is_tracing():
        total: Tensor = _operators().all_reduce(buffer, group.handle.group_name)
        return total
    return _sum_in_place(buffer, group)


def _sum_in_place(buffer: Tensor, group: Group) -> Tensor:
    with waiting_for(group.ranks, "a sum"):
        dist.all_reduce(torch.view_as_real(buffer) if buffer.is_complex() else buffer, group=group.handle)
    return buffer


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


@cache
def _operators() -> Any:
    """Each rank compiles a graph of its own, and all must keep every collective, in the same order."""

    @in_order
    @torch.library.custom_op("surgery::all_to_all", mutates_args=())
    def all_to_all(outbox: Tensor, outgoing: Sequence[int], incoming: Sequence[int], group: str) -> Tensor:
        return _start_all_to_all(outbox, outgoing, incoming, Group.of(process_group_named(group)))()

    @in_order
    @torch.library.custom_op("surgery::all_reduce", mutates_args=())
    def all_reduce(local: Tensor, group: str) -> Tensor:
        buffer = local.clone(memory_format=torch.contiguous_format)
        return _sum_in_place(buffer, Group.of(process_group_named(group)))

    all_to_all.register_fake(lambda outbox, outgoing, incoming, group: outbox.new_empty(sum(incoming)))
    all_reduce.register_fake(lambda local, group: local.new_empty(local.shape))
    return torch.ops.surgery
