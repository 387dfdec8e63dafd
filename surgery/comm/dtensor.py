"""All that this package does with DTensors."""

import sys
from typing import Any

from torch import Tensor

from surgery._names import unknown


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing its package, which is slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def local_and_dims(tensor: Any) -> tuple[Tensor, dict[str, int], Any]:
    """A DTensor's local shard, the dim that each axis shards, and its mesh with names for all axes."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard

    mesh = tensor.device_mesh
    if (ranks := mesh.mesh.flatten().tolist()) != sorted(ranks):
        raise ValueError(f"a DTensor's mesh must list its ranks in ascending order, unlike {mesh}")
    placements = [each if type(each) is Shard else Replicate() for each in tensor.placements]
    local = tensor.redistribute(mesh, placements).to_local()
    if not (names := mesh.mesh_dim_names):
        names = tuple(f"axis {index}" for index in range(mesh.ndim))
        mesh = DeviceMesh.from_group(mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names)
    return local, {name: each.dim for name, each in zip(names, placements) if type(each) is Shard}, mesh


def reshard_dtensor(tensor: Any, split_dim: int, concat_dim: int, axis: str | None) -> Tensor:
    """Change the placement on one mesh axis from ``Shard(concat_dim)`` to ``Shard(split_dim)``."""
    from torch.distributed.tensor import Shard

    mesh, placements = tensor.device_mesh, list(tensor.placements)
    names = mesh.mesh_dim_names or ()
    if axis is None and mesh.ndim > 1:
        raise ValueError(f"the DTensor's mesh has several axes, {names}: name one with axis=")
    if axis is not None and axis not in names:
        raise unknown("mesh axis", axis, names)
    index = 0 if axis is None else names.index(axis)
    if not placements[index].is_shard(concat_dim):
        raise ValueError(f"the DTensor is {placements[index]!r} on that axis, not Shard(dim={concat_dim})")
    placements[index] = Shard(split_dim)
    moved: Tensor = tensor.redistribute(mesh, placements)
    return moved
