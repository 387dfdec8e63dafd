"""The backend's own collectives, on contiguous buffers whose sizes every rank knows. No gradients.

They are looked up on ``torch.distributed`` for each call, because torch_npu replaces some of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from surgery.comm.group import Group
from surgery.comm.waiting import waiting_for
from surgery.comm.world import settings

#: A buffer, and the index in the group of the rank that it goes to or comes from.
Message = tuple[int, Tensor]
#: What a collective returns under ``waits=False``, which only starts it: a function that waits for it.
Wait = Any

_HALF = (torch.bfloat16, torch.float16)
# gloo, NCCL and HCCL all move these. Any other dtype travels as bytes.
_MOVED = frozenset({*_HALF, torch.float32, torch.int32, torch.int64, torch.uint8})
# The second of each pair is the name in earlier releases of torch.
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

_connected: WeakKeyDictionary[object, set[torch.device]] = WeakKeyDictionary()


def all_to_all(
    inbox: Tensor, outbox: Tensor, incoming: list[int], outgoing: list[int], group: Group, waits: bool = True
) -> Wait:
    """Send ``outgoing[r]`` elements to each rank ``r``, and receive ``incoming[r]``."""
    wire = group.wire_device(inbox.device)
    landing = _landing(inbox, wire)
    if inbox.dtype not in _MOVED:
        size = inbox.element_size()
        incoming, outgoing = [n * size for n in incoming], [n * size for n in outgoing]
    with (waiting := waiting_for(group.ranks, "an exchange")):
        buffers = _movable(landing), departing(outbox, wire)
        work = dist.all_to_all_single(*buffers, incoming, outgoing, group.handle, async_op=not waits)
    return _deliver(landing, inbox) if waits else partial(_finish, work, waiting, landing, inbox)


def all_gather(inbox: Tensor, outbox: Tensor, group: Group, waits: bool = True) -> Wait:
    wire = group.wire_device(inbox.device)
    landing, gather = _landing(inbox, wire), getattr(dist, ALL_GATHER)
    with (waiting := waiting_for(group.ranks, "an all-gather")):
        work = gather(_movable(landing), departing(outbox, wire), group=group.handle, async_op=not waits)
    return _deliver(landing, inbox) if waits else partial(_finish, work, waiting, landing, inbox)


def reduce_scatter(inbox: Tensor, outbox: Tensor, group: Group, waits: bool = True) -> Wait:
    """The backend must be able to sum the dtype."""
    outbox = summand(outbox, group)
    same = (outbox.device, outbox.dtype) == (inbox.device, inbox.dtype)
    landing, scatter = inbox if same else outbox.new_empty(inbox.shape), getattr(dist, REDUCE_SCATTER)
    with (waiting := waiting_for(group.ranks, "a reduce-scatter")):
        flat = as_real(landing).view(-1), as_real(outbox).view(-1)
        work = scatter(*flat, group=group.handle, async_op=not waits)
    return _deliver(landing, inbox) if waits else partial(_finish, work, waiting, landing, inbox)


def all_reduce(buffer: Tensor, group: Group, waits: bool = True) -> Wait:
    """Sum in place. The backend must be able to sum the dtype."""
    total = summand(buffer, group)
    with (waiting := waiting_for(group.ranks, "a sum")):
        work = dist.all_reduce(as_real(total), group=group.handle, async_op=not waits)
    return _deliver(total, buffer) if waits else partial(_finish, work, waiting, total, buffer)


def start_send_recv(
    sends: Sequence[Message], receives: Sequence[Message], device: torch.device, group: Group
) -> Callable[[], None]:
    """Start some sends and receives as one batch, and return a function that waits for them.

    Every rank of the group calls this, but waits only for its own peers.
    """
    wire, handle, ranks = group.wire_device(device), group.handle, group.ranks
    landings = [(peer, _landing(inbox, wire)) for peer, inbox in receives]
    batch = [
        *((dist.irecv, _movable(landing), ranks[peer]) for peer, landing in landings),
        *((dist.isend, departing(outbox, wire), ranks[peer]) for peer, outbox in sends),
    ]
    peers = list({rank: None for _, _, rank in batch})
    with waiting_for(peers, "an exchange"):
        if group.backends[wire.type] in ("gloo", "simulated"):  # they have no batches
            works = [start(buffer, rank, handle) for start, buffer, rank in batch]
        else:
            _connect(group, wire)
            works = batch and dist.batch_isend_irecv([dist.P2POp(*message, handle) for message in batch])  # type: ignore[assignment]

    def wait() -> None:
        with waiting_for(peers, "an exchange"):
            for work in works:
                group.wait(work, batch[0][1])
        for (_, landing), (_, inbox) in zip(landings, receives):
            _deliver(landing, inbox)

    return wait


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


def _connect(group: Group, device: torch.device) -> None:
    """NCCL needs every member in a group's first call, and a batch may leave some out."""
    if device not in (devices := _connected.setdefault(group.handle, set())):
        all_reduce(torch.zeros(1, dtype=torch.float32, device=device), group)
        devices.add(device)


def is_movable(buffer: Tensor) -> bool:
    return buffer.dtype in _MOVED and not buffer.is_neg()


def _movable(buffer: Tensor) -> Tensor:
    return buffer if is_movable(buffer) else as_bytes(buffer)


def departing(outbox: Tensor, wire: torch.device) -> Tensor:
    return _movable(outbox if outbox.device == wire else outbox.to(wire))


def _landing(inbox: Tensor, wire: torch.device) -> Tensor:
    return inbox if inbox.device == wire else torch.empty_like(inbox, device=wire)


def _finish(work: Any, waiting: waiting_for, landing: Tensor, inbox: Tensor) -> None:
    with waiting:
        work.wait()
    _deliver(landing, inbox)


def _deliver(landing: Tensor, inbox: Tensor) -> Any:
    if landing is not inbox:
        inbox.copy_(landing)


def summand(buffer: Tensor, group: Group) -> Tensor:
    dtype = torch.float32 if buffer.dtype in _HALF and settings().float32_sums else buffer.dtype
    return buffer.resolve_conj().resolve_neg().to(group.wire_device(buffer.device), dtype)


def as_real(buffer: Tensor) -> Tensor:
    return torch.view_as_real(buffer) if buffer.is_complex() else buffer
