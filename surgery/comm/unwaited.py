"""An all-to-all of the backend's that is waited for later. See ``wire`` for the buffers."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from surgery.comm import wire
from surgery.comm.group import Group
from surgery.comm.waiting import waiting_for


def all_to_all(
    inbox: Tensor, outbox: Tensor, incoming: list[int], outgoing: list[int], group: Group
) -> Callable[[], None]:
    """Start ``wire.all_to_all``, and return a function that waits for it."""
    device = group.wire_device(inbox.device)
    landing = inbox if inbox.device == device else torch.empty_like(inbox, device=device)
    buffers = wire.departing(landing, device), wire.departing(outbox, device)
    if (size := inbox.element_size() // buffers[0].element_size()) > 1:
        incoming, outgoing = [n * size for n in incoming], [n * size for n in outgoing]
    with waiting_for(group.ranks, "an exchange"):
        work = dist.all_to_all_single(*buffers, incoming, outgoing, group.handle, async_op=True)

    def wait() -> None:
        with waiting_for(group.ranks, "an exchange"):
            work.wait()
        if landing is not inbox:
            inbox.copy_(landing)

    return wait
