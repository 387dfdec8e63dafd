"""Joining the job."""

import atexit
import os
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from surgery._torch import group_timeout
from surgery.comm.device import backend_for, select_device
from surgery.comm.simulation import simulation

MOST_RANKS = 1 << 17
_LONGEST_TIMEOUT = timedelta(days=36500)


@dataclass
class Settings:
    """What lasts as long as the job's default process group. Groups are reused, never multiplied."""

    device: torch.device | None = None
    timeout: timedelta | None = None
    debug: bool = False
    #: The passes' process groups, by channel and partition.
    own_groups: dict[Any, "dist.ProcessGroup"] = field(default_factory=dict)
    #: Those that were made for the user, by their ranks.
    lent_groups: dict[tuple[int, ...], "dist.ProcessGroup"] = field(default_factory=dict)


_settings: WeakKeyDictionary[Any, Settings] = WeakKeyDictionary()


def init(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    init_method: str | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    debug: bool | None = None,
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
        device: A device or a device type. Default: that of an earlier call in this job, else CUDA, else
            NPU, else CPU, by local rank.
        backend: Default: NCCL for CUDA, HCCL for NPU, gloo for the host.
        timeout: How long a collective waits for the other ranks; a number is in seconds. In a job that
            is joined already, it is set on the passes' own process groups.
        debug: Have ``apply_passes`` and each call compare the values of the ranks' weights and inputs.
    """
    timeout = None if timeout is None else as_timeout(timeout)
    if not isinstance(debug, bool | None):
        raise TypeError(f"debug must be True or False, not {debug!r}")
    if is_joined():
        rank, world_size = position()
    world_size = _setting(world_size, "WORLD_SIZE", 1)
    rank = _setting(rank, "RANK", 0 if world_size == 1 else None)
    if world_size > MOST_RANKS:
        raise ValueError(f"a job may have at most {MOST_RANKS} ranks, not {world_size}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}")
    if device is None and local_rank is None:
        device = settings().device
    chosen = select_device(device, _setting(local_rank, "LOCAL_RANK", rank))
    if not is_joined() and (world_size > 1 or init_method is not None):
        dist.init_process_group(
            backend or backend_for(chosen, _setting(None, "LOCAL_WORLD_SIZE", 1)),
            init_method=init_method,
            rank=rank,
            world_size=world_size,
            timeout=timeout,
        )
        atexit.unregister(leave)
        atexit.register(leave)
    current = settings()
    current.device = chosen
    if timeout is not None:
        current.timeout = timeout
        for group in current.own_groups.values():
            try:
                group.set_timeout(timeout)
            except RuntimeError as error:
                warnings.warn(f"a process group that exists already keeps its timeout: {error}", stacklevel=2)
    if debug is not None:
        current.debug = debug
    return chosen


def as_timeout(timeout: object) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, (int, float)) or not 0.001 <= seconds <= _LONGEST_TIMEOUT.total_seconds():
        raise ValueError(f"timeout must be seconds or a timedelta, from 1 ms to 100 years, not {timeout!r}")
    return timedelta(seconds=seconds)


def settings() -> Settings:
    """Without a job, there is nothing to set."""
    if simulation() or not is_joined():
        return Settings()
    return _settings.setdefault(dist.group.WORLD, Settings())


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
    lent = settings().lent_groups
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
