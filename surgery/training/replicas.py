"""Which ranks compute one model together, and so need the same data."""

from dataclasses import dataclass
from typing import Any

from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.passes._batch import has_replicas
from surgery.rewrite.history import Step, all_steps

LOCAL_BATCHES = '("data_parallel", {"batch": "local"})'


@dataclass(frozen=True)
class Replica:
    """This rank's replica is number ``index`` of ``count``."""

    index: int
    count: int

    @staticmethod
    def of(model: Any) -> "Replica":
        """Every rank of the job calls this.

        Ranks that no pass joins are different replicas, as when DDP runs over slices of a ``DeviceMesh``.
        """
        world = Group.world()
        leaders = [leader for (leader,) in gather_numbers([min(_teammates(model, world))], world)]
        distinct = sorted(set(leaders))
        return Replica(distinct.index(leaders[world.rank]), len(distinct))


def spreading_steps(model: Any) -> list[Step]:
    """The passes on ``model`` and on its parts that work along a mesh axis."""
    return [step for _, step in all_steps(model) if step.applied.axes]


def local_batch_step(model: Any) -> Step | None:
    """The ``data_parallel`` under which each replica passes a batch of its own."""
    return next((step for step in spreading_steps(model) if has_replicas([step.applied])), None)


def _teammates(model: Any, world: Group) -> set[int]:
    if step := local_batch_step(model):
        parts = step.mesh.partition(*(axis for axis in step.mesh.sizes if axis != "data"))
        return next(set(part) for part in parts if world.rank in part)
    meshes = [step.mesh for step in spreading_steps(model)]
    return {world.rank}.union(*(world.ranks if mesh.apart else mesh.ranks for mesh in meshes))
