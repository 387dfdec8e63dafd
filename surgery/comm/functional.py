"""The collectives of ``wire`` as a graph holds them: they write to no buffer, and return their results.

Each takes a flat tensor, and returns a function that waits for the flat result. No gradients.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from surgery._scopes import setting
from surgery._torch.compiler import is_tracing
from surgery._torch.functional import start_collective
from surgery.comm import wire
from surgery.comm.group import Group

Pending = Callable[[], Tensor]

_recording = ContextVar("recording", default=False)

#: Whether ``surgery.export`` is recording this call.
is_recording = _recording.get


def recording() -> AbstractContextManager[None]:
    return setting(_recording, True)


def is_in_graph() -> bool:
    """Whether the operations of this call become a graph, for the compiler or for an export."""
    return is_tracing() or is_recording()


def all_to_all(outbox: Tensor, incoming: list[int], outgoing: list[int], group: Group) -> Pending:
    """Send ``outgoing[r]`` elements to each rank ``r``, and receive ``incoming[r]``."""
    if not wire.is_movable(outbox):
        size = outbox.element_size()
        incoming, outgoing = [n * size for n in incoming], [n * size for n in outgoing]
    return _moving("all_to_all_single", outbox, group, incoming, outgoing)


def all_gather(outbox: Tensor, group: Group) -> Pending:
    return _moving("all_gather_into_tensor", outbox, group, group.size)


def reduce_scatter(outbox: Tensor, group: Group) -> Pending:
    """The backend must be able to sum the dtype."""
    return _summing("reduce_scatter_tensor", outbox, group, group.size)


def all_reduce(term: Tensor, group: Group) -> Pending:
    """It keeps any shape. The backend must be able to sum the dtype."""
    return _summing("all_reduce", term, group)


def _moving(name: str, outbox: Tensor, group: Group, *arguments: Any) -> Pending:
    departing = wire.departing(outbox.contiguous(), group.wire_device(outbox.device))
    wait = start_collective(name, departing, *arguments, group.handle.group_name)
    if departing is outbox:
        return wait
    return lambda: wait().to(outbox.device).view(outbox.dtype)


def _summing(name: str, term: Tensor, group: Group, *arguments: Any) -> Pending:
    summand = wire.as_real(wire.summand(term, group)).contiguous()
    wait = start_collective(name, summand, "sum", *arguments, group.handle.group_name)
    if summand is term:
        return wait
    return lambda: (torch.view_as_complex(wait()) if term.is_complex() else wait()).to(
        term.device, term.dtype
    )
