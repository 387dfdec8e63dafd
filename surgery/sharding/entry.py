"""Sharding a tensor as it enters a layer, beneath the levels at which it is sharded already."""

from collections.abc import Callable, Sequence

from torch import Tensor

from surgery._torch.subclasses import is_foreign_wrapper
from surgery.comm.group import Group, Role
from surgery.sharding.context import Context
from surgery.sharding.foreign import groups_beneath, has_foreign_class, keeping_class
from surgery.sharding.layout import Layout
from surgery.sharding.rules.convolution import keeps_layout
from surgery.sharding.subclass import DistributedTensor, PartialTensor, Proxy, ShardedTensor, fits_inside
from surgery.sharding.tensor import distribute, map_local, settled

#: Negative spatial dims, each with the group that shards it, from the outermost level in.
Grid = Sequence[tuple[int, Group]]


def at_level(function: Callable[[Tensor], Tensor], x: Tensor, group: Group) -> Tensor:
    """Apply ``function``, which keeps the shape, to what the ranks of ``group`` have in common of ``x``."""
    if isinstance(x, ShardedTensor) and x.group.encloses(group):
        return map_local(lambda local: at_level(function, local, group), x)
    return function(x)


def shard_foreign(
    shard: Callable[[Tensor], Tensor], x: Tensor, group: Group | None, context: Context
) -> Tensor:
    """Apply ``shard`` beneath the class of ``x``. A wrapper stays whole, which counts as a gather."""
    if not is_foreign_wrapper(type(x)):
        return keeping_class(shard, x)
    if group is not None and group.size > 1 and not groups_beneath(x):
        context.record(f"an input of type {type(x).__name__}")
    return x


def shard_evenly(x: Tensor, group: Group, dim: int, context: Context) -> Tensor:
    """A copy of ``x`` that is sharded over ``group``. Or else ``x``, if it is already or there is no need."""
    if isinstance(x, ShardedTensor) and x.group.level == group.level and not _is_loose(x, group, context):
        return x
    if has_foreign_class(type(x)):
        return shard_foreign(lambda bare: shard_evenly(bare, group, dim, context), x, group, context)
    source = settled(x) if isinstance(x, PartialTensor) else x

    def shard(part: Tensor) -> Tensor:
        is_free = (
            fits_inside(part, group)
            if isinstance(part, ShardedTensor)
            else not isinstance(part, DistributedTensor)
        )
        if (is_free or _is_loose(part, group, context)) and part.numel() and part.size(dim) > 1:
            return distribute(part, Layout.even(group, dim, part.size(dim)), context)
        # Other ranks may be sharding their parts, and all must do alike with the result.
        return x if part is source else part.clone()

    _note_input(x, group, context)
    return at_level(shard, source, group)


def _is_loose(x: Tensor, group: Group, context: Context) -> bool:
    """Whether ``x`` was sharded before the first block, in whatever way suited its layer."""
    is_own = isinstance(x, ShardedTensor) and x.group == group
    return is_own and x.context.is_provisional and not context.is_provisional  # type: ignore[attr-defined]


def _note_input(x: Tensor, group: Group, context: Context) -> None:
    if type(x) is Tensor and group.size > 1 and not group.takes_turns:
        context.note_whole("the input", x.shape, x.dtype)


def shard_image(x: Tensor, group: Group | None, dim: int, spatial_dims: int, context: Context) -> Tensor:
    """``x`` sharded for a convolution, along a negative ``dim``. It stays as it is if that will do."""
    if has_foreign_class(type(x)):
        return shard_foreign(
            lambda bare: shard_image(bare, group, dim, spatial_dims, context), x, group, context
        )
    layout = None
    if isinstance(x := settled(x), ShardedTensor):
        layout, ndim = x.spec.layout, len(x.spec.geometry.shape)
        if layout.group.level:
            is_free = group is not None and layout.group.encloses(group)
            return (
                map_local(lambda local: shard_image(local, group, dim, spatial_dims, context), x)
                if is_free
                else x
            )
        if layout.group.size == 1:
            layout = None
        elif (layout.dim == ndim + dim or len(layout.holders) > 1) and keeps_layout(
            layout, ndim - spatial_dims
        ):
            return x
    group = layout.group if layout else group
    if group is None or group.size == 1 or isinstance(x, Proxy) or x.ndim <= spatial_dims or not x.numel():
        return x
    if layout is None and x.size(dim) == 1:
        return x
    _note_input(x, group, context)
    return distribute(x, Layout.even(group, x.ndim + dim, x.size(dim)), context)


def shard_on_grid(x: Tensor, grid: Grid, spatial_dims: int, context: Context) -> Tensor:
    """As ``shard_image``, for several spatial dims at once."""
    groups = [group for _, group in grid]

    def shard(part: Tensor) -> Tensor:
        return shard_on_grid(part, grid, spatial_dims, context)

    if has_foreign_class(type(x)):
        return shard_foreign(shard, x, groups[0], context)
    present: dict[Group, Layout] = {}
    if isinstance(x := settled(x), ShardedTensor) and x.group.size > 1:
        if x.group.role is not Role.POSITIONS:
            return map_local(shard, x) if all(map(x.group.encloses, groups)) else x
        if x.group not in groups:  # the caller has sharded it in another way
            return shard_image(x, None, -1, spatial_dims, context)
        layouts = x.spec.layout, *(each.layout for each in x.spec.agreed_inner([x.spec.layout.dim]))
        present = {layout.group: layout for layout in layouts}
    if isinstance(x, Proxy) or x.ndim <= spatial_dims or not x.numel():
        return x
    wanted = []
    for dim, group in grid:
        layout, first = present.get(group), x.ndim - spatial_dims
        stays = layout and (layout.dim < first - 1 or (layout.dim, layout.outer) == (x.ndim + dim, 1))
        if not stays and -dim <= spatial_dims and (layout or x.size(dim) > 1):
            layout = Layout.even(group, x.ndim + dim, x.size(dim))
        wanted += [layout] if layout else []
    if not wanted or wanted == list(present.values()):
        return x
    _note_input(x, groups[0], context)
    return distribute(x, wanted[0], context, *wanted[1:])
