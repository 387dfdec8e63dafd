"""Inputs that no rank holds whole."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._meta import dense_meta
from surgery._names import by_ranks, unknown
from surgery._torch.subclasses import is_foreign, is_foreign_wrapper
from surgery.comm.dtensor import is_dtensor, local_and_dims
from surgery.comm.failure import failing_together
from surgery.comm.group import Group, Role
from surgery.comm.host import gather_text
from surgery.mesh.mesh import AXES, Mesh, MeshLike
from surgery.mesh.topology import Topology, mesh_for
from surgery.sharding.context import Context
from surgery.sharding.foreign import keeping_class
from surgery.sharding.layout import Layout
from surgery.sharding.spec import Inner
from surgery.sharding.subclass import DistributedTensor, ForeignView, ShardedTensor
from surgery.sharding.tensor import wrap

#: One dim for all the ranks, or a dim for each of some mesh axes.
Dims = int | Mapping[str, int]

_ROLES = {"data": Role.BATCH, "cfg": Role.BATCH, "tensor": Role.FEATURES}
# Until a model takes the tensor over. All share it, so that a loss on them is planned once.
_NO_MODEL = Context(gathers=None)


def from_local(local: Tensor, dim: Dims = -1, *, mesh: MeshLike | Topology | None = None) -> Tensor:
    """The tensor that consists of the ranks' shards, in the order of the ranks. Every rank must call this.

    It has the global shape, and shares the memory and the gradient of ``local``. Shards may be uneven or
    empty.

    Args:
        dim: The dim along which the shards are joined. Or a dim for each of some axes of ``mesh``, such as
            ``{"height": -2, "width": -1}``. Ranks along the other axes give equal shards.
        mesh: As for ``apply_passes``. By default all the ranks are in one line.
    """
    if isinstance(mesh, Topology) and isinstance(dim, Mapping):
        ranks = mesh_for(mesh, [(axis,) for axis in dim])
        ranks = replace(ranks, sizes=ranks.sizes | {axis: ranks.sizes.get(axis, 1) for axis in dim})
    else:
        ranks = Mesh.of(mesh)  # type: ignore[arg-type]
    everyone = ranks.group(*ranks.sizes)
    with failing_together(everyone):
        _check_shard(local)
        axes = _axes_by_dim(dim, local.shape, ranks)
    offer = json.dumps([str(local.dtype), local.shape, list(axes.items())])
    offers = dict(zip(everyone.ranks, map(json.loads, gather_text(offer, everyone))))
    sizes = _agreed_sizes(offers, axes, ranks)
    layouts = [Layout(group, at, (0, *accumulate(sizes[at]))) for at, group in _groups(axes, ranks)]
    if is_foreign(type(local)):
        return keeping_class(lambda bare: _joined(bare, layouts), local)
    return _joined(local, layouts)


def shard_shape(shape: Sequence[int], dim: Dims, mesh: Mesh) -> list[int]:
    """That of the largest of even shards."""
    sizes = {at: group.size for at, group in _groups(_axes_by_dim(dim, shape, mesh), mesh)}
    return [-(-size // sizes.get(at, 1)) for at, size in enumerate(shape)]


def without_dtensors(owner: Any, args: Any, kwargs: Any) -> Any:
    """The arguments with sharded tensors for DTensors, unless the weights of ``owner`` are DTensors too."""
    if isinstance(owner, nn.Module) and any(map(is_dtensor, owner.parameters())):
        return args, kwargs
    return _tree.replace(Tensor, lambda x: _from_dtensor(x) if is_dtensor(x) else x, (args, kwargs))


def take_over(x: Tensor, role: Role, context: Context) -> None:
    """Have the levels of that role follow the settings of ``context``, if they come from another model."""
    x = x.viewed if isinstance(x, ForeignView) else x
    if not isinstance(x, ShardedTensor) or x.is_weight:
        return
    if x.group.role is role and x.group.size > 1 and x.context.model is not context.model:
        inner = tuple(Inner(each.layout, context) for each in x.spec.inner)
        x.spec = x.spec.replace(context=context, inner=inner)
    if x.group.level:
        take_over(x.local, role, context)


def _from_dtensor(tensor: Tensor) -> Tensor:
    local, dims, mesh = local_and_dims(tensor)
    return from_local(local, dims, mesh=mesh) if dims else local


def _check_shard(local: Any) -> None:
    if (
        not isinstance(local, Tensor)
        or isinstance(local, DistributedTensor)
        or is_foreign_wrapper(type(local))
    ):
        raise TypeError(f"from_local takes this rank's plain shard, not a {type(local).__name__}")
    if local.layout is not torch.strided or local.is_nested:
        raise TypeError("from_local takes a dense tensor, not a sparse or nested one")


def _axes_by_dim(dim: Dims, shape: Sequence[int], mesh: Mesh) -> dict[int, list[str]]:
    if isinstance(dim, Mapping) and (mesh.automatic or not dim):
        raise ValueError(f"the dims {dict(dim)} need a mesh= that has those axes")
    axes = defaultdict(list)
    for axis, at in (dim if isinstance(dim, Mapping) else dict.fromkeys(mesh.sizes or [""], dim)).items():
        if axis not in mesh.sizes and not mesh.automatic:
            raise unknown("mesh axis", axis, mesh.sizes or AXES)
        if type(at) is not int or not -len(shape) <= at < len(shape):
            raise ValueError(f"a shard of shape {tuple(shape)} has no dim {at!r}")
        axes[at % len(shape)].append(axis)
    return dict(sorted(axes.items()))


def _agreed_sizes(offers: dict[int, Any], axes: dict[int, list[str]], mesh: Mesh) -> dict[int, list[int]]:
    """Along each sharded dim, those of the shards."""
    forms = {
        (dtype, repr(dims), *(None if at in axes else size for at, size in enumerate(shape)))
        for dtype, shape, dims in offers.values()
    }
    lines = {
        at: {tuple(offers[rank][1][at] for rank in sorted(part)) for part in mesh.partition(*names)}
        for at, names in (axes.items() if len(forms) == 1 else ())
    }
    if len(forms) > 1 or any(len(found) > 1 for found in lines.values()):
        texts = (f"{dtype}{shape} along {[at for at, _ in dims]}" for dtype, shape, dims in offers.values())
        raise ValueError(
            "\n  ".join(["the ranks' shards don't make one tensor:", *by_ranks(zip(offers, texts))])
        )
    return {at: list(found.pop()) for at, found in lines.items()}


def _groups(axes: dict[int, list[str]], mesh: Mesh) -> list[tuple[int, Group]]:
    """Each dim with its group, at the level that a pass would give it, from the outermost in."""
    spatial, groups = mesh.spatial_groups(), {}
    for at, names in axes.items():
        spread = [name for name in names if mesh.sizes.get(name, len(mesh.ranks)) > 1]
        if len(spread) == 1 and spread[0] in spatial:
            groups[at] = spatial[spread[0]]
        elif spread:
            roles = {_ROLES.get(name, Role.POSITIONS) for name in spread}
            groups[at] = mesh.group(*spread).with_role(roles.pop() if len(roles) == 1 else Role.POSITIONS)
    if len({group.level for group in groups.values()}) < len(groups):
        if len(groups) > Role.WEIGHTS.value:
            raise ValueError("only three dims can be sharded over axes that no pass knows")
        levels = enumerate(reversed(groups.items()))
        groups = {at: replace(group, role=Role.POSITIONS, level=level) for level, (at, group) in levels}
    return sorted(groups.items(), key=lambda item: -item[1].level) or [(min(axes), Group.alone())]


def _joined(local: Tensor, layouts: Sequence[Layout]) -> Tensor:
    shape = list(local.shape)
    for layout in layouts:
        shape[layout.dim] = layout.size
    if not all(shape):
        return local.reshape(shape)
    outer, *inner = layouts
    beneath = tuple(Inner(layout, _NO_MODEL) for layout in inner)
    like = dense_meta(tuple(shape), local.dtype)
    joined = wrap(_joined(local, inner) if inner else local, outer, like, _NO_MODEL, beneath)
    joined.memory.borrowed = True
    return joined
