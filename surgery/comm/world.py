"""Joining the job."""

import atexit
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from surgery._device import (
    accelerator_type,
    backend_for,
    current_device,
    device_count,
    device_identity,
    select_device,
)
from surgery._torch import group_timeout
from surgery.comm.simulation import simulation

MOST_RANKS = 1 << 17
LONGEST_TIMEOUT = timedelta(days=36500)

GLOO_ADVICE = (
    "the ranks have met, but gloo can't connect them. It listens on the address of each machine's hostname, "
    "which fails between machines if that is a loopback address. Set GLOO_SOCKET_IFNAME on every rank to "
    "the network interface that reaches the others, such as eth0."
)


@dataclass
class Settings:
    """What lasts as long as the job's default process group. Groups are reused, never multiplied."""

    #: The device that ``init`` chose.
    device: torch.device | None = None
    #: By type, the accelerators that this rank has been seen to work on.
    seen_devices: dict[str, torch.device] = field(default_factory=dict)
    timeout: timedelta | None = None
    check_values: bool = True
    debug: bool = False
    float32_sums: bool = False
    #: Once any rank sets it, the next consistency check of the whole job raises ``CancelledError`` on all.
    cancelled: bool = False
    #: What this rank is running without the others, which must not wait for them.
    alone_in: str | None = None
    #: Whether ``parallelize`` has taken the job's ranks.
    has_served: bool = False
    #: The passes' process groups, by channel and partition.
    own_groups: dict[Any, "dist.ProcessGroup"] = field(default_factory=dict)
    #: Those that were made for the user, by their ranks.
    lent_groups: dict[tuple[int, ...], "dist.ProcessGroup"] = field(default_factory=dict)
    #: The connections between hosts, by their ranks.
    host_groups: dict[tuple[int, ...], Any] = field(default_factory=dict)
    #: What the consistency checks remember, by their ranks.
    sessions: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def note_devices(self, devices: Iterable[torch.device]) -> None:
        self.seen_devices.update((device.type, device) for device in devices if device.index is not None)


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
    check_values: bool | None = None,
    debug: bool | None = None,
    float32_sums: bool | None = None,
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
        device: A device or a device type. Default: that of an earlier call in this job, else NPU, else
            CUDA, else CPU, by local rank.
        backend: Default: NCCL for CUDA, HCCL for NPU, gloo for the host.
        timeout: How long a collective waits for the other ranks; a number is in seconds. In a job that
            is joined already, it is set on the passes' own process groups.
        check_values: Refuse a call if the ranks' inputs or weights differ by more than rounding. Default: on.
        debug: Compare them bit for bit, and all of the weights in ``apply_passes`` and in each call.
        float32_sums: Sum half-precision tensors over the ranks in float32, at twice the bytes.
    """
    timeout = None if timeout is None else as_timeout(timeout)
    flags = {"check_values": check_values, "debug": debug, "float32_sums": float32_sums}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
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
        _join(backend, chosen, init_method, rank, world_size, timeout)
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
    vars(current).update((name, flag) for name, flag in flags.items() if flag is not None)
    return chosen


def _join(
    backend: str | None,
    device: torch.device,
    init_method: str | None,
    rank: int,
    world_size: int,
    timeout: timedelta | None,
) -> None:
    """Make the default process group. NCCL and HCCL refuse two ranks on one device, so those get gloo."""
    store = None
    if backend is None and device.type != "cpu" and _setting(None, "LOCAL_WORLD_SIZE", 1) > device_count():
        # Either ranks share devices, or the launcher shows each rank only its own.
        options = {"timeout": timeout} if timeout else {}
        store, *_ = next(dist.rendezvous(init_method or "env://", rank, world_size, **options))
        store, init_method = dist.PrefixStore("surgery", store), None
        store.set(f"device {rank}", device_identity(device))
        if len({*store.multi_get([f"device {other}" for other in range(world_size)])}) < world_size:
            backend = "gloo"
        if backend and rank == 0:
            warnings.warn(
                "several ranks share a device, so their tensors travel through the host over gloo, which is "
                "slow. For full speed, start one rank for each device.",
                RuntimeWarning,
                stacklevel=3,
            )
    try:
        dist.init_process_group(
            backend or backend_for(device), init_method, timeout, world_size, rank, store=store
        )
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise RuntimeError(f"{GLOO_ADVICE} ({error})") from error
        raise


def as_timeout(timeout: object) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, (int, float)) or not 0.001 <= seconds <= LONGEST_TIMEOUT.total_seconds():
        raise ValueError(f"timeout must be seconds or a timedelta, from 1 ms to 100 years, not {timeout!r}")
    return timedelta(seconds=seconds)


def settings() -> Settings:
    """Without a job, there is nothing to set."""
    if simulation() or not is_joined():
        return Settings()
    return _settings.get(dist.group.WORLD) or _settings.setdefault(dist.group.WORLD, Settings())


def job_timeout() -> timedelta:
    """How long the passes wait for another rank."""
    return settings().timeout or _default_timeout()


def _default_timeout() -> timedelta:
    device = torch.device(next(iter(backends_of(None))))
    return group_timeout(dist.group.WORLD, device) or dist.default_pg_timeout


def backends_of(process_group: Any) -> dict[str, str]:
    """By device type. None stands for the default process group."""
    return dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))


def note_current_device() -> None:
    """Remember the device that this thread was set to. An index of 0 may be a mere default."""
    kind = accelerator_type()
    if (
        is_joined()
        and backends_of(None).get(kind, "gloo") != "gloo"
        and (device := current_device(kind)).index
    ):
        settings().note_devices([device])


def rank_device(device_type: str) -> torch.device:
    """This rank's device of that type. A new thread's current device is the first, whatever the rank."""
    if device_type in ("cpu", "meta"):
        return torch.device(device_type)
    job, bound = settings(), getattr(dist.group.WORLD, "bound_device_id", None)
    for device in job.device, bound, job.seen_devices.get(device_type):
        if device is not None and device.type == device_type:
            return device
    return current_device(device_type)


def join_if_launched() -> None:
    """Join the job that a launcher started, unless the user already has."""
    if not simulation() and not is_joined() and _setting(None, "WORLD_SIZE", 1) > 1:
        init()


def launched_size() -> int:
    """The number of ranks in this process's job, also before it has joined that."""
    return position()[1] if is_joined() else _setting(None, "WORLD_SIZE", 1)


def leave() -> None:
    if is_joined():
        _settings.pop(dist.group.WORLD, None)
        dist.destroy_process_group()


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    """Whether the job's other ranks exist, unlike those of a simulation or of torch's fake backend."""
    return not simulation() and is_joined() and dist.get_backend() != "fake"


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
        lent[ranks] = new_process_group([ranks], _default_timeout())
    return lent[ranks]


def new_process_group(parts: Sequence[Sequence[int]], timeout: timedelta) -> "dist.ProcessGroup":
    """A new process group of the part that this rank is in. Only the ranks in ``parts`` make this call."""
    world = dist.group.WORLD
    assert world is not None
    if sum(map(len, parts)) == world.size():
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(list(map(list, parts)), timeout=timeout)
        return group
    # While the default group is bound to a device, a new one is split off it, which needs all its ranks.
    mine = next(part for part in parts if world.rank() in part)
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group = dist.new_group(list(mine), timeout, use_local_synchronization=True, device_id=bound)
    finally:
        world.bound_device_id = bound
    return group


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
