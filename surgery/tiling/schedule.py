"""Which ranks compute which tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from surgery.comm.group import Group
from surgery.layers.conv import AXIS as WIDTH
from surgery.mesh.mesh import SPATIAL, Mesh

AXIS = "tile"

# Halos and exchanges make width sharding a little dearer than whole tiles. This is the share of
# time that the choice of a mesh adds for each doubling of the width axis; a tie-breaker, not a figure.
_WIDTH_PENALTY = 0.1
_MOST_SCHEDULES = 16


@dataclass(frozen=True)
class TileSchedule:
    """The ranks of ``everyone`` form teams. A team computes each of its tiles together."""

    everyone: Group
    team: Group
    #: For each tile, the index in ``everyone`` of the first rank of its team.
    leaders: tuple[int, ...]

    def is_mine(self, tile: int) -> bool:
        return self.everyone.ranks[self.leaders[tile]] in self.team.ranks

    def __str__(self) -> str:
        return f"{AXIS}={self.everyone.size // self.team.size} x {WIDTH}={self.team.size}"


class Ranks:
    """The ranks that a tiled method may use, with or without sharded convolutions."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._tile, self._both = mesh.group(AXIS), mesh.group(AXIS, *SPATIAL)
        self._width = mesh.group(*SPATIAL)

    @cached_property
    def _schedules(self) -> dict[tuple[tuple[int, ...], bool], TileSchedule]:
        return {}

    def everyone(self, sharded: bool) -> Group:
        return self._both if sharded else self._tile

    def schedule(self, costs: Sequence[int], sharded: bool) -> TileSchedule:
        """The schedule for tiles of these ``costs``. It takes longer with more ranks, so it is cached."""
        if (key := (tuple(costs), sharded)) not in self._schedules:
            if len(self._schedules) == _MOST_SCHEDULES:
                del self._schedules[next(iter(self._schedules))]
            self._schedules[key] = self._new_schedule(costs, sharded)
        return self._schedules[key]

    def _new_schedule(self, costs: Sequence[int], sharded: bool) -> TileSchedule:
        everyone, mesh, team = self.everyone(sharded), self._mesh, self._width
        if sharded and mesh.automatic:
            width = best_width(costs, everyone.size)
            mesh = Mesh({AXIS: everyone.size // width, WIDTH: width}, mesh.ranks)
            team = mesh.group(WIDTH)
        if sharded:
            firsts = [min(ranks) for ranks in mesh.partition(*SPATIAL) if ranks[0] in everyone.ranks]
        else:
            firsts, team = list(everyone.ranks), Group.alone()
        leaders = tuple(everyone.ranks.index(firsts[owner]) for owner in balance(costs, len(firsts)))
        return TileSchedule(everyone, team, leaders)


def balance(costs: Sequence[int], teams: int) -> list[int]:
    """A team for each tile: the dearest tile first, to the team that has least so far."""
    loads, owners = [0] * teams, [0] * len(costs)
    for tile in sorted(range(len(costs)), key=lambda tile: -costs[tile]):
        owners[tile] = loads.index(min(loads))
        loads[owners[tile]] += costs[tile]
    return owners


def best_width(costs: Sequence[int], ranks: int) -> int:
    """The team size with which the busiest team finishes first."""

    def time(width: int) -> float:
        loads = [0] * (ranks // width)
        for cost, owner in zip(costs, balance(costs, len(loads))):
            loads[owner] += cost
        return max(loads) / width * (1 + _WIDTH_PENALTY * math.log2(width))

    return min((width for width in range(1, ranks + 1) if ranks % width == 0), key=time)
