"""Joining the job."""

import atexit
import os
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from surgery._torch import group_timeout
from surgery.comm.device import backend_for, select_device
from surgery.comm.simulation import simulation

# The process groups that were made for the user in each world, by their ranks.
_lent: WeakKeyDictionary[Any, dict[tuple[int, ...], "dist.ProcessGroup"]] = WeakKeyDictionary()


def init(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    init_method: str | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
) -> torch.device:
    """Join the job, and return this rank's device.

    An initialised process group is used as it is. Otherwise one is made from the arguments, which
    default to ``torchrun``'s environment. With neither, the world is one rank.

    Args:
        rank: This process's number. Default: ``RANK``.
        world_size: The number of processes. Default: ``WORLD_SIZE``.
        local_rank: This process's number on its machine. Default: ``LOCAL_RANK``, else ``rank``.
        init_method: Where the ranks meet, as in ``init_process_group``. Default: ``MASTER_ADDR``
            and ``MASTER_PORT``.
        device: A device or a device type. Default: CUDA, else NPU, else CPU, by local rank.
        backend: Default: NCCL for CUDA, HCCL for NPU, gloo for the host.
        timeout: How long a collective waits for the other ranks; a number is in seconds.
    """
    if is_joined():
        rank, world_size = position()
    world_size = _setting(world_size, "WORLD_SIZE", 1)
    rank = _setting(rank, "RANK", 0 if world_size == 1 else None)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}")
    chosen = select_device(device, _setting(local_rank, "LOCAL_RANK", rank))
    if not is_joined() and (world_size > 1 or init_method is not None):
        dist.init_process_group(
            backend or backend_for(chosen, _setting(None, "LOCAL_WORLD_SIZE", 1)),
            init_method=init_method,
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout,
        )
        atexit.unregister(leave)
        atexit.register(leave)
    return chosen


def join_if_launched() -> None:
    """Join the job that a launcher started, unless the user already has."""
    if not simulation() and not is_joined() and _setting(None, "WORLD_SIZE", 1) > 1:
        init()


def leave() -> None:
    if is_joined():
        dist.destroy_process_group()


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def position() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if simulated := simulation():
        return simulated.rank, simulated.world_size
    return (dist.get_rank(), dist.get_world_size()) if is_joined() else (0, 1)


def ranks_per_node() -> int:
    """As the launcher tells it. Without one, all ranks count as being on one machine."""
    return _setting(None, "LOCAL_WORLD_SIZE", 0) or position()[1]


def node_count() -> int:
    return _setting(None, "GROUP_WORLD_SIZE", -(-position()[1] // ranks_per_node()))


def local_rank() -> int:
    return _setting(None, "LOCAL_RANK", position()[0] % ranks_per_node())


def group_for_user(ranks: tuple[int, ...]) -> "dist.ProcessGroup | None":
    """A process group that no pass uses, if the job has any. Its members make the first request together."""
    if not is_joined():
        return None
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    lent = _lent.setdefault(dist.group.WORLD, {})
    if ranks not in lent:
        timeout = group_timeout(dist.group.WORLD, torch.device("cpu"))
        lent[ranks] = dist.new_group(list(ranks), timeout=timeout, use_local_synchronization=True)
    return lent[ranks]


def _setting(given: int | None, variable: str, default: int | None) -> int:
    if given is not None:
        return given
    if text := os.environ.get(variable, "").strip():
        if not text.isdecimal():
            raise ValueError(f"the environment variable {variable} is {text!r}, not a whole number")
        return int(text)
    if default is None:
        raise ValueError(f"several ranks need {variable.lower()}= or the environment variable {variable}")
    return default
