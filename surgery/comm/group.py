"""A set of ranks that work on one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from surgery._torch import group_timeout
from surgery.comm.device import backend_sums, current_device
from surgery.comm.simulation import simulation
from surgery.comm.waiting import waiting_for
from surgery.comm.world import join_if_launched, position, settings

Ranks = tuple[int, ...]


class Level(IntEnum):
    """What a group cuts. A piece may be cut again by a group of a lower level."""

    POSITIONS = 0
    POOL = 1
    FEATURES = 2
    BATCH = 3
    MICROBATCH = 4
    STAGE = 5


@dataclass(frozen=True)
class Group:
    """``ranks`` are global; ``rank`` is this process's index among them."""

    ranks: Ranks
    rank: int
    handle: Any = field(default=None, compare=False, repr=False)
    level: Level = Level.POSITIONS

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def takes_turns(self) -> bool:
        """Whether its members are this one rank at different times, which can't talk to each other."""
        return self.level is Level.MICROBATCH

    def at_level(self, level: Level) -> "Group":
        return replace(self, level=level)

    def encloses(self, inner: "Group") -> bool:
        """Whether ``inner`` can cut this group's pieces: all its members must hold the same one."""
        return self.level > inner.level and len({*self.ranks} & {*inner.ranks}) == 1

    @staticmethod
    def turn(index: int, count: int, error: Callable[[str], Exception]) -> "Group":
        """One of ``count`` micro-batches. ``error`` makes the exception for an attempt to reach another."""
        return Group((position()[0],) * count, index, error, Level.MICROBATCH)

    @staticmethod
    def alone() -> "Group":
        return Group((position()[0],), 0)

    @staticmethod
    def world() -> "Group":
        join_if_launched()
        return Group.from_partition([range(position()[1])])

    @staticmethod
    def of(source: "Group | DeviceMesh | dist.ProcessGroup") -> "Group":
        """The group behind a process group or a one-axis mesh."""
        if isinstance(source, Group):
            return source
        if isinstance(source, DeviceMesh):
            if source.ndim != 1:
                raise ValueError(f"expected a mesh with one axis, such as mesh['width'], not {source}")
            source = source.get_group()
        if not isinstance(source, dist.ProcessGroup):
            raise TypeError(f"expected a ProcessGroup that this rank is in, or a DeviceMesh, not {source!r}")
        return Group(tuple(dist.get_process_group_ranks(source)), dist.get_rank(source), source)

    @staticmethod
    def from_partition(partition: Sequence[Sequence[int]], channel: int = 0) -> "Group":
        """This rank's part of ``partition``. Every rank in it must make the same call.

        The process groups are separate from the user's, whose collectives may then interleave freely.
        So are those of different ``channel``s.
        """
        me, world_size = position()
        parts = tuple(tuple(sorted(part)) for part in partition)
        mine = next(part for part in parts if me in part)
        if len(mine) == 1:
            return Group.alone()
        if simulated := simulation():
            return Group(mine, mine.index(me), simulated.process_group(mine))
        made = settings().own_groups
        if (channel, parts) not in made:
            wire = _wire_device(None, torch.device("cpu"))
            timeout = settings().timeout or group_timeout(dist.group.WORLD, wire)
            with waiting_for(mine, "making a process group"):
                if sum(map(len, parts)) == world_size:
                    handle, _ = dist.new_subgroups_by_enumeration(list(map(list, parts)), timeout=timeout)
                else:
                    handle = dist.new_group(list(mine), timeout=timeout, use_local_synchronization=True)
            made[channel, parts] = handle
        return Group(mine, mine.index(me), made[channel, parts])

    @property
    def has_gloo(self) -> bool:
        return not self.takes_turns and _backends(self.handle).get("cpu") == "gloo"

    def wait(self, work: Any, message: torch.Tensor) -> None:
        """For a send or a receive. Left to itself, gloo would ignore a timeout that was set later."""
        if message.is_cpu and self.has_gloo and (timeout := group_timeout(self.handle, message.device)):
            work.wait(timeout)
        else:
            work.wait()

    def wire_device(self, device: torch.device) -> torch.device:
        """Where a tensor on ``device`` has to be for this group to send it."""
        return _wire_device(self.handle, device)

    def can_sum(self, tensor: torch.Tensor) -> bool:
        """Whether the backend that would carry ``tensor`` can reduce its dtype."""
        return backend_sums(_backends(self.handle)[self.wire_device(tensor.device).type], tensor.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size > 1:
            raise TypeError(
                "a model that is spread over several ranks can't be pickled: "
                "save its state_dict(), or call surgery.undo(model) first"
            )
        return Group.alone, ()


def _backends(handle: Any) -> dict[str, str]:
    """By device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(handle).split(","))


def _wire_device(handle: Any, device: torch.device) -> torch.device:
    backends = _backends(handle)
    if device.type in backends and backends[device.type] != "gloo":
        return device
    return current_device("cpu" if "cpu" in backends else next(iter(backends)))
