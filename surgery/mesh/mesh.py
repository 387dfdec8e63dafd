"""Named axes over the ranks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from surgery._names import unknown
from surgery.comm.group import Group, Ranks
from surgery.comm.world import join_if_launched, position

#: From the least communication to the most, which is the order that puts the latter on adjacent ranks.
AXES = ("data", "cfg", "pipeline", "tile", "depth", "height", "width", "ring", "ulysses", "tensor")
#: A pass that names the axis ``width`` works on all of these.
SPATIAL = ("depth", "height", "width")

#: In place of one size: whatever makes the sizes fit.
INFER = -1

MeshLike = Mapping[str, int] | DeviceMesh


@dataclass(frozen=True)
class Mesh:
    """Ranks in row-major order over named axes. With no axes it is automatic: the passes choose."""

    sizes: dict[str, int]
    ranks: Ranks
    given_groups: dict[str, Group] = field(default_factory=dict, compare=False, repr=False)
    #: Whether the passes chose the sizes, and not the user.
    shared: bool = field(default=False, compare=False)
    #: Whether the job's other ranks leave the model to these, and receive its results.
    apart: bool = False

    @staticmethod
    def of(spec: MeshLike | None, needed: Collection[str] = ()) -> "Mesh":
        """Validate what the user gave. ``needed`` are the axes that the passes use."""
        join_if_launched()
        world = tuple(range(position()[1]))
        if spec is None:
            return Mesh({}, world)
        if isinstance(spec, DeviceMesh):
            mesh = _from_device_mesh(spec)
        elif isinstance(spec, Mapping):
            check_sizes(spec, (*AXES, *needed))
            mesh = Mesh(fit(spec, len(world)), world)
        else:
            raise TypeError(
                f"mesh must be a dict such as {{'width': 2}}, a Topology or a DeviceMesh, not {spec!r}"
            )
        if needed and not any(axis in mesh.sizes for axis in spanned(needed)):
            raise ValueError(
                f"the passes need a mesh axis named {' or '.join(map(repr, needed))}: got {mesh}"
            )
        return mesh

    @property
    def automatic(self) -> bool:
        return not self.sizes

    def partition(self, *axes: str) -> list[Ranks]:
        """The sets of ranks that differ only along ``axes``. An axis that the mesh lacks has size 1."""
        if self.automatic:
            return [self.ranks]
        names = list(self.sizes)
        dims = [names.index(axis) for axis in axes if axis in names]
        grid = torch.tensor(self.ranks, device="cpu").view(*self.sizes.values())
        grid = grid.permute(*(dim for dim in range(grid.ndim) if dim not in dims), *dims)
        size = math.prod(self.sizes.get(axis, 1) for axis in axes)
        return [tuple(part) for part in grid.reshape(-1, size).tolist()]

    def group(self, *axes: str) -> Group:
        """This rank's group along ``axes``. The first request is collective over the mesh."""
        spread = [axis for axis in axes if self.sizes.get(axis, 1) > 1]
        if len(spread) == 1 and spread[0] in self.given_groups:
            return self.given_groups[spread[0]]
        return Group.from_partition(self.partition(*axes))

    def spatial_groups(self) -> dict[str, Group]:
        """Those of the spatial axes that have several ranks, each at its level, from the outermost in."""
        axes = [axis for axis in SPATIAL if self.sizes.get(axis, 1) > 1]
        return {axis: replace(self.group(axis), level=len(axes) - 1 - at) for at, axis in enumerate(axes)}

    def __str__(self) -> str:
        if self.automatic:
            return f"{len(self.ranks)} rank{'s' * (len(self.ranks) > 1)} (automatic mesh)"
        if self.apart:
            first, last = self.ranks[0], self.ranks[-1]
            return f"{product(self.sizes)}, on " + (
                f"ranks {first} to {last}" if last > first else f"rank {last}"
            )
        return product(self.sizes)


def is_by_path(spec: object) -> bool:
    """Whether ``spec`` gives the sizes of several meshes, each for the module at a path."""
    return isinstance(spec, Mapping) and any(isinstance(x, Mapping) for x in spec.values())


def spanned(axes: Collection[str]) -> list[str]:
    """The axes that passes with these ``axes`` work on."""
    return list(dict.fromkeys(each for axis in axes for each in (SPATIAL if axis == "width" else [axis])))


def _from_device_mesh(mesh: DeviceMesh) -> Mesh:
    if not mesh.mesh_dim_names:
        raise ValueError("the DeviceMesh has no axis names: pass mesh_dim_names, such as ('tile', 'width')")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {position()[0]} is not in {mesh}")
    groups = {name: Group.of(mesh.get_group(name)) for name in mesh.mesh_dim_names}
    return Mesh(dict(zip(mesh.mesh_dim_names, mesh.shape)), tuple(mesh.mesh.flatten().tolist()), groups)


def check_sizes(sizes: Mapping[str, int], axes: Collection[str] = AXES) -> None:
    """What can be checked without knowing the job."""
    for axis, size in sizes.items():
        if axis not in axes:
            raise unknown("mesh axis", axis, axes)
        if type(size) is not int or (size < 1 and size != INFER):
            raise ValueError(
                f"mesh axis {axis!r} needs a positive whole number, or -1 to infer it, not {size!r}"
            )
    if len(open_axes := [axis for axis, size in sizes.items() if size == INFER]) > 1:
        raise ValueError(f"only one size can be inferred, but {' and '.join(open_axes)} are -1")


def fit(sizes: Mapping[str, int], count: int, source: str = "the job has") -> dict[str, int]:
    """``sizes`` with the open one filled in, such that they multiply to ``count``."""
    known = {axis: size for axis, size in sizes.items() if size != INFER}
    total = math.prod(known.values())
    if open_axis := next((axis for axis in sizes if axis not in known), None):
        if count % total:
            raise ValueError(
                f"{open_axis} can't be inferred: {source} {count} ranks, "
                f"which is no multiple of {total} ({product(known)})"
            )
        return {**sizes, open_axis: count // total}
    if total != count:
        raise ValueError(
            f"the mesh {product(sizes)} has {total} rank{'s' * (total > 1)}, but {source} {count}"
        )
    return known


def product(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{axis}={size}" for axis, size in sizes.items()) or "1 x 1"
