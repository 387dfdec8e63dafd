"""One description of a whole job."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from surgery._names import unknown
from surgery.comm.failure import failing_together
from surgery.comm.gathering import gather_to_first
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.comm.objects import broadcast_message, pack, unpack
from surgery.comm.world import (
    group_for_user,
    join_if_launched,
    local_rank,
    node_count,
    position,
    ranks_per_node,
)
from surgery.mesh.mesh import AXES, INFER, SPATIAL, Mesh, check_sizes, fit, product

T = TypeVar("T")

_VAE_AXES = ("tile", *SPATIAL)
_MODEL_AXES = tuple(axis for axis in AXES if axis not in _VAE_AXES)


@dataclass(frozen=True, kw_only=True, repr=False)
class Topology:
    """The degree of each axis in a job with a model and a VAE, to be given as ``mesh=``.

    The model's degrees, ``data`` to ``ulysses``, multiply to the world size. The VAE's ``tile``, ``depth``,
    ``height`` and ``width`` arrange the same ranks in another way. One degree may be -1, and is inferred.
    The more an axis communicates, the closer its ranks are. Making a topology sends no message.

    Args:
        separate_vae: Set the last ranks aside for the VAE, and give the model the rest.
    """

    data: int = 1
    cfg: int = 1
    pipeline: int = 1
    tensor: int = 1
    ring: int = 1
    ulysses: int = 1
    tile: int = 1
    width: int = 1
    separate_vae: bool = False
    height: int = 1
    depth: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.separate_vae, bool):
            raise TypeError(f"separate_vae must be True or False, not {self.separate_vae!r}")
        check_sizes({axis: getattr(self, axis) for axis in AXES})
        join_if_launched()
        self._meshes()

    @property
    def world_size(self) -> int:
        return position()[1]

    @property
    def nodes(self) -> int:
        """The number of machines, as the launcher tells it."""
        return node_count()

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return local_rank()

    @property
    def is_main(self) -> bool:
        return self.rank() == 0

    @property
    def is_last(self) -> bool:
        return self.rank() == self.world_size - 1

    def size(self, axis: str | None = None) -> int:
        """The degree of ``axis``, or the world size."""
        return self.world_size if axis is None else self._mesh_with(axis).sizes.get(axis, 1)

    def ranks(self, axis: str | None = None) -> tuple[int, ...]:
        """The ranks in line with this one along ``axis``: empty if it is set apart from that axis."""
        if axis is None:
            return tuple(range(self.world_size))
        return next((part for part in self._mesh_with(axis).partition(axis) if self.rank() in part), ())

    def rank(self, axis: str | None = None) -> int:
        """This rank's place along ``axis``, or in the world."""
        return position()[0] if axis is None else self._own_ranks(axis).index(position()[0])

    def group(self, axis: str | None = None) -> ProcessGroup | None:
        """A process group of ``ranks(axis)``, or None if the job has none. The passes use others.

        All ranks that are on the axis make the first request together.
        """
        return group_for_user(self._own_ranks(axis))

    def crosses_nodes(self, axis: str) -> bool:
        """Whether any group along ``axis`` is on more than one machine."""
        per_node = ranks_per_node()
        return any(
            part[0] // per_node != part[-1] // per_node for part in self._mesh_with(axis).partition(axis)
        )

    def barrier(self) -> None:
        """Wait until every rank is here."""
        gather_numbers([0], Group.world())

    def broadcast(self, value: T, source: int = 0) -> T:
        """The ``value`` of rank ``source``, on every rank. It is any picklable object, tensors included."""
        world = Group.world()
        with failing_together(world):
            if type(source) is not int or not 0 <= source < world.size:
                raise ValueError(f"source must be a rank from 0 to {world.size - 1}, not {source!r}")
            message = pack(value) if world.rank == source else None
        message = broadcast_message(message, source, world)
        return value if world.rank == source else unpack(message)

    def gather(self, tensor: Tensor, dim: int = 0) -> Tensor | None:
        """All ranks' tensors joined along ``dim`` on rank 0, and None on the others. No gradient.

        They may differ in size along ``dim``. Scalars are stacked. A sharded weight is all-gathered.
        """
        return gather_to_first(tensor, dim, Group.world())

    def gather_numpy(self, tensor: Tensor, dim: int = 0) -> Any:
        """As ``gather``, as a NumPy array. bfloat16, which NumPy lacks, becomes float32."""
        if (joined := self.gather(tensor, dim)) is None:
            return None
        return (joined.float() if joined.dtype == torch.bfloat16 else joined).numpy(force=True)

    def __repr__(self) -> str:
        shown = [f"{axis}={self.size(axis)}" for axis in AXES if self.size(axis) > 1]
        return f"Topology({', '.join(shown + ['separate_vae=True'] * self.separate_vae)})"

    def _own_ranks(self, axis: str | None) -> tuple[int, ...]:
        if not (ranks := self.ranks(axis)):
            raise ValueError(f"rank {self.rank()} is not on the axis {axis!r} of {self}: ask ranks({axis!r})")
        return ranks

    def _mesh_with(self, axis: str) -> Mesh:
        if axis not in AXES:
            raise unknown("mesh axis", axis, AXES)
        model, vae = self._meshes()
        return vae if axis in _VAE_AXES else model

    def _meshes(self) -> tuple[Mesh, Mesh]:
        """The model's mesh and the VAE's."""
        model, vae = (
            {axis: degree for axis in axes if (degree := getattr(self, axis)) != 1}
            for axes in (_MODEL_AXES, _VAE_AXES)
        )
        return (_side_by_side if self.separate_vae else _on_the_same_ranks)(model, vae, self.ranks())


