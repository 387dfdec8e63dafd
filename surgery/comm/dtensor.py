"""The reshard of a DTensor."""

import sys
from typing import Any

from torch import Tensor

from surgery._names import unknown


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing its package, which is slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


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
