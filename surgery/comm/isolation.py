"""Keeping a model's own collectives from ranks that are busy with another call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import Any

import torch.distributed as dist

from surgery._classes import patched
from surgery.comm.failure import Declined
from surgery.comm.group import Group

_PREFIXES = ("allgather", "all_gather", "allreduce", "alltoall", "all_to_all", "broadcast", "reduce")
_COLLECTIVES = [
    name
    for name in vars(dist.ProcessGroup)
    if name.lstrip("_").startswith((*_PREFIXES, "gather", "scatter", "barrier", "monitored_barrier"))
]


@contextmanager
def apart_from(group: Group) -> Iterator[list[str]]:
    """Inside, this thread's collectives don't reach the other members of ``group``.

    Had those made the same call, they would bring the same values. So a mean, a minimum or a maximum is
    what this rank has. Any other collective raises, and its name goes into the list that is yielded.
    """
    others, thread = set(group.ranks) - {group.ranks[group.rank]}, get_ident()
    refused: list[str] = []
    verdicts: dict[Any, bool] = {}

    def reaches_others(handle: Any) -> bool:
        if handle not in verdicts:
            verdicts[handle] = False
            with suppress(KeyError, ValueError):  # torch.distributed did not make it
                verdicts[handle] = not others.isdisjoint(dist.get_process_group_ranks(handle))
        return verdicts[handle]

    def guarded(name: str) -> Callable[..., Any]:
        collective = getattr(dist.ProcessGroup, name)

        def call(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != thread or not reaches_others(handle):
                return collective(handle, *args, **kwargs)
            if name == "allreduce" and args and _keeps_equal_values(args[-1]):
                return None
            refused.append(name)
            raise Declined(f"a collective ({name}) would reach the ranks of another branch of cfg_parallel")

        return call

    with patched(dist.ProcessGroup, {name: guarded(name) for name in _COLLECTIVES}):
        yield refused


def _keeps_equal_values(options: Any) -> bool:
    if not isinstance(options, dist.AllreduceOptions) or options.asyncOp:
        return False
    return any(options.reduceOp == op for op in (dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX))