def mesh_for(topology: Topology, passes: Iterable[Sequence[str]]) -> Mesh:
    """The mesh for a module whose passes have these axes."""
    used = {axes[0] for axes in passes if len(axes) == 1}
    if foreign := used - {*AXES}:
        raise ValueError(f"a Topology has no axis {min(foreign)!r}: give this module a dict as mesh=")
    model, vae = topology._meshes()
    if used.isdisjoint(_VAE_AXES):
        return model
    if mixed := used - {"data", *_VAE_AXES}:
        raise ValueError(
            f"a Topology keeps {min(mixed)!r} for the model and {min(used & {*_VAE_AXES})!r} for the VAE. "
            "To use both on one module, give it a dict as mesh="
        )
    return vae


def _on_the_same_ranks(
    model: dict[str, int], vae: dict[str, int], ranks: tuple[int, ...]
) -> tuple[Mesh, Mesh]:
    if vae and model.keys() <= {"data"} and model.get("data") != len(ranks):  # a job with a VAE alone
        mesh = _mesh(fit(model | vae, len(ranks)), ranks)
        return mesh, mesh
    model = fit(model, len(ranks))
    if INFER in vae.values():
        replicas = model.get("data", 1)
        vae = fit(vae, len(ranks) // replicas, f"the job has {len(ranks)} / data={replicas} =")
    copies, rest = divmod(len(ranks), math.prod(vae.values()))
    if rest:
        raise ValueError(
            f"the VAE's {product(vae)} has {math.prod(vae.values())} ranks, "
            f"which does not divide the job's {len(ranks)}"
        )
    return _mesh(model, ranks), _mesh({"data": copies} | vae, ranks)


def _side_by_side(model: dict[str, int], vae: dict[str, int], ranks: tuple[int, ...]) -> tuple[Mesh, Mesh]:
    known, other = (model, vae) if INFER in vae.values() else (vae, model)
    taken, name = math.prod(known.values()), "the VAE" if known is vae else "the model"
    sum_ = f"{len(ranks)} - {taken} for {name} ({product(known)})"
    if taken >= len(ranks):
        raise ValueError(f"separate_vae needs ranks for both the model and the VAE, but the job has {sum_}")
    other = fit(other, len(ranks) - taken, f"the job has {sum_} =")
    model, vae = (other, known) if known is vae else (known, other)
    border = math.prod(model.values())
    return _mesh(model, ranks[:border], apart=True), _mesh(vae, ranks[border:], apart=True)


def _mesh(sizes: Mapping[str, int], ranks: tuple[int, ...], apart: bool = False) -> Mesh:
    return Mesh({axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}, ranks, apart=apart)
