"""A set of ranks that work on one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from surgery._device import backend_sums
from surgery._torch import group_timeout
from surgery.comm.simulation import simulation
from surgery.comm.waiting import waiting_for
from surgery.comm.world import (
    backends_of,
    job_timeout,
    join_if_launched,
    new_process_group,
    note_current_device,
    position,
    rank_device,
    settings,
)

Ranks = tuple[int, ...]


class Role(Enum):
    """What a group shards. The value is the level that it nests at, unless it is given another."""

    #: Tokens or pixels. A grid over several spatial dims takes the two levels above too.
    POSITIONS = 0
    #: Weights that are stored in shards and gathered for each use, as in FSDP.
    WEIGHTS = 3
    FEATURES = 4
    BATCH = 5
    MICROBATCH = 6
    STAGE = 7


class Channel(IntEnum):
    """Each has its own process groups, whose collectives neither wait for another's nor keep their order."""

    MAIN = 0
    BACKWARD_SENDS = 1
    GRADIENTS = 2
    WEIGHTS = 3


@dataclass(frozen=True)
class Group:
    """``ranks`` are global; ``rank`` is this process's index among them.

    A local shard may be sharded again by a group of a lower ``level``. Those of level 0 are plain tensors.
    """

    ranks: Ranks
    rank: int
    handle: Any = field(default=None, compare=False, repr=False)
    role: Role = Role.POSITIONS
    level: int = 0
    #: For a group that splits weights among replicas with data of their own: one rank of each replica.
    replicas: "Group | None" = field(default=None, compare=False, repr=False)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def takes_turns(self) -> bool:
        """Whether its members are this one rank at different times, which can't talk to each other."""
        return self.role is Role.MICROBATCH

    @cached_property
    def is_compiled(self) -> bool:
        """Whether a compiled graph can hold its tensors. Stages and micro-batches are run eagerly.

        So are replicas that share weights: a graph's gathers would meet those of any other graph unnoticed.
        """
        return self.role not in (Role.MICROBATCH, Role.STAGE) and self.replicas is None

    def with_role(self, role: Role) -> "Group":
        return replace(self, role=role, level=role.value)

    def encloses(self, inner: "Group") -> bool:
        """Whether ``inner`` can shard this group's local shards: all its members must hold the same one."""
        return self.level > inner.level and len({*self.ranks} & {*inner.ranks}) == 1

    def nests_with(self, other: "Group") -> bool:
        return self.encloses(other) or other.encloses(self)

    @staticmethod
    def turn(index: int, count: int, error: Callable[[str], Exception]) -> "Group":
        """One of ``count`` micro-batches. ``error`` makes the exception for an attempt to reach another."""
        return Group((position()[0],) * count, index, error).with_role(Role.MICROBATCH)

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
    def from_partition(partition: Sequence[Sequence[int]], channel: int = Channel.MAIN) -> "Group":
        """This rank's part of ``partition``. Every rank in it must make the same call.

        The process groups are separate from the user's, whose collectives may then interleave freely.
        So are those of different ``channel``s.
        """
        me = position()[0]
        parts = tuple(tuple(sorted(part)) for part in partition)
        mine = next(part for part in parts if me in part)
        if len(mine) == 1:
            return Group.alone()
        if simulated := simulation():
            return Group(mine, mine.index(me), simulated.process_group(mine, channel))
        made = settings().own_groups
        if (channel, parts) not in made:
            note_current_device()
            with waiting_for(mine, "making a process group"):
                made[channel, parts] = new_process_group(parts, job_timeout())
        return Group(mine, mine.index(me), made[channel, parts])

    @cached_property
    def backends(self) -> dict[str, str]:
        """By device type."""
        return backends_of(self.handle)

    @property
    def has_gloo(self) -> bool:
        return not self.takes_turns and self.backends.get("cpu") == "gloo"

    def wait(self, work: Any, message: torch.Tensor) -> None:
        """For a send or a receive. Left to itself, gloo would ignore a timeout that was set later."""
        if message.is_cpu and self.has_gloo and (timeout := group_timeout(self.handle, message.device)):
            work.wait(timeout)
        else:
            work.wait()

    def wire_device(self, device: torch.device) -> torch.device:
        """Where a tensor on ``device`` has to be for this group to send it."""
        if self.backends.get(device.type, "gloo") != "gloo":
            return device
        return rank_device("cpu" if "cpu" in self.backends else next(iter(self.backends)))

    def can_sum(self, tensor: torch.Tensor) -> bool:
        """Whether the backend that would carry ``tensor`` can reduce its dtype."""
        return backend_sums(self.backends[self.wire_device(tensor.device).type], tensor.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size > 1:
            raise TypeError(
                "a model that is spread over several ranks can't be pickled: "
                "save its state_dict(), or call surgery.undo(model) first"
            )
        return Group.alone, ()
